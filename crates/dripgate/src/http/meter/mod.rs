//! Reads a response's cost from its body as it passes, and estimates one that is not stated.

#[cfg(not(feature = "metering"))]
mod absent;
#[cfg(feature = "metering")]
mod document;
#[cfg(feature = "metering")]
mod events;
#[cfg(feature = "metering")]
mod outline;
#[cfg(feature = "metering")]
mod reading;
#[cfg(feature = "metering")]
mod tally;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(not(feature = "metering"))]
pub(super) use self::absent::Meter;
#[cfg(feature = "metering")]
pub(super) use self::reading::Meter;

/// What a request must have, or lack, for its whole response to be readable.
pub(crate) const REQUEST_HEADERS: [(&str, Option<&str>); 3] =
    [("accept-encoding", Some("identity")), ("range", None), ("if-range", None)];

/// Counts the bytes of a request's body, for the estimate of a cost that its response does not state.
#[derive(Clone, Debug)]
pub struct ByteCount(Arc<AtomicU64>);

impl ByteCount {
    /// Counts bytes that the service has received.
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }
}

#[cfg_attr(not(feature = "metering"), expect(dead_code))]
pub(crate) enum Cost {
    Exact(u64),
    Estimate(u64),
}
