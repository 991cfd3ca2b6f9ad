//! This instance's copy of the exceptions.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::Mutex;

use super::Exception;
use super::exception::Expiry;
use super::index::Index;
use super::table::{Change, Entry, Table};
use crate::Result;
use crate::clock::Clock;
use crate::time::Micros;

/// More changes than this at once are logged by their number, unless debug events are on.
const MAX_LOGGED: usize = 100;

pub(crate) struct Replica {
    /// When the last exception ends. It is 0 if there are none, and a request then reads nothing else.
    last_end: AtomicU64,
    has_names: AtomicBool,
    index: ArcSwap<Index>,
    clock: Clock,
    /// How far the store's clock is ahead of that one.
    store_ahead: AtomicI64,
    pub(super) table: Mutex<Table>,
}

impl Replica {
    pub(super) fn new(clock: Clock) -> Self {
        let (last_end, has_names, index, store_ahead, table) = Default::default();
        Self { last_end, has_names, index, clock, store_ahead, table }
    }

    /// `None` while there are no exceptions.
    #[inline]
    pub(crate) fn index(&self) -> Option<Guard<Arc<Index>>> {
        self.has_any().then(|| self.index.load())
    }

    #[inline]
    pub(crate) fn has_any(&self) -> bool {
        match self.last_end.load(Acquire) {
            0 => false,
            end => end == Micros::MAX || self.now() < end,
        }
    }

    /// Whether any exception is for a caller who is known by more than an address.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn has_names(&self) -> bool {
        self.has_names.load(Acquire) && self.has_any()
    }

    pub(super) fn now(&self) -> Micros {
        self.clock.now().saturating_add_signed(self.store_ahead.load(Relaxed))
    }

    #[cfg(feature = "redis")]
    pub(super) fn set_clock(&self, store_time: Micros) {
        if self.clock.manual().is_none() {
            self.store_ahead.store(store_time as i64 - self.clock.now() as i64, Relaxed);
        }
    }

    /// Has requests see the table as it now is.
    pub(super) fn publish(&self, table: &Table) {
        self.has_names.store(table.index.has_names(), Release);
        self.index.store(Arc::new(table.index.clone()));
        self.last_end.store(table.index.last_end(), Release);
    }

    /// Makes a change that no store hears of.
    pub(super) async fn change(&self, change: &Change) -> Result<Vec<Arc<Exception>>> {
        let (mut table, now) = (self.table.lock().await, self.now());
        let entries = table.entries_for(change, now)?;
        for entry in &entries {
            table.merge(entry, now);
        }
        table.sweep(now);
        self.publish(&table);
        self.log(&entries);
        Ok(entries.into_iter().map(|entry| entry.exception).collect())
    }

    pub(super) fn log(&self, changes: &[Entry]) {
        let is_each_logged = changes.len() <= MAX_LOGGED;
        if !is_each_logged {
            tracing::info!(count = changes.len(), "exceptions changed");
        }
        for Entry { is_removed, exception, .. } in changes {
            let verb = if *is_removed { "removed" } else { "set" };
            let reason = exception.reason().map(tracing::field::debug);
            let expires_in_s = match exception.expiry {
                Expiry::At(end) if !is_removed => Some(end.saturating_sub(self.now())),
                _ => None,
            }
            .map(|left| left.div_ceil(1_000_000));
            match is_each_logged {
                true => tracing::info!(reason, expires_in_s, "exception {verb}: {exception}"),
                false => tracing::debug!(reason, expires_in_s, "exception {verb}: {exception}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use crate::exceptions::{Exception, Kind};
    use crate::{HOUR, ManualClock, RateLimiter};

    #[test]
    fn requests_stop_looking_once_the_last_exception_has_ended() {
        let clock = ManualClock::new();
        let limiter = RateLimiter::in_memory().with_clock(clock.clone());
        let (exceptions, caller) = (limiter.exceptions(), |name: &str| name.parse().unwrap());
        let is_in_use = || exceptions.replica.index().is_some();
        for _ in 0..2 {
            block_on(exceptions.set(Exception::block(caller("al")).lasting(HOUR))).unwrap();
            block_on(exceptions.set(Exception::block(caller("bo")))).unwrap();
            clock.advance(2 * HOUR);
            assert!(is_in_use());
            block_on(exceptions.remove(Kind::Block, caller("bo"), None)).unwrap();
            assert!(!is_in_use());
        }
        block_on(exceptions.set(Exception::block(caller("al")).lasting(HOUR))).unwrap();
        let now = clock.now();
        clock.advance(2 * HOUR);
        assert!(!is_in_use());
        clock.set(now);
        assert!(is_in_use(), "the clock has been put right");
        block_on(exceptions.remove(Kind::Block, caller("al"), None)).unwrap();
        assert!(!is_in_use());
    }
}
