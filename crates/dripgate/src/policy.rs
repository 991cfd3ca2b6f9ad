use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::utf8_percent_encode;

use crate::algorithm::{Kind, Shape, Spec};
use crate::error::{Error, Result};
use crate::interned::{Interned, Interner};
use crate::key::ESCAPED;
use crate::limit::{Limit, Name, check_name, check_period};
use crate::time::{DAY, HORIZON, HOUR, Micros, micros};

pub(crate) const MAX_LIMITS: usize = 32;

/// The policy of the buckets that the library keeps for itself.
pub(crate) const HOUSEKEEPING_NAME: &str = "dripgate.internal";

/// What a call gets while the store cannot answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnOutage {
    /// The error.
    #[default]
    Error,
    /// A decision from this process's memory.
    Local {
        /// Each limit is divided by this, so that all instances together stay near it.
        instances: u32,
    },
    /// Every call passes.
    Allow,
    /// Every call is refused.
    Deny,
}

/// A named set of limits that pass or fail together. Build it once; it is cheap to clone.
///
/// Usage is kept under the policy's name, so a policy with the same name and other numbers takes
/// over the same buckets at once.
#[derive(Clone)]
pub struct Policy(Arc<Prepared>);

pub(crate) struct Prepared {
    name: Name,
    pub(crate) name_hash: u64,
    /// The name as it stands in a store's keys. Policies that have the same one share buckets.
    pub(crate) escaped_name: String,
    limits: Box<[Limit]>,
    pub(crate) facts: Box<[Interned<LimitFacts>]>,
    pub(crate) specs: Box<[Spec]>,
    /// 0 if the policy bans no one.
    pub(crate) ban: Micros,
    on_outage: OnOutage,
    /// This instance's share of the limits, if they are divided during an outage.
    share: Option<Policy>,
    split: Option<Split>,
    /// The largest cost that can ever pass.
    pub(crate) largest_cost: u64,
    /// How long after a write the bucket must be remembered, even if it is full.
    pub(crate) linger: Micros,
    /// How much longer than that a bucket that does not start full is remembered.
    pub(crate) grace: Micros,
    /// Filled in by the Redis store, at its first call.
    #[cfg(feature = "redis")]
    pub(crate) short_form: std::sync::OnceLock<ShortForm>,
    /// Filled in by the gate, at its first response.
    #[cfg(feature = "http")]
    pub(crate) headers: std::sync::OnceLock<PolicyHeaders>,
}

/// What a decision tells of a limit, whatever its usage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LimitFacts {
    pub(crate) policy: Name,
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    pub(crate) capacity: u64,
    /// How many arrive in each period.
    pub(crate) tokens: u64,
    pub(crate) period: Micros,
}

impl LimitFacts {
    fn of(policy: Name, (name, spec): &(Name, Spec)) -> Interned<Self> {
        static KNOWN: Interner<LimitFacts> = Interner::new();
        let Shape { kind, capacity, tokens, period, .. } = spec.shape;
        KNOWN.intern(Self { policy, name: *name, kind, capacity, tokens, period })
    }
}

/// All that a response's headers say about a policy whatever the request, written once.
#[cfg(feature = "http")]
pub(crate) struct PolicyHeaders {
    pub(crate) policy_field: http::HeaderValue,
    /// Each limit's name, and `"rule.limit"` as a string of both Structured Fields and JSON.
    pub(crate) names: Vec<(String, String)>,
}

/// A policy with an `in_flight` limit, as the two that a store knows.
#[derive(Clone)]
pub(crate) struct Split {
    /// The other limits, if there are any.
    pub(crate) rates: Option<Policy>,
    pub(crate) slots: Policy,
    /// The place of the slots among all the limits.
    pub(crate) position: u8,
}

/// A policy as the short Redis scripts read it.
#[cfg(feature = "redis")]
pub(crate) struct ShortForm {
    /// Each limit's tag and numbers. Empty if the policy is not for a uniform script.
    pub(crate) bare_limits: Box<[u8]>,
    /// The parts of a script that its algorithms need.
    pub(crate) parts: u8,
    /// Each limit's tag, its numbers and any options. Empty if the policy needs the general script.
    pub(crate) limits: Box<[u8]>,
    /// Where each calendar limit's window goes, and which limit that is.
    pub(crate) windows: Box<[(usize, usize)]>,
    /// The size of its value, without a log's records.
    pub(crate) size: usize,
}

impl Policy {
    /// Checks the limits and makes a policy of them.
    ///
    /// # Errors
    ///
    /// If there is no limit, two share a name, or a value is out of range. Sizes go up to 10^12,
    /// and periods from 1 ms to 366 days.
    pub fn new(name: impl AsRef<str>, limits: impl IntoIterator<Item = Limit>) -> Result<Self> {
        Self::builder(name, limits).build()
    }

