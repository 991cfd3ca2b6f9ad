//! How waiters on different instances take turns.
//!
//! Waiters queue in their own process, and are charged only as they go. The first of a queue leaves
//! a claim on its bucket, which takes no tokens but lets no other call pass unless that has waited
//! longer. So a waiter that vanishes costs nothing but the rest of its claim.
//!
//! Under `1/s`, with the next token due at 5.000 s, instance A has waited since 4.000 and B since
//! 4.200. A's claim stands until 5.050. At 5.000 B is refused, and A passes. A's next waiter then
//! ranks from 5.000, so B's claim replaces its claim, and B has the token at 6.000.

use crate::time::Micros;

/// A claim outlasts its turn by this much, for its waiter to wake up and reach the store.
pub(crate) const GRACE: Micros = 50_000;
/// A claim on a turn that is further off than this must be renewed.
pub(crate) const LEASE: Micros = 1_000_000;

/// When a queue began to wait for its next turn, in milliseconds on the store's clock.
pub(crate) type Rank = u64;

/// The rank of a call that passes no claim. If it leaves one, that ranks from the present.
pub(crate) const UNRANKED: Rank = 1 << 50;

pub(crate) fn rank_at(instant: Micros) -> Rank {
    instant / 1000
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    /// 0 if there is none.
    pub(crate) until: Micros,
    pub(crate) rank: Rank,
}

impl Claim {
    /// The claim of a waiter that was refused at `now`, and has room at `ready_at`.
    pub(super) fn new(rank: Rank, ready_at: Micros, now: Micros) -> Self {
        Self { until: ready_at.min(now + LEASE) + GRACE, rank: rank.min(rank_at(now)) }
    }

    /// The claim, unless it is over by `now`.
    #[inline]
    pub(super) fn as_of(self, now: Micros) -> Self {
        if self.until > now { self } else { Self::default() }
    }

    /// The claim, unless a waiter of this rank may pass it.
    #[inline]
    pub(super) fn against(self, rank: Rank) -> Self {
        if rank > self.rank { self } else { Self::default() }
    }
}
