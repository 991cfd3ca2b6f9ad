//! Inspects, resets or adds to one caller's buckets, for the API, the commands and the status page.

mod action;
mod report;
mod search;
mod tier;

use std::collections::BTreeSet;

pub(crate) use action::Action;
use dripgate::rules::{Rule, Rules};
use http::StatusCode;
use report::BucketReport;
pub(crate) use report::{CallerReport, LimitReport};
use search::{FoundBucket, Search};
pub(crate) use search::{MAX_KEY_VALUES, find_rule};
use serde::{Deserialize, Serialize};
pub(crate) use tier::Tier;

use crate::config::OpenStore;
use crate::identity::Identities;
use crate::problem::Problem;
use crate::text::listed;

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

impl Caller {
    pub(crate) async fn act(
        &self,
        action: Action,
        rules: &Rules,
        identities: &Identities,
        store: &OpenStore,
    ) -> Result<CallerReport, Problem> {
        let limiter = &store.limiter;
        self.check_tier_is_known(rules)?;
        let search = Search { values: &self.key, identities, limiter };
        let all = search.run(self.rule.as_deref(), rules).await?;
        let all = Vec::from_iter(all.iter().map(|it| (it, self.tier(it, identities))));
        for (found, tier) in &all {
            tier.check(action, found.rule, ["--tier", "--no-tier"])?;
        }

        let (mut buckets, mut found_usage, tokens) = (Vec::new(), false, self.tokens);
        for (found @ FoundBucket { rule, key, label }, tier) in all {
            let listed = tier.listed_in(rule);
            let (before, after) = match action.apply(limiter, rule, key, listed, tokens).await? {
                // Whoever took this for a failure would add the tokens again.
                Err(error) if action != Action::Inspect => {
                    let detail = format!(
                        "the change to rule {:?} was made, and none to later rules, since its bucket \
                         cannot be read: {error}",
                        rule.name()
                    );
                    return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail));
                }
                inspections => inspections?,
            };
            let mut report = BucketReport::of(found, listed, &after)?;
            match action {
                Action::Inspect => {}
                Action::Reset => tracing::info!(rule = rule.name(), key = %label, "bucket reset"),
                Action::Add => {
                    tracing::info!(rule = rule.name(), key = %label, tokens, "tokens added");
                    report.note_gains(&before.limits()?, tokens);
                }
            }
            found_usage |= before.exists();
            report.notes.extend((!before.exists()).then(|| "no usage is recorded".to_owned()));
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
        let given = self.tier.as_deref().or(self.no_tier.then_some(""));
        let owner = self.key.iter().find_map(|value| identities.owner_of(value));
        match (Tier::of(given, rule, key, identities), owner) {
            (Tier::FromKeyFile(_) | Tier::Unknown, Some(owner)) => Tier::FromKeyFile(owner.tier()),
            (tier, _) => tier,
        }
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
