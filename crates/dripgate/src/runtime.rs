//! Lets every verb be written once, as async code, and still be called without a runtime.

use std::pin::Pin;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep, timeout_at};

static BACKGROUND: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("the system has resources for one runtime");
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("dripgate".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("the system has resources for one thread");
    handle
});

/// The library's own thread, started on first use. It runs whatever the callers' runtimes do.
pub(crate) fn background() -> &'static Handle {
    &BACKGROUND
}

/// Runs a future on this thread, with its timers and I/O on the library's thread. So it cannot
/// deadlock, even where it blocks a runtime's only worker.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let _context = background().enter();
    // A task that has used up its turn would wait for the scheduler that it is blocking.
    pollster::block_on(tokio::task::unconstrained(future))
}

/// Runs a task on the caller's runtime, or on the library's thread if there is none.
pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    within_a_runtime(|| tokio::spawn(task))
}

/// As `Box::pin`, but the future is made where it stays, and so is not copied.
#[inline(always)]
pub(crate) fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

pub(crate) fn sleep(duration: Duration) -> Sleep {
    within_a_runtime(|| tokio::time::sleep(duration))
}

pub(crate) fn sleep_on(runtime: &Handle, duration: Duration) -> Sleep {
    let _context = runtime.enter();
    tokio::time::sleep(duration)
}

/// A limit on how long to wait for another process, which does not run while this one is held up.
///
/// After a pause of our own, or under overload, timers fire before the answer that has arrived is
/// read. So the time is spent in slices, and one that ends late counts for little.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    left: Duration,
    slice: Duration,
    /// When the current slice began.
    began: Instant,
    /// When to wake the waiting task too, which spares it a timer of its own.
    alarm: Option<Instant>,
}

impl Deadline {
    const SLICES: u32 = 5;
    /// How many late slices count as one. They must count, or overload would hide a dead store.
    const LATE_SLICES: u32 = 4;
    /// A timer may be this late on an idle machine.
    const TIMER_NOISE: Duration = Duration::from_millis(5);

    pub(crate) fn new(limit: Duration) -> Self {
        Self { left: limit, slice: limit / Self::SLICES, began: Instant::now(), alarm: None }
    }

    pub(crate) fn waking_at(self, instant: Instant) -> Self {
        Self { alarm: Some(instant), ..self }
    }

    /// The one with less time left.
    pub(crate) fn min(self, other: Self) -> Self {
        if other.left < self.left { other } else { self }
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.left.is_zero()
    }

    /// The future's output, or `None` if the time runs out first.
    pub(crate) async fn wait_for<F: Future>(&mut self, future: F) -> Option<F::Output> {
        let mut future = std::pin::pin!(future);
        loop {
            let (slice, began) = (self.slice.min(self.left), self.began);
            let alarm = self.alarm.filter(|alarm| *alarm < began + slice);
            let wake = alarm.unwrap_or(began + slice);
            if let Ok(output) = within_a_runtime(|| timeout_at(wake, &mut future)).await {
                return Some(output);
            }
            if alarm.is_some() {
                self.alarm = None;
                continue;
            }
            self.began = Instant::now();
            let took = self.began - began;
            let is_late = took > slice + Self::TIMER_NOISE.max(self.slice / 2);
            let spent = if is_late { self.slice / Self::LATE_SLICES } else { took };
            self.left = self.left.saturating_sub(spent);
            if self.left.is_zero() {
                return None;
            }
        }
    }
}

fn within_a_runtime<T>(make: impl FnOnce() -> T) -> T {
    let _context = Handle::try_current().is_err().then(|| background().enter());
    make()
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Poll;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_alarm_wakes_the_task_in_any_slice_and_the_wait_goes_on() {
        for millis in [10, 50, 120] {
            let (began, mut woken) = (Instant::now(), Vec::new());
            let alarm = Duration::from_millis(millis);
            let silent = poll_fn(|_| {
                woken.push(began.elapsed());
                Poll::<()>::Pending
            });
            let mut deadline = Deadline::new(Duration::from_millis(250)).waking_at(began + alarm);
            assert_eq!(deadline.wait_for(silent).await, None);
            assert!(woken.contains(&alarm) && began.elapsed().as_millis() == 250, "{woken:?}");
        }
    }
}
