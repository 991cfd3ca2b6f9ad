//! A bounded set of buckets under many locks, each bucket with a note of its owner's.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foldhash::quality::RandomState;
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

use super::lock::{Guard, Lock};
use super::names::Names;
use super::shard::{Address, Counts, Shard};
use super::slot::{Fingerprint, Held, Note, Stored};
use super::table::hash_of;
use crate::clock::{self, Clock};
use crate::engine::Step;
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;
use crate::time::Micros;

pub(crate) const DEFAULT_MAX_BUCKETS: usize = 1_000_000;
const MAX_SHARDS: usize = u128::BITS as usize;
/// A shard evicts among its own buckets, so it needs enough of them to choose well.
const BUCKETS_PER_SHARD: usize = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Clones share the buckets.
#[derive(Clone)]
pub(crate) struct Shards<N>(Arc<Shared<N>>);

struct Shared<N> {
    shards: Box<[Lock<Shard<N>>]>,
    seed: RandomState,
    digester: SipHasher13,
    counts: Counts,
    /// The manual clock that calls use, if any. The sweeper must follow it too.
    manual_clock: OnceLock<Clock>,
}

/// The shards of several steps' buckets, all locked.
pub(crate) struct Locked<'s, N> {
    counts: &'s Counts,
    guards: SmallVec<[Guard<'s, Shard<N>>; 4]>,
    /// For each step, its bucket's address and which of the guards holds it.
    places: SmallVec<[(Address, usize); 4]>,
}

impl<N: Note> Shards<N> {
    pub(crate) fn new(max_buckets: usize) -> Self {
        Self::with_names(max_buckets, false)
    }

    pub(super) fn with_names(max_buckets: usize, keeps_names: bool) -> Self {
        let shards = 1 << (max_buckets / BUCKETS_PER_SHARD).clamp(1, MAX_SHARDS).ilog2();
        let (seed, secret) = (RandomState::default(), std::hash::RandomState::new());
        let names = || keeps_names.then(|| Names::new(max_buckets / shards));
        let shared = Arc::new(Shared {
            shards: (0..shards).map(|_| Lock::new(Shard::new(seed.clone(), names()))).collect(),
            seed,
            digester: SipHasher13::new_with_keys(secret.hash_one(0), secret.hash_one(1)),
            counts: Counts { max_buckets, buckets: 0.into(), evictions: 0.into() },
            manual_clock: OnceLock::new(),
        });
        runtime::background().spawn(sweep(Arc::downgrade(&shared)));
        Self(shared)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.counts.buckets.load(Relaxed)
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.0.counts.evictions.load(Relaxed)
    }

    pub(crate) fn follow(&self, clock: &Clock) {
        if clock.manual().is_some() {
            self.0.manual_clock.get_or_init(|| clock.clone());
        }
    }

    #[inline(always)]
    pub(super) fn counts(&self) -> &Counts {
        &self.0.counts
    }

    #[inline(always)]
    pub(super) fn address(&self, policy: &Policy, key: &Key) -> Address {
        let key = key.as_number().unwrap_or_else(|| self.digest(key));
        Address { key, hash: hash_of(&self.0.seed, policy, key) }
    }

    fn digest(&self, key: &Key) -> Fingerprint {
        // The last byte is one that no short key has.
        self.0.digester.hash(key.as_bytes()).as_u128() | 0xFF << 120
    }

    #[inline(always)]
    fn shard_of(&self, address: Address) -> usize {
        (address.hash >> 32) as usize & (self.0.shards.len() - 1)
    }

    #[inline(always)]
    pub(super) fn lock(&self, address: Address) -> Guard<'_, Shard<N>> {
        self.0.shards[self.shard_of(address)].lock()
    }

    #[cfg(feature = "http")]
    pub(super) fn shards(&self) -> &[Lock<Shard<N>>] {
        &self.0.shards
    }

    /// Works on a step's bucket, under its lock.
    #[inline]
    pub(crate) fn with<'a, T>(
        &self,
        step: &Step<'_>,
        now: Micros,
        work: impl FnOnce(&mut Held<'a, N>) -> T,
    ) -> T {
        let address = self.address(step.policy, step.key);
        self.lock(address).with(address, step, now, self.counts(), work)
    }

    /// The same without moving it out, if it is there. It must keep a policy of the same name.
    #[inline]
    pub(crate) fn in_place<T>(
        &self,
        step: &Step<'_>,
        work: impl FnOnce(&mut Stored, &mut N) -> Option<T>,
    ) -> Option<T> {
        let address = self.address(step.policy, step.key);
        self.lock(address)
            .slot(address, step.policy)
            .and_then(|it| work(&mut it.stored, &mut it.note))
    }

    #[inline(always)]
    pub(crate) fn lock_all(&self, steps: &[Step<'_>]) -> Locked<'_, N> {
        let (mut guards, mut places) = (SmallVec::new(), SmallVec::<[_; 4]>::new());
        // A bit for each shard that is wanted.
        let mut wanted = 0_u128;
        for step in steps {
            let address = self.address(step.policy, step.key);
            wanted |= 1 << self.shard_of(address);
            places.push((address, 0));
        }
        for (address, guard) in &mut places {
            *guard = (wanted & ((1 << self.shard_of(*address)) - 1)).count_ones() as usize;
        }
        // Locks are taken in one order, so that two calls cannot wait for each other.
        while wanted != 0 {
            guards.push(self.0.shards[wanted.trailing_zeros() as usize].lock());
            wanted &= wanted - 1;
        }
        Locked { counts: self.counts(), guards, places }
    }

    /// What `pick` finds in the notes of each shard in turn.
    pub(crate) fn notes<T>(&self, pick: impl Fn(&N) -> Option<T>) -> impl Iterator<Item = Vec<T>> {
        self.0.shards.iter().map(move |shard| shard.lock().notes().filter_map(&pick).collect())
    }
}

impl<N: Note> Locked<'_, N> {
    /// The bucket of the step at `index`, if this very policy wrote it last.
    #[inline(always)]
    pub(super) fn written_by(&mut self, index: usize, policy: &Policy) -> Option<&mut Stored> {
        let (address, guard) = self.places[index];
        self.guards[guard].written_by(address, policy)
    }

    /// Works on the buckets of the steps that they were locked for.
    pub(crate) fn with<'a, T>(
        &mut self,
        steps: &[Step<'_>],
        now: Micros,
        work: impl FnOnce(&mut [Held<'a, N>]) -> T,
    ) -> T {
        let Self { counts, guards, places } = self;
        let buckets = || steps.iter().zip(places.iter().copied());
        let mut held: SmallVec<[_; 2]> =
            buckets().map(|(step, (at, guard))| guards[guard].check_out(at, step.policy)).collect();
        let result = work(&mut held);
        // New buckets go in last, since making room would drop those that are still checked out.
        for are_new in [false, true] {
            let due = buckets().zip(&mut held).filter(|(_, held)| held.is_new == are_new);
            for ((step, (at, guard)), held) in due {
                guards[guard].check_in(at, step, held, now, counts);
            }
        }
        result
    }
}

async fn sweep<N: Note>(store: Weak<Shared<N>>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(store) = store.upgrade() else { return };
        clock::correct_drift();
        for shard in &store.shards {
            let now = store.manual_clock.get().unwrap_or(&Clock::Monotonic).now();
            shard.lock().sweep(now, &store.counts);
            // This thread may also carry Redis traffic.
            tokio::task::yield_now().await;
        }
    }
}
