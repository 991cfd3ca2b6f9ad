//! Calls whose caller gives up sooner than the store's deadline.
//!
//! Such a call gets its outage answer in time, and goes on in the background. Only the store's own
//! deadline says that the store is down, and only the store's answer says what was charged.

use smallvec::SmallVec;
use tokio::time::Instant;

use super::remote::Remote;
use crate::clock::RoundTrip;
use crate::engine::{Operation, Outcomes, Source, Step, all_pass};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime::{self, Deadline};
use crate::store::Answer;

tokio::task_local! {
    static ANSWER_BY: Instant;
}

/// Runs `calls`, in which outage policies decide whatever the store has not answered by `instant`.
pub fn answer_by<F: Future>(instant: Instant, calls: F) -> impl Future<Output = F::Output> {
    ANSWER_BY.scope(instant, calls)
}

#[inline]
pub(super) fn callers_deadline() -> Option<Instant> {
    ANSWER_BY.try_with(|instant| *instant).ok()
}

/// Steps that can outlive their caller.
struct OwnedCall {
    remote: Remote,
    steps: SmallVec<[(Policy, Key, Operation); 1]>,
}

impl OwnedCall {
    fn steps(&self) -> SmallVec<[Step<'_>; 2]> {
        let steps = self.steps.iter();
        steps.map(|(policy, key, operation)| Step { policy, key, operation: *operation }).collect()
    }

    /// Charges each of the bucket's limits whatever the room, as after an outage.
    async fn pay(&self, step: &Step<'_>, cost: u64) {
        for (limit, spec) in (0..).zip(step.policy.specs()) {
            let operation = Operation::Repay { limit, amount: spec.amount(cost) };
            let payment = &[Step { operation, ..*step }];
            let answer = self.remote.ask_in_time(payment, &mut self.remote.deadline()).await;
            let _ = self.remote.conclude(payment, answer);
        }
    }

    /// Squares the store's late answer with the one that the caller was `given`.
    async fn reconcile(self, answer: Result<Option<(Answer, RoundTrip)>>, given: Option<Outcomes>) {
        let (remote, steps) = (&self.remote, self.steps());
        let was_refused = given.as_ref().is_some_and(|given| !all_pass(given));
        match answer {
            Ok(Some((answer, trip))) => {
                let outcomes = remote.remember(&steps, answer, trip);
                if was_refused && all_pass(&outcomes) {
                    let paid = steps.iter().zip(&outcomes).filter(|(it, _)| it.operation.charges());
                    let refunds: Vec<_> = paid
                        .map(|(step, it)| Step { operation: it.cancellation(), ..*step })
                        .collect();
                    if !refunds.is_empty() {
                        let answer = remote.ask_in_time(&refunds, &mut remote.deadline()).await;
                        let _ = remote.conclude(&refunds, answer);
                    }
                } else if let Some(given) = given.filter(|_| !was_refused && !all_pass(&outcomes)) {
                    // The store took nothing for a call that was admitted here.
                    for (step, given) in steps.iter().zip(&given) {
                        let is_owed = given.source == Source::Local && given.taken > 0;
                        if is_owed && step.operation.charges() && !step.policy.is_of_slots() {
                            self.pay(step, given.taken).await;
                        }
                    }
                }
            }
            Err(error) if !error.is_unapplied() => {}
            // It never reached the store, so what was admitted here is owed after all.
            _ if was_refused => {}
            _ => {
                for (index, step) in steps.iter().enumerate() {
                    let local =
                        given.as_ref().map(|it| it[index]).filter(|it| it.source == Source::Local);
                    let cost = match step.operation {
                        Operation::Surcharge { cost } => Some(cost),
                        operation => local.filter(|_| operation.charges()).map(|it| it.taken),
                    };
                    if let Some(cost) = cost {
                        remote.known.owe(step, cost, remote.clock.now());
                        remote.note_debt();
                    }
                }
            }
        }
    }
}

impl Remote {
    /// [`together`](Self::together), with an answer by `instant`.
    pub(super) async fn together_by(
        &self,
        instant: Instant,
        steps: &[Step<'_>],
        deadline: &mut Deadline,
    ) -> Result<Option<Outcomes>> {
        let owned = steps.iter().map(|it| (it.policy.clone(), it.key.clone(), it.operation));
        let (call, mut left) =
            (OwnedCall { remote: self.clone(), steps: owned.collect() }, *deadline);
        let mut asking = Box::pin(async move {
            let answer = call.remote.ask_in_time(&call.steps(), &mut left).await;
            (call, answer, left)
        });
        if let Ok((_, answer, left)) = tokio::time::timeout_at(instant, &mut asking).await {
            *deadline = left;
            return self.conclude(steps, answer);
        }
        let given =
            self.conclude(steps, Err(Error::unavailable("the caller's deadline has passed")));
        let outcomes = given.as_ref().ok().cloned().flatten();
        runtime::spawn(async move {
            let (call, answer, _) = asking.await;
            call.reconcile(answer, outcomes).await;
        });
        given
    }
}
