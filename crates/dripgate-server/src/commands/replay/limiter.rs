//! A limiter on a log's clock.

use std::time::{Duration, SystemTime};

use dripgate::store::MemoryStore;
use dripgate::{ManualClock, RateLimiter};

pub(super) struct ReplayLimiter {
    pub(super) limiter: RateLimiter,
    clock: ManualClock,
    now: u64,
}

impl ReplayLimiter {
    pub(super) fn new() -> Self {
        let clock = ManualClock::at(SystemTime::UNIX_EPOCH);
        // An eviction would forget usage that Redis would keep.
        let store = MemoryStore::with_max_buckets(usize::MAX);
        Self { limiter: RateLimiter::new(store).with_clock(clock.clone()), clock, now: 0 }
    }

    pub(super) fn move_to(&mut self, time: u64) {
        if std::mem::replace(&mut self.now, time) != time {
            self.clock.set(SystemTime::UNIX_EPOCH + Duration::from_micros(time));
        }
    }
}
