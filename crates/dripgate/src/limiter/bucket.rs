use std::borrow::Cow;
use std::time::Duration;

use super::RateLimiter;
use super::blocking::Blocking;
use super::buckets::Buckets;
use super::in_flight::refuse_slots;
use super::inspection::Inspection;
use super::permit::Permit;
use super::reservation::{Receipt, Reservation};
use crate::decision::{Decision, LimitStatus};
use crate::engine::{Operation, Outcome, Step};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::limit::check_period;
use crate::policy::Policy;
use crate::time::micros;

/// A cheap handle on one policy and one key. The store holds the state.
///
/// | To | Call |
/// |---|---|
/// | Refuse what is over the limit | [`try_consume`](Self::try_consume) |
/// | Slow down to the limit | [`pay`](Self::pay), or [`consume`](Self::consume) to handle a refusal yourself |
/// | Slow down a stream, a reader or a writer | [`throttle`](Self::throttle), [`throttle_bytes`](Self::throttle_bytes) |
/// | Take a batch, as large as there is room for | [`consume_up_to`](Self::consume_up_to) |
/// | Pay for work whose cost is known afterwards | [`reserve`](Self::reserve) |
/// | Limit the calls in flight | [`try_acquire`](Self::try_acquire), [`acquire`](Self::acquire) |
/// | Look without taking | [`estimate`](Self::estimate), [`inspect`](Self::inspect) |
///
/// A refused call consumes nothing. A cost of 0 is allowed, and passes unless the bucket is in debt
/// or banned.
///
/// # Errors
///
/// A call fails if the store is [unavailable](Error::is_unavailable) or the bucket's value is
/// [unreadable](Error::is_unreadable). Calls that ask for a decision get one from the policy's
/// [`OnOutage`](crate::OnOutage) instead, if it has chosen so. The memory store never fails. Under an
/// [`in_flight`](crate::Limit::in_flight) limit the verbs that consume fail, since nothing would free
/// their slot.
#[derive(Clone, Debug)]
pub struct Bucket<'a> {
    pub(crate) limiter: Cow<'a, RateLimiter>,
    policy: Cow<'a, Policy>,
    key: Key,
}

impl<'a> Bucket<'a> {
    #[inline]
    pub(crate) fn new(limiter: &'a RateLimiter, policy: &'a Policy, key: Key) -> Self {
        Self { limiter: Cow::Borrowed(limiter), policy: Cow::Borrowed(policy), key }
    }

