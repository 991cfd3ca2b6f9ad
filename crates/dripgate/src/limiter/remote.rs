//! Calls to a store that can be slow, down or sharded.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use smallvec::smallvec;
use tokio::time::Instant;

use super::first_pass::FirstPass;
use super::outage::{Health, Outage};
use crate::clock::Clock;
use crate::engine::{Outcome, Outcomes, Source, Step};
use crate::error::{Error, Result};
use crate::runtime;
use crate::store::{Call, Reply, Store};
use crate::time::DAY;

/// [`Store`] as a trait object, so that the limiter has no type parameter.
trait AnyStore: Send + Sync {
    fn apply<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Result<Reply>>;
    fn check_shards(&self) -> Result<()>;
}

impl<S: Store> AnyStore for S {
    fn apply<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Result<Reply>> {
        Box::pin(Store::apply(self, call))
    }

    fn check_shards(&self) -> Result<()> {
        Store::check_shards(self)
    }
}

#[derive(Clone)]
pub(super) struct Remote {
    store: Arc<dyn AnyStore>,
    patience: Duration,
    outage: Arc<Outage>,
    first_pass: Option<Arc<FirstPass>>,
}

impl Remote {
    pub(super) fn new(store: impl Store) -> Self {
        let patience = store.deadline().min(DAY);
        Self { store: Arc::new(store), patience, outage: Arc::default(), first_pass: None }
    }

    pub(super) fn with_first_pass(self) -> Self {
        Self { first_pass: Some(Arc::default()), ..self }
    }

    pub(super) fn health(&self) -> Health {
        self.outage.health()
    }

    pub(super) fn check_shards(&self) -> Result<()> {
        self.store.check_shards().inspect_err(|error| self.outage.note_failure(error))
    }

    pub(super) fn run_locally(&self, steps: &[Step<'_>], clock: &Clock) -> Outcomes {
        self.outage.run_locally(steps, clock)
    }

    /// The refusal that the local first pass remembers for one of the steps, if any.
    #[inline]
    pub(super) fn recall(&self, steps: &[Step<'_>], clock: &Clock) -> Option<Outcomes> {
        self.first_pass.as_ref()?.recall(steps, clock.now())
    }

    pub(super) async fn run(&self, steps: &[Step<'_>], clock: &Clock) -> Result<Outcomes> {
        let departure = self.first_pass.as_ref().map(|pass| (pass, pass.begin(clock.now())));
        let deadline = Instant::now() + self.patience;
        let result = match self.together(steps, clock, deadline).await {
            Err(error) if error.is_scattered() => {
                Box::pin(self.one_by_one(steps, clock, deadline)).await
            }
            result => result,
        };
        if let Some((pass, departure)) = departure {
            pass.learn(departure, steps, result.as_deref().unwrap_or_default());
        }
        result
    }

    /// One atomic call, decided by the policies' fallbacks if the store cannot.
    async fn together(
        &self,
        steps: &[Step<'_>],
        clock: &Clock,
        deadline: Instant,
    ) -> Result<Outcomes> {
        self.outage.mirror(steps, clock);
        let reply = runtime::before(deadline, self.store.apply(Call { steps, clock })).await;
        let late = || Error::unavailable(format!("the store took over {:?}", self.patience));
        match reply.unwrap_or_else(|| Err(late())) {
            Ok(Reply(outcomes)) => {
                self.outage.note_success();
                Ok(outcomes)
            }
            Err(error) if error.is_unavailable() => {
                self.outage.note_failure(&error);
                self.outage.decide(steps, clock).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    /// All or nothing over buckets that the store cannot change in one step.
    ///
    /// The most widely shared bucket pays last, so a caller who is over its own limit never touches
    /// it. After a refusal, those that paid are refunded and the rest are charged nothing.
    async fn one_by_one(
        &self,
        steps: &[Step<'_>],
        clock: &Clock,
        deadline: Instant,
    ) -> Result<Outcomes> {
        let mut order: Vec<_> = (0..steps.len()).collect();
        order.sort_by_key(|&index| breadth(&steps[index]));
        let mut outcomes: Outcomes = smallvec![Outcome::blank(0); steps.len()];
        let (mut failure, mut paid) = (None, vec![false; steps.len()]);
        for index in order {
            let mut step = steps[index];
            if is_refused(&outcomes) {
                step.operation = step.operation.forgone();
            }
            match self.together(&[step], clock, deadline).await {
                Ok(answer) => {
                    outcomes[index] = answer[0];
                    paid[index] = step.operation.charges() && answer[0].refusal.is_none();
                }
                Err(_) if is_refused(&outcomes) => {}
                Err(error) => failure = Some(error),
            }
            // Corrections go on, since each stands alone.
            if failure.is_some() && step.operation.least_cost().is_some() {
                break;
            }
        }
        if failure.is_some() || is_refused(&outcomes) {
            let charges = steps.iter().zip(&mut outcomes).zip(paid).filter(|(_, paid)| *paid);
            let undo = |((step, outcome), _)| self.undo(step, outcome, clock, deadline);
            join_all(charges.map(undo)).await;
        }
        failure.map_or(Ok(outcomes), Err)
    }

    async fn undo(&self, step: &Step<'_>, outcome: &mut Outcome, clock: &Clock, deadline: Instant) {
        let operation = outcome.cancellation();
        outcome.uncharge(step.policy);
        match outcome.source {
            Source::Store => {}
            Source::Local => return drop(self.run_locally(&[Step { operation, ..*step }], clock)),
            Source::Blanket => return,
        }
        // On a task of its own, the refund outlives a caller who is out of time.
        let (remote, clock) = (self.clone(), clock.clone());
        let (policy, key) = (step.policy.clone(), step.key.clone());
        let refund = runtime::spawn(async move {
            let step = Step { policy: &policy, key: &key, operation };
            let _ = remote.together(&[step], &clock, Instant::now() + remote.patience).await;
        });
        runtime::before(deadline, refund).await;
    }
}

fn is_refused(outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|outcome| outcome.refusal.is_some())
}

/// Ranks a bucket by how many callers are likely to share it: a global key by all of them, and
/// otherwise more, the more calls it holds.
fn breadth(step: &Step<'_>) -> impl Ord + use<> {
    let cost = step.operation.least_cost().unwrap_or(1).max(1);
    let calls = step.policy.specs().iter().map(|spec| spec.shape.capacity / spec.amount(cost));
    (step.key.is_global(), calls.min())
}
