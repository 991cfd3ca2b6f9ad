//! Remembers refusals for a moment, so that a flood is refused without asking the store.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use hashbrown::HashTable;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::engine::{Operation, Outcome, Outcomes, Refusal, Source, Step};
use crate::key::Key;
use crate::policy::Policy;
use crate::time::Micros;

const LONGEST_MEMORY: Micros = 1_000_000;
const SHARDS: usize = 64;
const REFUSALS_PER_SHARD: usize = 1024;

pub(super) struct FirstPass {
    shards: [Mutex<Shard>; SHARDS],
    hasher: foldhash::fast::RandomState,
    /// Counts the calls that have given tokens back.
    pardons: AtomicU64,
}

#[derive(Default)]
struct Shard {
    refusals: HashTable<Remembered>,
    /// The count of pardons just after the last one here. A refusal to a call that began before it
    /// may be out of date.
    last_pardon: u64,
    swept_at: Micros,
}

struct Remembered {
    policy: Policy,
    key: Key,
    cost: u64,
    outcome: Outcome,
    /// When the call began, on this process's clock. The store decided no earlier.
    since: Micros,
    until: Micros,
}

/// What was so when a call set out for the store.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    at: Micros,
    pardons: u64,
}

impl Default for FirstPass {
    fn default() -> Self {
        let shards = std::array::from_fn(|_| Mutex::default());
        Self { shards, hasher: Default::default(), pardons: 0.into() }
    }
}

impl Remembered {
    fn is_for(&self, step: &Step<'_>) -> bool {
        self.key == *step.key && self.policy.shares_buckets_with(step.policy)
    }
}

impl FirstPass {
    fn hash(&self, policy: &Policy, key: &Key) -> u64 {
        self.hasher.hash_one((key.as_bytes(), policy.prepared().name_hash))
    }

    fn shard(&self, hash: u64) -> &Mutex<Shard> {
        &self.shards[(hash >> 40) as usize % SHARDS]
    }

    /// Refuses the steps if one of them is known to be refused.
    pub(super) fn recall(&self, steps: &[Step<'_>], now: Micros) -> Option<Outcomes> {
        let known: SmallVec<[_; 2]> = steps.iter().map(|step| self.recall_one(step, now)).collect();
        let unknown = Outcome::blank(known.iter().flatten().next()?.now);
        Some(known.into_iter().map(|refusal| refusal.unwrap_or(unknown)).collect())
    }

    fn recall_one(&self, step: &Step<'_>, now: Micros) -> Option<Outcome> {
        let Operation::Take { cost } = step.operation else { return None };
        let hash = self.hash(step.policy, step.key);
        let shard = self.shard(hash).lock();
        let known = shard.refusals.find(hash, |known| known.is_for(step))?;
        let applies = known.policy.is(step.policy)
            && (known.cost..=step.policy.prepared().largest_cost).contains(&cost)
            && (known.since..known.until).contains(&now);
        applies.then(|| Outcome { now: known.outcome.now + (now - known.since), ..known.outcome })
    }

    pub(super) fn begin(&self, now: Micros) -> Departure {
        Departure { at: now, pardons: self.pardons.load(SeqCst) }
    }

    /// Takes note of a call that is over. `outcomes` is empty if it failed.
    pub(super) fn learn(&self, departure: Departure, steps: &[Step<'_>], outcomes: &[Outcome]) {
        for (index, step) in steps.iter().enumerate() {
            match (step.operation, outcomes.get(index)) {
                (Operation::Take { cost }, Some(outcome))
                    if outcome.source == Source::Store
                        && matches!(
                            outcome.refusal,
                            Some(Refusal::Exhausted | Refusal::Banned)
                        ) =>
                {
                    self.remember(departure, step, cost, *outcome);
                }
                (operation, _) if operation.least_cost().is_none() => self.forget(step, true),
                // A cheaper call has passed, so the remembered wait is now too short.
                (_, Some(outcome)) if outcome.wrote => self.forget(step, false),
                _ => {}
            }
        }
    }

    fn remember(&self, departure: Departure, step: &Step<'_>, cost: u64, outcome: Outcome) {
        let hash = self.hash(step.policy, step.key);
        let mut shard = self.shard(hash).lock();
        let since = departure.at;
        if since.abs_diff(shard.swept_at) > LONGEST_MEMORY {
            shard.refusals.retain(|known| known.until > since);
            shard.swept_at = since;
        }
        if let Ok(outdated) = shard.refusals.find_entry(hash, |known| known.is_for(step)) {
            outdated.remove();
        }
        if shard.last_pardon <= departure.pardons && shard.refusals.len() < REFUSALS_PER_SHARD {
            let until = since + outcome.until(outcome.ready_at).min(LONGEST_MEMORY);
            let (policy, key) = (step.policy.clone(), step.key.clone());
            let refusal = Remembered { policy, key, cost, outcome, since, until };
            shard
                .refusals
                .insert_unique(hash, refusal, |known| self.hash(&known.policy, &known.key));
        }
    }

    fn forget(&self, step: &Step<'_>, is_pardon: bool) {
        let hash = self.hash(step.policy, step.key);
        let mut shard = self.shard(hash).lock();
        if is_pardon {
            shard.last_pardon = self.pardons.fetch_add(1, SeqCst) + 1;
        }
        if let Ok(known) = shard.refusals.find_entry(hash, |known| known.is_for(step)) {
            known.remove();
        }
    }
}
