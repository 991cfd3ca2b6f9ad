//! Refuses a flood from the last-known state, so that it stays off the store.

use std::sync::atomic::Ordering::Relaxed;

use super::{LastKnown, Note};
use crate::clock::RoundTrip;
use crate::engine::{self, Operation, Outcome, Outcomes, PlainTake, Step};
use crate::store::memory::{Note as _, Stored};
use crate::time::Micros;

/// Refusals that are further apart than this are no flood.
const LULL: Micros = 1_000_000;

/// When refusals are a flood, and how long the store's word is then taken.
#[derive(Clone, Copy)]
pub(crate) struct FloodRule {
    refusals: u8,
    trust: Micros,
}

impl FloodRule {
    pub(crate) const USUAL: Self = Self { refusals: 4, trust: 100_000 };
    pub(crate) const FIRST_PASS: Self = Self { refusals: 1, trust: 1_000_000 };
}

/// A bucket's recent refusals. Its instants are on this process's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct Flood {
    refusals: u8,
    refused_at: Micros,
    /// The call that brought the known state.
    sent: Micros,
    /// The store decided that call up to this long before its answer came.
    latency: Micros,
    /// A call has gone to renew the state, and the others need not follow it.
    is_renewing: bool,
    /// The one cost whose wait is known exactly, if the state has only part of a long log.
    only_cost: Option<u64>,
}

impl Flood {
    pub(super) fn is_abridged(self) -> bool {
        self.only_cost.is_some()
    }

    pub(super) fn is_over(self) -> bool {
        self.refusals == 0
    }
}

/// The cost, if a refusal from memory is as good as the store's.
fn cost_of(operation: Operation) -> Option<u64> {
    match operation {
        Operation::Take { .. } | Operation::TakeUpTo { .. } | Operation::Queue { .. } => {
            operation.least_cost()
        }
        Operation::Turn { cost, turn } if turn.is_on_arrival() => Some(cost),
        _ => None,
    }
}

impl LastKnown {
    pub(super) fn follow_flood(
        &self,
        flood: Flood,
        step: &Step<'_>,
        outcome: &Outcome,
        is_abridged: bool,
        RoundTrip { sent, answered }: RoundTrip,
    ) -> Flood {
        let Flood { mut refusals, mut refused_at, .. } = flood;
        if sent.abs_diff(refused_at) > self.flood_rule.trust + LULL {
            refusals = 0;
        }
        if outcome.refusal.is_some() && cost_of(step.operation).is_some() {
            (refusals, refused_at) = (refusals.saturating_add(1), sent);
        }
        let ends = sent + 2 * self.flood_rule.trust;
        if refusals >= self.flood_rule.refusals && ends > self.floods_end.load(Relaxed) {
            self.floods_end.fetch_max(ends + LULL, Relaxed);
        }
        // A refusal brings the record that it waits for, and a pass only the oldest.
        let most_known = if outcome.refusal.is_some() { u64::MAX } else { 1 };
        let only_cost =
            is_abridged.then(|| step.operation.least_cost().unwrap_or(0).min(most_known));
        let latency = answered.saturating_sub(sent);
        Flood { refusals, refused_at, sent, latency, is_renewing: false, only_cost }
    }

    /// Refuses the call if one of its buckets is flooded, and is known to have no room for it.
    #[inline]
    pub(crate) fn refuse(&self, steps: &[Step<'_>], now: Micros) -> Option<Outcomes> {
        if now >= self.floods_end.load(Relaxed) {
            return None;
        }
        let (mut outcomes, mut is_refused) = (Outcomes::new(), false);
        for step in steps {
            let cost = cost_of(step.operation)?;
            let recall = |known: &mut Stored, note: &mut Note| {
                self.recall(known, note, step, cost, steps.len() == 1, now)
            };
            match self.buckets.in_place(step, recall) {
                None => outcomes.push(Outcome::blank(now)),
                Some(Recall::Ask) => return None,
                Some(Recall::Known { outcome, is_flood }) => {
                    is_refused |= is_flood;
                    outcomes.push(outcome);
                }
            }
        }
        is_refused.then_some(outcomes)
    }

    /// `None` if nothing of use is known.
    #[inline]
    fn recall(
        &self,
        known: &mut Stored,
        note: &mut Note,
        step: &Step<'_>,
        cost: u64,
        is_alone: bool,
        now: Micros,
    ) -> Option<Recall> {
        let time = note.time(now);
        let FloodRule { refusals, trust } = self.flood_rule;
        if note.fallback().is_some() || (is_alone && note.trouble.is_none()) {
            return None;
        }
        let flood = note.trouble.as_mut().map(|trouble| &mut trouble.flood);
        let is_current = |flood: &&mut Flood| {
            now.wrapping_sub(flood.sent) < 2 * trust
                && flood.only_cost.is_none_or(|only| only == cost)
        };
        let Some(flood) = flood.filter(is_current) else {
            // An older state is good for the figures of a bucket that another refuses for.
            let outcome = estimate(known, step, time);
            return outcome.refusal.is_none().then_some(Recall::Known { outcome, is_flood: false });
        };
        let age = now - flood.sent;
        // The latest that the store's clock can be, so that nothing is refused which it would admit.
        let outcome = estimate(known, step, time + flood.latency);
        let is_flood = outcome.refusal.is_some() && flood.refusals >= refusals;
        if outcome.wrote
            || (is_flood && age >= trust && !std::mem::replace(&mut flood.is_renewing, true))
        {
            return Some(Recall::Ask);
        }
        Some(Recall::Known { outcome, is_flood })
    }
}

/// Leaves the state as it is.
#[inline(always)]
fn estimate(known: &mut Stored, step: &Step<'_>, time: Micros) -> Outcome {
    // Only a lone usage is sure to be its policy's. A refusal can bring another version's entries.
    if let (Stored::Lone(policy, _), Operation::Take { cost }) = (&*known, step.operation)
        && policy.is(step.policy)
        && let Some(take) = PlainTake::of(step.policy, Operation::Estimate { cost }, time)
        && let Some(outcome) = known.take(take)
    {
        return outcome;
    }
    engine::estimate(&known.state(), step.policy, step.operation, time)
}

enum Recall {
    /// The call must go to the store, whatever its other buckets say.
    Ask,
    Known {
        outcome: Outcome,
        is_flood: bool,
    },
}
