//! The settings of a whole set of rules, and the checks that span rules.

use foldhash::HashSet;
use toml::Spanned;

use super::field::{Text, parse, parse_each, unplaced, unplaced_texts};
use super::key_part::check_ipv6_prefix;
use super::network::{ClientIp, Networks};
use super::origin::{ANY_ORIGIN, parse_origin};
use super::set::Set;
use super::{
    ErrorStyle, HeaderStyle, KeyPart, Result, Rule, RuleBuilder, Rules, RulesError,
    parse_header_name,
};
use crate::key::address::IPV6_PREFIX;

const MAX_TIERS: usize = 256;
/// Each override gets a policy for each tier, so a small file could otherwise fill the memory.
const MAX_OVERRIDE_POLICIES: usize = 500_000;

/// The settings of [`Rules`], before they are checked.
#[derive(Clone, Debug)]
#[must_use]
pub struct RulesBuilder {
    pub(super) rules: Vec<RuleBuilder>,
    pub(super) trusted_proxies: Vec<Text>,
    pub(super) client_ip_header: Text,
    pub(super) ipv6_prefix: Spanned<u8>,
    pub(super) header_style: HeaderStyle,
    pub(super) error_style: ErrorStyle,
    pub(super) cors_origins: Vec<Text>,
}

impl RulesBuilder {
    pub(super) fn new() -> Self {
        Self {
            rules: Vec::new(),
            trusted_proxies: Vec::new(),
            client_ip_header: unplaced(ClientIp::default().header),
            ipv6_prefix: unplaced(IPV6_PREFIX),
            header_style: HeaderStyle::default(),
            error_style: ErrorStyle::default(),
            cors_origins: Vec::new(),
        }
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: RuleBuilder) -> Self {
        self.rules.push(rule);
        self
    }

    /// The addresses or ranges, such as `10.0.0.0/8`, whose word is taken for a client's address.
    pub fn trusted_proxies(self, ranges: impl IntoIterator<Item: ToString>) -> Self {
        Self { trusted_proxies: unplaced_texts(ranges), ..self }
    }

    /// The one header in which they give it. The default is `X-Forwarded-For`.
    pub fn client_ip_header(self, name: impl Into<String>) -> Self {
        Self { client_ip_header: unplaced(name.into()), ..self }
    }

    /// How many leading bits of an IPv6 address make one client. The default is 64, and a rule may set its own.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self { ipv6_prefix: unplaced(bits), ..self }
    }

    /// Which headers tell callers how their limits stand.
    pub fn headers(self, header_style: HeaderStyle) -> Self {
        Self { header_style, ..self }
    }

    /// The form of a refusal's body.
    pub fn errors(self, error_style: ErrorStyle) -> Self {
        Self { error_style, ..self }
    }

    /// The origins, such as `https://app.example.com`, whose pages may read refusals and the limit
    /// headers.
    pub fn cors_origins(self, origins: impl IntoIterator<Item: ToString>) -> Self {
        Self { cors_origins: unplaced_texts(origins), ..self }
    }

    /// Checks the settings and makes the rules.
    ///
    /// # Errors
    ///
    /// If there is no rule, or a setting is wrong or unsafe. The error says how to mend it.
    pub fn build(self) -> Result<Rules> {
        if self.rules.is_empty() {
            return Err(RulesError::new("there are no rules, so nothing would be limited")
                .with_help("add a [[rule]]; a file that is only half saved also looks like this"));
        }
        self.build_under(&self.settings()?)
    }

    /// All that it says but the rules.
    pub(super) fn settings(&self) -> Result<Set> {
        let origins = &self.cors_origins;
        if let (Some(any), 2..) =
            (origins.iter().find(|it| it.get_ref() == ANY_ORIGIN), origins.len())
        {
            return Err(RulesError::at(any.span(), "\"*\" cannot stand beside other origins")
                .with_help("write \"*\" alone for calls without cookies, or list each origin"));
        }
        Ok(Set {
            client_ip: self.client_ip()?,
            header_style: self.header_style,
            error_style: self.error_style,
            cors_origins: parse_each(&self.cors_origins, parse_origin)?,
            ..Set::default()
        })
    }

    pub(super) fn build_under(&self, shared: &Set) -> Result<Rules> {
        self.check_sizes()?;
        let (mut rules, mut names) = (Vec::new(), HashSet::default());
        for settings in &self.rules {
            let name = settings.name.get_ref();
            let rule = settings.check(shared.client_ip.ipv6_prefix);
            rules.push(rule.map_err(|error| error.in_rule(name))?);
            // The RateLimit header compares names without case.
            if !names.insert(name.to_ascii_lowercase()) {
                let message = format!("two rules are named {name:?}");
                return Err(RulesError::at(settings.name.span(), message));
            }
        }
        let rules = Rules(shared.with_rules(rules).into());
        for (rule, settings) in rules.iter().zip(&self.rules) {
            if let Some(guard) = &settings.guard {
                parse(guard, |guard| check_guard(rule, guard, &rules))
                    .map_err(|error| error.in_rule(rule.name()))?;
            }
        }
        Ok(rules)
    }

    fn check_sizes(&self) -> Result<()> {
        let mut policies = 0;
        for RuleBuilder { name, tiers, overrides, deny, .. } in &self.rules {
            let denied = deny.iter().filter(|it| it.get_ref().to_lowercase().starts_with("tier"));
            let tiers = Vec::from_iter(tiers.iter().map(|(tier, _)| tier).chain(denied));
            policies += overrides.len() * (tiers.len() + 1);
            let error = if let Some(extra) = tiers.get(MAX_TIERS) {
                RulesError::at(extra.span(), format!("a rule has at most {MAX_TIERS} tiers"))
            } else if policies > MAX_OVERRIDE_POLICIES {
                let message = format!("the rules have over {MAX_OVERRIDE_POLICIES} overrides");
                RulesError::at(name.span(), message)
                    .with_help("each counts once, and again for each tier of its rule")
            } else {
                continue;
            };
            return Err(error.in_rule(name.get_ref()));
        }
        Ok(())
    }

    fn client_ip(&self) -> Result<ClientIp> {
        let ipv6_prefix = check_ipv6_prefix(&self.ipv6_prefix)?;
        let mut trusted_proxies = Networks::default();
        parse_each(&self.trusted_proxies, |range| trusted_proxies.add_proxies(range))?;
        let header = parse(&self.client_ip_header, parse_header_name)?;
        Ok(ClientIp { trusted_proxies, header, ipv6_prefix })
    }
}

/// A guard must charge every request that `rule` charges, under a key that no caller can change.
fn check_guard(rule: &Rule, name: &str, rules: &Rules) -> Result<()> {
    let guard = rules.get(name).ok_or_else(|| {
        let others = rules.iter().map(Rule::name).filter(|other| *other != rule.name());
        RulesError::unknown("rule", name, &others.collect::<Vec<_>>())
    })?;
    let parts = guard.key_parts();
    let flaw = if parts.is_empty() || parts.iter().any(KeyPart::is_chosen_by_caller) {
        "it is not keyed by ip or identity alone"
    } else if guard.guard().is_some() {
        "it has a guard of its own"
    } else if guard.is_shadow() && !rule.is_shadow() {
        "it is in shadow mode, and refuses no one"
    } else if (100..600).any(|status| guard.refunds(status) && !rule.refunds(status)) {
        "it refunds responses that this rule counts"
    } else {
        return Ok(());
    };
    Err(RulesError::new(format!("{name:?} cannot be the guard: {flaw}")))
}
