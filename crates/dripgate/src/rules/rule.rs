//! One checked rule.

use std::convert::Infallible;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::allow::CallerList;
use super::changed_limits::ChangedPolicies;
use super::cost_body::CostBody;
use super::key_part::KeyRecipe;
use super::variants::Variants;
use super::{KeyPart, Pattern, RuleBuilder};
use crate::{Key, Policy};

/// Which requests get which policy under which key. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Rule(pub(crate) Arc<Checked>);

/// Which bucket a rule charges for a CORS preflight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preflights {
    /// One of its own for each address, as large as the most generous tier that has limits.
    #[default]
    Separate,
    /// That of any other request.
    Shared,
}

#[derive(Debug)]
pub(crate) struct Checked {
    pub(crate) patterns: Vec<Pattern>,
    pub(crate) exceptions: Vec<Pattern>,
    pub(crate) hosts: Vec<String>,
    pub(crate) recipe: KeyRecipe,
    pub(crate) guard: Option<String>,
    pub(crate) trusted_headers: Vec<String>,
    pub(crate) variants: Variants,
    /// Every tier. A caller who has several gets the first.
    pub(crate) tier_order: Vec<String>,
    pub(super) changed_policies: ChangedPolicies,
    pub(crate) allow: CallerList,
    /// Its tiers are among the variants, as blocked ones.
    pub(crate) deny: CallerList,
    pub(crate) preflights: Preflights,
    pub(crate) preflight_tier: Option<String>,
    pub(crate) cost: u64,
    pub(crate) cost_header: Option<String>,
    pub(crate) cost_body: Option<CostBody>,
    /// Whether the handler gives the true cost.
    pub(crate) is_cost_reported: bool,
    pub(crate) refund_on: Vec<RangeInclusive<u16>>,
    pub(crate) is_shadow: bool,
}

impl Rule {
    /// Starts a rule in code. Its buckets are kept under `name`.
    pub fn builder(name: impl Into<String>) -> RuleBuilder {
        RuleBuilder::new(name.into())
    }

    /// The rule's name, which is also that of each of its policies.
    pub fn name(&self) -> &str {
        self.base_policy().name()
    }

    /// The requests that it applies to. With none, it is used only by name or as a guard.
    pub fn patterns(&self) -> &[Pattern] {
        &self.0.patterns
    }

    /// The requests that it leaves alone.
    pub fn exceptions(&self) -> &[Pattern] {
        &self.0.exceptions
    }

    /// The hosts that it applies to. With none, it applies to all.
    pub fn hosts(&self) -> &[String] {
        &self.0.hosts
    }

    /// What its key is made of. With no parts, all callers share one bucket.
    pub fn key_parts(&self) -> &[KeyPart] {
        &self.0.recipe.parts
    }

    /// How many leading bits of an IPv6 address make one client.
    pub fn ipv6_prefix(&self) -> u8 {
        self.0.recipe.ipv6_prefix
    }

    /// The rule that applies wherever this one does, to bound a key that callers choose.
    pub fn guard(&self) -> Option<&str> {
        self.0.guard.as_deref()
    }

    /// Which bucket it charges for a CORS preflight.
    pub fn preflights(&self) -> Preflights {
        self.0.preflights
    }

    /// The tier whose limits separate preflights get. `None` for the base limits.
    pub fn preflight_tier(&self) -> Option<&str> {
        self.0.preflight_tier.as_deref()
    }

    /// The tokens that a request takes.
    pub fn cost(&self) -> u64 {
        self.0.cost
    }

    /// The response header that gives a request's true cost.
    pub fn cost_header(&self) -> Option<&str> {
        self.0.cost_header.as_deref()
    }

    /// Where the response's body gives a request's true cost: `model-usage`, or a path.
    pub fn cost_body(&self) -> Option<&str> {
        self.0.cost_body.as_ref().map(CostBody::as_str)
    }

    /// Whether a response with this status gives the cost back.
    pub fn refunds(&self, status: u16) -> bool {
        self.0.refund_on.iter().any(|statuses| statuses.contains(&status))
    }

    /// Whether it must see the response: for the final cost, or to free a slot at its end.
    pub fn needs_response(&self) -> bool {
        !self.0.refund_on.is_empty()
            || self.0.cost_header.is_some()
            || self.0.cost_body.is_some()
            || self.0.is_cost_reported
            || self.has_in_flight()
    }

