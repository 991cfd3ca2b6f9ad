//! Works out the answer to a call from the state that the call leaves.

use smallvec::SmallVec;

use super::operation::Operation;
use crate::algorithm::{Log, Spec, Usage};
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

/// Who answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Store,
    /// This process's memory, during an outage.
    Local,
    /// The policy's blanket answer during an outage.
    Blanket,
}

/// One bucket's answer to one operation. Its instants are on the clock of whoever answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub(crate) refusal: Option<Refusal>,
    pub(crate) source: Source,
    /// Whether the bucket's state changed.
    pub(crate) wrote: bool,
    /// The cost that was charged. For a reset, 1 if it lifted a ban.
    pub(crate) taken: u64,
    pub(crate) now: Micros,
    /// The bucket's time, which is later than `now` after the clock has stepped back.
    pub(crate) at: Micros,
    /// When an allowed call may go ahead, or a refused one would pass.
    pub(crate) ready_at: Micros,
    pub(crate) remaining: u64,
    pub(crate) full_at: Micros,
    pub(crate) tightest: Option<Reading>,
}

pub(crate) type Outcomes = SmallVec<[Outcome; 1]>;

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
pub(super) enum Verdict {
    Pass { cost: u64, turn: Micros },
    Refuse(Refusal),
}

impl Outcome {
    /// An outcome that says nothing about the limits.
    #[inline]
    pub(crate) fn blank(now: Micros) -> Self {
        Self {
            refusal: None,
            source: Source::Store,
            wrote: false,
            taken: 0,
            now,
            at: now,
            ready_at: now,
            remaining: 0,
            full_at: now,
            tightest: None,
        }
    }

    /// How long until `instant`.
    #[inline]
    pub(crate) fn until(&self, instant: Micros) -> Micros {
        instant.saturating_sub(self.now)
    }

    /// The operation that takes this charge back.
    pub(crate) fn cancellation(&self) -> Operation {
        Operation::Cancel { cost: self.taken, at: self.at, turn: self.turn() }
    }

    /// The instant as of which an allowed call was charged.
    pub(crate) fn turn(&self) -> Micros {
        self.ready_at.max(self.at)
    }

    /// Amends the answer for a charge that is being taken back.
    pub(crate) fn uncharge(&mut self) {
        let taken = std::mem::take(&mut self.taken);
        self.ready_at = self.now;
        self.remaining += taken;
        self.tightest.iter_mut().for_each(|reading| reading.remaining += taken);
    }

    /// Describes a bucket after a call. The tightest limit is the one that keeps a refused call
    /// waiting longest, or else the one with the least room.
    #[inline(always)]
    pub(super) fn of<'a>(
        limits: impl Iterator<Item = (&'a Spec, Usage, &'a Log)>,
        operation: Operation,
        verdict: Verdict,
        banned_until: Micros,
        now: Micros,
    ) -> Self {
        let mut outcome = Self { remaining: u64::MAX, ..Self::blank(now) };
        let mut tightest = None;
        for (index, (spec, usage, log)) in limits.enumerate() {
            let limit = Standing { spec, usage, log, banned_until, now };
            let room = spec.room(usage).max(0) as u64;
            let remaining = match (operation, spec.places(usage)) {
                _ if banned_until > usage.at => 0,
                (Operation::Queue { .. }, Some(places)) => places.min(spec.shape.capacity),
                _ => room,
            };
            let amount = spec.amount(operation.least_cost().unwrap_or(0));
            let blocks_until = match verdict {
                Verdict::Pass { .. } => now,
                Verdict::Refuse(_) if amount > spec.shape.capacity => Micros::MAX,
                Verdict::Refuse(_) => limit.ready_at(amount),
            };
            let full_at = limit.ready_at(spec.shape.capacity);
            outcome.at = usage.at;
            outcome.ready_at = outcome.ready_at.max(blocks_until);
            outcome.remaining = outcome.remaining.min(remaining);
            outcome.full_at = outcome.full_at.max(full_at);

            let rank = (blocks_until, u64::MAX - remaining.min(room), full_at);
            if tightest.is_none_or(|tightest| rank > tightest) {
                tightest = Some(rank);
                let next = if banned_until > usage.at { 1 } else { room + 1 };
                let refill_at =
                    if next >= spec.shape.capacity { full_at } else { limit.ready_at(next) };
                outcome.tightest =
                    Some(Reading { index: index as u8, remaining, refill_at, full_at });
            }
        }
        match verdict {
            Verdict::Pass { cost, turn } => {
                outcome.taken = cost;
                outcome.ready_at = if turn > outcome.at { turn } else { now };
            }
            Verdict::Refuse(refusal) => outcome.refusal = Some(refusal),
        }
        outcome
    }
}

/// One limit after a call.
struct Standing<'a> {
    spec: &'a Spec,
    usage: Usage,
    log: &'a Log,
    banned_until: Micros,
    now: Micros,
}

impl Standing<'_> {
    #[inline(always)]
    fn ready_at(&self, amount: u64) -> Micros {
        let instant = self.spec.ready_at(self.usage, self.log, amount).max(self.banned_until);
        // What is already so holds now, even if the bucket's time is ahead of the clock.
        if instant <= self.usage.at { self.now } else { instant }
    }
}
