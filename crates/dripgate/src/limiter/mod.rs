mod first_pass;
mod outage;
mod remote;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

pub use self::outage::Health;
use self::remote::Remote;
use crate::bucket::Bucket;
use crate::buckets::Buckets;
use crate::clock::{Clock, ManualClock};
use crate::decision::Decision;
use crate::engine::{Outcome, Outcomes, Step};
use crate::error::Result;
use crate::key::Key;
use crate::limit::Limit;
use crate::policy::{HOUSEKEEPING_NAME, Policy};
use crate::runtime;
#[cfg(feature = "redis")]
use crate::store::RedisStore;
use crate::store::{MemoryStore, Store};
use crate::time::SECOND;

/// For the buckets that the library keeps for itself, in which only a hold-off has meaning.
pub(crate) static HOUSEKEEPING: LazyLock<Policy> = LazyLock::new(|| {
    let limit = Limit::token_bucket("unused").refill_greedy(1, SECOND);
    Policy::new(HOUSEKEEPING_NAME, [limit]).expect("the policy is valid")
});

/// Decides calls against the buckets in one store. Clones are cheap and share everything.
///
/// Make one for the process, and take a [`Bucket`] from it for each call.
#[derive(Clone)]
pub struct RateLimiter(Arc<Shared>);

struct Shared {
    backend: Backend,
    clock: Clock,
}

#[derive(Clone)]
enum Backend {
    /// Answers at once and cannot fail, so it skips all that a remote store needs.
    Memory(MemoryStore),
    Remote(Remote),
}

impl RateLimiter {
    /// A limiter on any store.
    pub fn new(store: impl Store) -> Self {
        let backend = match (&store as &dyn Any).downcast_ref::<MemoryStore>() {
            Some(memory) => Backend::Memory(memory.clone()),
            None => Backend::Remote(Remote::new(store)),
        };
        Self(Arc::new(Shared { backend, clock: Clock::Monotonic }))
    }

    /// A limiter for this process alone.
    pub fn in_memory() -> Self {
        Self::new(MemoryStore::new())
    }

