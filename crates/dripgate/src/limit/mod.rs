pub(crate) mod spelling;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::algorithm::{Kind, MAX_LOG, MAX_SIZE, MAX_SLOTS, SLOT_LEASE, Shape, Spec};
#[cfg(feature = "calendar")]
use crate::calendar::{Calendar, Windows};
use crate::error::{Error, Result, quoted};
use crate::rate::{Rate, period_name};
use crate::time::{DAY, micros};

/// Held inline, so that a decision can carry names with nothing to count or free.
pub(crate) type Name = arrayvec::ArrayString<64>;

/// What "N per period" means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Tokens arrive at the rate, and unused ones gather up to a capacity.
    #[default]
    TokenBucket,
    /// N in each window of the clock or the calendar.
    FixedWindow,
    /// At most N in any period, exactly, by remembering each call.
    SlidingLog,
    /// About N in any period, from the counts of this window and the last.
    SlidingCounter,
    /// Calls leave evenly, and those that wait form a queue.
    LeakyBucket,
}

impl Algorithm {
    #[cfg(feature = "rules")]
    pub(crate) const ALL: [Self; 5] = [
        Self::TokenBucket,
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingCounter,
        Self::LeakyBucket,
    ];

    /// Its name in a rules file, such as `token-bucket`.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingLog => "sliding-log",
            Self::SlidingCounter => "sliding-counter",
            Self::LeakyBucket => "leaky-bucket",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One named allowance. It is checked when it becomes part of a [`Policy`](crate::Policy).
///
/// The store keeps usage under the limit's name and algorithm, so its numbers can change freely.
/// A limit parsed from text, such as `100/min`, is a greedy token bucket named for its period.
///
/// ```
/// use dripgate::{DAY, Limit, MINUTE, SECOND};
///
/// let burst = Limit::token_bucket("burst").capacity(50).refill_greedy(10, SECOND);
/// let daily = Limit::fixed_window("daily", 10_000, DAY);
/// let requests = Limit::sliding_log("requests", 60, MINUTE).counts_calls();
/// let minute: Limit = "100/min".parse()?;
/// # Ok::<(), dripgate::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Limit {
    name: String,
    algorithm: Algorithm,
    rate: Option<Rate>,
    by_interval: bool,
    capacity: Option<u64>,
    initial_tokens: Option<u64>,
    queue: Option<u64>,
    counts_calls: bool,
    slots: Option<u64>,
    #[cfg(feature = "calendar")]
    calendar: Option<(Calendar, String)>,
}

impl Limit {
    /// A limit of `rate` under any algorithm.
    pub fn new(name: impl AsRef<str>, algorithm: Algorithm, rate: Rate) -> Self {
        Self { algorithm, rate: Some(rate), ..Self::token_bucket(name) }
    }

    /// A token bucket. It needs a refill, and holds one refill unless it is given a capacity.
    pub fn token_bucket(name: impl AsRef<str>) -> Self {
        Self {
            name: name.as_ref().into(),
            algorithm: Algorithm::TokenBucket,
            rate: None,
            by_interval: false,
            capacity: None,
            initial_tokens: None,
            queue: None,
            counts_calls: false,
            slots: None,
            #[cfg(feature = "calendar")]
            calendar: None,
        }
    }

    /// `count` in each window. Windows are multiples of `period` from the Unix epoch.
    pub fn fixed_window(name: impl AsRef<str>, count: u64, period: Duration) -> Self {
        Self::new(name, Algorithm::FixedWindow, Rate { count, period })
    }

    /// `count` in each day, week or month of a time zone such as `Europe/Paris`.
    #[cfg(feature = "calendar")]
    pub fn calendar_window(name: impl AsRef<str>, count: u64, unit: Calendar, zone: &str) -> Self {
        let window = Self::fixed_window(name, count, DAY * unit.nominal_days());
        Self { calendar: Some((unit, zone.into())), ..window }
    }

    /// At most `count` in any `period`. The count is at most 100,000.
    pub fn sliding_log(name: impl AsRef<str>, count: u64, period: Duration) -> Self {
        Self::new(name, Algorithm::SlidingLog, Rate { count, period })
    }

    /// About `count` in any `period`, in constant space.
    pub fn sliding_counter(name: impl AsRef<str>, count: u64, period: Duration) -> Self {
        Self::new(name, Algorithm::SlidingCounter, Rate { count, period })
    }

    /// Calls leave `period / count` apart for each token.
    pub fn leaky_bucket(name: impl AsRef<str>, count: u64, period: Duration) -> Self {
        Self::new(name, Algorithm::LeakyBucket, Rate { count, period })
    }

