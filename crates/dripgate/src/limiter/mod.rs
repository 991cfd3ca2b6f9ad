mod apart;
mod blocking;
mod bucket;
mod buckets;
pub(crate) mod calls;
mod health;
#[cfg_attr(not(feature = "http"), allow(dead_code, unreachable_pub))]
pub(crate) mod hurry;
pub(crate) mod in_flight;
#[cfg_attr(not(feature = "http"), allow(dead_code, unreachable_pub))]
pub(crate) mod inspection;
mod last_known;
pub(crate) mod leases;
mod outage;
mod permit;
mod remote;
mod repay;
mod reservation;
#[cfg(feature = "http")]
pub(crate) mod settlement;
#[cfg(feature = "http")]
pub(crate) mod survey;
mod throttle;
mod ticket;
mod waiting;

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, LazyLock};

pub use self::blocking::Blocking;
pub use self::bucket::Bucket;
pub use self::buckets::Buckets;
#[cfg(feature = "http")]
pub(crate) use self::buckets::check_group;
pub use self::health::Health;
use self::last_known::FloodRule;
use self::leases::Leases;
#[cfg(feature = "http")]
pub(crate) use self::leases::Slot;
pub use self::permit::Permit;
use self::remote::{Remote, Settings};
pub use self::reservation::Reservation;
pub use self::throttle::{Throttled, ThrottledBytes};
pub use self::ticket::TicketedBucket;
use self::waiting::Waiting;
pub(crate) use self::waiting::{Patience, Place};
use crate::clock::{Clock, ManualClock};
#[cfg(feature = "redis")]
use crate::error::Error;
use crate::error::Result;
use crate::key::Key;
use crate::limit::Limit;
use crate::policy::{HOUSEKEEPING_NAME, Policy};
#[cfg(feature = "redis")]
use crate::runtime;
#[cfg(feature = "redis")]
use crate::store::RedisStore;
use crate::store::{MemoryStore, Store};
use crate::time::SECOND;

/// For the buckets that the library keeps for itself. Their limit is never charged.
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
    waiting: Waiting,
    leases: parking_lot::Mutex<Leases>,
    /// Each detached call holds a receiver until it is over.
    detached: tokio::sync::watch::Sender<()>,
    /// The exceptions, whose type belongs to a layer above this one.
    #[cfg(feature = "http")]
    attached: std::sync::OnceLock<Box<dyn Any + Send + Sync>>,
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
        Self::on(backend, Clock::Monotonic)
    }

    fn on(backend: Backend, clock: Clock) -> Self {
        Self(Arc::new(Shared {
            backend,
            clock,
            waiting: Waiting::new(),
            leases: Default::default(),
            detached: Default::default(),
            #[cfg(feature = "http")]
            attached: std::sync::OnceLock::new(),
        }))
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

    /// A limiter on the Redis that `REDIS_URL` names, or in memory if that is unset. It logs which.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect). It never falls back to memory when `REDIS_URL` is set, so an
    /// empty one is an error too.
    #[cfg(feature = "redis")]
    pub async fn from_env() -> Result<Self> {
        let Some(url) = std::env::var_os("REDIS_URL") else {
            tracing::info!("REDIS_URL is not set, so limits are kept in this process's memory");
            return Ok(Self::in_memory());
        };
        if url.to_string_lossy().trim().is_empty() {
            return Err(Error::invalid(
                "REDIS_URL is set but empty; give it a URL, or unset it to keep limits in this \
                 process's memory",
            ));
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
        let backend = match &self.0.backend {
            Backend::Memory(memory) => {
                memory.follow(&clock);
                Backend::Memory(memory.clone())
            }
            Backend::Remote(remote) => Backend::Remote(remote.with(remote.settings, clock.clone())),
        };
        Self::on(backend, clock)
    }

    /// Keeps more of a flood off the store.
    ///
    /// Any limiter refuses a flooded bucket's calls from the state that the store last reported, and
    /// asks again every 100 ms. This one does so from the first refusal, and asks every second. It
    /// never admits anything. Tokens given back through this limiter count at once, and those given
    /// through another within that second.
    #[must_use]
    pub fn with_local_first_pass(self) -> Self {
        self.with_settings(|settings| Settings { flood_rule: FloodRule::FIRST_PASS, ..settings })
    }

    /// Remembers the last-known state of up to `max_buckets`, for outages and floods, in place of a
    /// million. A limiter in memory has [its store's cap](MemoryStore::with_max_buckets) instead.
    #[must_use]
    pub fn with_max_known_buckets(self, max_buckets: usize) -> Self {
        self.with_settings(|settings| Settings { max_buckets, ..settings })
    }

    fn with_settings(self, change: impl FnOnce(Settings) -> Settings) -> Self {
        let (Backend::Remote(remote), clock) = (&self.0.backend, &self.0.clock) else {
            return self;
        };
        Self::on(
            Backend::Remote(remote.with(change(remote.settings), clock.clone())),
            clock.clone(),
        )
    }

    /// A handle on the bucket of one policy and one key. It costs nothing until it is used.
    #[inline(always)]
    pub fn bucket<'a>(&'a self, policy: &'a Policy, key: impl Into<Key>) -> Bucket<'a> {
        Bucket::new(self, policy, key.into())
    }

    /// An empty group of buckets, to fill with [`and`](Buckets::and).
    pub fn buckets(&self) -> Buckets<'_> {
        Buckets::new(Cow::Borrowed(self))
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
    /// If it does not, or if any of its shards is down or full.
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

    /// The one value that lives as long as this limiter and its clones, made at first use.
    #[cfg(feature = "http")]
    pub(crate) fn attached<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        let attached = self.0.attached.get_or_init(|| Box::new(make()));
        attached.downcast_ref().expect("only one type is attached")
    }

    #[cfg(all(feature = "redis", feature = "http"))]
    pub(crate) fn redis(&self) -> Option<&RedisStore> {
        let Backend::Remote(remote) = &self.0.backend else { return None };
        remote.redis()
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
