//! Which tier's limits apply to a caller who is named without credentials.

use dripgate::exceptions::{Effect, Terms};
use dripgate::internal::Inspection;
use dripgate::rules::Rule;
use dripgate::{Key, Policy, RateLimiter};

use super::Action;
use crate::identity::Identities;
use crate::problem::Problem;
use crate::text::listed;

/// The tier whose limits apply, and how it is known.
#[derive(Clone, Copy)]
pub(crate) enum Tier<'a> {
    /// By the call, or by an exception.
    Given(Option<&'a str>),
    FromKeyFile(Option<&'a str>),
    /// It is the one whose limits the stored usage was last counted under.
    LastCharged(&'a str),
    /// The rule has tiers, and the store does not know a caller's.
    Unknown,
}

impl<'a> Tier<'a> {
    pub(crate) fn of(
        given: Option<&'a str>,
        rule: &Rule,
        key: &Key,
        identities: &'a Identities,
    ) -> Self {
        if given.is_some() || rule.tiers().next().is_none() {
            return Self::Given(given);
        }
        identities.tier_of(rule, key).map_or(Self::Unknown, Self::FromKeyFile)
    }

    pub(super) async fn last_charged(
        limiter: &RateLimiter,
        rule: &'a Rule,
        key: &Key,
    ) -> dripgate::Result<Self> {
        let bucket = Inspection::of(limiter, rule.base_policy(), key).await?;
        let fits = |policy: &Policy| bucket.was_written_by(policy);
        let tier = rule.tiers().find(|(tier, _)| rule.policy(Some(tier), key).is_some_and(fits));
        let is_base = rule.policy(None, key).is_some_and(fits);
        Ok(tier.filter(|_| !is_base).map_or(Self::Unknown, |(tier, _)| Self::LastCharged(tier)))
    }

    pub(crate) fn unless_set_in(self, terms: &'a Terms) -> Self {
        let set = terms.exceptions.iter().find_map(|exception| match exception.effect() {
            Effect::Tier(tier) => Some(Self::Given(Some(tier.as_str()))),
            _ => None,
        });
        set.unwrap_or(self)
    }

    pub(super) fn name(self) -> Option<&'a str> {
        match self {
            Self::Given(name) | Self::FromKeyFile(name) => name,
            Self::LastCharged(name) => Some(name),
            Self::Unknown => None,
        }
    }

    /// Its name as the rule spells it. `None` for the base limits.
    pub(crate) fn listed_in(self, rule: &Rule) -> Option<&str> {
        let name = self.name()?;
        rule.tiers().map(|(tier, _)| tier).find(|tier| tier.eq_ignore_ascii_case(name))
    }

    /// Under a smaller tier's capacity, tokens would be lost. `[named, base]` are the ways to say which.
    pub(crate) fn check(
        self,
        action: Action,
        rule: &Rule,
        [named, base]: [&str; 2],
    ) -> Result<(), Problem> {
        if action != Action::Add || !matches!(self, Self::Unknown) {
            return Ok(());
        }
        let (name, tiers) = (rule.name(), tiers(rule));
        let detail = format!(
            "under rule {name:?} the capacity depends on the caller's tier: \
             give {named} ({tiers}), or {base} for the base limits"
        );
        Err(Problem::bad_request(detail).at("tier"))
    }

    pub(super) fn note(self, rule: &Rule) -> Option<String> {
        match self {
            Self::Given(_) => None,
            Self::FromKeyFile(None) => Some("no tier, as in the key file".to_owned()),
            Self::FromKeyFile(Some(name)) => Some(format!("tier {name}, as in the key file")),
            Self::LastCharged(name) => Some(format!("tier {name}, as last charged")),
            Self::Unknown => {
                Some(format!("base limits assumed; this rule also has: {} (--tier)", tiers(rule)))
            }
        }
    }
}

fn tiers(rule: &Rule) -> String {
    listed(rule.tiers().map(|(tier, _)| tier), ", ")
}
