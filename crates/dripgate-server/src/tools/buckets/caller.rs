//! Finds one caller's buckets, mends them if asked, and tells how they stand.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use dripgate::rules::{KeyPart, Rule, Rules};
use dripgate::{Bucket, Decision, Key, LimitStatus, Policy, RateLimiter, Refusal};
use http::StatusCode;
use indicatif::HumanCount;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::reply::Problem;
use crate::store::OpenStore;
use crate::tools::words::{listed, wait};

const MAX_KEY_VALUES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Inspect,
    Reset,
    Add,
}

impl Action {
    /// Where the control address serves it.
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Inspect => "/status/inspect",
            Self::Reset => "/status/reset",
            Self::Add => "/status/add",
        }
    }
}

#[derive(clap::Args, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Caller {
    /// The caller: an address, or a value for each part of a rule's key; none for a global rule
    #[arg(required_unless_present = "rule")]
    key: Vec<String>,

    /// Only under this rule [default: every rule that the key fits]
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,

    /// The caller's tier, without which the base limits are shown
    #[arg(long)]
    tier: Option<String>,

    /// The caller has no tier, and so the base limits
    #[arg(long, conflicts_with = "tier")]
    #[serde(default)]
    no_tier: bool,

    #[arg(skip)]
    #[serde(default)]
    pub(super) tokens: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Standing {
    pub(super) store: String,
    /// Whether any of the buckets had usage or a ban before the call.
    pub(super) found_usage: bool,
    pub(super) buckets: Vec<BucketStanding>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct BucketStanding {
    pub(super) rule: String,
    pub(super) key: String,
    /// Whether the limits have room for the next request.
    allowed: bool,
    banned: bool,
    retry_after_ms: Option<u64>,
    pub(super) summary: String,
    pub(super) limits: Vec<LimitStanding>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct LimitStanding {
    name: String,
    remaining: u64,
    capacity: u64,
    full_after_ms: u64,
    pub(super) summary: String,
}

impl Caller {
    pub(crate) async fn act(
        &self,
        action: Action,
        rules: &Rules,
        store: &OpenStore,
    ) -> Result<Standing, Problem> {
        let limiter = &store.limiter;
        limiter.check().await?;
        self.check_tier_is_known(rules)?;
        let found = self.find(rules, limiter).await?;
        if action == Action::Add {
            found.iter().try_for_each(|(rule, _)| self.check_tier_is_given(rule))?;
        }
        let (mut buckets, mut found_usage) = (Vec::new(), false);
        for (rule, key) in found {
            found_usage = found_usage || is_in_use(rule, &key, limiter).await?;
            let policy = rule.policy(self.tier.as_deref(), &key).unwrap_or(rule.base_policy());
            match action {
                Action::Inspect => {}
                Action::Reset => {
                    for policy in policies(rule, &key) {
                        limiter.bucket(policy, &key).reset().await?;
                    }
                }
                Action::Add => limiter.bucket(policy, &key).add_tokens(self.tokens).await?,
            }
            if action != Action::Inspect {
                tracing::info!(rule = rule.name(), %key, call = action.path(), "bucket mended");
            }
            buckets.push(self.standing(rule, &key, limiter).await?);
        }
        Ok(Standing { store: store.description.clone(), found_usage, buckets })
    }

    fn check_tier_is_known(&self, rules: &Rules) -> Result<(), Problem> {
        let known = BTreeSet::from_iter(rules.iter().flat_map(Rule::tier_names));
        match &self.tier {
            Some(tier) if !known.iter().any(|it| it.eq_ignore_ascii_case(tier)) => {
                let tier = &tier[..tier.floor_char_boundary(80)];
                let known = if known.is_empty() { "none".to_owned() } else { listed(known, ", ") };
                let detail =
                    format!("no rule has a tier named {tier:?}; the rules' tiers: {known}");
                Err(Problem::bad_request(detail).at("tier"))
            }
            _ => Ok(()),
        }
    }

    /// Tokens are added up to a capacity, and the store does not know whose.
    fn check_tier_is_given(&self, rule: &Rule) -> Result<(), Problem> {
        let tiers = listed(rule.tiers().map(|(tier, _)| tier), ", ");
        if tiers.is_empty() || self.tier.is_some() || self.no_tier {
            return Ok(());
        }
        let detail = format!(
            "under rule {:?} the capacity depends on the caller's tier: \
             give --tier ({tiers}), or --no-tier for the base limits",
            rule.name()
        );
        Err(Problem::bad_request(detail).at("tier"))
    }

    /// A key that has the shape of a rule's counts even if it is unused. Any other counts only if
    /// it is in use, as the decision API lets callers send any key under any rule. So does a
    /// key as reports show it, with its escapes.
    async fn find<'r>(
        &self,
        rules: &'r Rules,
        limiter: &RateLimiter,
    ) -> Result<Vec<(&'r Rule, Key)>, Problem> {
        if self.key.len() > MAX_KEY_VALUES {
            return Err(Problem::bad_request(format!("a key has at most {MAX_KEY_VALUES} values")));
        }
        let named = self.rule.as_deref().map(|name| crate::control::find_rule(Some(name), rules));
        let named = named.transpose()?;
        let address = match &self.key[..] {
            [only] => only.parse::<IpAddr>().ok(),
            _ => None,
        };
        let decode = |value| percent_decode_str(value).decode_utf8_lossy();
        let decoded = Vec::from_iter(self.key.iter().map(String::as_str).map(decode));
        let mut found = Vec::new();
        for rule in rules.iter().filter(|rule| named.is_none_or(|it| it.name() == rule.name())) {
            // One caller's reset must not reach a bucket that all share.
            if rule.key_parts().is_empty() != self.key.is_empty() {
                continue;
            }
            let (literal, anonymous) =
                (rule.key(&self.key), address.map(|it| rule.anonymous_key(it)));
            let shown = rule.key(&decoded);
            let is_copied = shown != literal && is_in_use(rule, &shown, limiter).await?;
            found.extend(is_copied.then_some((rule, shown)));
            let is_meant =
                !is_copied && address.is_none() && (named.is_some() || self.has_the_shape_of(rule));
            if anonymous.as_ref() != Some(&literal)
                && (is_meant || is_in_use(rule, &literal, limiter).await?)
            {
                found.push((rule, literal));
            }
            found.extend(anonymous.map(|key| (rule, key)));
        }
        let why = match named {
            _ if !found.is_empty() => return Ok(found),
            Some(rule) if rule.key_parts().is_empty() => "all callers share this rule: give no key",
            _ if self.key.is_empty() => "give a key, such as a user or an address",
            _ => "no rule has a key of this shape, or any usage under it",
        };
        Err(Problem::new(StatusCode::NOT_FOUND, why))
    }

    fn has_the_shape_of(&self, rule: &Rule) -> bool {
        let fits = |(part, value): (&KeyPart, &String)| {
            *part != KeyPart::Ip || value.parse::<IpAddr>().is_ok()
        };
        rule.key_parts().len() == self.key.len() && rule.key_parts().iter().zip(&self.key).all(fits)
    }

    async fn standing(
        &self,
        rule: &Rule,
        key: &Key,
        limiter: &RateLimiter,
    ) -> Result<BucketStanding, Problem> {
        let mut standing = BucketStanding {
            rule: rule.name().to_owned(),
            key: key.to_string(),
            allowed: true,
            banned: false,
            retry_after_ms: Some(0),
            summary: "unlimited".to_owned(),
            limits: Vec::new(),
        };
        let Some(policy) = rule.policy(self.tier.as_deref(), key) else { return Ok(standing) };
        let bucket = limiter.bucket(policy, key);
        let next = estimate(&bucket, rule).await?;
        standing.allowed = next.allowed();
        standing.banned = next.refusal() == Some(Refusal::Banned);
        standing.retry_after_ms = next.retry_after().map(milliseconds);
        standing.summary = match next.retry_after().map(wait) {
            _ if next.allowed() => "allowed".to_owned(),
            Some(wait) if standing.banned => format!("banned for {wait}"),
            Some(wait) if rule.is_shadow() => format!("over a shadow limit for {wait}"),
            Some(wait) => format!("over the limit for {wait}"),
            None => "over the limit".to_owned(),
        };
        standing.limits = bucket.inspect().await?.iter().map(LimitStanding::from).collect();
        Ok(standing)
    }
}

/// Every policy that the key may have been charged under, since a tier may change an algorithm.
fn policies<'r>(rule: &'r Rule, key: &Key) -> Vec<&'r Policy> {
    let tiers = rule.tiers().map(|(tier, _)| Some(tier)).chain([None]);
    tiers.filter_map(|tier| rule.policy(tier, key)).collect()
}

async fn is_in_use(rule: &Rule, key: &Key, limiter: &RateLimiter) -> Result<bool, Problem> {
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

/// The store's own word on the next request, and never a fallback's.
async fn estimate(bucket: &Bucket<'_>, rule: &Rule) -> Result<Decision, Problem> {
    let next = bucket.estimate(rule.cost()).await?;
    match next.degraded() {
        true => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the store is not answering")),
        false => Ok(next),
    }
}

impl From<&LimitStatus> for LimitStanding {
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

fn milliseconds(wait: Duration) -> u64 {
    (wait.as_micros() as u64).div_ceil(1000)
}
