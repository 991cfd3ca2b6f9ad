//! Tallies that each thread keeps alone, and that a reader sums.

use parking_lot::{Mutex, MutexGuard};
use thread_local::ThreadLocal;

/// A value for each thread. Only a reader ever contends for its lock.
#[derive(Default)]
pub(super) struct PerThread<T: Send>(ThreadLocal<Padded<T>>);

/// Cores fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(Mutex<T>);

impl<T: Default + Send> PerThread<T> {
    pub(super) fn own(&self) -> MutexGuard<'_, T> {
        self.0.get_or_default().0.lock()
    }

    pub(super) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|value| value.0.lock())
    }
}
