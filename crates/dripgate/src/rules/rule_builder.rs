//! One rule's settings, from a file or from code, and the checks that they need on their own.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;

use super::allow::CallerList;
use super::changed_limits::ChangedPolicies;
use super::cost_body::CostBody;
use super::field::{Text, parse, parse_each, unplaced, unplaced_texts};
use super::key_part::{KeyRecipe, check_ipv6_prefix};
use super::pattern::parse_host;
use super::rule::Checked;
use super::tier_order::{most_generous_with_limits, tier_order};
use super::variants::{Changes, Override, Variants, build_policy};
use super::{KeyPart, Pattern, Preflights, Result, Rule, RulesError, is_name, parse_header_name};
use crate::error::quoted;
use crate::{Limit, OnOutage, Policy};

const MAX_KEY_PARTS: usize = 8;

/// The settings of a [`Rule`], before they are checked. Texts are written as in a rules file.
///
/// ```
/// use dripgate::rules::{Rule, Rules};
/// use dripgate::{Limit, MINUTE};
///
/// let login = Rule::builder("login")
///     .matching(["POST /login"])
///     .limit(Limit::sliding_log("failures", 5, MINUTE))
///     .refund_on(["2xx"])
///     .ban(15 * MINUTE);
/// let rules = Rules::builder().rule(login).build()?;
/// # Ok::<(), dripgate::rules::RulesError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RuleBuilder {
    pub(super) name: Text,
    pub(super) patterns: Vec<Text>,
    pub(super) exceptions: Vec<Text>,
    pub(super) hosts: Vec<Text>,
    pub(super) key: Vec<Text>,
    /// The one part of a key that the application supplies.
    pub(super) supplied_key: Option<KeyPart>,
    pub(super) ipv6_prefix: Option<Spanned<u8>>,
    pub(super) guard: Option<Text>,
    pub(super) trusted_headers: Vec<Text>,
    pub(super) limits: Vec<Limit>,
    pub(super) tiers: Vec<(Text, Changes)>,
    pub(super) tier_order: Vec<Text>,
    pub(super) overrides: Vec<Override>,
    pub(super) allow: Vec<Text>,
    pub(super) deny: Vec<Text>,
    pub(super) preflights: Preflights,
    pub(super) cost: Spanned<u64>,
    pub(super) cost_header: Option<Text>,
    pub(super) cost_body: Option<Text>,
    pub(super) is_cost_reported: bool,
    pub(super) refund_on: Vec<Text>,
    pub(super) ban: Option<Duration>,
    pub(super) on_outage: OnOutage,
    pub(super) is_shadow: bool,
}

impl RuleBuilder {
    pub(super) fn new(name: String) -> Self {
        Self {
            name: unplaced(name),
            patterns: Vec::new(),
            exceptions: Vec::new(),
            hosts: Vec::new(),
            key: unplaced_texts(["ip"]),
            supplied_key: None,
            ipv6_prefix: None,
            guard: None,
            trusted_headers: Vec::new(),
            limits: Vec::new(),
            tiers: Vec::new(),
            tier_order: Vec::new(),
            overrides: Vec::new(),
            allow: Vec::new(),
            deny: Vec::new(),
            preflights: Preflights::default(),
            cost: unplaced(1),
            cost_header: None,
            cost_body: None,
            is_cost_reported: false,
            refund_on: Vec::new(),
            ban: None,
            on_outage: OnOutage::Local { instances: 1 },
            is_shadow: false,
        }
    }

    /// The requests that the rule applies to, such as `POST /login` or `/api/**`.
    pub fn matching(self, patterns: impl IntoIterator<Item: ToString>) -> Self {
        Self { patterns: unplaced_texts(patterns), ..self }
    }

    /// Requests that it leaves alone, if they are spelt exactly so.
    pub fn except(self, patterns: impl IntoIterator<Item: ToString>) -> Self {
        Self { exceptions: unplaced_texts(patterns), ..self }
    }

