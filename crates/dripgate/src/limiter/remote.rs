//! Calls to a store that can be slow, down or sharded.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::health::{Health, Outages};
use super::hurry::{LateParts, callers_hurry};
use super::last_known::{FloodRule, LastKnown};
use super::repay::Debts;
use crate::clock::{Clock, RoundTrip};
use crate::engine::{BucketState, Operation, Outcomes, Step, all_pass};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime::{Deadline, boxed};
use crate::store::memory::DEFAULT_MAX_BUCKETS;
use crate::store::{Answer, Call, Reply, Response, Store};
use crate::time::{DAY, Micros};

/// The store's answer to a call, or `None` if its buckets must be asked apart.
pub(super) type Attempt = Result<Option<(Box<Answer>, RoundTrip)>>;

/// [`Store`] as a trait object, so that the limiter has no type parameter.
trait AnyStore: std::any::Any + Send + Sync {
    fn apply<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Result<Reply>>;
    fn check_shards(&self) -> Result<()>;
}

impl<S: Store> AnyStore for S {
    fn apply<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Result<Reply>> {
        boxed(|| Store::apply(self, call))
    }

    fn check_shards(&self) -> Result<()> {
        Store::check_shards(self)
    }
}

#[derive(Clone)]
pub(super) struct Remote(pub(super) Arc<Shared>);

pub(super) struct Shared {
    store: Arc<dyn AnyStore>,
    pub(super) timeout: Duration,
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
        let timeout = store.deadline().min(DAY);
        Self::on(Arc::new(store), timeout, Arc::default(), settings, Clock::Monotonic)
    }

    /// The same store, with nothing known of its buckets yet.
    pub(super) fn with(&self, settings: Settings, clock: Clock) -> Self {
        Self::on(self.store.clone(), self.timeout, self.outages.clone(), settings, clock)
    }

    fn on(
        store: Arc<dyn AnyStore>,
        timeout: Duration,
        outages: Arc<Outages>,
        settings: Settings,
        clock: Clock,
    ) -> Self {
        let known = Arc::new(LastKnown::new(settings.max_buckets, settings.flood_rule, &clock));
        let debts = Debts::default();
        Self(Arc::new(Shared { store, timeout, outages, settings, clock, known, debts }))
    }

    #[cfg(all(feature = "redis", feature = "http"))]
    pub(super) fn redis(&self) -> Option<&crate::store::RedisStore> {
        (&*self.store as &dyn std::any::Any).downcast_ref()
    }

    pub(super) fn health(&self) -> Health {
        Health { evictions: self.known.evictions(), ..self.outages.health() }
    }

    pub(super) fn check_shards(&self) -> Result<()> {
        self.store.check_shards().inspect_err(|error| self.outages.note_failure(error))
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::new(self.timeout)
    }

    pub(super) async fn run(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        let mut deadline = self.deadline();
        match self.together(steps, &mut deadline, None).await? {
            Some(outcomes) => Ok(outcomes),
            None => Box::pin(self.apart(steps, deadline, &LateParts::default())).await,
        }
    }

    /// One atomic call, decided by the policies' fallbacks if the store cannot. `None` if the buckets
    /// must be asked apart. `whole` is given for a part of such a call.
    pub(super) async fn together(
        &self,
        steps: &[Step<'_>],
        deadline: &mut Deadline,
        whole: Option<&LateParts>,
    ) -> Result<Option<Outcomes>> {
        match callers_hurry() {
            Some(hurry) => self.together_by(hurry, steps, deadline, whole).await,
            None => self.conclude(steps, self.ask_in_time(steps, deadline).await),
        }
    }

    /// One atomic call with a deadline of its own, whose outcomes nobody needs.
    pub(super) async fn tell(&self, steps: &[Step<'_>]) {
        let _ = self.conclude(steps, self.ask_in_time(steps, &mut self.deadline()).await);
    }

    /// The outcomes that follow from the store's answer, or from the lack of one.
    #[inline]
    pub(super) fn conclude(&self, steps: &[Step<'_>], answer: Attempt) -> Result<Option<Outcomes>> {
        match answer {
            Ok(Some((answer, trip))) => Ok(Some(self.remember(steps, answer, trip))),
            Ok(None) => Ok(None),
            Err(error) if error.is_unavailable() => {
                self.fall_back(steps, &error).map(Some).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    /// A bucket's whole state and the store's time, from one call. No fallback answers for it.
    pub(super) async fn read(&self, policy: &Policy, key: &Key) -> Result<(BucketState, Micros)> {
        let steps = &[Step { policy, key, operation: Operation::Inspect }];
        let answer = self.ask_in_time(steps, &mut self.deadline()).await?;
        let (mut answer, _) = answer.expect("one bucket is on one shard");
        let mut snapshot = answer.snapshots.pop().flatten().unwrap_or_default();
        Ok((snapshot.bucket.take_state(), answer.outcomes[0].now))
    }

    /// Pays the buckets' debts and then asks the store, and keeps the record of outages.
    pub(super) async fn ask_in_time(&self, steps: &[Step<'_>], deadline: &mut Deadline) -> Attempt {
        let _held = self.clock.hold(self.timeout);
        if self.debts.may_exist() {
            Box::pin(deadline.wait_for(self.repay(steps))).await;
        }
        let answer = match deadline.has_passed() {
            true => Err(self.too_slow().unapplied()),
            false => {
                deadline.wait_for(self.ask(steps)).await.unwrap_or_else(|| Err(self.too_slow()))
            }
        };
        match &answer {
            Ok(Some(_)) => self.outages.note_success(|| self.store.check_shards().is_ok()),
            Err(error) if error.is_unavailable() => self.outages.note_failure(error),
            _ => {}
        }
        answer
    }

    fn too_slow(&self) -> Error {
        Error::unavailable(format!("the store took over {:?}", self.timeout))
    }

    pub(super) async fn ask(&self, steps: &[Step<'_>]) -> Attempt {
        let (clock, sent) = (&self.clock, self.clock.now());
        Ok(match self.store.apply(Call { steps, clock }).await? {
            Reply(Response::Applied(answer)) => Some((answer, RoundTrip::since(sent, clock))),
            Reply(Response::Split) => None,
        })
    }

    /// Keeps what the store has said of the buckets.
    pub(super) fn remember(
        &self,
        steps: &[Step<'_>],
        mut answer: Box<Answer>,
        trip: RoundTrip,
    ) -> Outcomes {
        let was_refused = !all_pass(&answer.outcomes);
        for ((step, outcome), snapshot) in
            steps.iter().zip(&answer.outcomes).zip(&mut answer.snapshots)
        {
            if let Some(snapshot) = snapshot {
                let was_refused = was_refused || matches!(step.operation, Operation::Forgo { .. });
                self.known.remember(step, outcome, snapshot, was_refused, trip);
            }
        }
        answer.outcomes
    }
}
