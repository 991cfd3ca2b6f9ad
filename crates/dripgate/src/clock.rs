use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::select;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::runtime;
use crate::time::{DAY, HORIZON, Micros, micros, since_epoch, system_time};

/// A clock that moves only when told, for testing limits without sleeping. Clones share one time.
///
/// It stands in for the clock of any store, Redis included. A waiting call returns once the clock
/// has been moved to its turn.
///
/// ```
/// use dripgate::{MINUTE, ManualClock, Policy, RateLimiter};
///
/// let clock = ManualClock::new();
/// let limiter = RateLimiter::in_memory().with_clock(clock.clone());
/// let policy = Policy::new("api", ["1/min".parse()?])?;
/// let bucket = limiter.bucket(&policy, "alice");
///
/// assert!(bucket.blocking().try_consume(1)?.allowed());
/// assert!(!bucket.blocking().try_consume(1)?.allowed());
/// clock.advance(MINUTE);
/// assert!(bucket.blocking().try_consume(1)?.allowed());
/// # Ok::<(), dripgate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<ManualTime>);

#[derive(Debug)]
struct ManualTime {
    /// The time, less what the followed runtime has counted. It wraps.
    base: AtomicU64,
    moved: Notify,
    /// The runtime whose time moves this clock, and since when.
    followed: Option<(Handle, tokio::time::Instant)>,
}

impl ManualClock {
    /// A clock that stands at the present time.
    pub fn new() -> Self {
        Self::at(SystemTime::now())
    }

    /// A clock that stands at `time`.
    pub fn at(time: SystemTime) -> Self {
        Self::starting(since_epoch(time), None)
    }

    /// A clock that moves with the current Tokio runtime's, for tests under `start_paused`.
    ///
    /// It starts at today's midnight in UTC, so windows fall alike in every run. Use it with the
    /// async verbs: a paused runtime's time stands still while one of its threads blocks.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn following_tokio() -> Self {
        let now = since_epoch(SystemTime::now());
        let followed = (Handle::current(), tokio::time::Instant::now());
        Self::starting(now - now % micros(DAY), Some(followed))
    }

    fn starting(now: Micros, followed: Option<(Handle, tokio::time::Instant)>) -> Self {
        Self(Arc::new(ManualTime { base: now.into(), moved: Notify::new(), followed }))
    }

    /// The time that the clock shows.
    pub fn now(&self) -> SystemTime {
        system_time(self.micros())
    }

    /// Moves the clock forward.
    pub fn advance(&self, by: Duration) {
        let counted = self.counted();
        self.0.base.update(Relaxed, Relaxed, |base| {
            (base.wrapping_add(counted) + micros(by)).min(HORIZON).wrapping_sub(counted)
        });
        self.0.moved.notify_waiters();
    }

    /// Moves the clock to `time`, which may be earlier than it shows.
    pub fn set(&self, time: SystemTime) {
        self.0.base.store(since_epoch(time).wrapping_sub(self.counted()), Relaxed);
        self.0.moved.notify_waiters();
    }

    pub(crate) fn micros(&self) -> Micros {
        self.0.base.load(Relaxed).wrapping_add(self.counted()).min(HORIZON)
    }

    fn counted(&self) -> Micros {
        self.0.followed.as_ref().map_or(0, |(runtime, since)| {
            // The library's own thread reads this clock too.
            let _context = runtime.enter();
            micros(since.elapsed())
        })
    }

    async fn reach(&self, instant: Micros) {
        loop {
            let moved = self.0.moved.notified();
            let left = Duration::from_micros(instant.saturating_sub(self.micros()));
            match &self.0.followed {
                _ if left.is_zero() => return,
                Some((runtime, _)) => {
                    select(pin!(moved), pin!(runtime::sleep_on(runtime, left))).await;
                }
                None => moved.await,
            }
        }
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

/// This process's time.
#[derive(Clone, Debug, Default)]
pub(crate) enum Clock {
    #[default]
    Monotonic,
    Manual(ManualClock),
}

impl Clock {
    #[inline(always)]
    pub(crate) fn now(&self) -> Micros {
        match self {
            Self::Monotonic => MONOTONIC.now(),
            Self::Manual(clock) => clock.micros(),
        }
    }

    pub(crate) fn manual(&self) -> Option<&ManualClock> {
        match self {
            Self::Monotonic => None,
            Self::Manual(clock) => Some(clock),
        }
    }

    pub(crate) async fn sleep_until(&self, instant: Micros) {
        match self {
            Self::Monotonic => {
                let left = || Duration::from_micros(instant.saturating_sub(self.now()));
                runtime::sleep(left()).await;
                // A paused runtime's timer fires at once, and its waiter would spin.
                if !left().is_zero() {
                    runtime::sleep_on(runtime::background(), left()).await;
                }
            }
            Self::Manual(clock) => clock.reach(instant).await,
        }
    }

    /// Keeps a followed runtime that is paused from skipping ahead, until the guard is dropped or for
    /// `longest` of real time. It would otherwise take a wait for the store's answer for idleness.
    #[inline]
    pub(crate) fn hold(&self, longest: Duration) -> Option<mpsc::Sender<()>> {
        let (runtime, _) = self.manual()?.0.followed.as_ref()?;
        let (guard, dropped) = mpsc::channel();
        // Tokio skips no time while a blocking task runs.
        runtime.spawn_blocking(move || dropped.recv_timeout(longest));
        Some(guard)
    }
}

/// When a call left for the store and when its answer came, on this process's clock.
#[derive(Clone, Copy)]
pub(crate) struct RoundTrip {
    pub(crate) sent: Micros,
    pub(crate) answered: Micros,
}

impl RoundTrip {
    /// For an answer that has just come. A manual clock's time travels with the call.
    #[inline]
    pub(crate) fn since(sent: Micros, clock: &Clock) -> Self {
        Self { sent, answered: if clock.manual().is_some() { sent } else { clock.now() } }
    }
}

static MONOTONIC: LazyLock<Monotonic> = LazyLock::new(Monotonic::start);

/// Undoes the drift of the processor's counter. Called every few seconds.
pub(crate) fn correct_drift() {
    MONOTONIC.correct();
}

/// The processor's counter, which is far cheaper to read than the system's clock, anchored once to
/// the wall clock.
struct Monotonic {
    counter: quanta::Clock,
    first_count: u64,
    /// The microseconds in 2^64 counts, so that a reading takes one multiplication.
    scale: u64,
    started: Instant,
    started_at: Micros,
    offset: AtomicU64,
}

impl Monotonic {
    fn start() -> Self {
        let counter = quanta::Clock::new();
        let started_at = since_epoch(SystemTime::now());
        let (first_count, started) = (counter.raw(), Instant::now());
        let scale = ((u128::from(counter.delta_as_nanos(0, 1 << 40)) << 24) / 1000) as u64;
        Self { counter, first_count, scale, started, started_at, offset: started_at.into() }
    }

    #[inline]
    fn counted(&self) -> Micros {
        let counts = self.counter.raw().saturating_sub(self.first_count);
        ((u128::from(counts) * u128::from(self.scale)) >> 64) as Micros
    }

    #[inline]
    fn now(&self) -> Micros {
        self.offset.load(Relaxed) + self.counted()
    }

    fn correct(&self) {
        let before = self.counted();
        let true_time = self.started_at + micros(self.started.elapsed());
        // If the thread was paused between the readings, they do not describe one instant.
        if self.counted().abs_diff(before) <= 1 {
            self.offset.store(true_time.saturating_sub(before), Relaxed);
        }
    }
}
