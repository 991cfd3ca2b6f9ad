//! A hash table of slots, by linear probing.
//!
//! The usual table doubles as it grows, and so takes up to half as much memory again. This one grows by
//! a quarter.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::slot::{Fingerprint, Note, Slot};
use crate::policy::Policy;

/// Up to this many buckets, the table is kept half empty, which costs little and shortens searches.
const SMALL: usize = 512;

pub(super) struct Table<N> {
    /// At least one is always vacant.
    slots: Box<[Slot<N>]>,
    len: usize,
    seed: RandomState,
}

/// The low half places a bucket in its table, and the high half is free for other uses.
#[inline(always)]
pub(super) fn hash_of(seed: &RandomState, policy: &Policy, key: Fingerprint) -> u64 {
    seed.hash_one(key ^ u128::from(policy.prepared().name_hash) << 64)
}

/// How many slots to allocate for this many buckets.
fn room_for(buckets: usize) -> usize {
    if buckets <= SMALL { 3 * buckets + 1 } else { buckets * 7 / 5 }
}

impl<N: Note> Table<N> {
    pub(super) fn new(seed: RandomState) -> Self {
        Self { slots: Box::new([Slot::default()]), len: 0, seed }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (((hash & u64::from(u32::MAX)) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, place: usize) -> usize {
        if place + 1 < self.slots.len() { place + 1 } else { 0 }
    }

    /// The place of a bucket, which holds until the table next changes.
    #[inline(always)]
    pub(super) fn find(&self, hash: u64, policy: &Policy, key: Fingerprint) -> Option<usize> {
        let mut place = self.home(hash);
        loop {
            let slot = &self.slots[place];
            if slot.key == key && slot.stored.policy()?.shares_buckets_with(policy) {
                return Some(place);
            }
            if slot.key == 0 {
                return None;
            }
            place = self.after(place);
        }
    }

    #[inline(always)]
    pub(super) fn at(&mut self, place: usize) -> &mut Slot<N> {
        &mut self.slots[place]
    }

    /// Each bucket, with its place and its hash.
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Slot<N>, u64)> {
        self.slots
            .iter()
            .enumerate()
            .filter_map(|(place, slot)| Some((place, slot, self.hash(slot)?)))
    }

    /// The buckets of about `slots` slots, from the low half of a hash on, and the half to go on
    /// from, or 0 at the end. Homes rise with that half, so a walk holds while the table is rebuilt.
    #[cfg(feature = "http")]
    pub(super) fn stretch(
        &self,
        from: u32,
        slots: usize,
    ) -> (impl Iterator<Item = (&Slot<N>, u64)>, u32) {
        let width = (((slots as u64) << 32) / self.slots.len() as u64).max(1);
        let last = from.saturating_add(u32::try_from(width - 1).unwrap_or(u32::MAX));
        let (start, end) = (self.home(from.into()), self.home(last.into()));
        let around = self.slots[start..].iter().chain(&self.slots[..start]).enumerate();
        // A bucket lies between its home and the next vacant slot.
        let near = around.take_while(move |(step, slot)| start + step < end || slot.key != 0);
        let hashed = near.filter_map(|(_, slot)| Some((slot, self.hash(slot)?)));
        let within = hashed.filter(move |&(_, hash)| (from..=last).contains(&(hash as u32)));
        (within, last.wrapping_add(1))
    }

    /// `None` for a vacant slot.
    fn hash(&self, slot: &Slot<N>) -> Option<u64> {
        Some(hash_of(&self.seed, slot.stored.policy()?, slot.key))
    }

    /// Adds a bucket that is not there yet.
    pub(super) fn insert(&mut self, slot: Slot<N>) {
        self.len += 1;
        let most = if self.len <= SMALL { self.slots.len() / 2 } else { self.slots.len() * 7 / 8 };
        if self.len > most {
            self.rebuild();
        }
        self.settle(slot);
    }

    fn settle(&mut self, slot: Slot<N>) {
        let Some(hash) = self.hash(&slot) else { return };
        let mut place = self.home(hash);
        while self.slots[place].key != 0 {
            place = self.after(place);
        }
        self.slots[place] = slot;
    }

    fn rebuild(&mut self) {
        let vacant = std::iter::repeat_with(Slot::default).take(room_for(self.len)).collect();
        let old = std::mem::replace(&mut self.slots, vacant);
        old.into_iter().for_each(|slot| self.settle(slot));
    }

    pub(super) fn remove(&mut self, mut place: usize) {
        self.slots[place] = Slot::default();
        self.len -= 1;
        // A search stops at a vacant slot, so the buckets behind this one are placed again.
        loop {
            place = self.after(place);
            let behind = std::mem::take(&mut self.slots[place]);
            if behind.key == 0 {
                return;
            }
            self.settle(behind);
        }
    }

    /// Removes the buckets at these places, and gives their memory back.
    pub(super) fn remove_all(&mut self, places: &[usize]) {
        if !places.is_empty() {
            places.iter().for_each(|&place| self.slots[place] = Slot::default());
            self.len -= places.len();
            self.rebuild();
        }
    }
}
