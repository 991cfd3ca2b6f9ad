//! How many bytes to pay for at once.
//!
//! While there is room, all that is wanted: that takes the fewest calls. Once it runs out, what
//! arrives in 50 ms under the limit that ran out. At 1,000 bytes a second, waiting for 64 KiB would
//! leave a client a minute of silence.

use crate::decision::{Decision, LimitStatus};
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
        // A piece must fit during an outage too.
        let policies = buckets.policies_without_own_cost();
        let largest = policies
            .fold(LARGEST, |it, policy| it.min(policy.local_share().prepared().largest_cost));
        Self { largest, awaited: 1, next: largest }
    }

    pub(super) fn cost(&self, wanted: u64) -> u64 {
        wanted.min(self.next)
    }

    /// Sizes the next piece by the answer to one of `cost`.
    pub(super) fn note(&mut self, buckets: &Buckets<'_>, cost: u64, decision: &Decision) {
        let Some(limit) = decision.tightest().filter(|limit| counts_bytes(buckets, limit)) else {
            // A smaller piece would only take more calls.
            self.next = self.largest;
            self.awaited = if decision.allowed() { 1 } else { self.largest };
            return;
        };
        // A bucket that has to fill up first spills whatever arrives while its waiter wakes.
        let arriving = limit.facts.tokens * PAUSE / limit.facts.period;
        self.awaited = arriving.min(limit.capacity() / 2).clamp(1, self.largest);
        let room = limit.remaining();
        self.next = if room == 0 || (!decision.allowed() && room >= cost) {
            self.awaited
        } else if micros(limit.refill_after()) > PAUSE {
            // The rest of a window would go unused.
            room.min(self.largest)
        } else {
            room.clamp(self.awaited, self.largest)
        };
    }
}

fn counts_bytes(buckets: &Buckets<'_>, limit: &LimitStatus) -> bool {
    let policies = buckets.policies_without_own_cost().filter(|it| it.name() == limit.policy());
    let mut limits = policies.flat_map(|policy| policy.limits().iter().zip(policy.specs()));
    limits.any(|(it, spec)| it.name() == limit.name() && !spec.counts_calls)
}
