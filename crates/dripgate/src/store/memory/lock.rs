//! A lock that takes one atomic write. The usual one takes a second as it is let go, to look for
//! sleepers to wake. Here they wake by themselves.

use std::time::Duration;
use std::{hint, thread};

use spin::mutex::SpinMutex;
pub(super) use spin::mutex::SpinMutexGuard as Guard;

/// How often a waiter spins, each time for twice as long. A call holds a lock for less than that.
const SPINS: u32 = 6;
const YIELDS: u32 = 4;
const FIRST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Aligned, to keep two locks off one cache line.
#[repr(align(64))]
pub(super) struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        let (mut tries, mut sleep) = (0, FIRST_SLEEP);
        loop {
            if tries < SPINS {
                (0..4 << tries).for_each(|_| hint::spin_loop());
            } else if tries < SPINS + YIELDS {
                thread::yield_now();
            } else {
                // The holder is sweeping, or has lost its core.
                thread::sleep(sleep);
                sleep = LONGEST_SLEEP.min(2 * sleep);
            }
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            tries = tries.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_get_the_lock_after_a_holder_that_stalls() {
        let lock = Lock::new(0);
        thread::scope(|scope| {
            let held = lock.lock();
            for _ in 0..8 {
                scope.spawn(|| (0..10_000).for_each(|_| *lock.lock() += 1));
            }
            thread::sleep(20 * LONGEST_SLEEP);
            assert_eq!(*held, 0);
        });
        assert_eq!(*lock.lock(), 80_000);
    }
}
