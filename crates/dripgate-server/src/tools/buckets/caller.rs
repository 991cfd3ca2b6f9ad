//! Finds one caller's buckets, mends them if asked, and tells how they stand.

use std::net::IpAddr;
use std::time::Duration;

use dripgate::rules::{KeyPart, Rule, Rules};
use dripgate::{Key, LimitStatus, RateLimiter, Refusal};
use http::StatusCode;
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use crate::reply::Problem;
use crate::store::OpenStore;
use crate::tools::words::wait;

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

    #[arg(skip)]
    #[serde(default)]
    pub(super) tokens: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Standing {
    pub(super) store: String,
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
        let mut buckets = Vec::new();
        for (rule, key) in self.find(rules, limiter).await? {
            let policy = rule.policy(self.tier.as_deref(), &key).unwrap_or(rule.base_policy());
            let bucket = limiter.bucket(policy, &key);
            match action {
                Action::Inspect => {}
                Action::Reset => bucket.reset().await?,
                Action::Add => bucket.add_tokens(self.tokens).await?,
            }
            if action != Action::Inspect {
                tracing::info!(rule = rule.name(), %key, call = action.path(), "bucket mended");
            }
            buckets.push(self.standing(rule, &key, limiter).await?);
        }
        Ok(Standing { store: store.description.clone(), buckets })
    }

    /// A key that has the shape of a rule's counts even if it is unused. Any other counts only if
    /// it is in use, as the decision API lets callers send any key under any rule.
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
        let mut found = Vec::new();
        for rule in rules.iter().filter(|rule| named.is_none_or(|it| it.name() == rule.name())) {
            // One caller's reset must not reach a bucket that all share.
            if rule.key_parts().is_empty() != self.key.is_empty() {
                continue;
            }
            let (literal, anonymous) =
                (rule.key(&self.key), address.map(|it| rule.anonymous_key(it)));
            let is_meant = address.is_none() && (named.is_some() || self.has_the_shape_of(rule));
            if anonymous.as_ref() != Some(&literal)
                && (is_meant || self.standing(rule, &literal, limiter).await?.is_in_use())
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
        let next = bucket.estimate(rule.cost()).await?;
        if next.degraded() {
            return Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the store is not answering",
            ));
        }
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

impl BucketStanding {
    fn is_in_use(&self) -> bool {
        self.banned || self.limits.iter().any(|limit| limit.full_after_ms > 0)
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
