//! What is left in a caller's buckets.

use dripgate::exceptions::{Kind, Terms};
use dripgate::internal::Inspection;
use dripgate::rules::Rule;
use dripgate::{LimitStatus, Refusal, Result};
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::search::FoundBucket;
use crate::exceptions::Record;
use crate::key_text::name_of;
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
    /// The key as people write it.
    pub(crate) name: String,
    standing: Standing,
    in_use: bool,
    tier: Option<String>,
    /// Whether the limits have room for the next request.
    allowed: bool,
    banned: bool,
    retry_after_ms: Option<u64>,
    pub(crate) summary: String,
    pub(crate) limits: Vec<LimitReport>,
    pub(crate) notes: Vec<String>,
    /// Those that apply to the caller under this rule.
    pub(super) exceptions: Vec<Record>,
}

/// What becomes of the caller's next request.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    Blocked,
    Banned,
    Refused,
    WouldRefuse,
    Allowed,
    Exempt,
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
    pub(super) fn of(
        FoundBucket { rule, label, .. }: &FoundBucket<'_>,
        terms: &Terms,
        bucket: &Inspection<'_>,
    ) -> Result<Self> {
        let mut report = Self {
            rule: rule.name().to_owned(),
            key: label.clone(),
            name: name_of(label),
            standing: Standing::Exempt,
            in_use: bucket.exists(),
            tier: terms.tier.clone(),
            allowed: true,
            banned: false,
            retry_after_ms: Some(0),
            summary: "unlimited".to_owned(),
            limits: Vec::new(),
            notes: Vec::new(),
            exceptions: Vec::new(),
        };
        if terms.policy.is_none() {
            return Ok(report);
        }
        let next = bucket.estimate(rule.cost());
        report.allowed = next.allowed();
        report.banned = next.refusal() == Some(Refusal::Banned);
        report.standing = match next.refusal() {
            None => Standing::Allowed,
            Some(_) if rule.is_shadow() => Standing::WouldRefuse,
            Some(Refusal::Banned) => Standing::Banned,
            Some(_) => Standing::Refused,
        };
        report.retry_after_ms = next.retry_after().map(milliseconds);
        report.summary = match next.retry_after().map(wait) {
            _ if next.allowed() => "allowed".to_owned(),
            Some(wait) if report.banned => format!("banned for {wait}"),
            Some(wait) if rule.is_shadow() => format!("over a shadow limit for {wait}"),
            Some(wait) => format!("over the limit for {wait}"),
            None => "over the limit".to_owned(),
        };
        report.limits = LimitReport::of_each(bucket)?;
        Ok(report)
    }

    pub(super) fn mark_blocked(&mut self, rule: &Rule, terms: &Terms) {
        let block = terms.exceptions.iter().find(|it| it.kind() == Kind::Block);
        let by = if block.is_some() { "an exception" } else { "the rules file" };
        (self.allowed, self.retry_after_ms) = (false, None);
        (self.standing, self.summary) = match block {
            _ if !rule.is_shadow() || block.is_some_and(|it| it.rule().is_none()) => {
                (Standing::Blocked, format!("blocked, by {by}"))
            }
            _ => (Standing::WouldRefuse, format!("would be blocked, by {by}")),
        };
    }

    /// The limits stay in the report, since the decision API does not read allow-lists.
    pub(super) fn mark_exempt(&mut self) {
        let summary = std::mem::replace(&mut self.summary, "exempt, by the allow-list".to_owned());
        self.notes.extend((!self.allowed).then(|| format!("in the decision API: {summary}")));
        self.standing = Standing::Exempt;
    }

    /// Says how many of the tokens that were offered each limit took.
    pub(super) fn note_gains(&mut self, before: &[LimitStatus], offered: u64) {
        for (limit, before) in self.limits.iter_mut().zip(before) {
            let gain = limit.remaining.saturating_sub(before.remaining()).min(offered);
            limit.summary += &format!(" ({} added)", HumanCount(gain));
        }
    }
}

impl LimitReport {
    pub(crate) fn of_each(bucket: &Inspection<'_>) -> Result<Vec<Self>> {
        Ok(bucket.limits()?.iter().map(Self::of).collect())
    }

    fn of(status: &LimitStatus) -> Self {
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
