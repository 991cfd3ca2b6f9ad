//! A node's time, for scripts that may not call `TIME` themselves.
//!
//! It is the node's answer to `TIME` plus what has elapsed since, so this machine's wall clock plays
//! no part. It counts from when the answer came, and so errs on the early side, which admits less.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;

use crate::time::{HORIZON, Micros, micros};

/// While there are calls, a `TIME` travels with them this often.
const REFRESH: Duration = Duration::from_secs(1);
/// After this long without an answer, calls wait for one. Two clocks drift a few milliseconds in it.
const STALE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct NodeClock {
    /// Until this is set, scripts call `TIME` and nothing here is used.
    is_sent: AtomicBool,
    reading: Mutex<Option<Reading>>,
}

#[derive(Clone, Copy)]
struct Reading {
    time: Micros,
    at: Instant,
    last_asked: Instant,
}

impl Reading {
    fn time_at(&self, instant: Instant) -> Micros {
        let (after, before) = (instant.duration_since(self.at), self.at.duration_since(instant));
        (self.time + micros(after)).saturating_sub(micros(before))
    }

    /// The node's clock showed `time` at some point between `asked` and `answered`. A slow answer says
    /// little, so what was known stands unless the answer contradicts it.
    fn corrected(known: Option<Self>, time: Micros, asked: Instant, answered: Instant) -> Self {
        let agrees = known.filter(|it| (it.time_at(asked)..=it.time_at(answered)).contains(&time));
        let time = agrees.map_or(time, |known| known.time_at(answered));
        Self { time, at: answered, last_asked: asked }
    }
}

impl NodeClock {
    pub(super) fn start_sending(&self) {
        self.is_sent.store(true, Relaxed);
    }

    /// Whether the node must be asked before a call can leave.
    pub(super) fn is_stale(&self) -> bool {
        self.is_sent.load(Relaxed) && self.reading.lock().is_none_or(|it| it.at.elapsed() > STALE)
    }

    pub(super) fn time_to_send(&self) -> Option<Micros> {
        let reading = self.is_sent.load(Relaxed).then(|| *self.reading.lock())??;
        // The script tells it from a manual clock's by its sign.
        Some(reading.time_at(Instant::now()).clamp(1, HORIZON))
    }

    /// Whether the batch that is leaving is the one to carry a `TIME`.
    pub(super) fn take_turn_to_ask(&self) -> bool {
        if !self.is_sent.load(Relaxed) {
            return false;
        }
        let mut reading = self.reading.lock();
        let due = reading.as_mut().filter(|it| it.last_asked.elapsed() > REFRESH);
        due.map(|it| it.last_asked = Instant::now()).is_some()
    }

    /// Takes up an answer to `TIME` that has just come. False if it is not a time.
    pub(super) fn correct(&self, reply: &Value, asked: Instant) -> bool {
        let Some(time) = time_in(reply) else { return false };
        let mut reading = self.reading.lock();
        *reading = Some(Reading::corrected(*reading, time, asked, Instant::now()));
        true
    }
}

/// The instant in an answer to `TIME`.
pub(super) fn time_in(reply: &Value) -> Option<Micros> {
    let (seconds, fraction) = redis::from_redis_value_ref::<(u64, u32)>(reply).ok()?;
    Some(time_of(seconds, fraction.into()))
}

pub(super) fn time_of(seconds: u64, fraction: Micros) -> Micros {
    seconds.saturating_mul(1_000_000).saturating_add(fraction).min(HORIZON)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_moves_the_clock_only_if_it_contradicts_it() {
        let start = Instant::now();
        let at = |micros| start + Duration::from_micros(micros);
        let known = Reading::corrected(None, 5000, at(0), at(100));
        assert_eq!(known.time_at(at(1100)), 6000);
        // Asked when the clock here said 6000, and answered when it said 8000.
        for (answer, then) in [(7000, 8000), (9000, 9000), (5500, 5500)] {
            let reading = Reading::corrected(Some(known), answer, at(1100), at(3100));
            assert_eq!(reading.time_at(at(3100)), then);
        }
    }
}
