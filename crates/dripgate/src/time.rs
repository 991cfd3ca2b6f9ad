//! The engine counts time in whole microseconds since the Unix epoch.

use std::time::{Duration, SystemTime};

/// One second, for writing limits.
pub const SECOND: Duration = Duration::from_secs(1);
/// One minute, for writing limits.
pub const MINUTE: Duration = Duration::from_secs(60);
/// One hour, for writing limits.
pub const HOUR: Duration = Duration::from_secs(60 * 60);
/// 24 hours, for writing limits.
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// An instant or a length of time.
pub(crate) type Micros = u64;

/// The latest instant that is stored, in the year 2248. Lua counts exactly to a little beyond it.
pub(crate) const HORIZON: Micros = 8_800_000_000_000_000;

pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_micros().min(HORIZON.into()) as Micros
}

pub(crate) fn since_epoch(time: SystemTime) -> Micros {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn system_time(instant: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(instant)
}
