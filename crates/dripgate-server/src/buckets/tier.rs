//! Which tier's limits apply to a caller who is named without credentials.

use dripgate::Key;
use dripgate::rules::Rule;

use super::Action;
use crate::identity::Identities;
use crate::problem::Problem;
use crate::text::listed;

/// The tier whose limits apply, and how it is known.
#[derive(Clone, Copy)]
pub(crate) enum Tier<'a> {
    Given(Option<&'a str>),
    FromKeyFile(Option<&'a str>),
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

    /// Its name as the rule spells it. `None` for the base limits.
    pub(crate) fn listed_in(self, rule: &Rule) -> Option<&str> {
        let (Self::Given(Some(name)) | Self::FromKeyFile(Some(name))) = self else { return None };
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
            Self::Unknown => {
                Some(format!("base limits assumed; this rule also has: {} (--tier)", tiers(rule)))
            }
        }
    }
}

fn tiers(rule: &Rule) -> String {
    listed(rule.tiers().map(|(tier, _)| tier), ", ")
}
