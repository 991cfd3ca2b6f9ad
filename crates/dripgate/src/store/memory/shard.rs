//! The buckets under one lock.

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::Census;
use super::slot::{Slot, State};
use crate::engine::{self, Ledger, Operation, Outcome, Step};
use crate::policy::Policy;
use crate::time::Micros;

/// A shard smaller than this is left to the periodic sweep.
const SMALLEST_SWEEP: usize = 256;
/// Eviction ranks the whole shard, so it makes room for many buckets at once.
const EVICT_ONE_IN: usize = 16;

/// Slots lie side by side and the table holds only their numbers, so its spare room costs little.
pub(super) struct Shard {
    index: HashTable<u32>,
    slots: Vec<Slot>,
    hasher: RandomState,
    /// The size at which to sweep before growing further.
    sweep_at: usize,
}

#[inline]
pub(super) fn hash_of(seed: &RandomState, policy: &Policy, key: &[u8]) -> u64 {
    let mut hasher = seed.build_hasher();
    hasher.write(key);
    hasher.write_u64(policy.prepared().name_hash);
    hasher.finish()
}

fn rehash<'a>(seed: &'a RandomState, slots: &'a [Slot]) -> impl Fn(&u32) -> u64 + 'a {
    move |&number| {
        let slot = &slots[number as usize];
        hash_of(seed, slot.policy(), slot.key())
    }
}

impl Shard {
    pub(super) fn new(hasher: RandomState) -> Self {
        Self { index: HashTable::new(), slots: Vec::new(), hasher, sweep_at: SMALLEST_SWEEP }
    }

    #[inline(always)]
    fn find(&self, hash: u64, step: &Step<'_>) -> Option<usize> {
        let number = self.index.find(hash, |&number| {
            let slot = &self.slots[number as usize];
            slot.key() == step.key.as_bytes() && slot.policy().shares_buckets_with(step.policy)
        });
        number.map(|&number| number as usize)
    }

    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        hash: u64,
        step: &Step<'_>,
        now: Micros,
        census: &Census,
    ) -> Outcome {
        let found = self.find(hash, step);
        if let Some(number) = found
            && let Operation::Take { cost } = step.operation
            && let State::Lone(policy, usage) = &mut self.slots[number].state
            && policy.is(step.policy)
            && let Some(outcome) = engine::take_from_lone_limit(usage, step.policy, cost, now)
        {
            return outcome;
        }
        self.apply_in_general(hash, found, step, now, census)
    }

    #[inline(never)]
    fn apply_in_general(
        &mut self,
        hash: u64,
        found: Option<usize>,
        step: &Step<'_>,
        now: Micros,
        census: &Census,
    ) -> Outcome {
        let mut ledger = self.take_ledger(found);
        let outcome = engine::apply_one(&mut ledger, step.policy, step.operation, now);
        self.save(hash, found, step, ledger, &outcome, census);
        outcome
    }

    /// Moves a bucket's ledger out, until [`check_in`](Self::check_in).
    pub(super) fn check_out(&mut self, hash: u64, step: &Step<'_>) -> Ledger {
        self.take_ledger(self.find(hash, step))
    }

    pub(super) fn check_in(
        &mut self,
        hash: u64,
        step: &Step<'_>,
        ledger: Ledger,
        outcome: &Outcome,
        census: &Census,
    ) {
        // Checking in another bucket may have moved this one's slot, or dropped it.
        self.save(hash, self.find(hash, step), step, ledger, outcome, census);
    }

    fn take_ledger(&mut self, found: Option<usize>) -> Ledger {
        found.map(|number| self.slots[number].take_ledger()).unwrap_or_default()
    }

    fn save(
        &mut self,
        hash: u64,
        found: Option<usize>,
        step: &Step<'_>,
        ledger: Ledger,
        outcome: &Outcome,
        census: &Census,
    ) {
        let is_live = ledger.expires() > outcome.now;
        match found {
            Some(number) if outcome.wrote && !is_live => self.remove(number, census),
            Some(number) => {
                self.slots[number].put_back(ledger, outcome.wrote.then_some(step.policy))
            }
            None if is_live => self.insert(hash, Slot::new(step, ledger), outcome.now, census),
            None => {}
        }
    }

    fn insert(&mut self, hash: u64, slot: Slot, now: Micros, census: &Census) {
        if self.slots.len() >= self.sweep_at {
            self.sweep(now, census);
        }
        if census.buckets.fetch_add(1, Relaxed) >= census.max_buckets {
            self.evict(now, census);
        }
        if self.slots.len() == self.slots.capacity() {
            // Doubling would leave up to half of the memory unused.
            self.slots.reserve_exact(self.slots.len() / 16 + 4);
        }
        self.slots.push(slot);
        let number = self.slots.len() as u32 - 1;
        self.index.insert_unique(hash, number, rehash(&self.hasher, &self.slots));
    }

    /// Removes a slot, and moves the last one into its place.
    fn remove(&mut self, number: usize, census: &Census) {
        let (gone, last) = (number as u32, self.slots.len() as u32 - 1);
        let hashes = [gone, last].map(|number| rehash(&self.hasher, &self.slots)(&number));
        if let Ok(entry) = self.index.find_entry(hashes[0], |&number| number == gone) {
            entry.remove();
        }
        if let Some(moved) = self.index.find_mut(hashes[1], |&number| number == last) {
            *moved = gone;
        }
        self.slots.swap_remove(number);
        census.buckets.fetch_sub(1, Relaxed);
    }

    /// Drops the expired buckets.
    pub(super) fn sweep(&mut self, now: Micros, census: &Census) {
        for number in (0..self.slots.len()).rev() {
            if self.slots[number].has_expired(now) {
                self.remove(number, census);
            }
        }
        self.sweep_at = SMALLEST_SWEEP.max(2 * self.slots.len());
        if self.slots.capacity() > 2 * self.sweep_at {
            self.slots.shrink_to_fit();
            self.index.shrink_to_fit(rehash(&self.hasher, &self.slots));
        }
    }

    /// Drops the buckets whose loss pardons the least.
    fn evict(&mut self, now: Micros, census: &Census) {
        let mut ranked: Vec<_> = self.slots.iter().map(|slot| slot.worth(now)).zip(0..).collect();
        let count = ranked.len().div_ceil(EVICT_ONE_IN);
        if count < ranked.len() {
            ranked.select_nth_unstable(count);
        }
        ranked.truncate(count);
        // A ban goes only when nothing else can.
        if ranked.iter().any(|&(worth, _)| worth < Some(Ledger::BANNED)) {
            ranked.retain(|&(worth, _)| worth < Some(Ledger::BANNED));
        }
        ranked.sort_unstable_by_key(|&(_, number)| std::cmp::Reverse(number));
        for (worth, number) in ranked {
            census.evictions.fetch_add(worth.is_some().into(), Relaxed);
            self.remove(number, census);
        }
    }
}