    /// The only hosts that it applies to, such as `api.example.com` or `*.example.com`.
    pub fn hosts(self, hosts: impl IntoIterator<Item: ToString>) -> Self {
        Self { hosts: unplaced_texts(hosts), ..self }
    }

    /// The parts of its key, such as `identity.user`. The default is `ip`.
    pub fn key(self, parts: impl IntoIterator<Item: ToString>) -> Self {
        Self { key: unplaced_texts(parts), ..self }
    }

    /// Gives all callers one bucket.
    pub fn global(self) -> Self {
        Self { key: Vec::new(), ..self }
    }

    /// How many leading bits of an IPv6 address make one client, for this rule alone.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self { ipv6_prefix: Some(unplaced(bits)), ..self }
    }

    /// Names a rule, keyed by address or identity, that is to apply wherever this one does.
    pub fn guard(self, rule: impl Into<String>) -> Self {
        Self { guard: Some(unplaced(rule.into())), ..self }
    }

    /// Declares that a trusted proxy sets these headers of the key. Others' copies are ignored.
    pub fn trusted_headers(self, names: impl IntoIterator<Item: ToString>) -> Self {
        Self { trusted_headers: unplaced_texts(names), ..self }
    }

    /// Adds a limit.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    /// Replaces the limits of the same names for one tier.
    pub fn tier(
        mut self,
        name: impl Into<String>,
        limits: impl IntoIterator<Item = Limit>,
    ) -> Self {
        self.tiers.push((unplaced(name.into()), replacing(limits)));
        self
    }

    /// The tiers that come first for a caller who has several. The rest follow from the most generous.
    pub fn tier_order(self, tiers: impl IntoIterator<Item: ToString>) -> Self {
        Self { tier_order: unplaced_texts(tiers), ..self }
    }

    /// Replaces the limits of the same names for one key, given as a value for each of its parts.
    pub fn override_for(
        mut self,
        key: impl IntoIterator<Item: ToString>,
        limits: impl IntoIterator<Item = Limit>,
    ) -> Self {
        let values = key.into_iter().map(|value| value.to_string()).collect();
        self.overrides.push((unplaced(values), replacing(limits).into()));
        self
    }

    /// Callers whom it leaves alone: `10.0.0.0/8`, `identity.user=admin` or `tier=internal`.
    pub fn allow(self, callers: impl IntoIterator<Item: ToString>) -> Self {
        Self { allow: unplaced_texts(callers), ..self }
    }

    /// Callers whom it refuses with 403, written as for [`allow`](Self::allow), which this outranks.
    pub fn deny(self, callers: impl IntoIterator<Item: ToString>) -> Self {
        Self { deny: unplaced_texts(callers), ..self }
    }

    /// Whether CORS preflights have buckets of their own, as they do by default.
    pub fn preflights(self, preflights: Preflights) -> Self {
        Self { preflights, ..self }
    }

    /// The tokens that a request takes. The default is 1.
    pub fn cost(self, tokens: u64) -> Self {
        Self { cost: unplaced(tokens), ..self }
    }

    /// Settles a request's cost at the number in this header of its response.
    pub fn cost_header(self, name: impl Into<String>) -> Self {
        Self { cost_header: Some(unplaced(name.into())), ..self }
    }

    /// Settles a request's cost from the body of its response, whole or streamed. `source` is
    /// `model-usage` for a model API's tokens, or the path of a number, such as `meta.tokens`.
    pub fn cost_body(self, source: impl Into<String>) -> Self {
        Self { cost_body: Some(unplaced(source.into())), ..self }
    }

    /// Gives the cost back for responses with these statuses, such as `2xx` or `404`.
    pub fn refund_on(self, statuses: impl IntoIterator<Item: ToString>) -> Self {
        Self { refund_on: unplaced_texts(statuses), ..self }
    }

    /// Refuses a caller for this long once it hits the limit.
    pub fn ban(self, duration: Duration) -> Self {
        Self { ban: Some(duration), ..self }
    }

    /// What requests get while the store is down. By default each instance limits by itself.
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    /// Makes the rule count and log, but refuse, delay and ban no one.
    pub fn shadow(self) -> Self {
        Self { is_shadow: true, ..self }
    }

    pub(super) fn check(&self, default_ipv6_prefix: u8) -> Result<Rule> {
        self.check_with(default_ipv6_prefix, || self.base_policy())
    }

    /// As [`check`](Self::check), with a base policy that need not come from these settings.
    pub(super) fn check_with(
        &self,
        default_ipv6_prefix: u8,
        base: impl FnOnce() -> Result<Policy>,
    ) -> Result<Rule> {
        let ipv6_prefix =
            self.ipv6_prefix.as_ref().map_or(Ok(default_ipv6_prefix), check_ipv6_prefix)?;
        let parts = match &self.supplied_key {
            Some(part) => vec![part.clone()],
            None => parse_each(&self.key, KeyPart::parse)?,
        };
        let recipe = KeyRecipe::new(parts, ipv6_prefix);
        let mut deny = CallerList::default();
        parse_each(&self.deny, |entry| deny.add_denied(entry, ipv6_prefix))?;
        let tiers = self.tiers_with_blocked(&deny.tiers);
        let variants = Variants::new(base()?, &tiers, &self.overrides, &recipe)?;
        let cost_header = self.cost_header.as_ref().map(|name| parse(name, parse_header_name));
        let cost_body = self.cost_body.as_ref().map(|source| parse(source, CostBody::parse));
        let mut rule = Checked {
            patterns: parse_each(&self.patterns, Pattern::parse)?,
            exceptions: parse_each(&self.exceptions, Pattern::parse)?,
            hosts: parse_each(&self.hosts, parse_host)?,
            guard: self.guard.clone().map(Spanned::into_inner),
            trusted_headers: parse_each(&self.trusted_headers, parse_header_name)?,
            tier_order: tier_order(&self.tier_order, &variants)?,
            preflights: self.preflights,
            preflight_tier: most_generous_with_limits(&variants).map(str::to_owned),
            cost: *self.cost.get_ref(),
            cost_header: cost_header.transpose()?,
            cost_body: cost_body.transpose()?,
            is_cost_reported: self.is_cost_reported,
            refund_on: parse_each(&self.refund_on, parse_statuses)?,
            is_shadow: self.is_shadow,
            changed_policies: ChangedPolicies::default(),
            allow: CallerList::default(),
            deny,
            recipe,
            variants,
        };
        parse_each(&self.allow, |entry| rule.allow.add(entry))?;
        if let (Some(narrowing), []) =
            (self.exceptions.iter().chain(&self.hosts).next(), &*self.patterns)
        {
            return Err(RulesError::at(narrowing.span(), "the rule has no `match` to narrow")
                .with_help("add match = [\"/**\"] for every path"));
        }
        self.check_key(&rule)?;
        self.check_cost(&rule)?;
        Ok(Rule(Arc::new(rule)))
    }

    fn tiers_with_blocked(&self, denied: &[String]) -> Vec<(Text, Changes)> {
        let mut tiers = self.tiers.clone();
        for name in denied {
            tiers.retain(|(tier, _)| !tier.get_ref().eq_ignore_ascii_case(name));
            tiers.push((unplaced(name.clone()), Changes::Blocked));
        }
        tiers
    }

    pub(super) fn base_policy(&self) -> Result<Policy> {
        let name = self.name.get_ref();
        let refuse = |message: String| RulesError::at(self.name.span(), message);
        if !is_name(name) {
            return Err(refuse(format!("{} cannot be the name of a rule", quoted(name)))
                .with_help("use up to 64 letters, digits, \"-\" and \"_\""));
        }
        if self.limits.is_empty() {
            return Err(refuse("the rule has no limits".to_owned())
                .with_help("add one, as in limits.minute = \"100/min\""));
        }
        let build = |ban| build_policy(name, &self.limits, ban, self.on_outage);
        // Built even for a shadow rule, so that enforcing it later cannot turn up an error.
        (build(self.ban))
            .and_then(|enforced| if self.is_shadow { build(None) } else { Ok(enforced) })
            .map_err(|error| error.spanning(self.name.span()))
    }

    fn check_key(&self, rule: &Checked) -> Result<()> {
        if let Some(extra) = self.key.get(MAX_KEY_PARTS) {
            let message = format!("a key has at most {MAX_KEY_PARTS} parts");
            return Err(RulesError::at(extra.span(), message));
        }
        if let (Some(bits), []) = (&self.ipv6_prefix, &*self.key) {
            let message = "all callers share the rule's bucket, so it has no use for ipv6_prefix";
            return Err(RulesError::at(bits.span(), message));
        }
        for (text, name) in self.trusted_headers.iter().zip(&rule.trusted_headers) {
            if !rule.recipe.parts.contains(&KeyPart::Header(name.clone())) {
                return Err(RulesError::at(text.span(), "the rule's key does not use this header")
                    .with_help(format!("add \"header.{name}\" to `key`")));
            }
        }
        let mut parts = rule.recipe.parts.iter().zip(&self.key);
        parts.try_for_each(|(part, text)| check_key_part(part, text.span(), rule))
    }

    fn check_cost(&self, rule: &Checked) -> Result<()> {
        if let (Some(_), Some(source)) = (&self.cost_header, &self.cost_body) {
            return Err(RulesError::at(source.span(), "a rule takes its cost from one place")
                .with_help("remove `cost_header` or `cost_body`"));
        }
        if self.is_cost_reported && (self.cost_header.is_some() || self.cost_body.is_some()) {
            return Err(RulesError::new("a rule takes its cost from one place")
                .with_help("with `estimate`, that is the handler"));
        }
        if rule.cost == 0 {
            return Err(RulesError::at(self.cost.span(), "a cost of 0 would limit nothing"));
        }
        let mut limits = rule.variants.policies.iter().flat_map(Policy::limits);
        let is_too_small = |limit: &&Limit| {
            limit.settings().is_some_and(|limit| !limit.counts_calls && limit.capacity < rule.cost)
        };
        limits.find(is_too_small).map_or(Ok(()), |limit| {
            let message = format!("the cost is more than the limit {:?} holds", limit.name());
            Err(RulesError::at(self.cost.span(), message).with_help("no request could ever pass"))
        })
    }
}

