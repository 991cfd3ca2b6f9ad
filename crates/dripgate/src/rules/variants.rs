//! A rule's policy for each tier and each overridden key, all prepared at load.

use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};
use toml::Spanned;

use super::field::Text;
use super::key_part::KeyRecipe;
use super::{KeyPart, Result, RulesError};
use crate::{Key, Limit, OnOutage, Policy, PolicyBuilder};

/// What a tier or an override does to a rule's limits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Changes {
    Unlimited,
    /// The caller is refused. Its limits stay as they are, for whatever it has yet to settle.
    Blocked,
    /// The limit of each name is replaced, or lifted.
    Limits(Vec<(Text, Option<Limit>)>),
}

/// The values of a key, and what changes for it. Many keys may share the changes.
pub(super) type Override = (Spanned<Vec<String>>, Arc<Changes>);

impl Changes {
    fn applied_to(&self, base: &[Option<Limit>], listed: &[Limit]) -> Result<Vec<Option<Limit>>> {
        let changes = match self {
            Self::Unlimited => return Ok(vec![None; base.len()]),
            Self::Blocked => return Ok(base.to_vec()),
            Self::Limits(changes) => changes,
        };
        let mut limits = base.to_vec();
        for (name, limit) in changes {
            // A new name is likelier a misspelling than a new limit, and would leave the old one in force.
            let position = position_of_limit(listed, name.get_ref())
                .map_err(|error| error.spanning(name.span()))?;
            let has_slots = listed[position].slots().is_some();
            if limit.as_ref().is_some_and(|limit| limit.slots().is_some() != has_slots) {
                let kind = if has_slots { "in_flight" } else { "a rate" };
                let message =
                    format!("{:?} has {kind} in the rule, so it must here", name.get_ref());
                return Err(RulesError::at(name.span(), message));
            }
            limits[position] = limit.clone();
        }
        Ok(limits)
    }
}

/// A position in [`Variants::policies`], or `None` for no limit at all.
pub(crate) type Variant = Option<usize>;

#[derive(Debug)]
pub(crate) struct Variants {
    /// The rule's base policy comes first.
    pub(crate) policies: Vec<Policy>,
    tiers: Vec<String>,
    /// Rows of the variant for callers of no tier, then one for each tier. The first row is for
    /// keys with no override.
    rows: Vec<Variant>,
    /// Where the row of each key begins. A key's bytes take a third of the room of a `Key`.
    overrides: IndexMap<Box<[u8]>, usize, RandomState>,
    pub(super) blocked_tiers: Vec<String>,
    pub(super) blocked_keys: HashSet<Box<[u8]>>,
}

impl Variants {
    /// Whether every caller has the base policy.
    #[cfg(feature = "tower")]
    pub(crate) fn is_uniform(&self) -> bool {
        self.rows == [Some(0)]
    }

    pub(super) fn new(
        base: Policy,
        tiers: &[(Text, Changes)],
        overrides: &[Override],
        recipe: &KeyRecipe,
    ) -> Result<Self> {
        let mut variants = Self {
            policies: vec![base.clone()],
            tiers: Vec::new(),
            rows: vec![Some(0)],
            overrides: IndexMap::default(),
            blocked_tiers: Vec::new(),
            blocked_keys: HashSet::default(),
        };
        let mut tier_limits = vec![base.limits().iter().cloned().map(Some).collect::<Vec<_>>()];
        let mut known = IndexSet::from([base.limits().to_vec()]);
        for (tier, changes) in tiers {
            if variants.tiers.iter().any(|known| known.eq_ignore_ascii_case(tier.get_ref())) {
                let message = format!("two tiers are named {:?}", tier.get_ref());
                return Err(RulesError::at(tier.span(), message));
            }
            let limits = changes.applied_to(&tier_limits[0], base.limits())?;
            let variant =
                variants.add(&limits, &mut known).map_err(|error| error.spanning(tier.span()))?;
            variants.tiers.push(tier.get_ref().clone());
            variants.rows.push(variant);
            if *changes == Changes::Blocked {
                variants.blocked_tiers.push(tier.get_ref().clone());
            }
            tier_limits.push(limits);
        }
        let mut row_of = HashMap::<&Changes, usize>::default();
        variants.overrides.reserve_exact(overrides.len());
        for (values, changes) in overrides {
            let placed = |error: RulesError| error.spanning(values.span());
            let key = override_key(values.get_ref(), recipe).map_err(placed)?;
            let row = *row_of.entry(changes).or_insert(variants.rows.len());
            if row == variants.rows.len() {
                for limits in &tier_limits {
                    let variant =
                        variants.add(&changes.applied_to(limits, base.limits())?, &mut known);
                    variants.rows.push(variant.map_err(placed)?);
                }
            }
            if **changes == Changes::Blocked {
                variants.blocked_keys.insert(key.as_bytes().into());
            }
            if variants.overrides.insert(key.as_bytes().into(), row).is_some() {
                return Err(placed(RulesError::new("an earlier override has the same key")));
            }
        }
        Ok(variants)
    }

