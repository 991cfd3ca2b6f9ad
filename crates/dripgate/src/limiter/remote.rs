//! Calls to a store that can be slow, down or sharded.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use smallvec::smallvec;

use super::health::{Health, Outages};
use super::last_known::{FloodRule, LastKnown};
use super::repay::Debts;
use crate::clock::{Clock, RoundTrip};
use crate::engine::{BucketState, Operation, Outcome, Outcomes, Source, Step};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime::{self, Deadline};
use crate::store::memory::DEFAULT_MAX_BUCKETS;
use crate::store::{Call, Reply, Store};
use crate::time::{DAY, Micros};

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
pub(super) struct Remote(pub(super) Arc<Shared>);

pub(super) struct Shared {
    store: Arc<dyn AnyStore>,
    patience: Duration,
    outages: Arc<Outages>,
    pub(super) settings: Settings,
    pub(super) clock: Clock,
    pub(super) known: Arc<LastKnown>,
    pub(super) debts: Debts,
}

/// How the last-known state is kept.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) max_buckets: usize,
    pub(super) flood_rule: FloodRule,
}

impl Deref for Remote {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Remote {
    pub(super) fn new(store: impl Store) -> Self {
        let settings = Settings { max_buckets: DEFAULT_MAX_BUCKETS, flood_rule: FloodRule::USUAL };
        let patience = store.deadline().min(DAY);
        Self::on(Arc::new(store), patience, Arc::default(), settings, Clock::Monotonic)
    }

    /// The same store, with nothing known of its buckets yet.
    pub(super) fn with(&self, settings: Settings, clock: Clock) -> Self {
        Self::on(self.store.clone(), self.patience, self.outages.clone(), settings, clock)
    }

    fn on(
        store: Arc<dyn AnyStore>,
        patience: Duration,
        outages: Arc<Outages>,
        settings: Settings,
        clock: Clock,
    ) -> Self {
        let known = Arc::new(LastKnown::new(settings.max_buckets, settings.flood_rule, &clock));
        let debts = Debts::default();
        Self(Arc::new(Shared { store, patience, outages, settings, clock, known, debts }))
    }

    pub(super) fn health(&self) -> Health {
        Health { evictions: self.known.evictions(), ..self.outages.health() }
    }

    pub(super) fn check_shards(&self) -> Result<()> {
        self.store.check_shards().inspect_err(|error| self.outages.note_failure(error))
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::new(self.patience)
    }

    pub(super) async fn run(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        let mut deadline = self.deadline();
        match self.together(steps, &mut deadline).await {
            Err(error) if error.is_scattered() => {
                Box::pin(self.one_by_one(steps, &mut deadline)).await
            }
            result => result,
        }
    }

    /// One atomic call, decided by the policies' fallbacks if the store cannot.
    async fn together(&self, steps: &[Step<'_>], deadline: &mut Deadline) -> Result<Outcomes> {
        if self.debts.may_exist() {
            Box::pin(self.repay(steps, deadline)).await;
        }
        let late = || self.too_slow();
        let answer = match deadline.has_passed() {
            true => Err(late().unapplied()),
            false => deadline.wait_for(self.ask_store(steps)).await.unwrap_or_else(|| Err(late())),
        };
        match answer {
            Err(error) if error.is_unavailable() => {
                self.outages.note_failure(&error);
                self.fall_back(steps, &error).ok_or(error)
            }
            answer => answer,
        }
    }

    /// A bucket's whole state and the store's time, from one call. No fallback answers for it.
    pub(super) async fn read(&self, policy: &Policy, key: &Key) -> Result<(BucketState, Micros)> {
        let (steps, mut deadline) =
            (&[Step { policy, key, operation: Operation::Inspect }], self.deadline());
        if self.debts.may_exist() {
            self.repay(steps, &mut deadline).await;
        }
        let reply = deadline.wait_for(self.store.apply(Call { steps, clock: &self.clock })).await;
        let reply = reply.unwrap_or_else(|| Err(self.too_slow()));
        let Reply { outcomes, mut snapshots } = reply.inspect_err(|error| {
            if error.is_unavailable() {
                self.outages.note_failure(error);
            }
        })?;
        Ok((snapshots.pop().flatten().unwrap_or_default().state, outcomes[0].now))
    }

    fn too_slow(&self) -> Error {
        Error::unavailable(format!("the store took over {:?}", self.patience))
    }

    /// Calls the store, and remembers what it says of the buckets.
    pub(super) async fn ask_store(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        let (clock, sent) = (&self.clock, self.clock.now());
        let Reply { outcomes, snapshots } = self.store.apply(Call { steps, clock }).await?;
        self.outages.note_success(|| self.store.check_shards().is_ok());
        let (trip, was_refused) = (RoundTrip::since(sent, clock), is_refused(&outcomes));
        for ((step, outcome), snapshot) in steps.iter().zip(&outcomes).zip(snapshots) {
            if let Some(snapshot) = snapshot {
                self.known.remember(step, outcome, snapshot, was_refused, trip);
            }
        }
        Ok(outcomes)
    }

    /// All or nothing over buckets that the store cannot change in one step.
    ///
    /// The most widely shared bucket pays last, so a caller who is over its own limit never touches
    /// it. After a refusal, those that paid are refunded and the rest are charged nothing.
    async fn one_by_one(&self, steps: &[Step<'_>], deadline: &mut Deadline) -> Result<Outcomes> {
        let mut order: Vec<_> = (0..steps.len()).collect();
        order.sort_by_key(|&index| breadth(&steps[index]));
        let mut outcomes: Outcomes = smallvec![Outcome::blank(0); steps.len()];
        let (mut failure, mut paid) = (None, vec![false; steps.len()]);
        for index in order {
            let mut step = steps[index];
            if is_refused(&outcomes) {
                step.operation = step.operation.forgone();
            }
            match self.together(&[step], deadline).await {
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
            let undo = |((step, outcome), _)| self.undo(step, outcome, *deadline);
            join_all(charges.map(undo)).await;
        }
        failure.map_or(Ok(outcomes), Err)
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
