//! The cap on one caller's unsettled reservations, each of which leaves a mark in the store.
//!
//! A token bucket counts them. Reserving takes a token, settling gives it back, and the refill
//! stands for expiry. So each range of lifetimes has a bucket of its own.

use std::sync::LazyLock;
use std::time::Duration;

use dripgate::internal::Target;
use dripgate::{Bucket, DAY, HOUR, Limit, MINUTE, OnOutage, Policy, RateLimiter};
use http::StatusCode;

use crate::identity::digest;
use crate::problem::Problem;

const MAX_UNSETTLED: u64 = 10_000;
/// The longest lifetime of each range.
const LIFETIMES: [Duration; 4] = [Duration::from_secs(10), MINUTE.saturating_mul(5), HOUR, DAY];
/// No rule's name has a dot.
const NAME: &str = "dripgate.unsettled";

static POLICIES: LazyLock<[Policy; 4]> = LazyLock::new(|| {
    LIFETIMES.map(|lifetime| {
        let limit = Limit::token_bucket("open").refill_greedy(MAX_UNSETTLED, lifetime);
        let policy = Policy::builder(format!("{NAME}.{}", lifetime.as_secs()), vec![limit]);
        policy.on_outage(OnOutage::Allow).build().expect("these limits are in range")
    })
});

/// The count that a reservation belongs to.
pub(super) struct Unsettled {
    range: usize,
    /// A digest of all the call's buckets. Counted apart, a bucket that all callers share would let
    /// one of them use up the room of the rest.
    caller: String,
}

impl Unsettled {
    pub(super) fn of(targets: &[Target<'_>], lifetime: Duration) -> Self {
        let mut buckets = Vec::from_iter(targets.iter().map(|it| (it.rule.name(), &it.key)));
        buckets.sort();
        let caller = hex::encode(&digest(format!("{buckets:?}").as_bytes())[..12]);
        Self { range: LIFETIMES[..3].partition_point(|longest| *longest < lifetime), caller }
    }

    /// Names the count in a ticket, for whichever instance settles it.
    pub(super) fn label(&self) -> String {
        format!("{NAME}/{}/{}", self.range, self.caller)
    }

    pub(super) fn from_label(label: &str) -> Option<Self> {
        let (range, caller) = label.strip_prefix(NAME)?.strip_prefix('/')?.split_once('/')?;
        let range = range.parse().ok().filter(|range| *range < LIFETIMES.len())?;
        Some(Self { range, caller: caller.to_owned() })
    }

    pub(super) async fn add(&self, limiter: &RateLimiter) -> Result<(), Problem> {
        if self.bucket(limiter).try_consume(1).await?.allowed() {
            return Ok(());
        }
        let detail = format!(
            "this key has left {MAX_UNSETTLED} reservations unsettled, whose places come back over \
             {} s: settle or cancel each one",
            LIFETIMES[self.range].as_secs()
        );
        Err(Problem::new(StatusCode::CONFLICT, detail).at("key"))
    }

    pub(super) async fn remove(&self, limiter: &RateLimiter) {
        // If the store fails, the refill makes up for it.
        let _ = self.bucket(limiter).add_tokens(1).await;
    }

    fn bucket<'a>(&self, limiter: &'a RateLimiter) -> Bucket<'a> {
        limiter.bucket(&POLICIES[self.range], &*self.caller)
    }
}
