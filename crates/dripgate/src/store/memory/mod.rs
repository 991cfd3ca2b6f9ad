mod shard;
mod slot;

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use self::shard::{Shard, hash_of};
use super::{Call, Reply, Store};
use crate::clock::{self, Clock};
use crate::engine::{self, Outcome, Outcomes, Step};
use crate::error::Result;
use crate::runtime;
use crate::time::Micros;

const DEFAULT_MAX_BUCKETS: usize = 1_000_000;
const MAX_SHARDS: usize = 128;
/// A shard evicts among its own buckets, so it needs enough of them to choose well.
const BUCKETS_PER_SHARD: usize = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Keeps buckets in this process. Clones share them.
///
/// It drops expired buckets by itself. At its cap it drops the buckets that are nearest to full, and
/// banned ones last, so a flood of new keys does not pardon a limited caller.
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    shards: Box<[Padded]>,
    hasher: foldhash::fast::RandomState,
    census: Census,
    /// The manual clock that calls use, if any. The sweeper must follow it too.
    manual_clock: OnceLock<Clock>,
}

/// Keeps two locks off one cache line.
#[repr(align(64))]
struct Padded(Mutex<Shard>);

/// Counts across all shards, apart from the fields that every call reads.
#[repr(align(64))]
struct Census {
    max_buckets: usize,
    buckets: AtomicUsize,
    evictions: AtomicU64,
}

impl MemoryStore {
    /// A store for up to a million buckets.
    pub fn new() -> Self {
        Self::with_max_buckets(DEFAULT_MAX_BUCKETS)
    }

    /// A store for up to `max_buckets`, and at least one. It takes memory only as it fills.
    pub fn with_max_buckets(max_buckets: usize) -> Self {
        let shards = 1 << (max_buckets / BUCKETS_PER_SHARD).clamp(1, MAX_SHARDS).ilog2();
        let hasher = foldhash::fast::RandomState::default();
        let shared = Arc::new(Shared {
            shards: (0..shards).map(|_| Padded(Mutex::new(Shard::new(hasher.clone())))).collect(),
            hasher,
            census: Census { max_buckets, buckets: 0.into(), evictions: 0.into() },
            manual_clock: OnceLock::new(),
        });
        runtime::background().spawn(sweep(Arc::downgrade(&shared)));
        Self(shared)
    }

    /// How many buckets it holds, counting expired ones that it has yet to drop.
    pub fn buckets(&self) -> usize {
        self.0.census.buckets.load(Relaxed)
    }

    /// How many unexpired buckets it has dropped to stay under its cap.
    pub fn evictions(&self) -> u64 {
        self.0.census.evictions.load(Relaxed)
    }

    pub(crate) fn follow(&self, clock: &Clock) {
        if clock.manual().is_some() {
            self.0.manual_clock.get_or_init(|| clock.clone());
        }
    }

    /// The hash of a step's bucket, and the number of its shard.
    #[inline]
    fn locate(&self, step: &Step<'_>) -> (u64, usize) {
        let hash = hash_of(&self.0.hasher, step.policy, step.key.as_bytes());
        // A shard's own table uses the lowest and the highest bits.
        (hash, (hash >> 40) as usize & (self.0.shards.len() - 1))
    }

    #[inline(always)]
    pub(crate) fn apply_one(&self, step: &Step<'_>, now: Micros) -> Outcome {
        let (hash, shard) = self.locate(step);
        self.0.shards[shard].0.lock().apply(hash, step, now, &self.0.census)
    }

    pub(crate) fn apply_all(&self, steps: &[Step<'_>], now: Micros) -> Outcomes {
        if let [step] = steps {
            return Outcomes::from_buf([self.apply_one(step, now)]);
        }
        let places: SmallVec<[_; 4]> = steps.iter().map(|step| self.locate(step)).collect();
        // Locks are taken in one order, so that two calls cannot wait for each other.
        let mut order: SmallVec<[_; 4]> = places.iter().map(|&(_, shard)| shard).collect();
        order.sort_unstable();
        order.dedup();
        let mut locked: SmallVec<[_; 4]> =
            order.iter().map(|&n| self.0.shards[n].0.lock()).collect();
        let lock_of = |shard| order.partition_point(|&locked| locked < shard);

        let buckets = || steps.iter().zip(&places);
        let mut ledgers: SmallVec<[_; 4]> =
            buckets().map(|(step, &(hash, n))| locked[lock_of(n)].check_out(hash, step)).collect();
        let work = ledgers.iter_mut().zip(steps).map(|(l, step)| (l, step.policy, step.operation));
        let outcomes = engine::apply(work, now);
        for (((step, &(hash, n)), ledger), outcome) in buckets().zip(ledgers).zip(&outcomes) {
            locked[lock_of(n)].check_in(hash, step, ledger, outcome, &self.0.census);
        }
        outcomes
    }
}

async fn sweep(store: Weak<Shared>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(store) = store.upgrade() else { return };
        clock::correct_drift();
        for shard in &store.shards {
            let now = store.manual_clock.get().unwrap_or(&Clock::Monotonic).now();
            shard.0.lock().sweep(now, &store.census);
            // This thread may also carry Redis traffic.
            tokio::task::yield_now().await;
        }
    }
}

impl Store for MemoryStore {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        self.follow(call.clock);
        Ok(Reply(self.apply_all(call.steps, call.clock.now())))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("buckets", &self.buckets())
            .field("max_buckets", &self.0.census.max_buckets)
            .finish()
    }
}
