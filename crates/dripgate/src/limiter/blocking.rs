use std::time::Duration;

use super::bucket::Bucket;
use super::buckets::Buckets;
use super::permit::Permit;
use super::reservation::Reservation;
use crate::decision::{Decision, LimitStatus};
use crate::engine::{Operation, Outcome};
use crate::error::Result;
use crate::runtime;

/// The verbs of a [`Bucket`], [`Buckets`], a [`Reservation`] or a [`Permit`], blocking the thread.
///
/// They need no runtime. Each is its async twin, run to its end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Blocking<T>(pub(crate) T);

macro_rules! blocking_verbs {
    ($Handle:ident { $($verb:ident($($argument:ident: $Type:ty),*) -> $Output:ty;)+ }) => {
        impl Blocking<&$Handle<'_>> {$(
            #[doc = concat!("[`", stringify!($Handle), "::", stringify!($verb), "`], blocking.")]
            #[inline]
            pub fn $verb(&self, $($argument: $Type),*) -> Result<$Output> {
                self.0.limiter.block_on(self.0.$verb($($argument),*))
            }
        )+}
    };
}

/// These need the library's timers even in memory.
macro_rules! waiting_verbs {
    ($($Handle:ident),+) => {$(
        impl Blocking<&$Handle<'_>> {
            #[doc = concat!("[`", stringify!($Handle), "::consume`], blocking.")]
            pub fn consume(&self, cost: u64, max_wait: Duration) -> Result<Decision> {
                runtime::block_on(self.0.consume(cost, max_wait))
            }

            #[doc = concat!("[`", stringify!($Handle), "::pay`], blocking.")]
            pub fn pay(&self, cost: u64, max_wait: Duration) -> Result<Duration> {
                runtime::block_on(self.0.pay(cost, max_wait))
            }

            #[doc = concat!("[`", stringify!($Handle), "::acquire`], blocking.")]
            pub fn acquire(&self, cost: u64, max_wait: Duration) -> Result<Permit> {
                runtime::block_on(self.0.acquire(cost, max_wait))
            }
        }
    )+};
}

waiting_verbs!(Bucket, Buckets);

impl Blocking<&Bucket<'_>> {
    /// [`Bucket::try_consume`], blocking.
    #[inline(always)]
    pub fn try_consume(&self, cost: u64) -> Result<Decision> {
        let step = self.0.step(Operation::Take { cost });
        // In memory, setting up a future would cost more than the decision.
        match self.0.limiter.run_at_once(step) {
            Some(outcome) => Ok(Decision::new(step.policy, &outcome)),
            None => Ok(Decision::new(step.policy, &self.take_remotely(cost)?)),
        }
    }

    #[inline(never)]
    fn take_remotely(&self, cost: u64) -> Result<Outcome> {
        self.0.limiter.block_on(self.0.limiter.run_final(self.0.step(Operation::Take { cost })))
    }
}

blocking_verbs!(Bucket {
    estimate(cost: u64) -> Decision;
    consume_up_to(most: u64) -> Decision;
    reserve(estimate: u64) -> Reservation;
    try_acquire(cost: u64) -> Permit;
    add_tokens(tokens: u64) -> ();
    reset() -> ();
    hold_off(duration: Duration) -> ();
    inspect() -> Vec<LimitStatus>;
});

blocking_verbs!(Buckets {
    try_consume(cost: u64) -> Decision;
    estimate(cost: u64) -> Decision;
    reserve(estimate: u64) -> Reservation;
    try_acquire(cost: u64) -> Permit;
    queue(cost: u64) -> Reservation;
});

impl Blocking<Reservation> {
    /// [`Reservation::wait_for_turn`], blocking. It gives the reservation back.
    pub fn wait_for_turn(mut self) -> Reservation {
        runtime::block_on(self.0.wait_for_turn());
        self.0
    }

    /// [`Reservation::settle`], blocking.
    pub fn settle(self, actual: u64) -> Result<()> {
        let paid = if self.0.place.is_some() { self.wait_for_turn() } else { self.0 };
        paid.limiter.clone().block_on(paid.settle(actual))
    }

    /// [`Reservation::cancel`], blocking.
    pub fn cancel(self) -> Result<()> {
        self.0.limiter.clone().block_on(self.0.cancel())
    }
}

impl Blocking<Permit> {
    /// [`Permit::release`], blocking.
    pub fn release(self) {
        self.0.0.limiter.clone().block_on(self.0.release());
    }

    /// [`Permit::settle`], blocking.
    pub fn settle(self, actual: u64) -> Result<()> {
        self.0.0.blocking().settle(actual)
    }
}
