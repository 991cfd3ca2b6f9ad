//! How long a proxy waits for its answer.

use std::time::Duration;

use http::HeaderValue;
use tokio::time::Instant;

/// Where Envoy states the timeout of its own call.
pub(crate) const ENVOY_TIMEOUT: &str = "x-envoy-expected-rq-timeout-ms";
/// The most of a timeout that is kept for the way here and back.
const LONGEST_MARGIN: Duration = Duration::from_millis(100);

pub(crate) fn envoy_timeout(value: &HeaderValue) -> Option<Duration> {
    let millis: u32 = value.to_str().ok()?.parse().ok()?;
    (millis > 0).then(|| Duration::from_millis(millis.into()))
}

/// Until when a call with this timeout may wait for the store: 10 ms of 20, or 900 ms of 1,000.
pub(crate) fn for_store(timeout: Duration) -> Instant {
    let timeout = timeout.min(dripgate::DAY);
    Instant::now() + (timeout - LONGEST_MARGIN.min(timeout / 2))
}
