use smallvec::SmallVec;

use crate::algorithm::{Kind, Log, Shape, Usage};
use crate::policy::Policy;
use crate::time::{HORIZON, Micros};

/// All that a store keeps for one bucket. A bucket that does not exist has no entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    pub(crate) banned_until: Micros,
    /// First the limits of the policy that wrote last, in its order, then those of earlier ones.
    pub(crate) entries: SmallVec<[Entry; 1]>,
}

/// The usage of one version of one limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) shape: Shape,
    /// What other versions of this limit have charged since this one was written.
    pub(crate) unseen: i64,
    /// From this instant the entry counts as absent, whether or not the store has dropped it.
    pub(crate) expires: Micros,
    pub(crate) usage: Usage,
    pub(crate) log: Log,
}

impl Ledger {
    /// The least [worth](Self::worth) of a bucket under a ban.
    pub(crate) const BANNED: u64 = 1 << 63;

    /// The instant from which nothing in the bucket matters.
    pub(crate) fn expires(&self) -> Micros {
        self.entries.iter().map(|entry| entry.expires).fold(self.banned_until, Micros::max)
    }

    /// The bucket's own time, which stands still while the store's clock is behind its last write.
    pub(crate) fn time(&self, now: Micros) -> Micros {
        self.entries.iter().map(|entry| entry.usage.at).fold(now, Micros::max)
    }

    /// The usage alone, if that and the policy say all that the ledger does.
    pub(crate) fn to_lone_usage(&self, policy: &Policy) -> Option<Usage> {
        let ([entry], [spec]) = (&self.entries[..], policy.specs()) else { return None };
        let is_plain = self.banned_until == 0
            && entry.shape == spec.shape
            && spec.shape.kind != Kind::Log
            && !spec.remembers();
        is_plain.then_some(entry.usage)
    }

    /// The inverse of [`to_lone_usage`](Self::to_lone_usage).
    pub(crate) fn from_lone_usage(policy: &Policy, usage: Usage) -> Self {
        let spec = &policy.specs()[0];
        let expires = spec.full_at(usage, Log::EMPTY).min(HORIZON);
        let entry = Entry { shape: spec.shape, unseen: 0, expires, usage, log: Log::default() };
        Self { banned_until: 0, entries: SmallVec::from_buf([entry]) }
    }

    /// How much would be pardoned by forgetting the bucket now. Larger is more; `None` is nothing.
    ///
    /// Bans come last. Other buckets go by the share in use of their tightest limit, not by the
    /// time to refill, which would sacrifice every short limit to a flood on a long one.
    pub(crate) fn worth(&self, policy: &Policy, now: Micros) -> Option<u64> {
        const WHOLE: u128 = 1 << 30;
        let now = self.time(now);
        if self.banned_until > now {
            return Some(Self::BANNED + self.banned_until);
        }
        let live = self.entries.iter().enumerate().filter(|(_, entry)| entry.expires > now);
        live.map(|(index, entry)| {
            let capacity = entry.shape.capacity;
            let used = match policy.specs().get(index).filter(|spec| spec.shape == entry.shape) {
                Some(spec) if !spec.shape.kind.refills() => {
                    let room = spec.room(spec.advance(entry.usage, &entry.log, now));
                    (capacity as i64 - room) as u64
                }
                Some(spec) => {
                    let used = spec.advance(entry.usage, &entry.log, now).used;
                    // A leaky bucket refuses its caller while it holds anything at all.
                    spec.places(entry.usage).map_or(used, |_| used + used.min(1) * capacity)
                }
                None => entry.usage.used,
            };
            (u128::from(used) * WHOLE / u128::from(capacity)).min(u128::from(Self::BANNED - 1))
                as u64
        })
        .max()
    }
}
