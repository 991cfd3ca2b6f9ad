//! Calls whose caller gives up sooner than the store's deadline.
//!
//! Such a call gets its outage answer in time, and goes on in the background. Only the store's own
//! deadline says that the store is down, and only the store's answer says what was charged.

use std::future::poll_fn;
use std::task::Poll;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::remote::{Attempt, Remote};
use crate::engine::{Operation, Outcomes, Source, Step, all_pass};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime::{self, Deadline};

tokio::task_local! {
    static HURRY: Hurry;
}

/// What a caller who cannot wait long asks for.
#[derive(Clone, Copy)]
pub(super) struct Hurry {
    pub(super) until: Instant,
    /// Its costs may be used already, so the store is owed them under any outage policy.
    is_usage: bool,
}

/// Runs `calls`, in which outage policies decide whatever the store has not answered by `instant`.
pub fn answer_by<F: Future>(instant: Instant, calls: F) -> impl Future<Output = F::Output> {
    HURRY.scope(Hurry { until: instant, is_usage: false }, calls)
}

/// As [`answer_by`], for calls that may report usage. What `allow` lets through is charged even if
/// the store then has no room for it.
pub fn report_usage_by<F: Future>(instant: Instant, calls: F) -> impl Future<Output = F::Output> {
    HURRY.scope(Hurry { until: instant, is_usage: true }, calls)
}

#[inline]
pub(super) fn callers_hurry() -> Option<Hurry> {
    HURRY.try_with(|hurry| *hurry).ok()
}

/// The late parts of a call whose buckets are asked apart. Each waits to hear whether the whole call
/// was turned away, and dropping this says that it was not.
#[derive(Default)]
pub(super) struct LateParts(Mutex<Vec<oneshot::Sender<()>>>);

impl LateParts {
    fn add(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.0.lock().push(sender);
        receiver
    }

    /// Has each give back whatever the store takes for it.
    pub(super) fn turn_away(&self) {
        for part in self.0.lock().drain(..) {
            let _ = part.send(());
        }
    }
}

/// What the caller of a late call was told.
struct Told {
    /// `None` for an error.
    outcomes: Option<Outcomes>,
    /// Another part of its call was refused, or failed.
    is_turned_away: bool,
    is_usage: bool,
}

/// Steps that can outlive their caller.
struct OwnedCall {
    remote: Remote,
    steps: SmallVec<[(Policy, Key, Operation); 2]>,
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
            self.remote.tell(&[Step { operation, ..*step }]).await;
        }
    }

    /// Squares the store's late answer with what the caller was told.
    async fn reconcile(self, answer: Attempt, told: Told) {
        let (remote, steps, given) = (&self.remote, self.steps(), told.outcomes);
        let was_refused = given.as_ref().is_some_and(|given| !all_pass(given));
        match answer {
            Ok(Some((answer, trip))) => {
                let outcomes = remote.remember(&steps, answer, trip);
                let was_refused = was_refused || told.is_turned_away;
                if was_refused && all_pass(&outcomes) {
                    let paid = steps.iter().zip(&outcomes).filter(|(it, _)| it.operation.charges());
                    let refunds: Vec<_> = paid
                        .map(|(step, it)| Step { operation: it.cancellation(), ..*step })
                        .collect();
                    if !refunds.is_empty() {
                        remote.tell(&refunds).await;
                    }
                } else if let Some(given) = given.filter(|_| !was_refused && !all_pass(&outcomes)) {
                    // The store took nothing for a call that was admitted here.
                    for (step, given) in steps.iter().zip(&given) {
                        let is_counted = given.source == Source::Local || told.is_usage;
                        let is_owed = is_counted && given.taken > 0;
                        if is_owed && step.operation.charges() && !step.policy.is_of_slots() {
                            self.pay(step, given.taken).await;
                        }
                    }
                }
            }
            Err(error) if !error.is_unapplied() => {}
            // It never reached the store, so what was admitted here is owed after all. For a part that
            // was turned away, this cancels out the refund that it got here.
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
    /// [`together`](Self::together), for a caller in a hurry.
    pub(super) async fn together_by(
        &self,
        hurry: Hurry,
        steps: &[Step<'_>],
        deadline: &mut Deadline,
        whole: Option<&LateParts>,
    ) -> Result<Option<Outcomes>> {
        // Boxed, since it is moved in and out of the future.
        let mut call = Box::new(OwnedCall { remote: self.clone(), steps: SmallVec::new() });
        steps
            .iter()
            .for_each(|it| call.steps.push((it.policy.clone(), it.key.clone(), it.operation)));
        let mut left = deadline.waking_at(hurry.until);
        let mut asking = runtime::boxed(|| async move {
            let answer = call.remote.ask_in_time(&call.steps(), &mut left).await;
            (call, answer, left)
        });
        let in_time = poll_fn(|context| match asking.as_mut().poll(context) {
            Poll::Pending if Instant::now() >= hurry.until => Poll::Ready(None),
            polled => polled.map(Some),
        });
        if let Some((_, answer, left)) = in_time.await {
            *deadline = left;
            return self.conclude(steps, answer);
        }
        let given =
            self.conclude(steps, Err(Error::unavailable("the caller's deadline has passed")));
        let (outcomes, verdict) =
            (given.as_ref().ok().cloned().flatten(), whole.map(LateParts::add));
        runtime::spawn(async move {
            let (call, answer, _) = asking.await;
            let is_turned_away = match verdict {
                Some(verdict) => verdict.await.is_ok(),
                None => false,
            };
            call.reconcile(answer, Told { outcomes, is_turned_away, is_usage: hurry.is_usage })
                .await;
        });
        given
    }
}
