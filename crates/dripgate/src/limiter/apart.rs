//! All or nothing over buckets that the store cannot change in one step.
//!
//! A bucket pays after those that are less widely shared, so a caller who is over its own limit never
//! touches it. After a refusal, those that paid are refunded and the rest pay nothing.

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};

use super::remote::Remote;
use crate::engine::{Outcome, Outcomes, Source, Step};
use crate::error::Result;
use crate::runtime::{self, Deadline};

impl Remote {
    pub(super) async fn apart(
        &self,
        steps: &[Step<'_>],
        mut deadline: Deadline,
    ) -> Result<Outcomes> {
        let mut order: SmallVec<[_; 4]> = steps.iter().enumerate().collect();
        order.sort_by_key(round_of);
        let mut outcomes: Outcomes = smallvec![Outcome::blank(0); steps.len()];
        let (mut failure, mut paid) = (None, SmallVec::<[usize; 4]>::new());
        for round in order.chunk_by(|a, b| round_of(a) == round_of(b)) {
            let is_refused = has_refusal(&outcomes);
            let asks = round.iter().map(|&(index, step)| {
                let operation = if is_refused { step.operation.forgone() } else { step.operation };
                let mut deadline = deadline;
                async move {
                    let answer = self.together(&[Step { operation, ..*step }], &mut deadline).await;
                    (index, operation, answer, deadline)
                }
            });
            for (index, operation, answer, left) in join_all(asks).await {
                deadline = deadline.min(left);
                match answer {
                    Ok(answer) => {
                        outcomes[index] = answer.expect("one bucket is on one shard")[0];
                        paid.extend(
                            (operation.charges() && outcomes[index].refusal.is_none())
                                .then_some(index),
                        );
                    }
                    Err(error) => failure = Some(error),
                }
            }
            if failure.is_some() && !has_refusal(&outcomes) {
                break;
            }
        }
        let is_refused = has_refusal(&outcomes);
        if failure.is_some() || is_refused {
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
            let step = Step { policy: &policy, key: &key, operation };
            let _ = remote.together(&[step], &mut remote.deadline()).await;
        });
        deadline.wait_for(refund).await;
    }
}

fn has_refusal(outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|outcome| outcome.refusal.is_some())
}

/// Buckets of one breadth pay together. One with a ban pays alone, since a refund would not lift the ban
/// that calls refused elsewhere had started.
fn round_of(&(index, step): &(usize, &Step<'_>)) -> impl Ord + use<> {
    step.operation.charges().then(|| (breadth(step), step.policy.ban().map(|_| index)))
}

/// Ranks a bucket by how many callers are likely to share it: a global key by all of them, and
/// otherwise more, the more calls it holds.
fn breadth(step: &Step<'_>) -> (bool, Option<u64>) {
    let cost = step.operation.least_cost().unwrap_or(1).max(1);
    let calls = step.policy.specs().iter().map(|spec| spec.shape.capacity / spec.amount(cost));
    (step.key.is_global(), calls.min())
}