    /// A limiter shared through Redis. It finds out whether the server is part of a Cluster.
    /// [`RedisStore::builder`] lists the forms of the URL and has more settings.
    ///
    /// # Errors
    ///
    /// If the URL is wrong, Redis cannot be reached, or it denies access.
    #[cfg(feature = "redis")]
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self::new(RedisStore::builder(url)?.connect().await?))
    }

    /// [`connect`](Self::connect) without async.
    ///
    /// # Errors
    ///
    /// As `connect`.
    #[cfg(feature = "redis")]
    pub fn connect_blocking(url: &str) -> Result<Self> {
        runtime::block_on(Self::connect(url))
    }

    /// A limiter on the Redis that `REDIS_URL` names, or in memory if that is unset or empty.
    /// It logs which.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect). It never falls back to memory when `REDIS_URL` is set.
    #[cfg(feature = "redis")]
    pub async fn from_env() -> Result<Self> {
        let url = std::env::var_os("REDIS_URL").unwrap_or_default();
        if url.is_empty() {
            tracing::info!("REDIS_URL is not set, so limits are kept in this process's memory");
            return Ok(Self::in_memory());
        }
        let store = RedisStore::builder(&url.to_string_lossy())?.connect().await?;
        tracing::info!("limits are shared through {store}");
        Ok(Self::new(store))
    }

    /// [`from_env`](Self::from_env) without async.
    ///
    /// # Errors
    ///
    /// As `from_env`.
    #[cfg(feature = "redis")]
    pub fn from_env_blocking() -> Result<Self> {
        runtime::block_on(Self::from_env())
    }

    /// The same store, on a clock that a test moves by hand.
    #[must_use]
    pub fn with_clock(self, clock: ManualClock) -> Self {
        let clock = Clock::Manual(clock);
        if let Backend::Memory(memory) = &self.0.backend {
            memory.follow(&clock);
        }
        Self(Arc::new(Shared { backend: self.0.backend.clone(), clock }))
    }

    /// Keeps a flood of refused calls off the store.
    ///
    /// The limiter remembers a refusal until its retry time, for at most a second, and refuses calls
    /// of that cost or more by itself. It never admits anything. Tokens given back through this
    /// limiter count at once, and those given through another within that second. For a higher cost
    /// than the remembered one, `retry_after` may be too short.
    #[must_use]
    pub fn with_local_first_pass(self) -> Self {
        let Backend::Remote(remote) = &self.0.backend else { return self };
        let backend = Backend::Remote(remote.clone().with_first_pass());
        Self(Arc::new(Shared { backend, clock: self.0.clock.clone() }))
    }

    /// A handle on the bucket of one policy and one key. It costs nothing until it is used.
    #[inline(always)]
    pub fn bucket<'a>(&'a self, policy: &'a Policy, key: impl Into<Key>) -> Bucket<'a> {
        Bucket::new(self, policy, key.into())
    }

    /// An empty group of buckets, to fill with [`and`](Buckets::and).
    pub fn buckets(&self) -> Buckets<'_> {
        Buckets::new(self)
    }

    /// How the store has fared, as seen by the calls so far.
    pub fn health(&self) -> Health {
        match &self.0.backend {
            Backend::Memory(memory) => {
                Health { evictions: memory.evictions(), ..Health::default() }
            }
            Backend::Remote(remote) => remote.health(),
        }
    }

    /// Makes one call that changes nothing, to see that the store answers.
    ///
    /// # Errors
    ///
    /// If it does not, or if any of its shards is down.
    pub async fn check(&self) -> Result<()> {
        if let Backend::Remote(remote) = &self.0.backend {
            remote.check_shards()?;
        }
        self.bucket(&HOUSEKEEPING, ()).estimate(0).await.map(drop)
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    /// Whether a call that books no turn is over by the end of its first poll.
    pub(crate) fn answers_at_once(&self) -> bool {
        matches!(self.0.backend, Backend::Memory(_))
    }

    /// Applies the steps, all or nothing, and gives one outcome for each.
    pub(crate) async fn run(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        match &self.0.backend {
            _ if steps.is_empty() => Ok(Outcomes::new()),
            Backend::Memory(memory) => Ok(memory.apply_all(steps, &self.0.clock)),
            Backend::Remote(remote) => match remote.recall(steps, &self.0.clock) {
                Some(refusal) => Ok(refusal),
                // Boxed, so that calls in memory do not carry so large a future.
                None => Box::pin(remote.run(steps, &self.0.clock)).await,
            },
        }
    }

    pub(crate) async fn run_one(&self, step: Step<'_>) -> Result<Outcome> {
        Ok(self.run(&[step]).await?[0])
    }

    /// The outcome, if it takes no call to a remote store.
    #[inline(always)]
    pub(crate) fn run_at_once(&self, step: Step<'_>) -> Option<Outcome> {
        let Backend::Memory(memory) = &self.0.backend else { return None };
        Some(memory.apply_one(step, &self.0.clock))
    }

    #[inline(always)]
    pub(crate) async fn decide(&self, step: Step<'_>) -> Result<Decision> {
        match self.run_at_once(step) {
            Some(outcome) => Ok(Decision::new(step.policy, &outcome)),
            None => Ok(Decision::new(step.policy, &self.run_one(step).await?)),
        }
    }

    /// Applies a step where outages are ridden out: in this process's memory.
    pub(crate) fn run_locally(&self, step: Step<'_>) -> Outcome {
        match &self.0.backend {
            Backend::Memory(memory) => memory.apply_all(&[step], &self.0.clock)[0],
            Backend::Remote(remote) => remote.run_locally(&[step], &self.0.clock)[0],
        }
    }

    /// Makes calls without waiting for the store, for a caller that is being dropped.
    pub(crate) fn detach(&self, calls: impl Future<Output = ()> + Send + 'static) {
        if self.answers_at_once() {
            self.block_on(calls);
        } else {
            drop(runtime::spawn(calls));
        }
    }

    #[inline(always)]
    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = std::pin::pin!(future);
        if self.answers_at_once()
            && let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
        runtime::block_on(future)
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter")
            .field("in_memory", &self.answers_at_once())
            .field("health", &self.health())
            .finish()
    }
}
