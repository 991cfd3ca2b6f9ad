//! One bucket in memory: 56 bytes and nothing more, for a short key and a single limit.

use std::borrow::Cow;

use crate::algorithm::Usage;
use crate::engine::{Ledger, Step};
use crate::policy::Policy;
use crate::time::Micros;

pub(super) struct Slot {
    key: SlotKey,
    pub(super) state: State,
}

/// A bucket's state, with the policy that wrote it last.
pub(super) enum State {
    Lone(Policy, Usage),
    Full(Box<(Policy, Ledger)>),
}

const INLINE_KEY: usize = 22;

enum SlotKey {
    Inline(u8, [u8; INLINE_KEY]),
    Boxed(Box<[u8]>),
}

impl Slot {
    pub(super) fn new(step: &Step<'_>, ledger: Ledger) -> Self {
        let bytes = step.key.as_bytes();
        let mut inline = [0; INLINE_KEY];
        let key = match inline.get_mut(..bytes.len()) {
            Some(start) => {
                start.copy_from_slice(bytes);
                SlotKey::Inline(bytes.len() as u8, inline)
            }
            None => SlotKey::Boxed(bytes.into()),
        };
        let state = match ledger.to_lone_usage(step.policy) {
            Some(usage) => State::Lone(step.policy.clone(), usage),
            None => State::Full(Box::new((step.policy.clone(), ledger))),
        };
        Self { key, state }
    }

    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        match &self.key {
            SlotKey::Inline(length, bytes) => &bytes[..usize::from(*length)],
            SlotKey::Boxed(bytes) => bytes,
        }
    }

    #[inline]
    pub(super) fn policy(&self) -> &Policy {
        match &self.state {
            State::Lone(policy, _) => policy,
            State::Full(full) => &full.0,
        }
    }

    /// Moves the ledger out. It must come back through [`put_back`](Self::put_back).
    pub(super) fn take_ledger(&mut self) -> Ledger {
        match &mut self.state {
            State::Lone(policy, usage) => Ledger::from_lone_usage(policy, *usage),
            State::Full(full) => std::mem::take(&mut full.1),
        }
    }

    /// Stores a ledger, with the policy that has just changed it, if one has.
    pub(super) fn put_back(&mut self, ledger: Ledger, writer: Option<&Policy>) {
        let lone_usage = writer.and_then(|writer| ledger.to_lone_usage(writer));
        match (&mut self.state, writer, lone_usage) {
            (State::Lone(..), None, _) => {}
            (State::Lone(policy, usage), Some(writer), Some(new)) if policy.is(writer) => {
                *usage = new
            }
            (state, Some(writer), Some(usage)) => *state = State::Lone(writer.clone(), usage),
            (State::Full(full), writer, _) => {
                full.1 = ledger;
                if let Some(writer) = writer.filter(|writer| !writer.is(&full.0)) {
                    full.0 = writer.clone();
                }
            }
            (state, Some(writer), None) => *state = State::Full(Box::new((writer.clone(), ledger))),
        }
    }

    fn ledger(&self) -> Cow<'_, Ledger> {
        match &self.state {
            State::Lone(policy, usage) => Cow::Owned(Ledger::from_lone_usage(policy, *usage)),
            State::Full(full) => Cow::Borrowed(&full.1),
        }
    }

    pub(super) fn has_expired(&self, now: Micros) -> bool {
        self.ledger().expires() <= now
    }

    pub(super) fn worth(&self, now: Micros) -> Option<u64> {
        self.ledger().worth(self.policy(), now)
    }
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Slot>() == 56);