    /// A handle that borrows nothing, to keep in a struct or move to a task.
    pub fn into_owned(self) -> Bucket<'static> {
        let (limiter, policy) = (self.limiter.into_owned(), self.policy.into_owned());
        Bucket { limiter: Cow::Owned(limiter), policy: Cow::Owned(policy), key: self.key }
    }

    /// The same verbs without async. They work on any thread, with or without a runtime.
    #[inline]
    pub fn blocking(&self) -> Blocking<&Self> {
        Blocking(self)
    }

    /// Adds another bucket, for one decision over both.
    pub fn and(self, policy: &'a Policy, key: impl Into<Key>) -> Buckets<'a> {
        self.into_group().and(policy, key)
    }

    pub(super) fn into_group(self) -> Buckets<'a> {
        Buckets::new(self.limiter).with(self.policy, self.key)
    }

    #[inline]
    pub(crate) fn step(&self, operation: Operation) -> Step<'_> {
        Step { policy: &self.policy, key: &self.key, operation }
    }

    /// Takes `cost` tokens if every limit has them now.
    #[inline(always)]
    pub fn try_consume(&self, cost: u64) -> impl Future<Output = Result<Decision>> + Send {
        self.limiter.decide(self.step(Operation::Take { cost }))
    }

    /// Says what [`try_consume`](Self::try_consume) would, and changes nothing.
    pub async fn estimate(&self, cost: u64) -> Result<Decision> {
        self.limiter.decide(self.step(Operation::Estimate { cost })).await
    }

    /// Takes as many tokens as there are, up to `most`; [`Decision::consumed`] tells how many. It
    /// is refused if there are none.
    pub async fn consume_up_to(&self, most: u64) -> Result<Decision> {
        let most = most.min(crate::algorithm::MAX_SIZE);
        self.limiter.decide(self.step(Operation::TakeUpTo { most })).await
    }

    /// Waits until every limit has room for `cost`, and takes it then. It never starts a ban.
    ///
    /// Waiters are served in order within a process, and instances take turns. One that is dropped
    /// has taken nothing. It is refused at once if a leaky bucket's queue is full, or if its wait
    /// would be longer than `max_wait` by what this process knows, and otherwise when that is up.
    pub async fn consume(&self, cost: u64, max_wait: Duration) -> Result<Decision> {
        refuse_slots(&self.policy)?;
        Ok(Decision::new(&self.policy, &self.wait_and_pay(cost, max_wait).await?))
    }

    /// Waits as [`consume`](Self::consume) does, but returns only once it has paid. It gives the time
    /// that it waited.
    ///
    /// # Errors
    ///
    /// Also whenever `consume` would refuse. [`Error::decision`] then tells why.
    pub async fn pay(&self, cost: u64, max_wait: Duration) -> Result<Duration> {
        self.consume(cost, max_wait).await?.paid()
    }

    /// Takes a slot and `cost` tokens if every limit has them now. The permit holds the slot.
    pub async fn try_acquire(&self, cost: u64) -> Result<Permit> {
        self.reserve(cost).await.map(Permit)
    }

    /// Waits for a slot and `cost` tokens as [`consume`](Self::consume) does for tokens, and takes
    /// both at one instant.
    pub async fn acquire(&self, cost: u64, max_wait: Duration) -> Result<Permit> {
        Ok(Permit(self.reservation(self.wait_and_pay(cost, max_wait).await?)))
    }

    async fn wait_and_pay(&self, cost: u64, max_wait: Duration) -> Result<Outcome> {
        let max_wait = micros(max_wait);
        let steps = [self.step(Operation::Wait { cost, max_wait })];
        Ok(self.limiter.wait_and_pay(&steps, max_wait).await?[0])
    }

    /// Takes `estimate` tokens, to be corrected once the true cost is known.
    pub async fn reserve(&self, estimate: u64) -> Result<Reservation> {
        let step = self.step(Operation::Take { cost: estimate });
        Ok(self.reservation(self.limiter.run_one(step).await?))
    }

    fn reservation(&self, outcome: Outcome) -> Reservation {
        let receipt = Receipt::new(&self.policy, &self.key, outcome, true);
        Reservation::new(&self.limiter, [receipt]).holding_slots()
    }

    /// Gives every limit `tokens`, never above its capacity. A window gets back that much of its use.
    pub async fn add_tokens(&self, tokens: u64) -> Result<()> {
        self.limiter.run_one(self.step(Operation::Add { tokens })).await.map(drop)
    }

    /// Forgets the bucket, and lifts its ban. It frees the slots too, until their holders renew them.
    pub async fn reset(&self) -> Result<()> {
        self.limiter.run_one(self.step(Operation::Reset)).await.map(drop)
    }

    /// Refuses every call, on every instance, for `duration`, which is from 1 ms to 366 days. It
    /// never shortens a ban or an earlier hold-off.
    pub async fn hold_off(&self, duration: Duration) -> Result<()> {
        let duration = micros(duration);
        check_period("the hold-off", Duration::from_micros(duration)).map_err(Error::invalid)?;
        self.limiter.run_one(self.step(Operation::HoldOff { duration })).await.map(drop)
    }

    /// How each limit stands in the store, at one instant. It changes nothing, and no
    /// fallback answers for it.
    pub async fn inspect(&self) -> Result<Vec<LimitStatus>> {
        Inspection::of(&self.limiter, &self.policy, &self.key).await?.limits()
    }
}
