use smallvec::SmallVec;

use super::claim::Claim;
#[cfg(feature = "http")]
use crate::algorithm::Kind;
use crate::algorithm::{Log, Shape, Spec, Usage};
use crate::policy::{HOUSEKEEPING_NAME, Policy};
use crate::time::{HORIZON, Micros};

/// All that a store keeps for one bucket. A bucket that does not exist has no entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct BucketState {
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
    pub(crate) claim: Claim,
    pub(crate) log: Log,
}

impl Entry {
    /// An entry that has expired, from which a limit starts anew.
    pub(super) fn absent(shape: Shape) -> Self {
        let (usage, claim, log) = Default::default();
        Self { shape, unseen: 0, expires: 0, usage, claim, log }
    }

    /// The usage of its own limit at the bucket's time.
    #[inline(always)]
    pub(super) fn usage_at(&self, spec: &Spec, at: Micros) -> Usage {
        let (usage, log) = match self.expires > at {
            true => (self.usage, &self.log),
            false => (spec.initial_usage(at), Log::EMPTY),
        };
        spec.advance(usage, log, at)
    }

    /// The tokens that weigh on the version that wrote it, at the bucket's time.
    #[cfg(feature = "http")]
    pub(crate) fn load(&self, now: Micros) -> u64 {
        // `extra` is the end of a calendar's window, which the shape alone does not give.
        let has_ended = self.shape.kind == Kind::Calendar && now >= self.usage.extra;
        if has_ended || self.expires <= now {
            return 0;
        }
        let spec = Spec {
            shape: self.shape,
            initial: self.shape.capacity,
            queue: 0,
            counts_calls: false,
            #[cfg(feature = "calendar")]
            calendar: None,
        };
        spec.load(spec.advance(self.usage, &self.log, now))
    }
}

/// After a write at `at`, keeps those of a policy's `own` entries that must be remembered for as long
/// as anything else of its bucket.
#[inline(always)]
pub(super) fn linger(own: &mut [Entry], policy: &Policy, at: Micros, banned_until: Micros) {
    let policy = policy.prepared();
    if policy.linger > 0 {
        let least = (at + policy.linger).max(banned_until);
        let life = own.iter().map(|entry| entry.expires).fold(least, Micros::max);
        for (_, entry) in policy.specs.iter().zip(own).filter(|(spec, _)| spec.remembers()) {
            entry.expires = (life + policy.grace).min(HORIZON);
        }
    }
}

impl BucketState {
    /// The least [worth](Self::worth) of a bucket under a ban.
    pub(crate) const BANNED: u64 = 1 << 63;

    /// The instant from which nothing in the bucket matters.
    pub(crate) fn expires(&self) -> Micros {
        self.entries.iter().map(|entry| entry.expires).fold(self.banned_until, Micros::max)
    }

    /// The bucket's own time, which stands still while the store's clock is behind its last write.
    #[inline]
    pub(crate) fn time(&self, now: Micros) -> Micros {
        self.entries.iter().map(|entry| entry.usage.at).fold(now, Micros::max)
    }

    /// The usage alone, if that and the policy say all that the state does.
    pub(crate) fn to_lone_usage(&self, policy: &Policy) -> Option<Usage> {
        let ([entry], Some(spec)) = (&self.entries[..], policy.lone_spec()) else { return None };
        let is_plain = self.banned_until == 0
            && entry.unseen == 0
            && entry.claim.until == 0
            && entry.shape == spec.shape
            && !spec.remembers()
            && entry.expires == spec.full_at(entry.usage, Log::EMPTY).min(HORIZON);
        is_plain.then_some(entry.usage)
    }

    /// The inverse of [`to_lone_usage`](Self::to_lone_usage).
    pub(crate) fn from_lone_usage(policy: &Policy, usage: Usage) -> Self {
        let spec = &policy.specs()[0];
        let expires = spec.full_at(usage, Log::EMPTY).min(HORIZON);
        let entry = Entry { expires, usage, ..Entry::absent(spec.shape) };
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
            // A ticket's mark is a hold-off too, but losing it pardons no one.
            let is_ticket = policy.name() == HOUSEKEEPING_NAME;
            return Some(if is_ticket {
                WHOLE as u64 / 2
            } else {
                Self::BANNED + self.banned_until
            });
        }
        let live = self.entries.iter().enumerate().filter(|(_, entry)| entry.expires > now);
        live.map(|(index, entry)| {
            let capacity = entry.shape.capacity;
            let pardoned = match policy.specs().get(index).filter(|spec| spec.shape == entry.shape)
            {
                Some(spec) => {
                    let load = spec.load(spec.advance(entry.usage, &entry.log, now));
                    load.saturating_sub(capacity - spec.initial)
                }
                None => entry.usage.used,
            };
            let share = u128::from(pardoned) * WHOLE / u128::from(capacity);
            share.min(u128::from(Self::BANNED - 1)) as u64
        })
        .max()
    }
}
