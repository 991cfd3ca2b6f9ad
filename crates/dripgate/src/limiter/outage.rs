//! Decides the calls that the store has failed to.

use smallvec::SmallVec;

use super::remote::Remote;
use crate::engine::{Operation, Outcome, Outcomes, Refusal, Source, Step, all_pass};
use crate::error::Error;
use crate::policy::OnOutage;
use crate::time::{Micros, SECOND, micros};

impl Remote {
    /// Applies the steps to this instance's share of their buckets.
    pub(super) fn run_locally(&self, steps: &[Step<'_>], may_have_landed: bool) -> Outcomes {
        let mut outcomes = self.known.apply(steps, may_have_landed, self.clock.now());
        self.note_debt();
        for (step, outcome) in steps.iter().zip(&mut outcomes) {
            // A cost that is too much only for this instance's share can pass after the outage.
            let fits_whole =
                step.operation.least_cost() <= Some(step.policy.prepared().largest_cost);
            if outcome.refusal == Some(Refusal::TooCostly) && fits_whole {
                *outcome = blanket(Some(Refusal::StoreUnavailable), outcome.now);
            }
        }
        outcomes
    }

    /// The fallback's answer, or `None` if the caller is to get the error.
    pub(super) fn fall_back(&self, steps: &[Step<'_>], error: &Error) -> Option<Outcomes> {
        if !steps.is_empty() && steps.iter().all(holds_locally) {
            // The caller gets the error, but the change holds here while the outage lasts.
            self.run_locally(steps, false);
        }
        // A ticket's settlement resets a mark in the same call, and its retry makes the charge.
        if steps.iter().all(|step| step.operation != Operation::Reset) {
            let used: SmallVec<[_; 2]> = steps.iter().copied().filter(is_local_usage).collect();
            if !used.is_empty() {
                let outcomes = self.run_locally(&used, !error.is_unapplied());
                return (used.len() == steps.len()).then_some(outcomes);
            }
        }
        let blanket_for = |step: &Step<'_>| {
            let cost = step.operation.least_cost()?;
            let refusal = match step.policy.on_outage() {
                OnOutage::Error => return None,
                _ if cost > step.policy.prepared().largest_cost => Some(Refusal::TooCostly),
                OnOutage::Deny => Some(Refusal::StoreUnavailable),
                OnOutage::Allow | OnOutage::Local { .. } => None,
            };
            Some(blanket(refusal, self.clock.now()))
        };
        let mut outcomes: Outcomes = steps.iter().map(blanket_for).collect::<Option<_>>()?;
        if all_pass(&outcomes) {
            let local: SmallVec<[_; 4]> = steps.iter().copied().filter(is_local).collect();
            let places = steps.iter().zip(&mut outcomes).filter(|(step, _)| is_local(step));
            if !local.is_empty() {
                let decided = self.run_locally(&local, !error.is_unapplied());
                places.zip(decided).for_each(|((_, place), new)| *place = new);
            }
        }
        if all_pass(&outcomes) {
            let let_through = steps.iter().zip(&mut outcomes).filter(|(step, _)| !is_local(step));
            let_through.for_each(|(step, outcome)| outcome.taken = cost_let_through(step));
        }
        outcomes.iter_mut().for_each(|outcome| outcome.may_have_landed = !error.is_unapplied());
        Some(outcomes)
    }
}

/// Whether a change that asks for no decision is made to the fallback too.
fn holds_locally(step: &Step<'_>) -> bool {
    use Operation::{Add, Cancel, Claim, HoldOff, Renew, Reset};
    is_local(step)
        && match step.operation {
            Add { .. } | HoldOff { .. } | Reset | Claim { .. } | Renew { .. } => true,
            Cancel { .. } => step.policy.is_of_slots(),
            _ => false,
        }
}

/// Whether it charges for what is already used, and the fallback takes that in the store's place.
fn is_local_usage(step: &Step<'_>) -> bool {
    is_local(step) && matches!(step.operation, Operation::Surcharge { .. })
}

fn is_local(step: &Step<'_>) -> bool {
    step.policy.falls_back_locally()
}

fn blanket(refusal: Option<Refusal>, now: Micros) -> Outcome {
    let ready_at = match refusal {
        None => now,
        Some(Refusal::TooCostly) => u64::MAX,
        Some(_) => now + micros(SECOND),
    };
    Outcome { refusal, source: Source::Blanket, ready_at, ..Outcome::blank(now) }
}

fn cost_let_through(step: &Step<'_>) -> u64 {
    match step.operation {
        operation if !operation.charges() => 0,
        Operation::TakeUpTo { most } => most.min(step.policy.prepared().largest_cost),
        operation => operation.least_cost().unwrap_or(0),
    }
}
