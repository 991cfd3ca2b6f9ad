//! Paces outbound HTTP calls, across all the instances that share a store.
//!
//! A [`Pacer`] makes each request wait its turn in the bucket of its host, or of a key that you
//! choose. When the far side answers 429 with `Retry-After`, every instance holds off for that long.
//! The response is passed on, and the request is not sent again.
//!
//! Under an [`in_flight`](crate::Limit::in_flight) limit a request also waits for a slot, and holds it
//! until its response's body ends.
//!
//! It is a `reqwest_middleware::Middleware` with the `reqwest` feature, and a tower layer with
//! `tower-client`.

mod body;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "tower-client")]
mod tower;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, Method, StatusCode};

pub use self::body::PacedBody;
#[cfg(feature = "tower-client")]
pub use self::tower::Paced;
use crate::time::{DAY, MINUTE};
use crate::{Bucket, Decision, Error, Key, Permit, Policy, RateLimiter, Refusal};

/// A far side cannot silence a bucket for longer than this.
const LONGEST_HOLD_OFF: Duration = DAY;

/// Makes outbound requests wait their turn.
#[derive(Clone)]
#[must_use]
pub struct Pacer {
    limiter: RateLimiter,
    policy: Policy,
    max_wait: Duration,
    key: Arc<dyn Fn(&Outgoing<'_>) -> Key + Send + Sync>,
}

/// A request that is about to be sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// Its method.
    pub method: &'a Method,
    /// The host that it goes to, without a port.
    pub host: &'a str,
    /// Its path, without the query.
    pub path: &'a str,
    /// Its headers.
    pub headers: &'a HeaderMap,
}

/// Why a request was not sent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NotSent {
    /// Its turn was further off than the longest wait, or the queue was full.
    Refused(Box<Decision>),
    /// The limiter failed.
    Failed(Error),
}

impl Pacer {
    /// Paces each host under the policy, and waits for up to a minute.
    pub fn new(limiter: RateLimiter, policy: Policy) -> Self {
        let key = Arc::new(|request: &Outgoing<'_>| request.host.to_ascii_lowercase().into());
        Self { limiter, policy, max_wait: MINUTE, key }
    }

    /// The longest that a request waits. One that would wait longer fails with [`NotSent`].
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Chooses each request's bucket, in place of its host.
    pub fn key_by<K: Into<Key>>(
        self,
        key: impl Fn(&Outgoing<'_>) -> K + Send + Sync + 'static,
    ) -> Self {
        Self { key: Arc::new(move |request| key(request).into()), ..self }
    }

    fn bucket(&self, request: &Outgoing<'_>) -> Bucket<'_> {
        self.limiter.bucket(&self.policy, (self.key)(request))
    }
}

async fn wait_for_turn(bucket: &Bucket<'_>, max_wait: Duration) -> Result<Permit, NotSent> {
    match bucket.acquire(1, max_wait).await.map_err(NotSent::Failed)? {
        permit if permit.allowed() => Ok(permit),
        refusal => Err(NotSent::Refused(Box::new(refusal.decision()))),
    }
}

/// Starts a hold-off if the response asks for one.
async fn hold_off_if_asked(bucket: &Bucket<'_>, asked: Option<Duration>) {
    let Some(duration) = asked.filter(|duration| duration.as_millis() > 0) else { return };
    // The response is the caller's whatever happens here, and the limiter logs its outages.
    let _ = bucket.hold_off(duration.min(LONGEST_HOLD_OFF)).await;
}

fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let retry_after = text(RETRY_AFTER).filter(|_| status == StatusCode::TOO_MANY_REQUESTS)?;
    if let Ok(seconds) = retry_after.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    // A date is on the far side's clock, which its Date header shows.
    let sent = text(DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    let until = httpdate::parse_http_date(retry_after).ok()?;
    until.duration_since(sent.unwrap_or_else(SystemTime::now)).ok()
}

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pacer")
            .field("policy", &self.policy)
            .field("max_wait", &self.max_wait)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for NotSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(decision) => {
                let wait = decision.retry_after().unwrap_or_default();
                f.write_str("the request was not sent: ")?;
                if let Some(limit) = decision.tightest() {
                    write!(f, "under the limit {:?} of {:?}, ", limit.name(), limit.policy())?;
                }
                match decision.refusal() {
                    Some(Refusal::QueueFull) => f.write_str("the queue is full"),
                    Some(Refusal::StoreUnavailable) => f.write_str("the store is unavailable"),
                    Some(Refusal::Banned) => {
                        write!(f, "a hold-off of {wait:.1?} outlasts max_wait")
                    }
                    _ => write!(
                        f,
                        "its turn did not come within max_wait, and is {wait:.1?} off at least"
                    ),
                }
            }
            Self::Failed(error) => write!(f, "the request was not sent: {error}"),
        }
    }
}

impl std::error::Error for NotSent {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // The limiter's own words are in the message already.
        let Self::Failed(error) = self else { return None };
        error.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_as_seconds_or_as_a_date_on_the_senders_clock() {
        for (status, value, millis) in [
            (429, "2", Some(2000)),
            (429, " 0.5", Some(500)),
            (429, "Sun, 06 Nov 1994 08:50:07 GMT", Some(30_000)),
            (429, "Sun, 06 Nov 1994 08:00:00 GMT", None),
            (429, "-1", None),
            (429, "NaN", None),
            (429, "soon", None),
            (301, "2", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(DATE, "Sun, 06 Nov 1994 08:49:37 GMT".parse().unwrap());
            headers.insert(RETRY_AFTER, value.parse().unwrap());
            let asked = asked_wait(StatusCode::from_u16(status).unwrap(), &headers);
            assert_eq!(asked, millis.map(Duration::from_millis), "{status} {value}");
        }
    }
}