    /// At most `slots` calls at once, whatever they cost, and at most 10,000. A policy may have one
    /// such limit. Its calls hold a [`Permit`](crate::Permit) or a [`Reservation`](crate::Reservation).
    pub fn in_flight(name: impl AsRef<str>, slots: u64) -> Self {
        Self { slots: Some(slots), ..Self::token_bucket(name) }
    }

    /// The most tokens that a token bucket holds, which is its largest burst.
    pub fn capacity(self, tokens: u64) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// `tokens` arrive in each `period`, continuously.
    pub fn refill_greedy(self, tokens: u64, period: Duration) -> Self {
        Self { rate: Some(Rate { count: tokens, period }), by_interval: false, ..self }
    }

    /// `tokens` arrive at once, at each whole `period` since the bucket was created.
    pub fn refill_intervally(self, tokens: u64, period: Duration) -> Self {
        Self { by_interval: true, ..self.refill_greedy(tokens, period) }
    }

    /// What a new token bucket holds. By default it is full.
    pub fn initial_tokens(self, tokens: u64) -> Self {
        Self { initial_tokens: Some(tokens), ..self }
    }

    /// How many tokens' worth of calls may wait in a leaky bucket. By default, one period's.
    pub fn queue(self, depth: u64) -> Self {
        Self { queue: Some(depth), ..self }
    }

    /// Charges one token for each call, whatever its cost.
    pub fn counts_calls(self) -> Self {
        Self { counts_calls: true, ..self }
    }

    /// The same limit under another name.
    pub fn named(self, name: impl AsRef<str>) -> Self {
        Self { name: name.as_ref().into(), ..self }
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many calls it allows at once, if it is a limit on those [in flight](Self::in_flight).
    pub fn slots(&self) -> Option<u64> {
        self.slots
    }

    /// The limit's settings with the defaults filled in. `None` if it has no rate: it limits calls in
    /// flight, or has no refill yet.
    pub fn settings(&self) -> Option<LimitSettings> {
        let rate = self.rate?;
        let capacity = self.capacity.unwrap_or(rate.count);
        Some(LimitSettings {
            algorithm: self.algorithm,
            rate,
            refills_by_interval: self.by_interval,
            capacity,
            initial_tokens: self.initial_tokens.unwrap_or(capacity),
            queue: self.queue.unwrap_or(rate.count),
            counts_calls: self.counts_calls,
            #[cfg(feature = "calendar")]
            calendar: self.calendar.clone(),
        })
    }

    pub(crate) fn check(&self) -> Result<(Name, Spec), Flaw> {
        let name = check_name("limit", &self.name)?;
        let named =
            |flaw: Flaw| Flaw { problem: format!("limit {name:?}: {}", flaw.problem), ..flaw };
        Ok((name, self.to_spec().map_err(named)?))
    }

    fn slots_spec(&self, slots: u64) -> Result<Spec, String> {
        if *self != Self::in_flight(&self.name, slots) {
            return Err("in_flight takes no rate, and no other setting".into());
        }
        check_range("in_flight", slots, 1..=MAX_SLOTS)?;
        // With one id for all, a call keeps its slot whatever becomes of the limit's name.
        let (kind, id, period) = (Kind::Slots, 0, SLOT_LEASE);
        Ok(Spec {
            shape: Shape { kind, id, capacity: slots, tokens: slots, period, starts_low: false },
            initial: slots,
            queue: 0,
            counts_calls: true,
            #[cfg(feature = "calendar")]
            calendar: None,
        })
    }

    fn to_spec(&self) -> Result<Spec, Flaw> {
        if let Some(slots) = self.slots {
            return Ok(self.slots_spec(slots)?);
        }
        let settings = self
            .settings()
            .ok_or_else(|| "it needs a refill, such as refill_greedy(10, SECOND)".to_owned())?;
        let LimitSettings { algorithm, rate, capacity, initial_tokens, queue, .. } = settings;
        for (setting, is_set, owner) in [
            ("capacity", capacity != rate.count, Algorithm::TokenBucket),
            ("an interval refill", self.by_interval, Algorithm::TokenBucket),
            ("initial_tokens", self.initial_tokens.is_some(), Algorithm::TokenBucket),
            ("queue", self.queue.is_some(), Algorithm::LeakyBucket),
        ] {
            if is_set && algorithm != owner {
                return Err(
                    format!("{setting} is a setting of a {owner}, not of a {algorithm}").into()
                );
            }
        }
        check_range("the count per period", rate.count, 1..=MAX_SIZE)?;
        check_range("capacity", capacity, 1..=MAX_SIZE)?;
        check_range("initial_tokens", initial_tokens, 0..=capacity)?;
        check_range("queue", queue, 0..=MAX_SIZE)?;
        check_period("the period", rate.period)?;
        if algorithm == Algorithm::SlidingLog && capacity > MAX_LOG {
            return Err(Flaw {
                problem: format!("a sliding-log of {capacity} is above the largest, {MAX_LOG}"),
                advice: Some("use a sliding-counter, which takes the same space at any size"),
            });
        }
        Ok(Spec {
            shape: Shape {
                kind: self.kind(),
                id: self.id(),
                capacity,
                tokens: rate.count,
                period: micros(rate.period),
                starts_low: initial_tokens < capacity,
            },
            initial: initial_tokens,
            queue,
            counts_calls: self.counts_calls,
            #[cfg(feature = "calendar")]
            calendar: (self.calendar.as_ref())
                .map(|(unit, zone)| {
                    Windows::new(*unit, zone).ok_or_else(|| Flaw {
                        problem: format!("unknown time zone {}", quoted(zone)),
                        advice: Some("write one as \"Europe/Paris\""),
                    })
                })
                .transpose()?,
        })
    }

    fn kind(&self) -> Kind {
        match self.algorithm {
            Algorithm::TokenBucket if self.by_interval => Kind::Interval,
            Algorithm::TokenBucket => Kind::Greedy,
            #[cfg(feature = "calendar")]
            Algorithm::FixedWindow if self.calendar.is_some() => Kind::Calendar,
            Algorithm::FixedWindow => Kind::Fixed,
            Algorithm::SlidingLog => Kind::Log,
            Algorithm::SlidingCounter => Kind::Counter,
            Algorithm::LeakyBucket => Kind::Leaky,
        }
    }

    /// The id that a limit of this name has under each algorithm.
    #[cfg(feature = "http")]
    pub(crate) fn ids(&self) -> impl Iterator<Item = u64> {
        Algorithm::ALL.into_iter().map(|algorithm| Self { algorithm, ..self.clone() }.id())
    }

    /// 48 bits, which Lua holds exactly.
    fn id(&self) -> u64 {
        let digest = Sha256::digest(format!("{}:{}", self.algorithm, self.name));
        digest[..6].iter().fold(0, |id, &byte| id << 8 | u64::from(byte))
    }
}

/// What is wrong with a limit. A rules file shows the advice apart.
pub(crate) struct Flaw {
    pub(crate) problem: String,
    pub(crate) advice: Option<&'static str>,
}

impl From<String> for Flaw {
    fn from(problem: String) -> Self {
        Self { problem, advice: None }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem)?;
        self.advice.map_or(Ok(()), |advice| write!(f, "; {advice}"))
    }
}

