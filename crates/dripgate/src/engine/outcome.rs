//! Works out the answer to a call from the state that the call leaves.

use std::cmp::Reverse;
use std::fmt;

use smallvec::SmallVec;

use super::limit_view::LimitView;
use super::operation::Operation;
use crate::policy::Policy;
use crate::time::Micros;

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// A limit lacks the tokens for now.
    Exhausted,
    /// Too many calls already wait in a leaky bucket.
    QueueFull,
    /// The bucket is under a ban or a hold-off.
    Banned,
    /// The cost is above a limit's capacity, so no wait can help.
    TooCostly,
    /// The store cannot answer, and the policy denies calls meanwhile.
    StoreUnavailable,
}

impl Refusal {
    /// Whether the call hit a limit, which starts a policy's ban.
    pub(crate) fn is_over_limit(self) -> bool {
        matches!(self, Self::Exhausted | Self::QueueFull)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exhausted => "the limit is used up",
            Self::QueueFull => "the queue is full",
            Self::Banned => "a ban or a hold-off is in force",
            Self::TooCostly => "the cost is above the capacity",
            Self::StoreUnavailable => "the store is unavailable",
        })
    }
}

/// Who answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Source {
    #[default]
    Store,
    /// This process's memory, during an outage.
    Local,
    /// The policy's blanket answer during an outage.
    Blanket,
}

/// One bucket's answer to one operation. Its instants are on the clock of whoever answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub(crate) refusal: Option<Refusal>,
    pub(crate) source: Source,
    /// Whether the bucket's state changed.
    pub(crate) wrote: bool,
    /// Whether the bucket existed before an operation that asks for no decision.
    pub(crate) existed: bool,
    /// A fallback answered, though the store may have applied the call too.
    pub(crate) may_have_landed: bool,
    /// The cost that was charged.
    pub(crate) taken: u64,
    /// The number under which the call holds a slot, or 0.
    pub(crate) holder: u64,
    pub(crate) now: Micros,
    /// The bucket's time, which is later than `now` after the clock has stepped back.
    pub(crate) at: Micros,
    /// When an allowed call may go ahead, or a refused one would pass.
    pub(crate) ready_at: Micros,
    /// The end of the claims that the call may not pass, or 0.
    pub(crate) claimed_until: Micros,
    pub(crate) remaining: u64,
    pub(crate) full_at: Micros,
    pub(crate) tightest: Option<Reading>,
}

pub(crate) type Outcomes = SmallVec<[Outcome; 1]>;

/// Whether no bucket has refused the call.
#[inline]
pub(crate) fn all_pass<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> bool {
    outcomes.into_iter().all(|outcome| outcome.refusal.is_none())
}

/// How one limit stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) index: u8,
    pub(crate) remaining: u64,
    pub(crate) refill_at: Micros,
    pub(crate) full_at: Micros,
}

/// What is to become of a call that asks for a decision.
#[derive(Clone, Copy)]
pub(super) enum Judgement {
    Pass { cost: u64, turn: Micros },
    Refuse(Refusal),
}

impl Outcome {
    /// An outcome that says nothing about the limits.
    #[inline]
    pub(crate) fn blank(now: Micros) -> Self {
        Self { now, at: now, ready_at: now, full_at: now, ..Self::default() }
    }

    /// How long until `instant`.
    #[inline]
    pub(crate) fn until(&self, instant: Micros) -> Micros {
        instant.saturating_sub(self.now)
    }

    /// The operation that takes this charge back.
    pub(crate) fn cancellation(&self) -> Operation {
        Operation::Cancel { cost: self.taken, at: self.at }
    }

    /// Amends the answer for a charge that is being taken back.
    pub(crate) fn uncharge(&mut self, policy: &Policy) {
        let taken = std::mem::take(&mut self.taken);
        self.ready_at = self.now;
        if let Some(reading) = &mut self.tightest {
            let spec = &policy.specs()[usize::from(reading.index)];
            reading.remaining = (reading.remaining + spec.amount(taken)).min(spec.shape.capacity);
            self.remaining = reading.remaining;
        }
    }

    /// Describes a bucket after a call. The tightest limit is the one that keeps a refused call
    /// waiting longest, or else the one with the least room.
    #[inline(always)]
    pub(super) fn of<'a>(
        limits: impl Iterator<Item = LimitView<'a>>,
        operation: Operation,
        judgement: Judgement,
        banned_until: Micros,
        now: Micros,
    ) -> Self {
        let mut outcome = Self { remaining: u64::MAX, ..Self::blank(now) };
        let mut tightest = None;
        for (index, limit) in limits.enumerate() {
            let (capacity, is_banned) = (limit.spec.shape.capacity, banned_until > limit.usage.at);
            // What is already so holds now, even if the bucket's time is ahead of the clock.
            let when = |instant: Micros| match instant.max(banned_until) {
                instant if instant <= limit.usage.at => now,
                instant => instant,
            };
            let room = if is_banned { 0 } else { limit.room().max(0) as u64 };
            let places = limit.places().filter(|_| operation.queues());
            let remaining =
                places.filter(|_| !is_banned).map_or(room, |places| places.min(capacity));
            let amount = limit.spec.amount(operation.least_cost().unwrap_or(0));
            let blocks_until = match (judgement, places) {
                (Judgement::Pass { .. }, _) => now,
                _ if amount > capacity => Micros::MAX,
                (_, Some(0)) => when(limit.place_at()),
                (_, Some(_)) => when(0),
                (_, None) => when(limit.ready_at(amount)),
            };
            let full_at = when(limit.ready_at(capacity));
            outcome.at = limit.usage.at;
            outcome.ready_at = outcome.ready_at.max(blocks_until);
            outcome.remaining = outcome.remaining.min(remaining);
            outcome.full_at = outcome.full_at.max(full_at);

            // A ban holds every limit up alike, so the one that earned it breaks the tie.
            let is_exhausted = is_banned && limit.room() < amount as i64;
            let rank = (blocks_until, Reverse(remaining), is_exhausted, full_at);
            if tightest.is_none_or(|tightest| rank > tightest) {
                tightest = Some(rank);
                let refill_at =
                    if room + 1 >= capacity { full_at } else { when(limit.ready_at(room + 1)) };
                outcome.tightest =
                    Some(Reading { index: index as u8, remaining, refill_at, full_at });
            }
        }
        match judgement {
            Judgement::Pass { cost, turn } => {
                outcome.taken = cost;
                outcome.ready_at = if turn > outcome.at { turn } else { now };
            }
            Judgement::Refuse(refusal) => outcome.refusal = Some(refusal),
        }
        outcome
    }
}
