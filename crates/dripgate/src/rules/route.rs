//! The rule of a limit that stands beside its route, and limits that are known only at run time.

use std::sync::Arc;
use std::time::Duration;

use super::field::unplaced_texts;
use super::variants::build_policy;
use super::{Result, Rule, RuleBuilder, Rules, RulesBuilder, RulesError};
use crate::rate::read_rate;
use crate::{Limit, OnOutage, Policy};

/// Limits as a route or a [`Quota`](crate::http::Quota) takes them: a rate such as `"5/min"`, a
/// [`Limit`], an array or a `Vec` of either, or a [`Policy`].
///
/// A policy brings its ban and any outage setting. Its name is not used, so a caller who moves to
/// another policy keeps its usage.
#[derive(Clone, Debug)]
pub struct LimitSet(pub(crate) Result<Unchecked>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Unchecked {
    limits: Vec<Limit>,
    ban: Option<Duration>,
    on_outage: Option<OnOutage>,
}

impl Unchecked {
    /// Whether some limit would let nothing through.
    pub(crate) fn is_zero(&self) -> bool {
        self.limits.iter().any(|limit| match limit.settings() {
            Some(settings) => settings.rate.count == 0 || settings.capacity == 0,
            None => limit.slots() == Some(0),
        })
    }

    /// The policy of these limits under a rule, which has the say on all that they leave open.
    pub(crate) fn policy_under(&self, rule: &Rule) -> Result<Policy> {
        let ban = self.ban.or(rule.ban()).filter(|_| !rule.is_shadow());
        let on_outage = self.on_outage.unwrap_or(rule.base_policy().on_outage());
        build_policy(rule.name(), &self.limits, ban, on_outage)
    }
}

impl From<Limit> for LimitSet {
    fn from(limit: Limit) -> Self {
        Self(Ok(Unchecked { limits: vec![limit], ..Unchecked::default() }))
    }
}

impl From<&str> for LimitSet {
    fn from(rate: &str) -> Self {
        match read_rate(rate) {
            Ok(rate) => Limit::from(rate).into(),
            Err(misread) => Self(Err(RulesError::misread(misread))),
        }
    }
}

impl From<String> for LimitSet {
    fn from(rate: String) -> Self {
        rate.as_str().into()
    }
}

impl From<Policy> for LimitSet {
    fn from(policy: Policy) -> Self {
        // That is a policy's default, and a request has nobody to hand an error to.
        let on_outage = Some(policy.on_outage()).filter(|it| *it != OnOutage::Error);
        Self(Ok(Unchecked { limits: policy.limits().to_vec(), ban: policy.ban(), on_outage }))
    }
}

impl<T: Into<LimitSet>> From<Vec<T>> for LimitSet {
    fn from(sets: Vec<T>) -> Self {
        Self(sets.into_iter().try_fold(Unchecked::default(), |mut all, set| {
            let Unchecked { limits, ban, on_outage } = set.into().0?;
            all.limits.extend(limits);
            Ok(Unchecked { ban: all.ban.max(ban), on_outage: all.on_outage.or(on_outage), ..all })
        }))
    }
}

impl<T: Into<LimitSet>, const N: usize> From<[T; N]> for LimitSet {
    fn from(sets: [T; N]) -> Self {
        Vec::from(sets).into()
    }
}

impl RuleBuilder {
    pub(crate) fn of(name: &str, limits: LimitSet) -> Result<Self> {
        let Unchecked { limits, ban, on_outage } = limits.0.map_err(|it| it.in_rule(name))?;
        let rule = Rule::builder(name);
        Ok(Self { limits, ban, on_outage: on_outage.unwrap_or(rule.on_outage), ..rule })
    }

    pub(crate) fn keyed_by(self, supplied: super::KeyPart) -> Self {
        Self { supplied_key: Some(supplied), ..self.key(["ip"]) }
    }

    pub(crate) fn estimated_at(self, tokens: u64) -> Self {
        Self { is_cost_reported: true, ..self.cost(tokens) }
    }
}

impl RulesBuilder {
    /// Its settings, as a set of no rules that also trusts the proxies that `earlier` does.
    pub(crate) fn into_settings(self, earlier: &Rules) -> Result<Rules> {
        if !self.rules.is_empty() {
            return Err(RulesError::new("these settings have a rule, which no route would apply")
                .with_help("give each rule to its route, with `rule`"));
        }
        let mut settings = self.settings()?;
        settings.client_ip.trusted_proxies.extend(&earlier.0.client_ip.trusted_proxies);
        Ok(Rules(Arc::new(settings)))
    }
}

impl Rules {
    /// The same settings with no rules.
    pub(crate) fn settings(&self) -> Self {
        Self(Arc::new(self.0.with_rules(Vec::new())))
    }

    /// One rule under the same settings, for every request that reaches it.
    pub(crate) fn of_route(&self, rule: RuleBuilder) -> Result<Self> {
        if !rule.patterns.is_empty() {
            let error = RulesError::new("the route says which requests it applies to");
            return Err(error.with_help("leave out `matching`").in_rule(rule.name.get_ref()));
        }
        let rule = RuleBuilder { patterns: unplaced_texts(["/**"]), ..rule };
        Self::builder().rule(rule).build_under(&self.0)
    }
}
