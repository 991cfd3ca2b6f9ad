use std::borrow::Cow;
use std::time::Duration;

use smallvec::SmallVec;

use super::RateLimiter;
use super::blocking::Blocking;
use super::in_flight::refuse_slots;
use super::permit::Permit;
use super::reservation::{Receipt, Reservation};
use super::waiting::Depth;
use crate::decision::Decision;
use crate::engine::{Operation, Outcomes, Step};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::time::{Micros, micros};

pub(super) const MAX_BUCKETS: usize = 256;

/// Several buckets that pass or fail together.
///
/// The call is one atomic step in memory, on a single Redis primary and within a Cluster's slot.
/// Across slots the buckets pay in turn, the most widely shared last, and are refunded if one refuses.
///
/// ```
/// use dripgate::{Policy, RateLimiter};
///
/// let limiter = RateLimiter::in_memory();
/// let per_user = Policy::new("user", ["5/min".parse()?])?;
/// let per_tenant = Policy::new("tenant", ["1000/min".parse()?])?;
///
/// let buckets = limiter.bucket(&per_user, "alice").and(&per_tenant, "acme").costing(40);
/// assert!(buckets.blocking().try_consume(1)?.allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
///
/// # Errors
///
/// Calls fail as those of a [`Bucket`](crate::Bucket) do, and if the group names one bucket twice
/// or has more than 256.
#[derive(Clone, Debug)]
#[must_use]
pub struct Buckets<'a> {
    pub(crate) limiter: Cow<'a, RateLimiter>,
    members: SmallVec<[Member<'a>; 2]>,
}

#[derive(Clone, Debug)]
struct Member<'a> {
    policy: Cow<'a, Policy>,
    key: Key,
    own_cost: Option<u64>,
    /// Whether settling changes its cost.
    is_estimate: bool,
}

impl<'a> Buckets<'a> {
    pub(super) fn new(limiter: Cow<'a, RateLimiter>) -> Self {
        Self { limiter, members: SmallVec::new() }
    }

    pub(super) fn with(mut self, policy: Cow<'a, Policy>, key: Key) -> Self {
        self.members.push(Member { policy, key, own_cost: None, is_estimate: true });
        self
    }

    /// Adds a bucket.
    pub fn and(self, policy: &'a Policy, key: impl Into<Key>) -> Self {
        self.with(Cow::Borrowed(policy), key.into())
    }

    /// Gives the bucket that was added last a cost of its own, in place of the call's. Settling a
    /// reservation leaves that cost as it is.
    pub fn costing(self, cost: u64) -> Self {
        self.at_cost(cost, false)
    }

    pub(crate) fn at_cost(mut self, cost: u64, is_estimate: bool) -> Self {
        if let Some(last) = self.members.last_mut() {
            (last.own_cost, last.is_estimate) = (Some(cost), is_estimate);
        }
        self
    }

