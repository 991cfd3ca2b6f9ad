//! Inspects, resets or adds to one caller's buckets, for the API, the commands and the status page.

mod action;
mod report;
mod search;
mod tier;

use std::collections::BTreeSet;

pub(crate) use action::Action;
use dripgate::Key;
use dripgate::http::Identity;
use dripgate::internal::{is_allow_listed, key_shown_as, terms_for};
use dripgate::rules::{Rule, Rules};
use http::StatusCode;
pub(crate) use report::LimitReport;
use report::{BucketReport, CallerReport};
use search::{FoundBucket, Search};
pub(crate) use search::{MAX_KEY_VALUES, find_rule, key_from_values};
use serde::{Deserialize, Serialize};
pub(crate) use tier::Tier;

use crate::exceptions::{Context, Record, in_words};
use crate::identity::Identities;
use crate::key_text::{Word, words};
use crate::problem::Problem;
use crate::text::listed;

#[derive(clap::Args, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Caller {
    /// The caller: an address, an API key, or a value for each part of a rule's key; none for a global rule
    #[arg(required_unless_present = "rule")]
    #[serde(default)]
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

    /// In place of `key`, the text of the status page's field.
    #[arg(skip)]
    #[serde(skip_serializing)]
    typed: Option<String>,

    /// Leaves out the buckets that are not shown under this key, for a control beside one of them.
    #[arg(skip)]
    #[serde(skip_serializing)]
    only: Option<String>,
}

impl Caller {
    pub(crate) async fn act(
        &self,
        action: Action,
        Context { rules, identities, store }: Context<'_>,
    ) -> Result<CallerReport, Problem> {
        let limiter = &store.limiter;
        self.check_tier_is_known(rules)?;
        let words = match &self.typed {
            Some(typed) => words(typed),
            None => self.key.iter().map(|value| Word::bare(value)).collect(),
        };
        let shown = key_shown_as(&listed(words.iter().map(Word::logged), " "));
        let values = &Vec::from_iter(words.into_iter().map(|word| word.text));
        let (whole, only_looks) = (self.typed.as_deref().map(str::trim), action == Action::Inspect);
        let search = Search { values, shown, whole, only_looks, identities, limiter };
        let mut all = search.run(self.rule.as_deref(), rules).await?;
        all.retain(|found| self.only.as_ref().is_none_or(|only| *only == found.label));
        let owner = values.iter().find_map(|value| identities.owner_of(value));
        let all = Vec::from_iter(all.iter().map(|it| (it, self.tier(it, owner, identities))));
        let exceptions = limiter.exceptions();
        let identity = |rule: &Rule, key: &Key| {
            owner.cloned().unwrap_or_else(|| identities.shared_by_owners(rule, key))
        };
        let terms_of = |FoundBucket { rule, key, .. }: &FoundBucket, tier: Tier| {
            terms_for(exceptions, Some(&identity(rule, key)), rule, key, tier.listed_in(rule))
        };
        for &(found, tier) in &all {
            let terms = terms_of(found, tier);
            tier.unless_set_in(&terms).check(action, found.rule, ["--tier", "--no-tier"])?;
        }

        let (mut buckets, mut found_usage, tokens) = (Vec::new(), false, self.tokens);
        for (found @ FoundBucket { rule, key, label }, tier) in all {
            let tier = match tier {
                Tier::Unknown if only_looks => Tier::last_charged(limiter, rule, key).await?,
                tier => tier,
            };
            let terms = terms_of(found, tier);
            let (tier, policy) = (tier.unless_set_in(&terms), terms.policy.as_ref());
            let (before, after) = match action.apply(limiter, rule, key, policy, tokens).await? {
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
            let mut report = BucketReport::of(found, &terms, &after)?;
            let tier_name = tier.name().or(owner.and_then(Identity::tier));
            if terms.is_blocked {
                report.mark_blocked(rule, &terms);
            } else if is_allow_listed(rule, values, Some(&identity(rule, key)), tier_name) {
                report.mark_exempt();
            }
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
            for exception in &terms.exceptions {
                report.notes.push(format!("exception: {}", in_words(exception, exceptions.now())));
                report.exceptions.push(Record::of(exception, rules));
            }
            buckets.push(report);
        }
        Ok(CallerReport { store: store.description.clone(), found_usage, buckets })
    }

    fn tier<'a>(
        &'a self,
        FoundBucket { rule, key, .. }: &FoundBucket,
        owner: Option<&'a Identity>,
        identities: &'a Identities,
    ) -> Tier<'a> {
        let given = self.tier.as_deref().or(self.no_tier.then_some(""));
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
