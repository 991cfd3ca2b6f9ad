//! All or nothing over buckets that the store cannot change in one step.
//!
//! A bucket pays after those that are less widely shared, so a caller who is over its own limit never
//! touches it. After a refusal, those that paid are refunded and the rest pay nothing.

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};

use super::hurry::{LateParts, callers_hurry};
use super::remote::Remote;
use crate::engine::{Operation, Outcome, Outcomes, Source, Step, all_pass};
use crate::error::Result;
use crate::runtime::{self, Deadline};

impl Remote {
    pub(super) async fn apart(
        &self,
        steps: &[Step<'_>],
        mut deadline: Deadline,
        late: &LateParts,
    ) -> Result<Outcomes> {
        let mut order = units(steps);
        let round_of = |unit: &Unit<'_>| round_of(steps, unit);
        order.sort_by_key(round_of);
        let mut outcomes: Outcomes = smallvec![Outcome::blank(0); steps.len()];
        let (mut failure, mut paid) = (None, SmallVec::<[usize; 4]>::new());
        for round in order.chunk_by(|a, b| round_of(a) == round_of(b)) {
            let is_refused = !all_pass(&outcomes);
            let asks = round.iter().map(|&(first, unit)| {
                let mut unit = SmallVec::<[_; 2]>::from_slice(unit);
                if is_refused {
                    unit.iter_mut().for_each(|step| step.operation = step.operation.forgone());
                }
                let mut deadline = deadline;
                async move {
                    let answer = match self.together(&unit, &mut deadline, Some(late)).await {
                        Ok(None) if unit.len() > 1 => {
                            Box::pin(self.apart(&unit, deadline, late)).await
                        }
                        answer => answer.map(|it| it.expect("one bucket is on one shard")),
                    };
                    (first..first + unit.len(), unit[0].operation.charges(), answer, deadline)
                }
            });
            for (indices, charges, answer, left) in join_all(asks).await {
                deadline = deadline.min(left);
                match answer {
                    Ok(answer) => {
                        outcomes[indices.clone()].copy_from_slice(&answer);
                        paid.extend(indices.filter(|_| charges && all_pass(&answer)));
                    }
                    Err(error) => failure = Some(error),
                }
            }
            if failure.is_some() && all_pass(&outcomes) {
                break;
            }
        }
        let is_refused = !all_pass(&outcomes);
        if failure.is_some() || is_refused {
            late.turn_away();
            let charges =
                steps.iter().zip(&mut outcomes).enumerate().filter(|(at, _)| paid.contains(at));
            join_all(charges.map(|(_, (step, outcome))| self.undo(step, outcome, deadline))).await;
        }
        // One refusal is an answer, whatever became of the other buckets.
        failure.filter(|_| !is_refused).map_or(Ok(outcomes), Err)
    }

    async fn undo(&self, step: &Step<'_>, outcome: &mut Outcome, mut deadline: Deadline) {
        let operation = outcome.cancellation();
        outcome.uncharge(step.policy);
        match outcome.source {
            Source::Store => {}
            Source::Local => return drop(self.run_locally(&[Step { operation, ..*step }], false)),
            Source::Blanket => return,
        }
        // On a task of its own, the refund outlives a caller who is out of time.
        let (remote, policy, key) = (self.clone(), step.policy.clone(), step.key.clone());
        let refund = runtime::spawn(async move {
            remote.tell(&[Step { policy: &policy, key: &key, operation }]).await;
        });
        let refunded = deadline.wait_for(refund);
        match callers_hurry() {
            Some(hurry) => drop(tokio::time::timeout_at(hurry.until, refunded).await),
            None => drop(refunded.await),
        }
    }
}

/// Steps that pay in one call, after the position of the first.
type Unit<'a> = (usize, &'a [Step<'a>]);

/// A policy's slots pay with its rates, or calls that those refuse would fill the slots for a moment.
/// If the two are all that there is, the store has already declined to take them together.
fn units<'a>(steps: &'a [Step<'a>]) -> SmallVec<[Unit<'a>; 4]> {
    let are_halves = |rates: &Step<'_>, slots: &Step<'_>| {
        steps.len() > 2
            && (slots.policy.is_of_slots() && !rates.policy.is_of_slots())
            && (rates.policy.name(), rates.key) == (slots.policy.name(), slots.key)
    };
    let mut next = 0;
    let place = |unit: &'a [Step<'a>]| {
        next += unit.len();
        (next - unit.len(), unit)
    };
    steps.chunk_by(are_halves).map(place).collect()
}

/// Buckets of one breadth pay together. One with a ban pays alone, since a refund would not lift the ban
/// that calls refused elsewhere had started. A reset keeps its place, which a settlement relies on.
fn round_of(steps: &[Step<'_>], &(first, unit): &Unit<'_>) -> impl Ord + use<> {
    let (breadth, step) = (unit.iter().map(breadth).min(), &unit[0]);
    let is_reset = |step: &Step<'_>| step.operation == Operation::Reset;
    let resets_before = steps[..first].iter().filter(|it| is_reset(it)).count();
    let payment = step.operation.charges().then(|| (breadth, step.policy.ban().map(|_| first)));
    (resets_before, is_reset(step), payment)
}

/// Ranks a bucket by how many callers are likely to share it: a global key by all of them, and
/// otherwise more, the more calls it holds.
fn breadth(step: &Step<'_>) -> (bool, Option<u64>) {
    let cost = step.operation.least_cost().unwrap_or(1).max(1);
    let calls = step.policy.specs().iter().map(|spec| spec.shape.capacity / spec.amount(cost));
    (step.key.is_global(), calls.min())
}
