//! The buckets under one lock, and which of them to drop.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::quality::RandomState;

use super::names::Names;
use super::slot::{Fingerprint, Held, Note, Slot, Stored};
use super::table::Table;
use crate::engine::{BucketState, Step};
use crate::key::Key;
use crate::policy::Policy;
use crate::time::Micros;

/// A shard smaller than this is left to the periodic sweep.
const SMALLEST_SWEEP: usize = 256;
/// Eviction ranks the whole shard, so it makes room for many buckets at once.
const EVICT_ONE_IN: usize = 16;

/// Where a bucket is kept.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub(super) key: Fingerprint,
    pub(super) hash: u64,
}

/// Counts across all shards, apart from the fields that every call reads.
#[repr(align(64))]
pub(super) struct Counts {
    pub(super) max_buckets: usize,
    pub(super) buckets: AtomicUsize,
    pub(super) evictions: AtomicU64,
}

#[repr(align(64))]
pub(super) struct Shard<N> {
    pub(super) table: Table<N>,
    pub(super) names: Option<Names>,
    /// The size at which to sweep before growing further.
    sweep_at: usize,
}

impl<N: Note> Shard<N> {
    pub(super) fn new(seed: RandomState, names: Option<Names>) -> Self {
        Self { table: Table::new(seed), names, sweep_at: SMALLEST_SWEEP }
    }

    #[inline(always)]
    fn find(&self, address: Address, policy: &Policy) -> Option<usize> {
        self.table.find(address.hash, policy, address.key)
    }

    /// The bucket, if this very policy wrote it last.
    #[inline(always)]
    pub(super) fn written_by(&mut self, address: Address, policy: &Policy) -> Option<&mut Stored> {
        let stored = &mut self.slot(address, policy)?.stored;
        stored.policy()?.is(policy).then_some(stored)
    }

    #[inline(always)]
    pub(super) fn slot(&mut self, address: Address, policy: &Policy) -> Option<&mut Slot<N>> {
        Some(self.table.at(self.find(address, policy)?))
    }

    #[inline]
    pub(super) fn with<'a, T>(
        &mut self,
        address: Address,
        step: &Step<'_>,
        now: Micros,
        counts: &Counts,
        work: impl FnOnce(&mut Held<'a, N>) -> T,
    ) -> T {
        let found = self.find(address, step.policy);
        let mut bucket = self.take(found);
        let result = work(&mut bucket);
        self.save(address, step.key, found, &mut bucket, now, counts);
        result
    }

    /// Moves a bucket out, until [`check_in`](Self::check_in).
    pub(super) fn check_out<'a>(&mut self, address: Address, policy: &Policy) -> Held<'a, N> {
        self.take(self.find(address, policy))
    }

    pub(super) fn check_in(
        &mut self,
        address: Address,
        step: &Step<'_>,
        bucket: &mut Held<'_, N>,
        now: Micros,
        counts: &Counts,
    ) {
        // Checking in another bucket may have moved this one's slot.
        self.save(address, step.key, self.find(address, step.policy), bucket, now, counts);
    }

    #[inline]
    fn take<'a>(&mut self, found: Option<usize>) -> Held<'a, N> {
        let slot = found.map(|place| self.table.at(place));
        let taken = slot.map(|slot| (slot.stored.take_state(), std::mem::take(&mut slot.note)));
        let (state, note) = taken.unwrap_or_default();
        Held { state, note, is_new: found.is_none(), writer: None }
    }

    #[inline]
    fn save(
        &mut self,
        address: Address,
        key: &Key,
        found: Option<usize>,
        bucket: &mut Held<'_, N>,
        now: Micros,
        counts: &Counts,
    ) {
        let (state, note) = (std::mem::take(&mut bucket.state), std::mem::take(&mut bucket.note));
        let is_live = state.expires() > note.time(now);
        match (found, bucket.writer) {
            (Some(place), Some(_)) if !is_live => {
                self.table.remove(place);
                self.forget_name(address.hash);
                counts.buckets.fetch_sub(1, Relaxed);
            }
            (Some(place), writer) => {
                let slot = self.table.at(place);
                match writer {
                    Some(writer) => slot.stored.update(writer, state),
                    None => slot.stored.put_back(state),
                }
                slot.note = note;
            }
            (None, Some(writer)) if is_live => {
                self.make_room(now, counts);
                let stored = Stored::new(writer, state);
                self.table.insert(Slot { key: address.key, stored, note });
                if let Some(names) = &mut self.names {
                    names.keep(address.hash, key);
                }
            }
            (None, _) => {}
        }
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = &N> {
        self.table.iter().map(|(_, slot, _)| &slot.note)
    }

    fn make_room(&mut self, now: Micros, counts: &Counts) {
        if self.table.len() >= self.sweep_at {
            self.sweep(now, counts);
        }
        if counts.buckets.fetch_add(1, Relaxed) >= counts.max_buckets {
            self.evict(now, counts);
        }
    }

    fn forget_name(&mut self, hash: u64) {
        if let Some(names) = &mut self.names {
            names.forget(hash);
        }
    }

    fn remove_all(&mut self, (places, hashes): (Vec<usize>, Vec<u64>), counts: &Counts) {
        hashes.into_iter().for_each(|hash| self.forget_name(hash));
        self.table.remove_all(&places);
        counts.buckets.fetch_sub(places.len(), Relaxed);
    }

    /// Drops the expired buckets.
    pub(super) fn sweep(&mut self, now: Micros, counts: &Counts) {
        let has_expired = |slot: &Slot<N>| slot.stored.state().expires() <= slot.note.time(now);
        let expired = self.table.iter().filter(|(_, slot, _)| has_expired(slot));
        self.remove_all(expired.map(|(place, _, hash)| (place, hash)).collect(), counts);
        self.sweep_at = SMALLEST_SWEEP.max(2 * self.table.len());
    }

    /// Drops the buckets whose loss pardons the least.
    fn evict(&mut self, now: Micros, counts: &Counts) {
        // Ties go by the hash's high half. By place, they would empty one end of the table.
        let ranks = self
            .table
            .iter()
            .map(|(place, slot, hash)| (slot.stored.worth(slot.note.time(now)), hash, place));
        let mut ranked: Vec<_> = ranks.collect();
        let count = ranked.len().div_ceil(EVICT_ONE_IN);
        if count < ranked.len() {
            ranked.select_nth_unstable(count);
        }
        ranked.truncate(count);
        // A ban goes only when nothing else can.
        if ranked.iter().any(|&(worth, ..)| worth < Some(BucketState::BANNED)) {
            ranked.retain(|&(worth, ..)| worth < Some(BucketState::BANNED));
        }
        let unexpired = ranked.iter().filter(|(worth, ..)| worth.is_some()).count();
        counts.evictions.fetch_add(unexpired as u64, Relaxed);
        self.remove_all(ranked.into_iter().map(|(_, hash, place)| (place, hash)).collect(), counts);
    }
}