    /// A group that borrows nothing, to keep in a struct or move to a task.
    pub fn into_owned(self) -> Buckets<'static> {
        let owned = |Member { policy, key, own_cost, is_estimate }: Member<'_>| Member {
            policy: Cow::Owned(policy.into_owned()),
            key,
            own_cost,
            is_estimate,
        };
        let members = self.members.into_iter().map(owned).collect();
        Buckets { limiter: Cow::Owned(self.limiter.into_owned()), members }
    }

    /// The same verbs without async.
    pub fn blocking(&self) -> Blocking<&Self> {
        Blocking(self)
    }

    /// Takes the cost from every bucket if each has it now, and otherwise from none.
    pub async fn try_consume(&self, cost: u64) -> Result<Decision> {
        self.refuse_slots()?;
        self.decide(cost, |_, cost| Operation::Take { cost }).await
    }

    /// Says what [`try_consume`](Self::try_consume) would, and changes nothing.
    pub async fn estimate(&self, cost: u64) -> Result<Decision> {
        self.decide(cost, |_, cost| Operation::Estimate { cost }).await
    }

    /// Waits as [`Bucket::consume`](crate::Bucket::consume) does, and charges every bucket at one
    /// instant, at which each has room.
    pub async fn consume(&self, cost: u64, max_wait: Duration) -> Result<Decision> {
        self.refuse_slots()?;
        Ok(self.acquire(cost, max_wait).await?.decision())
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

    /// Takes the cost and any slots if every bucket has them now. The permit holds the slots.
    pub async fn try_acquire(&self, cost: u64) -> Result<Permit> {
        self.reserve(cost).await.map(Permit)
    }

    /// Waits for the cost and any slots, and takes them all at one instant.
    pub async fn acquire(&self, cost: u64, max_wait: Duration) -> Result<Permit> {
        let max_wait = micros(max_wait);
        let steps = self.waiting_steps(cost, max_wait)?;
        Ok(Permit(self.reservation(self.limiter.wait_and_pay(&steps, max_wait).await?)))
    }

    /// Takes `estimate` from every bucket or none, to be corrected once the true cost is known.
    pub async fn reserve(&self, estimate: u64) -> Result<Reservation> {
        self.hold(estimate, |_, cost| Operation::Take { cost }).await
    }

    /// As [`reserve`](Self::reserve), but a leaky bucket gives the call a place in its queue rather
    /// than refusing. Follow it with [`Reservation::wait_for_turn`], which charges a call that has to
    /// wait, at an instant at which every bucket has room.
    pub async fn queue(&self, cost: u64) -> Result<Reservation> {
        let steps = self.steps(cost, Operation::queue_or_take)?;
        let (outcomes, place) = self.limiter.join(&steps, Depth::OfItsLimit).await?;
        Ok(Reservation { place, ..self.reservation(outcomes) })
    }

    async fn decide(&self, cost: u64, operation: ToOperation) -> Result<Decision> {
        let steps = self.steps(cost, operation)?;
        let outcomes = self.limiter.run(&steps).await?;
        let each = steps.iter().zip(&outcomes).map(|(step, o)| Decision::new(step.policy, o));
        Ok(Decision::combine(each, self.limiter.clock()))
    }

    pub(crate) async fn hold(&self, cost: u64, operation: ToOperation) -> Result<Reservation> {
        let steps = self.steps(cost, operation)?;
        Ok(self.reservation(self.limiter.run(&steps).await?))
    }

    pub(super) fn reservation(&self, outcomes: Outcomes) -> Reservation {
        let answered = self.members.iter().zip(outcomes);
        let receipts = answered
            .map(|(it, outcome)| Receipt::new(&it.policy, &it.key, outcome, it.is_estimate));
        Reservation::new(&self.limiter, receipts).holding_slots()
    }

    pub(super) fn policies_without_own_cost(&self) -> impl Iterator<Item = &Policy> {
        self.members.iter().filter(|it| it.own_cost.is_none()).map(|it| &*it.policy)
    }

    pub(super) fn refuse_slots(&self) -> Result<()> {
        self.members.iter().try_for_each(|member| refuse_slots(&member.policy))
    }

    pub(super) fn waiting_steps(&self, cost: u64, max_wait: Micros) -> Result<Steps<'_>> {
        self.steps(cost, |_, cost| Operation::Wait { cost, max_wait })
    }

    fn steps(&self, cost: u64, operation: impl Fn(&Policy, u64) -> Operation) -> Result<Steps<'_>> {
        let steps = self.members.iter().map(|Member { policy, key, own_cost, .. }| Step {
            policy,
            key,
            operation: operation(policy, own_cost.unwrap_or(cost)),
        });
        let steps: Steps<'_> = steps.collect();
        check_group(&steps)?;
        Ok(steps)
    }
}

/// Refuses a call with too many buckets, or with one bucket twice.
pub(crate) fn check_group(steps: &[Step<'_>]) -> Result<()> {
    let count = steps.len();
    if count > MAX_BUCKETS {
        return Err(Error::invalid(format!(
            "one call names {count} buckets, but the most is {MAX_BUCKETS}"
        )));
    }
    for (index, &Step { policy, key, .. }) in steps.iter().enumerate() {
        if steps[..index].iter().any(|it| it.policy.shares_buckets_with(policy) && it.key == key) {
            return Err(Error::invalid(format!(
                "one call names the bucket of policy {:?} and key {key} twice; \
                 name it once, with the sum of the costs",
                policy.name()
            )));
        }
    }
    Ok(())
}

type Steps<'a> = SmallVec<[Step<'a>; 2]>;
type ToOperation = fn(&Policy, u64) -> Operation;