    /// Whether it limits the calls in flight.
    pub fn has_in_flight(&self) -> bool {
        self.base_policy().split().is_some()
    }

    /// Whether its key has a part from the request's body.
    pub fn needs_content(&self) -> bool {
        self.key_parts().iter().any(|part| matches!(part, KeyPart::Body(_)))
    }

    /// Whether it only counts and logs.
    pub fn is_shadow(&self) -> bool {
        self.0.is_shadow
    }

    /// How long a caller who hits the limit is refused. A shadow rule bans no one.
    pub fn ban(&self) -> Option<Duration> {
        self.base_policy().ban()
    }

    /// The key that a request with these values gets, one for each of [`key_parts`](Self::key_parts).
    ///
    /// Addresses are grouped and secrets digested just as for a request. A global rule ignores
    /// the values.
    pub fn key(&self, values: &[impl AsRef<str>]) -> Key {
        self.0.recipe.of_values(values)
    }

    /// The key of a request from `address` that has none of the key's other parts.
    pub fn anonymous_key(&self, address: IpAddr) -> Key {
        let Ok(key) = self.0.recipe.assemble::<Infallible>(|| Ok(address), |_, _| Ok(None));
        key
    }

    /// The policy for a caller, or `None` if the caller is unlimited.
    ///
    /// An override goes on top of the tier. A tier that the rule does not list has the base limits.
    /// A caller whom the rule [`blocks`](Self::blocks) has a policy too.
    pub fn policy(&self, tier: Option<&str>, key: &Key) -> Option<&Policy> {
        let variants = &self.0.variants;
        variants.policy(variants.choose_at(variants.tier_position(tier), key))
    }

    /// Whether this tier, or the override for this key, is `"blocked"`.
    pub fn blocks(&self, tier: Option<&str>, key: &Key) -> bool {
        tier.is_some_and(|tier| self.blocks_tier(tier))
            || self.0.variants.blocked_keys.contains(key.as_bytes())
    }

    /// Whether this tier is `"blocked"`, or is in `deny`.
    pub fn blocks_tier(&self, tier: &str) -> bool {
        self.0.variants.blocked_tiers.iter().any(|blocked| blocked.eq_ignore_ascii_case(tier))
    }

    /// Whether it has `deny`, or anything that is `"blocked"`.
    #[inline]
    pub fn has_blocks(&self) -> bool {
        let Variants { blocked_tiers, blocked_keys, .. } = &self.0.variants;
        !(self.0.deny.is_empty() && blocked_tiers.is_empty() && blocked_keys.is_empty())
    }

    /// The policy for a caller with no tier and no override.
    pub fn base_policy(&self) -> &Policy {
        &self.0.variants.policies[0]
    }

    /// Each tier with its policy, which is `None` if it is unlimited.
    pub fn tiers(&self) -> impl Iterator<Item = (&str, Option<&Policy>)> {
        self.0.variants.tiers()
    }

    /// Its tiers, in the order that settles which applies to a caller who has several.
    pub fn tier_order(&self) -> &[String] {
        &self.0.tier_order
    }

    /// Each overridden key with its policy for no tier, which is `None` if it is unlimited.
    pub fn overrides(&self) -> impl Iterator<Item = (Key, Option<&Policy>)> {
        self.0.variants.overrides()
    }

    /// The headers of its key that only a trusted proxy may set, in lower case.
    pub fn trusted_headers(&self) -> &[String] {
        &self.0.trusted_headers
    }

    /// The identity fields that its key, `allow` and `deny` name.
    pub fn identity_fields(&self) -> impl Iterator<Item = &str> {
        let in_key = self.key_parts().iter().filter_map(|part| match part {
            KeyPart::Identity(field) => Some(field),
            _ => None,
        });
        let listed = self.0.allow.identities.iter().chain(&self.0.deny.identities);
        in_key.chain(listed.map(|(field, _)| field)).map(String::as_str)
    }

    /// The tiers that its limits and its allow-list name.
    pub fn tier_names(&self) -> impl Iterator<Item = &str> {
        self.tiers().map(|(tier, _)| tier).chain(self.0.allow.tiers.iter().map(String::as_str))
    }

    pub(super) fn needs_identity(&self) -> bool {
        self.identity_fields().chain(self.tier_names()).next().is_some()
    }
}
