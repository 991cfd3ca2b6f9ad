//! What is left in a caller's buckets.

use dripgate::rules::Rule;
use dripgate::{Bucket, Decision, Key, LimitStatus, Policy, RateLimiter, Refusal};
use http::StatusCode;
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::search::FoundBucket;
use crate::problem::Problem;
use crate::text::{milliseconds, wait};

#[derive(Deserialize, Serialize)]
pub(crate) struct CallerReport {
    pub(crate) store: String,
    /// Whether any of the buckets had usage or a ban before the call.
    pub(crate) found_usage: bool,
    pub(crate) buckets: Vec<BucketReport>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct BucketReport {
    pub(crate) rule: String,
    pub(crate) key: String,
    /// Whether the limits have room for the next request.
    allowed: bool,
    banned: bool,
    retry_after_ms: Option<u64>,
    pub(crate) summary: String,
    pub(crate) limits: Vec<LimitReport>,
    pub(crate) notes: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct LimitReport {
    name: String,
    remaining: u64,
    capacity: u64,
    full_after_ms: u64,
    pub(crate) summary: String,
}

impl BucketReport {
    pub(super) async fn of(
        FoundBucket { rule, key, label }: &FoundBucket<'_>,
        tier: Option<&str>,
        limiter: &RateLimiter,
    ) -> Result<Self, Problem> {
        let mut report = Self {
            rule: rule.name().to_owned(),
            key: label.clone(),
            allowed: true,
            banned: false,
            retry_after_ms: Some(0),
            summary: "unlimited".to_owned(),
            limits: Vec::new(),
            notes: Vec::new(),
        };
        let Some(policy) = rule.policy(tier, key) else { return Ok(report) };
        let bucket = limiter.bucket(policy, key);
        let next = estimate(&bucket, rule).await?;
        report.allowed = next.allowed();
        report.banned = next.refusal() == Some(Refusal::Banned);
        report.retry_after_ms = next.retry_after().map(milliseconds);
        report.summary = match next.retry_after().map(wait) {
            _ if next.allowed() => "allowed".to_owned(),
            Some(wait) if report.banned => format!("banned for {wait}"),
            Some(wait) if rule.is_shadow() => format!("over a shadow limit for {wait}"),
            Some(wait) => format!("over the limit for {wait}"),
            None => "over the limit".to_owned(),
        };
        report.limits = bucket.inspect().await?.iter().map(LimitReport::from).collect();
        Ok(report)
    }

    /// Says how many of the tokens that were offered each limit took.
    pub(super) fn with_gain_over(mut self, before: &Self, offered: u64) -> Self {
        for (limit, before) in self.limits.iter_mut().zip(&before.limits) {
            let gain = limit.remaining.saturating_sub(before.remaining).min(offered);
            limit.summary += &format!(" ({} added)", HumanCount(gain));
        }
        self
    }
}

/// Every policy that the key may have been charged under, since a tier may change an algorithm.
pub(super) fn policies<'r>(rule: &'r Rule, key: &Key) -> Vec<&'r Policy> {
    let tiers = rule.tiers().map(|(tier, _)| Some(tier)).chain([None]);
    tiers.filter_map(|tier| rule.policy(tier, key)).collect()
}

pub(super) async fn is_in_use(
    rule: &Rule,
    key: &Key,
    limiter: &RateLimiter,
) -> Result<bool, Problem> {
    for policy in policies(rule, key) {
        let bucket = limiter.bucket(policy, key);
        if estimate(&bucket, rule).await?.refusal() == Some(Refusal::Banned)
            || bucket.inspect().await?.iter().any(|limit| !limit.full_after().is_zero())
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails in an outage, since a fallback's answer would not describe the shared bucket.
async fn estimate(bucket: &Bucket<'_>, rule: &Rule) -> Result<Decision, Problem> {
    let next = bucket.estimate(rule.cost()).await?;
    match next.degraded() {
        true => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the store is not answering")),
        false => Ok(next),
    }
}

impl From<&LimitStatus> for LimitReport {
    fn from(status: &LimitStatus) -> Self {
        let (name, remaining, capacity) = (status.name(), status.remaining(), status.capacity());
        let mut summary =
            format!("{name}: {} of {} left", HumanCount(remaining), HumanCount(capacity));
        if !status.full_after().is_zero() {
            summary += &format!(", full in {}", wait(status.full_after()));
        }
        let full_after_ms = milliseconds(status.full_after());
        Self { name: name.to_owned(), remaining, capacity, full_after_ms, summary }
    }
}
