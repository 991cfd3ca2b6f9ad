//! What one decision of a case is, and Dripgate's way of making it.

use std::time::Duration;

use dripgate::{Algorithm, Calendar, HOUR, Limit, MINUTE, OnOutage, Policy, Rate, RateLimiter};
use serde::{Deserialize, Serialize};

use crate::report::counted;
use crate::traffic::{self, Shape};

/// A count that no case uses up.
pub(super) const PLENTY: u64 = 1_000_000_000;
pub(super) const LOG_SIZE: u64 = 100_000;
pub(super) const WINDOW: Duration = HOUR;
/// What a reservation takes, and what it is settled at.
pub(super) const ESTIMATE: u64 = 10;
pub(super) const ACTUAL: u64 = 7;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Work {
    /// One bucket with this many greedy token buckets.
    Limits(usize),
    /// Two token buckets under the caller's key.
    TwoRules,
    /// The caller's token bucket, and one that everybody shares.
    SharedRule,
    FixedWindow,
    SlidingCounter,
    SlidingLog,
    /// A reservation from a token bucket, and then its settlement.
    Settle,
    /// One bucket with a token bucket and a calendar day.
    Quota,
}

/// Long enough for a log to hold thousands of records, and for all calls to fit.
pub(super) fn log_period(keys: usize) -> Duration {
    (Duration::from_millis(10) * keys as u32).min(MINUTE)
}

impl Work {
    pub(super) fn name(self) -> String {
        match self {
            Self::Limits(count) => return counted(count, "limit"),
            Self::TwoRules => "2 rules",
            Self::SharedRule => "2 rules with one global",
            Self::FixedWindow => "fixed window",
            Self::SlidingCounter => "sliding counter",
            Self::SlidingLog => "sliding log",
            Self::Settle => "reserve then settle",
            Self::Quota => "burst and calendar quota",
        }
        .into()
    }

    /// How many token buckets each of its buckets has.
    pub(super) fn token_buckets(self) -> usize {
        if let Self::Limits(count) = self { count } else { 1 }
    }
}

/// Dripgate doing one kind of work.
#[derive(Clone)]
pub(crate) struct Dripgate {
    limiter: RateLimiter,
    policies: [Policy; 2],
    work: Work,
}

impl Dripgate {
    /// Its policies fall back locally, as those of the middleware and the server do.
    pub(super) fn new(limiter: RateLimiter, work: Work, shape: Shape, keys: usize) -> Self {
        let window = |algorithm, count, period| {
            vec![Limit::new("window", algorithm, Rate { count, period })]
        };
        let mut limits = traffic::policy(&shape.allowances(work.token_buckets())).limits().to_vec();
        match work {
            Work::FixedWindow => limits = window(Algorithm::FixedWindow, PLENTY, WINDOW),
            Work::SlidingCounter => limits = window(Algorithm::SlidingCounter, PLENTY, WINDOW),
            Work::SlidingLog => limits = window(Algorithm::SlidingLog, LOG_SIZE, log_period(keys)),
            Work::Quota => limits.push(Limit::calendar_window("day", PLENTY, Calendar::Day, "UTC")),
            _ => {}
        }
        let policy = |name| {
            Policy::builder(name, limits.clone()).on_outage(OnOutage::Local { instances: 1 })
        };
        let policies =
            ["bench", "other"].map(|name| policy(name).build().expect("the limits are valid"));
        Self { limiter, policies, work }
    }

    /// Takes one token under any policy.
    pub(crate) fn under(limiter: RateLimiter, policy: Policy) -> Self {
        Self { limiter, policies: [policy.clone(), policy], work: Work::Limits(1) }
    }

    pub(super) async fn decide(&self, key: &str) -> bool {
        let (bucket, other) = (self.limiter.bucket(&self.policies[0], key), &self.policies[1]);
        let decision = match self.work {
            Work::TwoRules => bucket.and(other, key).try_consume(1).await,
            Work::SharedRule => bucket.and(other, ()).try_consume(1).await,
            Work::Settle => {
                let hold = bucket.reserve(ESTIMATE).await.expect("Redis answers");
                let decision = hold.decision();
                hold.settle(ACTUAL).await.map(|()| decision)
            }
            _ => bucket.try_consume(1).await,
        };
        passed(decision)
    }

    pub(super) fn decide_blocking(&self, key: &str) -> bool {
        passed(self.limiter.bucket(&self.policies[0], key).blocking().try_consume(1))
    }
}

fn passed(decision: dripgate::Result<dripgate::Decision>) -> bool {
    decision.ok().filter(|decision| !decision.degraded()).expect("Redis answers").allowed()
}
