//! Calls under a policy with an `in_flight` limit.
//!
//! Its slots are a bucket of their own beside that of its rates, on the same shard. Each step becomes
//! one for each of the two, in the same atomic call, and their outcomes become one again.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::RateLimiter;
use super::leases::Slot;
use crate::engine::{
    Demand, Operation, Outcome, Outcomes, Reading, Refusal, Step, all_pass, new_holder,
};
use crate::error::{Error, Result};
use crate::policy::{Policy, Split};
use crate::time::Micros;

/// What a refused caller is told to wait. A slot may be free at any moment, or not for hours.
const RETRY_AFTER: Micros = 1_000_000;

/// For the verbs that give the caller nothing to release a slot with.
pub(crate) fn refuse_slots(policy: &Policy) -> Result<()> {
    match policy.split() {
        None => Ok(()),
        Some(_) => Err(Error::invalid(format!(
            "{:?} has an in_flight limit, which needs to know when a call ends: \
             reserve, or acquire a permit, in place of consume",
            policy.name()
        ))),
    }
}

/// The step for the bucket of the rates, and that for the bucket of the slots.
fn halves(step: Step<'_>, holder: u64) -> [Option<Step<'_>>; 2] {
    use Operation::{Claim, Estimate, Forgo, HoldOff, Inspect, Queue, Reset, Take, Turn, Wait};
    let Some(Split { rates, slots, .. }) = step.policy.split() else { return [Some(step), None] };
    let on_slots = match step.operation {
        Take { .. } | Queue { .. } => Some(Take { cost: holder }),
        Turn { turn, .. } => Some(Turn { cost: holder, turn }),
        Estimate { .. } | Wait { .. } | Forgo { .. } => Some(step.operation),
        Claim { .. } | HoldOff { .. } | Inspect | Reset => Some(step.operation),
        _ => None,
    };
    [
        rates.as_ref().map(|policy| Step { policy, ..step }),
        on_slots.map(|operation| Step { policy: slots, key: step.key, operation }),
    ]
}

/// A step's outcome, from those of its halves.
fn merge(step: &Step<'_>, [rates, slots]: [Option<Outcome>; 2], now: Micros) -> Outcome {
    let (Some(split), Some(mut slots)) = (step.policy.split(), slots) else {
        return rates.unwrap_or(Outcome::blank(now));
    };
    let is_waiter = matches!(step.operation, Operation::Turn { .. } | Operation::Wait { .. });
    if slots.refusal == Some(Refusal::Exhausted) && !is_waiter {
        // The refusal may have started a ban.
        slots.ready_at = slots.ready_at.max(slots.now + RETRY_AFTER);
    }
    let holder = if step.operation.charges() { slots.taken } else { 0 };
    let rates = rates.unwrap_or_else(|| Outcome {
        source: slots.source,
        taken: step.operation.least_cost().filter(|_| holder > 0).unwrap_or(0),
        remaining: u64::MAX,
        ..Outcome::blank(slots.now)
    });
    // During an outage each bucket is on a clock of its own.
    let moved = |instant: Micros| match slots.until(instant) {
        0 => 0,
        wait => rates.now.saturating_add(wait),
    };
    let strictness = |it: &Outcome| {
        (it.refusal.map(|_| it.until(it.ready_at)), it.tightest.map(|it| Reverse(it.remaining)))
    };
    let (refusal, tightest) = if strictness(&slots) > strictness(&rates) {
        let placed = |it: Reading| Reading {
            index: split.position,
            refill_at: moved(it.refill_at),
            full_at: moved(it.full_at),
            ..it
        };
        (slots.refusal, slots.tightest.map(placed))
    } else {
        let placed =
            |it: Reading| Reading { index: it.index + u8::from(it.index >= split.position), ..it };
        (rates.refusal, rates.tightest.map(placed))
    };
    Outcome {
        refusal,
        tightest,
        holder,
        may_have_landed: slots.may_have_landed,
        existed: rates.existed || slots.existed,
        ready_at: rates.ready_at.max(moved(slots.ready_at)),
        claimed_until: rates.claimed_until.max(moved(slots.claimed_until)),
        remaining: rates.remaining.min(slots.remaining),
        ..rates
    }
}

/// What `judge` makes of a step, if it can judge only one bucket at a time.
pub(super) fn judge_halves(step: Step<'_>, judge: impl Fn(&Step<'_>) -> Outcome) -> Outcome {
    merge(&step, halves(step, 0).map(|half| half.as_ref().map(&judge)), 0)
}

impl RateLimiter {
    /// [`run`](Self::run), for steps of which some have slots. Whoever gets an outcome with a holder
    /// must make a [`Slot`] of it.
    pub(super) async fn run_with_slots(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        let holder = new_holder();
        let pairs: SmallVec<[_; 2]> = steps.iter().map(|step| halves(*step, holder)).collect();
        let all: SmallVec<[_; 4]> = pairs.iter().flatten().flatten().copied().collect();
        let takes = pairs.iter().filter_map(|[_, slots]| slots.filter(|it| it.operation.charges()));
        for step in takes.clone() {
            self.await_release(step.key).await;
        }
        let mut doubt = Doubt { limiter: self, holder, steps: takes.collect() };
        let result = self.run_whole(&all).await;
        let is_certain = match &result {
            Ok(outcomes) if all_pass(outcomes) => true,
            Ok(outcomes) => outcomes.iter().all(|it| !it.may_have_landed),
            Err(error) => error.is_unapplied() || !error.is_unavailable(),
        };
        if is_certain {
            doubt.steps.clear();
        }
        let (mut outcomes, now) = (result?.into_iter(), self.clock().now());
        let merged = steps.iter().zip(&pairs).map(|(step, pair)| {
            merge(step, pair.map(|half| half.and_then(|_| outcomes.next())), now)
        });
        Ok(merged.collect())
    }

    /// [`forecast`](Self::forecast), for a step with slots. Waiters say nothing of when one is free.
    pub(super) fn forecast_with_slots(&self, step: Step<'_>, ahead: Demand) -> Outcome {
        judge_halves(step, |half| {
            self.forecast(half, if half.policy.is_of_slots() { Demand::default() } else { ahead })
        })
    }
}

/// Slots that a call may have taken without learning of it, since its caller left or the store stalled.
struct Doubt<'a> {
    limiter: &'a RateLimiter,
    holder: u64,
    steps: SmallVec<[Step<'a>; 1]>,
}

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        for step in &self.steps {
            Slot::disown(self.limiter, step.policy, step.key, self.holder);
        }
    }
}
