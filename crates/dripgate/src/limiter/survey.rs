//! Reads what each caller has used of a policy's limits, a few buckets at a time.

use super::{Backend, RateLimiter};
use crate::clock::Clock;
use crate::engine::BucketState;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::store::MemoryStore;
use crate::store::listing::{Position, Progress};

/// A walk over the buckets of one policy's name. It writes nothing.
///
/// A bucket that lasts from start to end is met, unless its slot moves between shards. On Redis it
/// may be met twice.
pub struct Survey<'a> {
    source: Source,
    clock: &'a Clock,
    policy: &'a Policy,
    /// For each limit, the ids that it is stored under. A tier may give it another algorithm.
    ids: Vec<Vec<u64>>,
    position: Position,
}

enum Source {
    Memory(MemoryStore),
    #[cfg(feature = "redis")]
    Redis(crate::store::RedisListing),
}

/// What one caller has in use of one limit.
#[derive(Clone, Copy, Debug)]
pub struct Used<'a> {
    /// `None` if the memory store had no room for the key's text.
    pub key: Option<&'a Key>,
    /// The limit's position in the policy.
    pub limit: usize,
    /// The tokens in use. A debt or a queue takes it over the capacity.
    pub tokens: u64,
    /// That of the tier or override under which the caller was last charged.
    pub capacity: u64,
    /// Whether the bucket is under a ban.
    pub is_banned: bool,
}

impl<'a> Survey<'a> {
    /// Starts at a [`cursor`](Self::cursor), or from the beginning if that is empty.
    pub fn new(limiter: &'a RateLimiter, policy: &'a Policy, cursor: &str) -> Result<Self> {
        let source = match &limiter.0.backend {
            Backend::Memory(memory) => Source::Memory(memory.clone()),
            #[cfg(feature = "redis")]
            Backend::Remote(remote) if let Some(redis) = remote.redis() => {
                Source::Redis(crate::store::RedisListing::new(redis.clone()))
            }
            Backend::Remote(_) => {
                return Err(Error::invalid("a custom store cannot list its buckets"));
            }
        };
        let limits = policy.limits().iter().zip(policy.specs());
        let ids = limits.map(|(limit, spec)| limit.ids().chain([spec.shape.id]).collect());
        let (clock, position) = (limiter.clock(), cursor.parse()?);
        Ok(Self { source, clock, policy, ids: ids.collect(), position })
    }

    /// Where a later survey of the same store goes on from.
    pub fn cursor(&self) -> String {
        self.position.to_string()
    }

    /// Reads a few hundred keys. In memory, `found` runs under a lock that decisions wait for.
    pub async fn step(&mut self, mut found: impl FnMut(Used<'_>) + Send) -> Result<Progress> {
        let Self { source, clock, policy, ids, position } = self;
        let visit = &mut |key: Option<Key>, state: &BucketState, now| {
            let now = state.time(clock.manual().map_or(now, |clock| clock.micros()));
            for (limit, ids) in ids.iter().enumerate() {
                // The version that was written last comes first.
                let entry = state.entries.iter().find(|entry| ids.contains(&entry.shape.id));
                let Some(entry) = entry else { continue };
                let (tokens, capacity) = (entry.load(now), entry.shape.capacity);
                if tokens > 0 {
                    let is_banned = state.banned_until > now;
                    found(Used { key: key.as_ref(), limit, tokens, capacity, is_banned });
                }
            }
        };
        match source {
            Source::Memory(memory) => Ok(memory.list(policy, position, clock.now(), visit)),
            #[cfg(feature = "redis")]
            Source::Redis(listing) => listing.step(policy, position, visit).await,
        }
    }
}
