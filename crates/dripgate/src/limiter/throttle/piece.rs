//! How many bytes to pay for at once.
//!
//! While there is room, all that is wanted: that takes the fewest calls. Once it runs out, what
//! arrives in 50 ms. At 1,000 bytes a second, waiting for 64 KiB would leave a client a minute of
//! silence.

use crate::algorithm::Spec;
use crate::decision::Decision;
use crate::limiter::Buckets;
use crate::time::{Micros, micros};

const LARGEST: u64 = 64 << 10;
const PAUSE: Micros = 50_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pieces {
    pub(super) largest: u64,
    /// The most that is waited for.
    pub(super) awaited: u64,
    /// The most to ask for next.
    next: u64,
}

impl Pieces {
    pub(super) fn of(buckets: &Buckets<'_>) -> Self {
        let (mut largest, mut awaited) = (LARGEST, LARGEST);
        for policy in buckets.policies_without_own_cost() {
            // A piece must fit during an outage too.
            largest = largest.min(policy.local_share().prepared().largest_cost);
            for Spec { shape, .. } in policy.specs().iter().filter(|spec| !spec.counts_calls) {
                // A bucket that has to fill up first spills whatever arrives while its waiter wakes.
                awaited = awaited.min(shape.tokens * PAUSE / shape.period).min(shape.capacity / 2);
            }
        }
        Self { largest, awaited: awaited.clamp(1, largest), next: largest }
    }

    pub(super) fn cost(&self, wanted: u64) -> u64 {
        wanted.min(self.next)
    }

    /// Sizes the next piece by the answer to one of `cost`.
    pub(super) fn note(&mut self, cost: u64, decision: &Decision) {
        let room = decision.remaining();
        self.next = if decision.allowed() && decision.tightest().is_none() {
            self.largest
        } else if room == 0 || (!decision.allowed() && room >= cost) {
            self.awaited
        } else if micros(decision.refill_after()) > PAUSE {
            // The rest of a window would go unused.
            room.min(self.largest)
        } else {
            room.clamp(self.awaited, self.largest)
        };
    }
}
