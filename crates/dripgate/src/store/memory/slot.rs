//! One bucket in memory: 48 bytes and nothing more, if its policy has a single limit.

use std::borrow::Cow;

use crate::algorithm::Usage;
use crate::engine::{BucketState, Outcome, PlainTake};
use crate::policy::Policy;
use crate::time::Micros;

/// A short key itself, or a keyed 120-bit digest of a longer one. No key has 0.
pub(super) type Fingerprint = u128;

/// What the owner of some buckets keeps beside each.
pub(crate) trait Note: Default + Send + 'static {
    /// The time on the clock that the bucket's state is kept by, when this process's shows `now`.
    #[inline(always)]
    fn time(&self, now: Micros) -> Micros {
        now
    }
}

impl Note for () {}

/// A bucket that is out of its slot, to be read or changed.
pub(crate) struct Held<'a, N> {
    pub(crate) state: BucketState,
    pub(crate) note: N,
    /// There is no such bucket yet.
    pub(crate) is_new: bool,
    /// To be set by whoever changes the state.
    pub(crate) writer: Option<&'a Policy>,
}

#[derive(Default)]
pub(super) struct Slot<N> {
    pub(super) key: Fingerprint,
    pub(super) stored: Stored,
    pub(super) note: N,
}

/// A bucket's state, with the policy that wrote it last.
#[derive(Clone, Debug)]
pub(crate) enum Stored {
    Lone(Policy, Usage),
    /// `None` in a vacant slot. A third variant would make every slot larger.
    Full(Option<Box<(Policy, BucketState)>>),
}

impl Default for Stored {
    fn default() -> Self {
        Self::Full(None)
    }
}

impl Stored {
    pub(crate) fn new(writer: &Policy, state: BucketState) -> Self {
        match state.to_lone_usage(writer) {
            Some(usage) => Self::Lone(writer.clone(), usage),
            None => Self::Full(Some(Box::new((writer.clone(), state)))),
        }
    }

    #[inline]
    pub(crate) fn policy(&self) -> Option<&Policy> {
        match self {
            Self::Lone(policy, _) => Some(policy),
            Self::Full(full) => full.as_ref().map(|full| &full.0),
        }
    }

    /// As [`BucketState::time`].
    #[inline]
    pub(crate) fn time(&self, now: Micros) -> Micros {
        match self {
            Self::Lone(_, usage) => usage.at.max(now),
            Self::Full(full) => full.as_ref().map_or(now, |full| full.1.time(now)),
        }
    }

    /// Makes a take of the policy that wrote last. For a value from Redis, the script has checked that.
    #[inline(always)]
    pub(crate) fn take(&mut self, take: PlainTake<'_>) -> Option<Outcome> {
        match self {
            Self::Lone(policy, usage) => Some(take.on_usage(&policy.specs()[0], usage)?.outcome()),
            Self::Full(full) => take.on_state(&mut full.as_mut()?.1),
        }
    }

    /// Moves the state out, until `put_back` or `update`.
    pub(crate) fn take_state(&mut self) -> BucketState {
        match self {
            Self::Full(Some(full)) => std::mem::take(&mut full.1),
            _ => self.state().into_owned(),
        }
    }

    /// Puts back a state that has not changed.
    pub(super) fn put_back(&mut self, state: BucketState) {
        if let Self::Full(Some(full)) = self {
            full.1 = state;
        }
    }

    /// Stores a state that `writer` has changed, in place where it can.
    pub(crate) fn update(&mut self, writer: &Policy, state: BucketState) {
        match (self, state.to_lone_usage(writer)) {
            (Self::Lone(policy, usage), Some(new)) if policy.is(writer) => *usage = new,
            (Self::Full(Some(full)), None) if full.0.is(writer) => full.1 = state,
            (Self::Full(Some(full)), None) => **full = (writer.clone(), state),
            (stored, _) => *stored = Self::new(writer, state),
        }
    }

    pub(crate) fn state(&self) -> Cow<'_, BucketState> {
        match self {
            Self::Lone(policy, usage) => Cow::Owned(BucketState::from_lone_usage(policy, *usage)),
            Self::Full(full) => {
                full.as_ref().map(|full| Cow::Borrowed(&full.1)).unwrap_or_default()
            }
        }
    }

    pub(super) fn worth(&self, now: Micros) -> Option<u64> {
        self.state().worth(self.policy()?, now)
    }
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Slot<()>>() == 48);
