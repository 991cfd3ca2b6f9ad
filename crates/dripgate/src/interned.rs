//! Small values that every call clones. A clone of an `Arc` writes to a count that all threads
//! share, so the first few thousand different ones are kept for as long as the process lives.

use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;

const MAX_INTERNED: usize = 4096;

pub(crate) struct Interner<T: 'static>(Mutex<Option<HashSet<&'static T>>>);

/// An interner gives equal values the same variant, since it forgets none and stays full.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Interned<T: 'static> {
    Static(&'static T),
    Counted(Arc<T>),
}

impl<T: Eq + Hash> Interner<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub(crate) fn intern(&self, value: T) -> Interned<T> {
        let mut all = self.0.lock();
        let all = all.get_or_insert_default();
        match all.get(&value) {
            Some(known) => Interned::Static(*known),
            None if all.len() >= MAX_INTERNED => Interned::Counted(Arc::new(value)),
            None => {
                let kept = &*Box::leak(Box::new(value));
                all.insert(kept);
                Interned::Static(kept)
            }
        }
    }
}

impl<T> Deref for Interned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::Static(value) => value,
            Self::Counted(value) => value,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_values_are_kept_for_good() {
        let interner = Interner::new();
        for number in (0..MAX_INTERNED + 2).chain([0]) {
            let interned = interner.intern(number);
            assert_eq!(*interned, number);
            assert_eq!(matches!(interned, Interned::Static(_)), number < MAX_INTERNED);
        }
    }
}
