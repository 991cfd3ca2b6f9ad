use futures_util::future::{join, join_all};
use smallvec::SmallVec;

use super::blocking::Blocking;
use super::leases::Slot;
use super::{Patience, Place, RateLimiter};
use crate::decision::Decision;
use crate::engine::{Operation, Outcome, Outcomes, Source, Step, all_pass};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;

/// A charge that can be corrected once the true cost is known. Dropping it keeps the charge.
///
/// A refund goes only to the store and the window that paid, never above a capacity, and only
/// within one fill time of the charge. So hoarding reservations and cancelling them together frees
/// at most what was reserved in the last fill time.
///
/// Under an [`in_flight`](crate::Limit::in_flight) limit it holds a slot, until it is settled,
/// cancelled or dropped.
///
/// A refused call gives a reservation too. It holds nothing, and settling it does nothing.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> dripgate::Result<()> {
/// use dripgate::{Policy, RateLimiter};
///
/// let limiter = RateLimiter::in_memory();
/// let tokens = Policy::new("model", ["100,000/day".parse()?])?;
///
/// let hold = limiter.bucket(&tokens, "alice").reserve(4000).await?;
/// if hold.allowed() {
///     let used = 1234; // known only now
///     hold.settle(used).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "a call that was refused must not go ahead"]
pub struct Reservation {
    pub(crate) limiter: RateLimiter,
    pub(crate) receipts: SmallVec<[Receipt; 1]>,
    pub(crate) allowed: bool,
    /// Set while the call waits for its turn. The receipts then hold a forecast, and no charge.
    pub(crate) place: Option<Place>,
}

/// One bucket's part in a reservation.
#[derive(Debug)]
pub(crate) struct Receipt {
    pub(crate) policy: Policy,
    pub(crate) key: Key,
    pub(crate) outcome: Outcome,
    /// Whether settling changes this bucket's cost.
    pub(crate) is_estimate: bool,
    slot: Option<Slot>,
}

impl Receipt {
    pub(crate) fn new(policy: &Policy, key: &Key, outcome: Outcome, is_estimate: bool) -> Self {
        Self { policy: policy.clone(), key: key.into(), outcome, is_estimate, slot: None }
    }

    fn step(&self, operation: Operation) -> Step<'_> {
        Step { policy: &self.policy, key: &self.key, operation }
    }

    fn correction(&self, actual: Option<u64>) -> Option<Operation> {
        let Some(actual) = actual else { return Some(self.outcome.cancellation()) };
        let Outcome { taken, at, .. } = self.outcome;
        match actual.checked_sub(taken) {
            _ if !self.is_estimate => None,
            Some(0) => None,
            Some(cost) => Some(Operation::Surcharge { cost }),
            None => Some(Operation::Refund { cost: taken - actual, at }),
        }
    }
}

impl Reservation {
    pub(crate) fn new(limiter: &RateLimiter, receipts: impl IntoIterator<Item = Receipt>) -> Self {
        let receipts: SmallVec<[_; 1]> = receipts.into_iter().collect();
        let allowed = all_pass(receipts.iter().map(|receipt| &receipt.outcome));
        Self { limiter: limiter.clone(), receipts, allowed, place: None }
    }

    /// Takes charge of the slots that the store has given the call.
    pub(super) fn holding_slots(mut self) -> Self {
        self.hold_slots();
        self
    }

    pub(super) fn hold_slots(&mut self) {
        for it in self.receipts.iter_mut().filter(|it| it.slot.is_none()) {
            it.slot = Slot::of(&self.limiter, &it.policy, &it.key, &it.outcome);
        }
    }

    #[cfg(any(feature = "reqwest", feature = "tower-client"))]
    pub(crate) fn has_slots(&self) -> bool {
        self.receipts.iter().any(|receipt| receipt.slot.is_some())
    }

