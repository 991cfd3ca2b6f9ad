//! A checked set of rules.

use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::network::ClientIp;
use super::variants::build_policy;
use super::{Pattern, Result, Rule, RulesBuilder, RulesError, RulesFile};
use crate::key::address::IPV6_PREFIX;
use crate::{OnOutage, Policy};

/// Which headers tell callers how their limits stand. A refusal has `Retry-After` under all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderStyle {
    /// `RateLimit` and `RateLimit-Policy`, by the IETF draft.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`.
    Legacy,
    /// Both of the above.
    Both,
    /// None.
    None,
}

/// The form of a refusal's body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorStyle {
    /// A problem document, by RFC 9457.
    #[default]
    Problem,
    /// The `error` object of OpenAI's API, with the headers that tell its clients when to retry.
    OpenAi,
}

/// A checked set of rules. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Rules(pub(crate) Arc<Set>);

#[derive(Clone, Debug, Default)]
pub(crate) struct Set {
    pub(super) rules: Vec<Rule>,
    /// By name in lower case.
    pub(super) positions: HashMap<String, usize>,
    /// The names, in lower case, of the rules that guard others.
    pub(super) guards: HashSet<String>,
    pub(crate) client_ip: ClientIp,
    pub(crate) header_style: HeaderStyle,
    pub(super) error_style: ErrorStyle,
    pub(crate) cors_origins: Vec<String>,
    pub(super) needs_identity: bool,
    pub(crate) has_blocks: bool,
    #[cfg_attr(not(any(feature = "tower", feature = "actix")), allow(dead_code))]
    pub(crate) is_any_cost_reported: bool,
    /// The patterns and exceptions that capture a credential, which logs must not show.
    pub(crate) secret_patterns: Vec<Pattern>,
}

impl Set {
    /// Other rules under the same `[client_ip]` and `[response]`. Every other field is worked out anew.
    pub(super) fn with_rules(&self, rules: Vec<Rule>) -> Self {
        let patterns =
            rules.iter().flat_map(|rule| rule.patterns().iter().chain(rule.exceptions()));
        let is_secret = |pattern: &&Pattern| pattern.secret_positions().next().is_some();
        Self {
            positions: rules.iter().map(|it| it.name().to_ascii_lowercase()).zip(0..).collect(),
            guards: rules.iter().filter_map(Rule::guard).map(str::to_ascii_lowercase).collect(),
            has_blocks: rules.iter().any(Rule::has_blocks),
            needs_identity: rules.iter().any(Rule::needs_identity),
            secret_patterns: patterns.filter(is_secret).cloned().collect(),
            is_any_cost_reported: rules.iter().any(|rule| rule.0.is_cost_reported),
            rules,
            ..self.clone()
        }
    }
}

impl Rules {
    /// Reads a rules file.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, has no rules, or holds anything wrong or unknown.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        RulesFile::read(path)?.parse()
    }

    pub(crate) fn none() -> Self {
        Self(Arc::default())
    }

    /// Starts a set of rules in code.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::new()
    }

    /// One rule that applies `policy` to every request, keyed by the peer's address.
    ///
    /// Unless the policy says otherwise, each instance limits by itself while the store is down.
    pub fn per_address(policy: Policy) -> Self {
        let policy = match policy.on_outage() {
            OnOutage::Error => {
                let local = OnOutage::Local { instances: 1 };
                build_policy(policy.name(), policy.limits(), policy.ban(), local).unwrap_or(policy)
            }
            _ => policy,
        };
        let settings = Rule::builder(policy.name()).matching(["/**"]);
        let rule = settings.check_with(IPV6_PREFIX, || Ok(policy));
        Self(Arc::new(Set::default().with_rules(vec![rule.expect("the defaults suit any policy")])))
    }

    /// Also trusts the proxies at these addresses or ranges, such as `10.0.0.0/8`, to name a
    /// request's client.
    ///
    /// # Errors
    ///
    /// If one is not an address or a range, or covers every address.
    pub fn with_trusted_proxies(
        mut self,
        ranges: impl IntoIterator<Item: ToString>,
    ) -> Result<Self> {
        for range in ranges {
            let proxies = &mut Arc::make_mut(&mut self.0).client_ip.trusted_proxies;
            proxies.add_proxies(range.to_string().trim())?;
        }
        Ok(self)
    }

    /// The rules, in the order in which they were written.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.0.rules.iter()
    }

    /// The rule of this name, in any letter case.
    pub fn get(&self, name: &str) -> Option<&Rule> {
        self.position(name).map(|position| self.at(position))
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        let positions = &self.0.positions;
        positions.get(name).or_else(|| positions.get(&name.to_ascii_lowercase())).copied()
    }

    #[inline]
    pub(crate) fn at(&self, position: usize) -> &Rule {
        &self.0.rules[position]
    }

    /// Whether any rule looks at a caller's identity or tier.
    pub fn needs_identity(&self) -> bool {
        self.0.needs_identity
    }

    /// The form of a refusal's body.
    pub fn error_style(&self) -> ErrorStyle {
        self.0.error_style
    }

    /// Whether `address` is a trusted proxy.
    pub fn trusts(&self, address: IpAddr) -> bool {
        self.0.client_ip.trusted_proxies.contains(address)
    }

    /// The header in which trusted proxies give the client's address, in lower case.
    pub fn client_ip_header(&self) -> &str {
        &self.0.client_ip.header
    }

    /// Whether requests can come under `rule`, by its `match` or as a guard, and not only by name.
    pub fn judges_requests(&self, rule: &Rule) -> bool {
        !rule.patterns().is_empty() || self.0.guards.contains(&rule.name().to_ascii_lowercase())
    }
}

/// `base`, or with none an empty set, and after its rules these others, which are used only by name.
pub fn joined_rules(base: Option<Rules>, by_name: impl IntoIterator<Item = Rule>) -> Result<Rules> {
    let mut rules = base.unwrap_or_else(Rules::none);
    for rule in by_name {
        let set = Arc::make_mut(&mut rules.0);
        if set.positions.insert(rule.name().to_ascii_lowercase(), set.rules.len()).is_some() {
            return Err(RulesError::new(format!("two rules are named {:?}", rule.name())));
        }
        set.rules.push(rule);
    }
    Ok(rules)
}

impl FromStr for Rules {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self> {
        RulesFile::new("rules", text).parse()
    }
}