    /// Starts a policy that also has a ban or an outage setting.
    pub fn builder(
        name: impl AsRef<str>,
        limits: impl IntoIterator<Item = Limit>,
    ) -> PolicyBuilder {
        PolicyBuilder {
            name: name.as_ref().into(),
            limits: limits.into_iter().take(MAX_LIMITS + 1).collect(),
            ban: None,
            on_outage: OnOutage::default(),
        }
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The policy's limits, in the order given.
    pub fn limits(&self) -> &[Limit] {
        &self.0.limits
    }

    /// How long a caller who hits the limit is refused.
    pub fn ban(&self) -> Option<Duration> {
        (self.0.ban > 0).then(|| Duration::from_micros(self.0.ban))
    }

    /// What calls get while the store cannot answer.
    pub fn on_outage(&self) -> OnOutage {
        self.0.on_outage
    }

    #[inline]
    pub(crate) fn prepared(&self) -> &Prepared {
        &self.0
    }

    #[inline]
    pub(crate) fn specs(&self) -> &[Spec] {
        &self.0.specs
    }

    /// Its limit, if it has just one, and that keeps no records.
    #[inline(always)]
    pub(crate) fn lone_spec(&self) -> Option<&Spec> {
        let [spec] = self.specs() else { return None };
        (!matches!(spec.shape.kind, Kind::Log | Kind::Slots)).then_some(spec)
    }

    /// Whether both are clones of one policy.
    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether both use the same buckets.
    #[inline]
    pub(crate) fn shares_buckets_with(&self, other: &Self) -> bool {
        self.is(other) || self.0.escaped_name == other.0.escaped_name
    }

    #[inline]
    pub(crate) fn split(&self) -> Option<&Split> {
        self.0.split.as_ref()
    }

    /// The policy of the bucket that is charged tokens, if there is one.
    pub(crate) fn rates(&self) -> Option<&Self> {
        self.split().map_or(Some(self), |split| split.rates.as_ref())
    }

    /// Whether it is the half of a [`Split`] that has the slots.
    pub(crate) fn is_of_slots(&self) -> bool {
        is_of_slots(self.specs(), self.split())
    }

    /// The policy that this process enforces alone during an outage.
    pub(crate) fn local_share(&self) -> &Self {
        self.0.share.as_ref().unwrap_or(self)
    }

    /// Among how many instances the limits are divided during an outage.
    pub(crate) fn instances(&self) -> u64 {
        match self.on_outage() {
            OnOutage::Local { instances } => instances.into(),
            _ => 1,
        }
    }

    /// Whether this process decides its calls during an outage.
    #[inline]
    pub(crate) fn falls_back_locally(&self) -> bool {
        matches!(self.0.on_outage, OnOutage::Local { .. })
    }

    /// How long a full queue takes, or 0. No turn is further off, even behind those that 0.1.0 books.
    #[cfg(feature = "http")]
    pub(crate) fn longest_queue_time(&self) -> Micros {
        let leaky = self.local_share().specs().iter().filter(|spec| spec.shape.kind == Kind::Leaky);
        let time = |Spec { shape, queue, .. }: &Spec| {
            shape.period.div_ceil(shape.tokens).saturating_mul(*queue).saturating_add(shape.period)
        };
        leaky.map(time).max().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn has_queue(&self) -> bool {
        self.specs().iter().any(|spec| spec.shape.kind == Kind::Leaky)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy")
            .field("name", &self.name())
            .field("limits", &self.limits())
            .field("ban", &self.ban())
            .field("on_outage", &self.on_outage())
            .finish()
    }
}

/// The settings of a [`Policy`], before they are checked.
#[derive(Clone, Debug)]
#[must_use]
pub struct PolicyBuilder {
    name: String,
    limits: Box<[Limit]>,
    ban: Option<Duration>,
    on_outage: OnOutage,
}

impl PolicyBuilder {
    /// Refuses a caller for this long once it hits the limit.
    pub fn ban(self, duration: Duration) -> Self {
        Self { ban: Some(duration), ..self }
    }

    /// Chooses what calls get while the store cannot answer. By default they get the error.
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    /// Checks the settings and makes the policy.
    ///
    /// # Errors
    ///
    /// As [`Policy::new`], and if the ban or the number of instances is out of range.
    pub fn build(self) -> Result<Policy> {
        let name = check_name("policy", &self.name).map_err(Error::invalid)?;
        let checked =
            self.check().map_err(|why| Error::invalid(format!("policy {name:?}: {why}")))?;
        let split = self.limits.iter().position(has_slots).map(|position| {
            let half = |of_slots: bool| {
                let all = self.limits.iter().cloned().zip(checked.iter().cloned());
                let (limits, checked): (Vec<_>, _) =
                    all.filter(|(limit, _)| has_slots(limit) == of_slots).unzip();
                Self { limits: limits.into(), ..self.clone() }.with_share(name, checked, None)
            };
            let rates = (checked.len() > 1).then(|| half(false));
            Split { rates, slots: half(true), position: position as u8 }
        });
        Ok(self.with_share(name, checked, split))
    }

    fn with_share(self, name: Name, checked: Vec<(Name, Spec)>, split: Option<Split>) -> Policy {
        let share = match self.on_outage {
            OnOutage::Local { instances } if instances > 1 => {
                let shares =
                    checked.iter().map(|(name, spec)| (*name, divided(spec, instances.into())));
                Some(self.clone().prepare(name, shares.collect(), None, split.clone()))
            }
            _ => None,
        };
        self.prepare(name, checked, share, split)
    }

    fn check(&self) -> Result<Vec<(Name, Spec)>, String> {
        if self.limits.is_empty() {
            return Err("it has no limits, and needs at least one".into());
        }
        if self.limits.len() > MAX_LIMITS {
            return Err(format!("it has more than {MAX_LIMITS} limits"));
        }
        let specs = self.limits.iter().map(Limit::check).collect::<Result<_, _>>();
        let specs = specs.map_err(|error| error.to_string())?;
        for (index, limit) in self.limits.iter().enumerate() {
            // The RateLimit header compares names without case.
            if self.limits[..index].iter().any(|l| l.name().eq_ignore_ascii_case(limit.name())) {
                return Err(format!("two limits are named {:?}", limit.name()));
            }
        }
        if self.limits.iter().filter(|limit| has_slots(limit)).count() > 1 {
            return Err("it has two in_flight limits, which would count the same calls".into());
        }
        if self.on_outage == (OnOutage::Local { instances: 0 }) {
            return Err("instances is 0, but must be at least 1".into());
        }
        self.ban.map_or(Ok(()), |ban| check_period("the ban", ban))?;
        Ok(specs)
    }

    fn prepare(
        self,
        name: Name,
        checked: Vec<(Name, Spec)>,
        share: Option<Policy>,
        split: Option<Split>,
    ) -> Policy {
        let facts = checked.iter().map(|limit| LimitFacts::of(name, limit)).collect();
        let specs = Vec::from_iter(checked.into_iter().map(|(_, spec)| spec));
        let slowest_fill =
            specs.iter().map(|spec| spec.shape.fill_time()).max().unwrap_or(0).min(HORIZON);
        let starts_low = specs.iter().any(|spec| spec.shape.starts_low);
        let costed = specs.iter().filter(|spec| !spec.counts_calls);
        // No name has a `#` that is not escaped.
        let suffix = is_of_slots(&specs, split.as_ref()).then_some("#slots");
        let escaped_name: String = utf8_percent_encode(&self.name, ESCAPED).chain(suffix).collect();
        Policy(Arc::new(Prepared {
            name_hash: foldhash::quality::FixedState::default().hash_one(&escaped_name),
            escaped_name,
            split,
            name,
            facts,
            limits: self.limits,
            ban: self.ban.map_or(0, micros),
            on_outage: self.on_outage,
            share,
            largest_cost: costed.map(|spec| spec.shape.capacity).min().unwrap_or(u64::MAX),
            linger: if specs.iter().any(Spec::remembers) { slowest_fill } else { 0 },
            grace: if starts_low { micros(HOUR) } else { 0 },
            specs: specs.into(),
            #[cfg(feature = "redis")]
            short_form: std::sync::OnceLock::new(),
            #[cfg(feature = "http")]
            headers: std::sync::OnceLock::new(),
        }))
    }
}

fn has_slots(limit: &Limit) -> bool {
    limit.slots().is_some()
}

fn is_of_slots(specs: &[Spec], split: Option<&Split>) -> bool {
    split.is_none() && specs[0].shape.kind == Kind::Slots
}

/// One instance's share of a limit, rounded down but never to nothing.
fn divided(spec: &Spec, instances: u64) -> Spec {
    let part = |whole: u64| (whole / instances).max(whole.min(1));
    let mut share = spec.clone();
    share.shape.capacity = part(spec.shape.capacity);
    share.initial = part(spec.initial);
    share.shape.starts_low = share.initial < share.shape.capacity;
    share.queue = part(spec.queue);
    // A longer period divides a steady rate exactly, however few its tokens.
    let longer = spec.shape.period.saturating_mul(instances);
    if matches!(spec.shape.kind, Kind::Greedy | Kind::Leaky) && longer <= micros(DAY * 366) {
        share.shape.period = longer;
    } else {
        share.shape.tokens = part(spec.shape.tokens);
    }
    share
}
