//! Inspects, resets or adds to one caller's buckets, for the commands and the status page.

mod report;
mod search;

use std::collections::BTreeSet;

use dripgate::rules::{Rule, Rules};
pub(crate) use report::CallerReport;
use report::{BucketReport, is_in_use, policies};
use search::{FoundBucket, Search};
pub(crate) use search::{MAX_KEY_VALUES, find_rule};
use serde::{Deserialize, Serialize};

use crate::config::OpenStore;
use crate::identity::Identities;
use crate::problem::Problem;
use crate::text::listed;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Inspect,
    Reset,
    Add,
}

impl Action {
    /// Where the control address serves it.
    pub(crate) fn path(self) -> &'static str {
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
    /// The caller: an address, an API key, or a value for each part of a rule's key; none for a global rule
    #[arg(required_unless_present = "rule")]
    key: Vec<String>,

    /// Only under this rule [default: every rule that the key fits]
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,

    /// The caller's tier [default: the one in the API-key file]
    #[arg(long)]
    tier: Option<String>,

    /// The caller has no tier, and so the base limits
    #[arg(long, conflicts_with = "tier")]
    #[serde(default)]
    no_tier: bool,

    #[arg(skip)]
    #[serde(default)]
    pub(crate) tokens: u64,
}

/// The tier whose limits apply, and how it is known.
#[derive(Clone, Copy)]
enum Tier<'a> {
    Given(Option<&'a str>),
    FromKeyFile(Option<&'a str>),
    /// The rule has tiers, and the store does not know a caller's.
    Unknown,
}

impl<'a> Tier<'a> {
    fn name(self) -> Option<&'a str> {
        match self {
            Self::Given(name) | Self::FromKeyFile(name) => name,
            Self::Unknown => None,
        }
    }

    fn note(self, rule: &Rule) -> Option<String> {
        match self {
            Self::Given(_) => None,
            Self::FromKeyFile(None) => Some("no tier, as in the key file".to_owned()),
            Self::FromKeyFile(Some(name)) => Some(format!("tier {name}, as in the key file")),
            Self::Unknown => {
                Some(format!("base limits assumed; this rule also has: {} (--tier)", tiers(rule)))
            }
        }
    }
}

fn tiers(rule: &Rule) -> String {
    listed(rule.tiers().map(|(tier, _)| tier), ", ")
}

impl Caller {
    pub(crate) async fn act(
        &self,
        action: Action,
        rules: &Rules,
        identities: &Identities,
        store: &OpenStore,
    ) -> Result<CallerReport, Problem> {
        let limiter = &store.limiter;
        limiter.check().await?;
        self.check_tier_is_known(rules)?;
        let search = Search { values: &self.key, identities, limiter };
        let all = search.run(self.rule.as_deref(), rules).await?;
        let all = Vec::from_iter(all.iter().map(|it| (it, self.tier(it, identities))));
        if action == Action::Add
            && let Some((found, _)) = all.iter().find(|(_, tier)| matches!(tier, Tier::Unknown))
        {
            let detail = format!(
                "under rule {:?} the capacity depends on the caller's tier: \
                 give --tier ({}), or --no-tier for the base limits",
                found.rule.name(),
                tiers(found.rule)
            );
            return Err(Problem::bad_request(detail).at("tier"));
        }

        let (mut buckets, mut found_usage) = (Vec::new(), false);
        for (found @ FoundBucket { rule, key, label }, tier) in all {
            let was_in_use = is_in_use(rule, key, limiter).await?;
            found_usage |= was_in_use;
            let look = || BucketReport::of(found, tier.name(), limiter);
            let mut report = look().await?;
            match action {
                Action::Inspect => {}
                Action::Reset => {
                    for policy in policies(rule, key) {
                        limiter.bucket(policy, key).reset().await?;
                    }
                    tracing::info!(rule = rule.name(), key = %label, "bucket reset");
                    report = look().await?;
                }
                Action::Add => {
                    let policy = rule.policy(tier.name(), key).unwrap_or(rule.base_policy());
                    let tokens = self.tokens;
                    limiter.bucket(policy, key).add_tokens(tokens).await?;
                    tracing::info!(rule = rule.name(), key = %label, tokens, "tokens added");
                    report = look().await?.with_gain_over(&report, tokens);
                }
            }
            report.notes.extend((!was_in_use).then(|| "no usage is recorded".to_owned()));
            report.notes.extend(tier.note(rule));
            buckets.push(report);
        }
        Ok(CallerReport { store: store.description.clone(), found_usage, buckets })
    }

    fn tier<'a>(
        &'a self,
        FoundBucket { rule, key, .. }: &FoundBucket,
        identities: &'a Identities,
    ) -> Tier<'a> {
        if self.tier.is_some() || self.no_tier || rule.tiers().next().is_none() {
            return Tier::Given(self.tier.as_deref());
        }
        let owner = self.key.iter().find_map(|value| identities.owner_of(value));
        let tier = owner.map(|it| it.tier()).or_else(|| identities.tier_of(rule, key));
        tier.map_or(Tier::Unknown, Tier::FromKeyFile)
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
}
