use std::fmt;
use std::time::{Duration, SystemTime};

use crate::clock::Clock;
use crate::engine::{Outcome, Refusal, Source};
use crate::error::Error;
use crate::interned::Interned;
use crate::policy::{LimitFacts, Policy};
use crate::time::{Micros, system_time};

/// The answer to a call. Its waits count from [`decided_at`](Self::decided_at).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a call that was refused must not go ahead"]
pub struct Decision {
    refusal: Option<Refusal>,
    degraded: bool,
    consumed: u64,
    remaining: u64,
    decided_at: Micros,
    wait: Micros,
    full_after: Micros,
    tightest: Option<LimitStatus>,
}

/// How one limit of a bucket stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitStatus {
    pub(crate) facts: Interned<LimitFacts>,
    remaining: u64,
    refill_after: Micros,
    full_after: Micros,
}

impl Decision {
    #[inline(always)]
    pub(crate) fn new(policy: &Policy, outcome: &Outcome) -> Self {
        let enforced = if outcome.source == Source::Local { policy.local_share() } else { policy };
        let enforced = enforced.prepared();
        Self {
            refusal: outcome.refusal,
            degraded: outcome.source != Source::Store,
            consumed: outcome.taken,
            remaining: outcome.remaining,
            decided_at: outcome.now,
            wait: outcome.until(outcome.ready_at),
            full_after: outcome.until(outcome.full_at),
            tightest: outcome.tightest.map(
                #[inline(always)]
                |reading| LimitStatus {
                    facts: enforced.facts[usize::from(reading.index)].clone(),
                    remaining: reading.remaining,
                    refill_after: outcome.until(reading.refill_at),
                    full_after: outcome.until(reading.full_at),
                },
            ),
        }
    }

    /// The decision over several buckets: that of the most restrictive, with the totals of all.
    pub(crate) fn combine(decisions: impl IntoIterator<Item = Self>, clock: &Clock) -> Self {
        let mut decisions = decisions.into_iter();
        let Some(mut combined) = decisions.next() else {
            return Self {
                refusal: None,
                degraded: false,
                consumed: 0,
                remaining: 0,
                decided_at: clock.now(),
                wait: 0,
                full_after: 0,
                tightest: None,
            };
        };
        decisions.for_each(|other| combined.add(&other));
        combined
    }

    /// In place, since a decision is large.
    fn add(&mut self, other: &Self) {
        let known = [&*self, other].into_iter().filter(|decision| decision.tightest.is_some());
        let remaining = known.map(|decision| decision.remaining).min().unwrap_or(0);
        let (wait, consumed) = (self.wait.max(other.wait), self.consumed.max(other.consumed));
        let degraded = self.degraded || other.degraded;
        let full_after = self.full_after.max(other.full_after);
        if other.strictness() > self.strictness() {
            self.clone_from(other);
        }
        (self.remaining, self.degraded, self.full_after) = (remaining, degraded, full_after);
        (self.wait, self.consumed) = if self.allowed() { (wait, consumed) } else { (self.wait, 0) };
    }

    fn strictness(&self) -> impl Ord + use<> {
        let wait = self.refusal.map(|_| self.wait);
        (wait, self.tightest.as_ref().map(|limit| std::cmp::Reverse(limit.remaining)))
    }

    /// How long an allowed call waited, and a refusal as an error.
    pub(crate) fn paid(self) -> Result<Duration, Error> {
        self.require().map(|decision| decision.delay())
    }

    /// The decision if it allows the call, and otherwise an error that [holds it](Error::decision).
    /// In a handler, `?` turns that into the standard 429.
    pub fn require(self) -> Result<Self, Error> {
        if self.allowed() { Ok(self) } else { Err(Error::refused(self)) }
    }

    /// Whether the call may go ahead.
    #[inline]
    pub fn allowed(&self) -> bool {
        self.refusal.is_none()
    }

    /// Why the call was refused, if it was.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        self.refusal
    }

    /// The tokens that the call took: none if it was refused, or only an estimate.
    #[inline]
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The fewest whole tokens over the limits, after the call. It is 0 if nothing is known, which
    /// [`tightest`](Self::tightest) tells.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The shortest wait after which the cost fits: zero if the call was allowed, and `None` if the
    /// cost is above a capacity and can never pass.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        match self.refusal {
            None => Some(Duration::ZERO),
            Some(Refusal::TooCostly) => None,
            Some(_) => Some(Duration::from_micros(self.wait)),
        }
    }

    /// How long an allowed call waited for its turn, or after [`queue`](crate::Buckets::queue) the
    /// least that it will. Zero if it did not have to wait.
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_micros(if self.allowed() { self.wait } else { 0 })
    }

    /// The wait until the tightest limit next gains a token. Zero if it is full.
    pub fn refill_after(&self) -> Duration {
        self.tightest.as_ref().map_or(Duration::ZERO, LimitStatus::refill_after)
    }

    /// The wait until every limit is full again.
    pub fn full_after(&self) -> Duration {
        Duration::from_micros(self.full_after)
    }

    /// When the call was decided, on the store's clock.
    pub fn decided_at(&self) -> SystemTime {
        system_time(self.decided_at)
    }

    /// The limit that keeps a refused call waiting longest, or else the one with the least left.
    /// `None` if the call was allowed or denied blindly during an outage.
    #[inline]
    pub fn tightest(&self) -> Option<&LimitStatus> {
        self.tightest.as_ref()
    }

    /// Whether a fallback decided, because the store could not.
    #[inline]
    pub fn degraded(&self) -> bool {
        self.degraded
    }
}

/// As `allowed, 9 left under "minute" of "api"`, or `refused under "minute" of "api": the limit is
/// used up; retry in 1.5s`.
impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.allowed() { "allowed" } else { "refused" })?;
        if let Some(LimitStatus { facts, remaining, .. }) = &self.tightest {
            let LimitFacts { policy, name, .. } = &**facts;
            if self.allowed() {
                write!(f, ", {remaining} left")?;
            }
            write!(f, " under {name:?} of {policy:?}")?;
        }
        if let Some(refusal) = self.refusal {
            write!(f, ": {refusal}")?;
            if let Some(wait) = self.retry_after() {
                write!(f, "; retry in {wait:?}")?;
            }
        }
        f.write_str(if self.degraded { " (decided without the store)" } else { "" })
    }
}

impl Error {
    /// The decision that refused a call which had to [pay](crate::Bucket::pay).
    pub fn decision(&self) -> Option<&Decision> {
        self.refused_by()
    }

    /// Why such a call was refused. `None` for every other error.
    pub fn refusal(&self) -> Option<Refusal> {
        self.decision()?.refusal()
    }
}

impl LimitStatus {
    /// The name of the limit's policy.
    pub fn policy(&self) -> &str {
        &self.facts.policy
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.facts.name
    }

    /// The most tokens that the limit holds.
    pub fn capacity(&self) -> u64 {
        self.facts.capacity
    }

    /// The whole tokens that it holds now. A leaky bucket holds none while a call would have to
    /// wait; to a call that joins its queue it reports the places left.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The wait until it next gains a token. Zero if it is full.
    pub fn refill_after(&self) -> Duration {
        Duration::from_micros(self.refill_after)
    }

    /// The wait until it is full.
    pub fn full_after(&self) -> Duration {
        Duration::from_micros(self.full_after)
    }
}
