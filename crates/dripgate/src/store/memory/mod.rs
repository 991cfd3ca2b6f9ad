mod shard;
mod slot;
mod table;

use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foldhash::quality::RandomState;
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

use self::shard::Shard;
use self::slot::Fingerprint;
use self::table::hash_of;
use super::{Call, Reply, Store};
use crate::clock::{self, Clock};
use crate::engine::{self, LoneTake, Operation, Outcome, Outcomes, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;

const DEFAULT_MAX_BUCKETS: usize = 1_000_000;
const MAX_SHARDS: usize = 128;
/// A shard evicts among its own buckets, so it needs enough of them to choose well.
const BUCKETS_PER_SHARD: usize = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Keeps buckets in this process. Clones share them.
///
/// A key of more than 15 bytes is kept as a 120-bit digest under a secret of this store's own.
///
/// It drops expired buckets by itself. At its cap it drops the buckets that are nearest to full, and
/// banned ones last, so a flood of new keys does not pardon a limited caller.
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    shards: Box<[Padded]>,
    seed: RandomState,
    digester: SipHasher13,
    census: Census,
    /// The manual clock that calls use, if any. The sweeper must follow it too.
    manual_clock: OnceLock<Clock>,
}

/// Where a bucket is kept.
#[derive(Clone, Copy)]
struct Address {
    key: Fingerprint,
    hash: u64,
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
        let (seed, secret) = (RandomState::default(), std::hash::RandomState::new());
        let shared = Arc::new(Shared {
            shards: (0..shards).map(|_| Padded(Mutex::new(Shard::new(seed.clone())))).collect(),
            seed,
            digester: SipHasher13::new_with_keys(secret.hash_one(0), secret.hash_one(1)),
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

    #[inline(always)]
    fn address(&self, policy: &Policy, key: &Key) -> Address {
        let key = key.as_number().unwrap_or_else(|| self.digest(key));
        Address { key, hash: hash_of(&self.0.seed, policy, key) }
    }

    #[inline(always)]
    fn shard_of(&self, address: Address) -> usize {
        (address.hash >> 32) as usize & (self.0.shards.len() - 1)
    }

    fn digest(&self, key: &Key) -> Fingerprint {
        // The last byte is one that no short key has.
        self.0.digester.hash(key.as_bytes()).as_u128() | 0xFF << 120
    }

    #[inline(always)]
    pub(crate) fn apply_one(&self, step: Step<'_>, clock: &Clock) -> Outcome {
        let (now, address) = (clock.now(), self.address(step.policy, step.key));
        let mut shard = self.0.shards[self.shard_of(address)].0.lock();
        if let Operation::Take { cost } = step.operation
            && let Some(usage) = shard.lone_usage(address, step.policy)
            && let Some(take) = LoneTake::apply(usage, step.policy, cost, now)
        {
            drop(shard);
            return take.outcome();
        }
        // Copied by fields, or the outcome above would have to go through memory as well.
        Outcome { now, ..shard.apply(address.key, address.hash, step, now, &self.0.census) }
    }

    pub(crate) fn apply_all(&self, steps: &[Step<'_>], clock: &Clock) -> Outcomes {
        if let [step] = steps {
            return Outcomes::from_buf([self.apply_one(*step, clock)]);
        }
        let addresses: SmallVec<[_; 4]> =
            steps.iter().map(|step| self.address(step.policy, step.key)).collect();
        // Locks are taken in one order, so that two calls cannot wait for each other.
        let mut order: SmallVec<[_; 4]> =
            addresses.iter().map(|&address| self.shard_of(address)).collect();
        order.sort_unstable();
        order.dedup();
        let mut locked: SmallVec<[_; 4]> =
            order.iter().map(|&n| self.0.shards[n].0.lock()).collect();
        let lock_of =
            |address: Address| order.partition_point(|&shard| shard < self.shard_of(address));

        let buckets = || steps.iter().map(|step| step.policy).zip(addresses.iter().copied());
        let mut ledgers: SmallVec<[_; 4]> =
            buckets().map(|(policy, at)| locked[lock_of(at)].check_out(at, policy)).collect();
        let work = ledgers.iter_mut().zip(steps).map(|(l, step)| (l, step.policy, step.operation));
        let outcomes = engine::apply(work, clock.now());
        for (((policy, at), ledger), outcome) in buckets().zip(ledgers).zip(&outcomes) {
            locked[lock_of(at)].check_in(at, policy, ledger, outcome, &self.0.census);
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
        Ok(Reply(self.apply_all(call.steps, call.clock)))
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