fn check_key_part(part: &KeyPart, span: Range<usize>, rule: &Checked) -> Result<()> {
    if let KeyPart::Path(name) = part
        && let Some(pattern) = rule.patterns.iter().find(|p| p.position_of(name).is_none())
    {
        return Err(RulesError::at(span, format!("the pattern \"{pattern}\" has no {{{name}}}")));
    }
    let guard = "name a rule keyed by ip or identity in `guard`";
    let help = match part {
        _ if !part.is_chosen_by_caller() || rule.guard.is_some() => return Ok(()),
        KeyPart::Header(name) if rule.trusted_headers.contains(name) => return Ok(()),
        KeyPart::Header(name) => {
            format!("{guard}, or add trusted_headers = [{name:?}] if your proxy sets it")
        }
        _ => guard.to_owned(),
    };
    let message = format!("callers choose {part}, so each new value would get a fresh allowance");
    Err(RulesError::at(span, message).with_help(help))
}

fn replacing(limits: impl IntoIterator<Item = Limit>) -> Changes {
    let named = |limit: Limit| (unplaced(limit.name().to_owned()), Some(limit));
    Changes::Limits(limits.into_iter().map(named).collect())
}

fn parse_statuses(text: &str) -> Result<RangeInclusive<u16>> {
    let lowered = text.to_ascii_lowercase();
    let bound = |digits| lowered.replace("xx", digits).parse::<u16>().ok();
    match (bound("00"), bound("99")) {
        (Some(least @ 100..600), Some(most)) => Ok(least..=most),
        _ => Err(RulesError::new(format!("{text:?} is not a status"))
            .with_help("write one such as 404, or a class such as \"2xx\"")),
    }
}
