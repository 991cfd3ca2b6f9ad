//! What the store last said of each bucket. Floods are refused from it, and outages continue it.

mod flood;
mod outage;

use std::sync::atomic::AtomicU64;

use self::flood::Flood;
pub(super) use self::flood::FloodRule;
use self::outage::Fallback;
pub(super) use self::outage::{Debt, Paid};
use crate::clock::{Clock, RoundTrip};
use crate::engine::{self, Demand, Operation, Outcome, Source, Step};
use crate::store::Snapshot;
use crate::store::memory::{self, Held, Shards, Stored};
use crate::time::{HORIZON, Micros};

/// An answer that is older than the known state by more than this comes from a store whose clock has
/// stepped back, and was not merely overtaken.
const LONGEST_OVERTAKING: Micros = 1_000_000;

pub(super) struct LastKnown {
    buckets: Shards<Note>,
    flood_rule: FloodRule,
    /// No bucket is flooded from this instant on, so that calls need not look.
    floods_end: AtomicU64,
}

#[derive(Default)]
struct Note {
    /// How far the store's clock is ahead of this process's, at least.
    skew: i64,
    /// Few buckets have any.
    trouble: Option<Box<Trouble>>,
}

#[derive(Default)]
struct Trouble {
    flood: Flood,
    fallback: Option<Box<Fallback>>,
}

type Bucket<'a> = Held<'a, Note>;

impl memory::Note for Note {
    fn time(&self, now: Micros) -> Micros {
        now.saturating_add_signed(self.skew)
    }
}

impl Note {
    fn fallback(&self) -> Option<&Fallback> {
        self.trouble.as_ref()?.fallback.as_deref()
    }

    fn fallback_mut(&mut self) -> Option<&mut Fallback> {
        self.trouble.as_mut()?.fallback.as_deref_mut()
    }
}

impl LastKnown {
    pub(super) fn new(max_buckets: usize, flood_rule: FloodRule, clock: &Clock) -> Self {
        let buckets = Shards::new(max_buckets);
        buckets.follow(clock);
        Self { buckets, flood_rule, floods_end: 0.into() }
    }

    pub(super) fn evictions(&self) -> u64 {
        self.buckets.evictions()
    }

    /// Takes up the store's word on a bucket. `was_refused` is about the whole call.
    #[inline]
    pub(super) fn remember(
        &self,
        step: &Step<'_>,
        outcome: &Outcome,
        snapshot: &mut Snapshot,
        was_refused: bool,
        trip: RoundTrip,
    ) {
        let is_wanted = was_refused || step.policy.falls_back_locally();
        if !is_wanted && self.buckets.len() == 0 {
            return;
        }
        let skew = outcome.now as i64 - trip.answered as i64;
        // Nearly always a later state replaces one that has had no trouble.
        let replace = |known: &mut Stored, note: &mut Note| {
            (note.trouble.is_none() && known.time(outcome.now) == outcome.now).then(|| {
                std::mem::swap(known, &mut snapshot.bucket);
                note.skew = skew;
            })
        };
        if !was_refused && outcome.taken > 0 && self.buckets.in_place(step, replace).is_some() {
            return;
        }
        self.buckets.with(step, trip.answered, |bucket| {
            let lead = bucket.state.time(outcome.now) - outcome.now;
            // What was admitted here goes on counting until the store has been charged for it.
            let is_behind = match bucket.note.fallback() {
                Some(_) => outage::is_in_debt(bucket, trip.answered),
                // Overtaken by a later answer, as opposed to timed by a clock that has stepped back.
                None if (1..=trip.answered.saturating_sub(trip.sent)).contains(&lead) => true,
                None => (1..LONGEST_OVERTAKING).contains(&lead) && !step.operation.frees(),
            };
            if is_behind || (bucket.is_new && !is_wanted) {
                return;
            }
            (bucket.state, bucket.writer) = (snapshot.bucket.take_state(), Some(step.policy));
            bucket.note.skew = skew;
            if was_refused || bucket.note.trouble.is_some() {
                let flood = bucket.note.trouble.take().map(|it| it.flood).unwrap_or_default();
                let flood = self.follow_flood(flood, step, outcome, snapshot.is_abridged, trip);
                let is_over = !was_refused && flood.is_over();
                bucket.note.trouble = (!is_over).then(|| Trouble { flood, fallback: None }.into());
            }
        });
    }

    /// What would become of a call that goes after the waiters `ahead`.
    pub(super) fn forecast(&self, step: &Step<'_>, ahead: Demand, now: Micros) -> Outcome {
        self.buckets.with(step, now, |bucket| {
            let (policy, source) = match bucket.note.fallback() {
                Some(_) => (step.policy.local_share(), Source::Local),
                None => (step.policy, Source::Store),
            };
            let now = memory::Note::time(&bucket.note, now);
            let is_abridged = bucket.note.trouble.as_ref().is_some_and(|it| it.flood.is_abridged());
            let operation = match step.operation {
                // Part of a log overstates the wait behind others, so only the deadline refuses.
                Operation::Wait { cost, max_wait: 1.. } if is_abridged && ahead.calls > 0 => {
                    Operation::Wait { cost, max_wait: HORIZON }
                }
                operation => operation,
            };
            Outcome { source, ..engine::forecast(&bucket.state, policy, operation, ahead, now) }
        })
    }
}
