//! A decision as JSON.

use std::time::{Duration, SystemTime};

use dripgate::http::{Reason, Rejection, RuleOutcome, Verdict};
use dripgate::internal::Target;
use dripgate::rules::Rule;
use dripgate::{Decision, Refusal};
use http::StatusCode;
use http::header::RETRY_AFTER;
use jiff::Timestamp;
use serde::Serialize;

use crate::buckets::LimitReport;
use crate::reply::{self, Reply};
use crate::text::milliseconds;

const BLOCKED: &str = "blocked";
const STORE_UNAVAILABLE: &str = "store_unavailable";

/// What is not known is null, as when a rule is unlimited or `on_outage` is `allow` or `deny`.
#[derive(Default, Serialize)]
pub(super) struct Answer<'a> {
    allowed: bool,
    remaining: Option<u64>,
    retry_after_ms: Option<u64>,
    refill_at: Option<Timestamp>,
    full_at: Option<Timestamp>,
    degraded: bool,
    rule: Option<&'a str>,
    limit: Option<&'a str>,
    capacity: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Vec<LimitReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    found_usage: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reservation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
}

impl<'a> Answer<'a> {
    /// Names the tier of the only target, or else of the one with the tightest limit.
    pub(super) fn of(verdict: &'a Verdict, targets: &[Target<'a>]) -> Self {
        let decision = verdict.decision();
        let tightest = decision.and_then(Decision::tightest);
        let is_it = |it: &RuleOutcome<'_>| it.decision.and_then(Decision::tightest) == tightest;
        let tier = match targets {
            [only] => verdict.outcomes().next().map_or(only.tier, |it| it.tier),
            _ => verdict.outcomes().find(is_it).and_then(|it| it.tier),
        };
        match verdict.rejection().map(Rejection::reason) {
            Some(Reason::Blocked) => Self::blocked(verdict.blocking_rule().map(Rule::name)),
            _ => Self::new(decision, tier),
        }
    }

    /// With no rule, the block holds under all of them.
    pub(super) fn blocked(rule: Option<&'a str>) -> Self {
        Self { reason: Some(BLOCKED), rule, ..Self::default() }
    }

    /// With no decision, no limit applies.
    pub(super) fn new(decision: Option<&'a Decision>, tier: Option<&'a str>) -> Self {
        let Some(decision) = decision else {
            return Self { allowed: true, retry_after_ms: Some(0), tier, ..Self::default() };
        };
        let limit = decision.tightest();
        let after = |wait| timestamp(decision.decided_at(), wait);
        Self {
            allowed: decision.allowed(),
            remaining: limit.map(|_| decision.remaining()),
            retry_after_ms: decision.retry_after().map(milliseconds),
            refill_at: limit.and_then(|limit| after(limit.refill_after())),
            full_at: limit.and_then(|_| after(decision.full_after())),
            degraded: decision.degraded(),
            rule: limit.map(|limit| limit.policy()),
            limit: limit.map(|limit| limit.name()),
            capacity: limit.map(|limit| limit.capacity()),
            reason: decision.refusal().map(|refusal| match refusal {
                Refusal::Banned => "banned",
                Refusal::TooCostly => "too_costly",
                Refusal::StoreUnavailable => STORE_UNAVAILABLE,
                _ => "exhausted",
            }),
            tier,
            ..Self::default()
        }
    }

    pub(super) fn inspected(self, limits: Vec<LimitReport>, found_usage: bool) -> Self {
        Self { limits: Some(limits), found_usage: Some(found_usage), ..self }
    }

    pub(super) fn reserved(self, id: String, from: SystemTime, ttl: Duration) -> Self {
        Self { reservation: Some(id), expires_at: timestamp(from, ttl), ..self }
    }

    /// For a call that takes no tokens: an empty bucket is still a 200.
    pub(super) fn query_reply(&self) -> Reply {
        let unknown = self.reason == Some(STORE_UNAVAILABLE);
        reply::json(if unknown { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, self)
    }

    /// For a call that asks for tokens.
    pub(super) fn charge_reply(&self) -> Reply {
        let mut reply = self.query_reply();
        if self.reason == Some(BLOCKED) {
            *reply.status_mut() = StatusCode::FORBIDDEN;
        } else if !self.allowed {
            if reply.status() == StatusCode::OK {
                *reply.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            }
            if let Some(wait) = self.retry_after_ms {
                reply.headers_mut().insert(RETRY_AFTER, wait.div_ceil(1000).max(1).into());
            }
        }
        reply
    }
}

/// None past the year 9999, where a deep debt on a slow limit can end.
fn timestamp(from: SystemTime, wait: Duration) -> Option<Timestamp> {
    from.checked_add(wait)?.try_into().ok()
}