/// What a [`Limit`] is set to, for describing it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitSettings {
    /// What the rate means.
    pub algorithm: Algorithm,
    /// The count per period. A calendar month stands as 31 days.
    pub rate: Rate,
    /// Whether a token bucket's tokens arrive all at once, rather than continuously.
    pub refills_by_interval: bool,
    /// The largest cost that can pass.
    pub capacity: u64,
    /// What a new bucket holds.
    pub initial_tokens: u64,
    /// The depth of a leaky bucket's queue.
    pub queue: u64,
    /// Whether each call takes one token, whatever its cost.
    pub counts_calls: bool,
    /// A calendar window's unit and time zone.
    #[cfg(feature = "calendar")]
    pub calendar: Option<(Calendar, String)>,
}

impl From<Rate> for Limit {
    fn from(rate: Rate) -> Self {
        // The count stays out of the name, so that changing it keeps the usage.
        Self::new(period_name(rate.period), Algorithm::TokenBucket, rate)
    }
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let limit = Self::from(text.parse::<Rate>()?);
        limit.to_spec().map_err(|why| Error::invalid(format!("{}: {why}", quoted(text))))?;
        Ok(limit)
    }
}

pub(crate) fn check_range(
    what: &str,
    value: u64,
    range: RangeInclusive<u64>,
) -> Result<(), String> {
    if !range.contains(&value) {
        let (least, most) = range.into_inner();
        return Err(format!("{what} is {value}, but must be from {least} to {most}"));
    }
    Ok(())
}

pub(crate) fn check_period(what: &str, period: Duration) -> Result<(), String> {
    if !(Duration::from_millis(1)..=DAY * 366).contains(&period) {
        let period = period_name(period);
        return Err(format!("{what} is {period}, but must be from 1 ms to 366 days"));
    }
    if !period.subsec_nanos().is_multiple_of(1000) {
        return Err(format!("{what} is {period:?}, but must be whole microseconds"));
    }
    Ok(())
}

/// Names go into HTTP headers, which carry only printable ASCII.
pub(crate) fn check_name(of: &str, name: &str) -> Result<Name, String> {
    let is_printable = !name.is_empty() && name.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    Name::from(name).ok().filter(|_| is_printable).ok_or_else(|| {
        let (name, longest) = (quoted(name), Name::new().capacity());
        format!("the {of} name {name} must be 1 to {longest} printable ASCII characters")
    })
}
