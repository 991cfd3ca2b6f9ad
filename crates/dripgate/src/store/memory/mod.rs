#[cfg(feature = "http")]
pub(crate) mod listing;
mod lock;
mod names;
mod shard;
mod shards;
mod slot;
mod table;

use std::fmt;

pub(crate) use self::shards::{DEFAULT_MAX_BUCKETS, Shards};
pub(crate) use self::slot::{Held, Note, Stored};
use super::{Answer, Call, Reply, Response, Snapshot, Store};
use crate::clock::Clock;
use crate::engine::{self, BucketState, Operation, Outcome, Outcomes, PlainTake, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;

/// Keeps buckets in this process. Clones share them.
///
/// A key of more than 15 bytes is kept as a 120-bit digest under a secret of this store's own.
///
/// It drops expired buckets by itself. At its cap it drops the buckets that are nearest to full, and
/// banned ones last, so a flood of new keys does not pardon a limited caller.
#[derive(Clone)]
pub struct MemoryStore(Shards<()>);

impl MemoryStore {
    /// A store for up to a million buckets.
    pub fn new() -> Self {
        Self::with_max_buckets(DEFAULT_MAX_BUCKETS)
    }

    /// A store for up to `max_buckets`, and at least one. It takes memory only as it fills.
    pub fn with_max_buckets(max_buckets: usize) -> Self {
        Self(Shards::new(max_buckets))
    }

    /// How many buckets it holds, counting expired ones that it has yet to drop.
    pub fn buckets(&self) -> usize {
        self.0.len()
    }

    /// How many unexpired buckets it has dropped to stay under its cap.
    pub fn evictions(&self) -> u64 {
        self.0.evictions()
    }

    pub(crate) fn follow(&self, clock: &Clock) {
        self.0.follow(clock);
    }

    /// The outcome of a take, if it is a [`PlainTake`] on a bucket of one usage.
    #[inline(always)]
    pub(crate) fn take_lone(
        &self,
        policy: &Policy,
        key: &Key,
        cost: u64,
        clock: &Clock,
    ) -> Option<Outcome> {
        let spec = policy.lone_spec()?;
        let take = PlainTake::of(policy, Operation::Take { cost }, clock.now())?;
        let address = self.0.address(policy, key);
        let mut shard = self.0.lock(address);
        let Stored::Lone(_, usage) = shard.written_by(address, policy)? else { return None };
        let judged = take.on_usage(spec, usage)?;
        drop(shard);
        Some(judged.outcome())
    }

    #[inline(never)]
    pub(crate) fn apply_one(&self, step: &Step<'_>, clock: &Clock) -> Outcome {
        let (now, address) = (clock.now(), self.0.address(step.policy, step.key));
        let mut shard = self.0.lock(address);
        if let Some(take) = PlainTake::of(step.policy, step.operation, now)
            && let Some(stored) = shard.written_by(address, step.policy)
            && let Some(outcome) = stored.take(take)
        {
            return outcome;
        }
        shard.with(address, step, now, self.0.counts(), |bucket| {
            let outcome = engine::apply_one(&mut bucket.state, step.policy, step.operation, now);
            bucket.writer = outcome.wrote.then_some(step.policy);
            outcome
        })
    }

    pub(crate) fn apply_all(&self, steps: &[Step<'_>], clock: &Clock) -> Outcomes {
        if let [step] = steps {
            return Outcomes::from_buf([self.apply_one(step, clock)]);
        }
        let now = clock.now();
        let mut locked = self.0.lock_all(steps);
        let takes = steps.iter().map(|step| PlainTake::of(step.policy, step.operation, now));
        let mut outcomes = Outcomes::new();
        let take = |index: usize, take| locked.written_by(index, steps[index].policy)?.take(take);
        if PlainTake::all(takes, &mut outcomes, take).is_some() {
            return outcomes;
        }
        locked.with(steps, now, |buckets| {
            let work = buckets.iter_mut().zip(steps);
            let outcomes = engine::apply(
                work.map(|(it, step)| (&mut it.state, step.policy, step.operation, now)),
            );
            for ((bucket, step), outcome) in buckets.iter_mut().zip(steps).zip(&outcomes) {
                bucket.writer = outcome.wrote.then_some(step.policy);
            }
            outcomes
        })
    }

    /// Reads the state of a step's bucket.
    pub(crate) fn read<T>(&self, step: &Step<'_>, read: impl FnOnce(&BucketState) -> T) -> T {
        self.0.with(step, 0, |bucket| read(&bucket.state))
    }
}

impl Store for MemoryStore {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        self.follow(call.clock);
        let outcomes = self.apply_all(call.steps, call.clock);
        let snapshot = |step| Some(Snapshot::whole(step, self.read(step, BucketState::clone)));
        let snapshots = call.steps.iter().map(snapshot).collect();
        Ok(Reply(Response::Applied(Box::new(Answer { outcomes, snapshots }))))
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
            .field("max_buckets", &self.0.counts().max_buckets)
            .finish()
    }
}
