use smallvec::SmallVec;

use crate::blocking::Blocking;
use crate::decision::Decision;
use crate::engine::{Operation, Outcome, Source, Step};
use crate::error::Result;
use crate::key::Key;
use crate::limiter::RateLimiter;
use crate::policy::Policy;
use crate::time::Micros;

/// A charge that can be corrected once the true cost is known. Dropping it keeps the charge.
///
/// A refund goes only to the store and the window that paid, never above a capacity, and only
/// within one fill time of the charge. So hoarding reservations and cancelling them together frees
/// at most what was reserved in the last fill time. A limit refunds nothing while a waiter has a
/// later turn booked in it.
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
    /// When a booked turn comes, on this process's clock.
    turn: Option<Micros>,
}

/// One bucket's part in a reservation.
#[derive(Debug)]
pub(crate) struct Receipt {
    pub(crate) policy: Policy,
    pub(crate) key: Key,
    pub(crate) outcome: Outcome,
    /// Whether settling changes this bucket's cost.
    pub(crate) is_estimate: bool,
}

impl Receipt {
    pub(crate) fn new(step: Step<'_>, outcome: Outcome, is_estimate: bool) -> Self {
        Self { policy: step.policy.clone(), key: step.key.into(), outcome, is_estimate }
    }

    fn step(&self, operation: Operation) -> Step<'_> {
        Step { policy: &self.policy, key: &self.key, operation }
    }

    fn settlement(&self, actual: u64) -> Option<Operation> {
        let Outcome { taken, at, .. } = self.outcome;
        match actual.checked_sub(taken) {
            _ if !self.is_estimate => None,
            Some(0) => None,
            Some(cost) => Some(Operation::Surcharge { cost }),
            None => Some(Operation::Refund { cost: taken - actual, at, turn: self.outcome.turn() }),
        }
    }
}

impl Reservation {
    pub(crate) fn new(limiter: &RateLimiter, receipts: impl IntoIterator<Item = Receipt>) -> Self {
        let receipts: SmallVec<[_; 1]> = receipts.into_iter().collect();
        let outcomes = || receipts.iter().map(|receipt| &receipt.outcome);
        let allowed = outcomes().all(|outcome| outcome.refusal.is_none());
        let wait = outcomes().map(|outcome| outcome.until(outcome.ready_at)).max();
        let turn =
            wait.filter(|&wait| allowed && wait > 0).map(|wait| limiter.clock().now() + wait);
        Self { limiter: limiter.clone(), receipts, allowed, turn }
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

    /// One reservation for each bucket, in order, to be settled apart, whatever its cost was.
    #[cfg(feature = "http")]
    pub(crate) fn split(self) -> impl ExactSizeIterator<Item = Self> {
        self.receipts.into_iter().map(move |receipt| Self {
            limiter: self.limiter.clone(),
            receipts: SmallVec::from_buf([Receipt { is_estimate: true, ..receipt }]),
            allowed: self.allowed,
            turn: self.turn,
        })
    }

    /// The same verbs without async.
    pub fn blocking(self) -> Blocking<Self> {
        Blocking(self)
    }

    /// Sleeps until the turn that [`queue`](crate::Buckets::queue) booked, if any. Dropping the
    /// future before then cancels the reservation.
    pub async fn wait_for_turn(&mut self) {
        let Some(turn) = self.turn else { return };
        let waiter = Waiter(self);
        waiter.0.limiter.clock().sleep_until(turn).await;
        waiter.0.turn = None;
    }

    /// Corrects the charge to `actual`. A lower cost is refunded. A higher one is charged whatever
    /// the room: refills pay the debt off, and in a window it counts until it leaves the window.
    ///
    /// # Errors
    ///
    /// If the store fails. The correction is then applied once or not at all.
    pub async fn settle(self, actual: u64) -> Result<()> {
        self.correct(|receipt| receipt.settlement(actual)).await
    }

    /// Takes the whole charge back, the call itself included where a limit counts calls.
    ///
    /// # Errors
    ///
    /// As [`settle`](Self::settle).
    pub async fn cancel(self) -> Result<()> {
        self.correct(|receipt| Some(receipt.outcome.cancellation())).await
    }

    async fn correct(&self, correction: impl Fn(&Receipt) -> Option<Operation>) -> Result<()> {
        let mut steps = SmallVec::<[_; 2]>::new();
        for receipt in self.receipts.iter().filter(|_| self.allowed) {
            match (correction(receipt), receipt.outcome.source) {
                (Some(operation), Source::Store) => steps.push(receipt.step(operation)),
                (Some(operation), Source::Local) => {
                    self.limiter.run_locally(receipt.step(operation));
                }
                _ => {}
            }
        }
        self.limiter.run(&steps).await.map(drop)
    }

    /// Moves the charges out, leaving a reservation that holds nothing.
    fn take(&mut self) -> Self {
        let receipts = std::mem::take(&mut self.receipts);
        let allowed = std::mem::take(&mut self.allowed);
        Self { limiter: self.limiter.clone(), receipts, allowed, turn: None }
    }
}

/// Cancels a reservation that is abandoned before its turn.
struct Waiter<'a>(&'a mut Reservation);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.0.turn.take().is_some() {
            let abandoned = self.0.take();
            // If the store fails now, the charge stays, which never admits too much.
            self.0.limiter.detach(async move { abandoned.cancel().await.unwrap_or_default() });
        }
    }
}