    /// A step for each slot that the call was given, from the number of its holder.
    pub(super) fn on_slots(&self, operation: impl Fn(u64) -> Operation) -> Vec<Step<'_>> {
        let steps = self.receipts.iter().filter_map(|Receipt { policy, key, outcome, .. }| {
            let policy = &policy.split().filter(|_| outcome.holder > 0)?.slots;
            Some(Step { policy, key, operation: operation(outcome.holder) })
        });
        steps.collect()
    }

    /// Hands over its slots, so that they can outlast the correction.
    pub(crate) fn take_slots(&mut self) -> Vec<Slot> {
        self.receipts.iter_mut().filter_map(|receipt| receipt.slot.take()).collect()
    }

    pub(super) async fn release(&mut self) {
        join_all(self.take_slots().into_iter().map(Slot::release)).await;
    }

    /// Whether the call may go ahead.
    pub fn allowed(&self) -> bool {
        self.allowed
    }

    /// The decision over all of its buckets.
    pub fn decision(&self) -> Decision {
        Decision::combine(self.decisions(), self.limiter.clock())
    }

    /// Each bucket's own decision, in order. In a refused call, a bucket that had room says that it
    /// allows, and that it consumed nothing.
    pub fn decisions(&self) -> impl ExactSizeIterator<Item = Decision> {
        self.receipts.iter().map(|receipt| Decision::new(&receipt.policy, &receipt.outcome))
    }

    /// One reservation for each bucket, in order, to be settled apart.
    #[cfg(feature = "http")]
    pub(crate) fn split(self) -> impl ExactSizeIterator<Item = Self> {
        self.receipts.into_iter().map(move |receipt| Self {
            limiter: self.limiter.clone(),
            receipts: SmallVec::from_buf([receipt]),
            allowed: self.allowed,
            place: None,
        })
    }

    /// The same verbs without async.
    pub fn blocking(self) -> Blocking<Self> {
        Blocking(self)
    }

    /// Waits for the turn of a call that [`queue`](crate::Buckets::queue) has delayed, and returns
    /// only once it has paid, whatever holds it up. Dropping the future cancels the reservation.
    pub async fn wait_for_turn(&mut self) {
        // With `Patience::Never` a wait cannot fail.
        let _ = self.wait(Patience::Never).await;
    }

    pub(crate) async fn wait(&mut self, patience: Patience) -> Result<()> {
        let Some(place) = self.place.take() else { return Ok(()) };
        self.allowed = false;
        self.record_turn(place.wait(patience).await?);
        Ok(())
    }

    /// Replaces the forecast with the store's answer. A call that passed keeps its delay.
    fn record_turn(&mut self, outcomes: Outcomes) {
        self.allowed = all_pass(&outcomes);
        for (Receipt { outcome, .. }, answer) in self.receipts.iter_mut().zip(outcomes) {
            let Outcome { source, taken, holder, may_have_landed, at, .. } = answer;
            let keeps_forecast = self.allowed && source == outcome.source;
            *outcome = if keeps_forecast {
                Outcome { taken, holder, may_have_landed, at, ..*outcome }
            } else {
                answer
            };
        }
        self.hold_slots();
    }

    /// Corrects the charge to `actual`. A lower cost is refunded. A higher one is charged whatever
    /// the room: refills pay the debt off, and in a window it counts until it leaves the window.
    ///
    /// # Errors
    ///
    /// If the store fails. The correction is then applied once or not at all. Under
    /// [`OnOutage::Local`](crate::OnOutage::Local) a higher cost is charged locally instead.
    pub async fn settle(mut self, actual: u64) -> Result<()> {
        if self.place.is_some() {
            Box::pin(self.wait_for_turn()).await;
        }
        self.correct(Some(actual)).await
    }

    /// Takes the whole charge back, the call itself included where a limit counts calls.
    ///
    /// # Errors
    ///
    /// As [`settle`](Self::settle).
    pub async fn cancel(self) -> Result<()> {
        self.correct(None).await
    }

    /// Settles at `actual`, or with none cancels, and releases any slots.
    pub(crate) async fn correct(mut self, actual: Option<u64>) -> Result<()> {
        let slots = self.take_slots();
        let correction =
            self.limiter.correct(self.corrections(actual).collect::<SmallVec<[_; 2]>>());
        if slots.is_empty() {
            return correction.await;
        }
        Box::pin(join(correction, join_all(slots.into_iter().map(Slot::release)))).await.0
    }

    pub(super) fn corrections(
        &self,
        actual: Option<u64>,
    ) -> impl Iterator<Item = (Step<'_>, Source)> {
        let paid = self.receipts.iter().filter(|_| self.allowed && self.place.is_none());
        paid.filter_map(move |it| Some((it.step(it.correction(actual)?), it.outcome.source)))
    }
}