    /// Equal limits share one policy. `known` holds the limits of each policy so far.
    fn add(
        &mut self,
        limits: &[Option<Limit>],
        known: &mut IndexSet<Vec<Limit>>,
    ) -> Result<Variant> {
        if limits.iter().all(Option::is_none) {
            return Ok(None);
        }
        let (position, is_new) = known.insert_full(limits.iter().flatten().cloned().collect());
        if is_new {
            let base = &self.policies[0];
            let policy = build_policy(base.name(), &known[position], base.ban(), base.on_outage())?;
            self.policies.push(policy);
        }
        Ok(Some(position))
    }

    #[inline]
    pub(crate) fn tier_position(&self, tier: Option<&str>) -> Option<usize> {
        tier.and_then(|tier| self.tiers.iter().position(|t| t.eq_ignore_ascii_case(tier)))
    }

    pub(crate) fn tier_at(&self, position: usize) -> &str {
        &self.tiers[position]
    }

    #[inline]
    pub(crate) fn choose_at(&self, tier: Option<usize>, key: &Key) -> Variant {
        let row = self.overrides.get(key.as_bytes()).map_or(0, |row| *row);
        self.rows[row + tier.map_or(0, |tier| tier + 1)]
    }

    pub(super) fn policy(&self, variant: Variant) -> Option<&Policy> {
        variant.map(|position| &self.policies[position])
    }

    pub(super) fn tiers(&self) -> impl Iterator<Item = (&str, Option<&Policy>)> {
        let policies = self.rows[1..].iter().map(|variant| self.policy(*variant));
        self.tiers.iter().map(String::as_str).zip(policies)
    }

    pub(super) fn overrides(&self) -> impl Iterator<Item = (Key, Option<&Policy>)> {
        let mut overrides: Vec<_> = self.overrides.iter().collect();
        overrides.sort();
        overrides.into_iter().map(|(key, row)| (Key::from_bytes(key), self.policy(self.rows[*row])))
    }
}

pub(super) fn position_of_limit(listed: &[Limit], name: &str) -> Result<usize> {
    let names = || listed.iter().map(Limit::name);
    let position = names().position(|known| known == name);
    position.ok_or_else(|| RulesError::unknown("limit", name, &Vec::from_iter(names())))
}

pub(super) fn build_policy(
    name: &str,
    limits: &[Limit],
    ban: Option<Duration>,
    on_outage: OnOutage,
) -> Result<Policy> {
    let policy = Policy::builder(name, limits.to_vec()).on_outage(on_outage);
    ban.into_iter().fold(policy, PolicyBuilder::ban).build().map_err(|error| {
        let flaw = limits.iter().find_map(|limit| limit.check().err());
        RulesError::of_limit(flaw.unwrap_or_else(|| error.to_string().into()))
    })
}

fn override_key(values: &[String], recipe: &KeyRecipe) -> Result<Key> {
    if values.is_empty() || values.len() != recipe.parts.len() {
        let parts = recipe.parts.len();
        return Err(RulesError::new(format!(
            "an override needs a value for each part of the rule's key, which has {parts}"
        )));
    }
    for (part, value) in recipe.parts.iter().zip(values) {
        if *part == KeyPart::Ip && value.parse::<std::net::IpAddr>().is_err() {
            return Err(RulesError::new(format!("{value:?} is not an address"))
                .with_help("the rule is keyed by ip; write overrides.\"192.0.2.7\", in quotes"));
        }
    }
    Ok(recipe.of_override(values))
}
