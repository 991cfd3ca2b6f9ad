//! The buckets under one lock, and which of them to drop.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::quality::RandomState;

use super::slot::{Fingerprint, Slot, State};
use super::table::Table;
use super::{Address, Census};
use crate::algorithm::Usage;
use crate::engine::{self, Ledger, Outcome, Step};
use crate::policy::Policy;
use crate::time::Micros;

/// A shard smaller than this is left to the periodic sweep.
const SMALLEST_SWEEP: usize = 256;
/// Eviction ranks the whole shard, so it makes room for many buckets at once.
const EVICT_ONE_IN: usize = 16;

pub(super) struct Shard {
    table: Table,
    /// The size at which to sweep before growing further.
    sweep_at: usize,
}

impl Shard {
    pub(super) fn new(seed: RandomState) -> Self {
        Self { table: Table::new(seed), sweep_at: SMALLEST_SWEEP }
    }

    #[inline(always)]
    fn find(&self, address: Address, policy: &Policy) -> Option<usize> {
        self.table.find(address.hash, policy, address.key)
    }

    /// The bucket's usage, if that is all that it holds and this very policy wrote it.
    #[inline(always)]
    pub(super) fn lone_usage(&mut self, address: Address, policy: &Policy) -> Option<&mut Usage> {
        match &mut self.table.at(self.find(address, policy)?).state {
            State::Lone(writer, usage) if writer.is(policy) => Some(usage),
            _ => None,
        }
    }

    /// Takes the address in parts, so that the caller can keep it in registers.
    #[inline(never)]
    pub(super) fn apply(
        &mut self,
        key: Fingerprint,
        hash: u64,
        step: Step<'_>,
        now: Micros,
        census: &Census,
    ) -> Outcome {
        let address = Address { key, hash };
        let found = self.find(address, step.policy);
        let mut ledger = self.take_ledger(found);
        let outcome = engine::apply_one(&mut ledger, step.policy, step.operation, now);
        self.save(address, found, step.policy, ledger, &outcome, census);
        outcome
    }

    /// Moves a bucket's ledger out, until [`check_in`](Self::check_in).
    pub(super) fn check_out(&mut self, address: Address, policy: &Policy) -> Ledger {
        self.take_ledger(self.find(address, policy))
    }

    pub(super) fn check_in(
        &mut self,
        address: Address,
        policy: &Policy,
        ledger: Ledger,
        outcome: &Outcome,
        census: &Census,
    ) {
        // Checking in another bucket may have moved this one's slot, or dropped it.
        self.save(address, self.find(address, policy), policy, ledger, outcome, census);
    }

    #[inline]
    fn take_ledger(&mut self, found: Option<usize>) -> Ledger {
        found.map(|place| self.table.at(place).state.take_ledger()).unwrap_or_default()
    }

    #[inline]
    fn save(
        &mut self,
        address: Address,
        found: Option<usize>,
        policy: &Policy,
        ledger: Ledger,
        outcome: &Outcome,
        census: &Census,
    ) {
        let is_live = ledger.expires() > outcome.now;
        match found {
            Some(place) if outcome.wrote && !is_live => {
                self.table.remove(place);
                census.buckets.fetch_sub(1, Relaxed);
            }
            Some(place) if outcome.wrote => self.table.at(place).state.update(policy, ledger),
            Some(place) => self.table.at(place).state.put_back(ledger),
            None if is_live => {
                self.make_room(outcome.now, census);
                self.table.insert(Slot { key: address.key, state: State::new(policy, ledger) });
            }
            None => {}
        }
    }

    fn make_room(&mut self, now: Micros, census: &Census) {
        if self.table.len() >= self.sweep_at {
            self.sweep(now, census);
        }
        if census.buckets.fetch_add(1, Relaxed) >= census.max_buckets {
            self.evict(now, census);
        }
    }

    fn remove_all(&mut self, places: Vec<usize>, census: &Census) {
        self.table.remove_all(&places);
        census.buckets.fetch_sub(places.len(), Relaxed);
    }

    /// Drops the expired buckets.
    pub(super) fn sweep(&mut self, now: Micros, census: &Census) {
        let expired = self.table.iter().filter(|(_, slot, _)| slot.state.ledger().expires() <= now);
        self.remove_all(expired.map(|(place, ..)| place).collect(), census);
        self.sweep_at = SMALLEST_SWEEP.max(2 * self.table.len());
    }

    /// Drops the buckets whose loss pardons the least.
    fn evict(&mut self, now: Micros, census: &Census) {
        // Ties go by the hash's high half. By place, they would empty one end of the table.
        let ranks =
            self.table.iter().map(|(place, slot, hash)| (slot.state.worth(now), hash, place));
        let mut ranked: Vec<_> = ranks.collect();
        let count = ranked.len().div_ceil(EVICT_ONE_IN);
        if count < ranked.len() {
            ranked.select_nth_unstable(count);
        }
        ranked.truncate(count);
        // A ban goes only when nothing else can.
        if ranked.iter().any(|&(worth, ..)| worth < Some(Ledger::BANNED)) {
            ranked.retain(|&(worth, ..)| worth < Some(Ledger::BANNED));
        }
        let unexpired = ranked.iter().filter(|(worth, ..)| worth.is_some()).count();
        census.evictions.fetch_add(unexpired as u64, Relaxed);
        self.remove_all(ranked.into_iter().map(|(.., place)| place).collect(), census);
    }
}
