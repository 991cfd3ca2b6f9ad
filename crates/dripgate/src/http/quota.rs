//! Limits from the application's own records.

use foldhash::HashMap;
use parking_lot::RwLock;

use super::supplied::{BoxError, Supplied};
use crate::rules::route::Unchecked;
use crate::rules::{LimitSet, Rule, RulesError};
use crate::{Key, Policy};

/// With more different quotas than this in use, their policies are made anew as they are needed.
const MAX_KEPT: usize = 10_000;

/// Who a caller is and what it may use, as the application has looked them up.
#[derive(Clone, Debug)]
pub struct Quota {
    key: Key,
    limits: Option<LimitSet>,
}

/// The answer to a look-up. A caller with no quota gets the route's own limits, by address, and an
/// error is logged and answered with 503.
pub type QuotaResult = Result<Option<Quota>, BoxError>;

impl Quota {
    /// Applies `limits` to `key`. A limit of 0 refuses every request.
    pub fn new(key: impl Into<Key>, limits: impl Into<LimitSet>) -> Self {
        Self { key: key.into(), limits: Some(limits.into()) }
    }

    /// Lets every request of `key` pass, unless it is blocked.
    pub fn unlimited(key: impl Into<Key>) -> Self {
        Self { key: key.into(), limits: None }
    }
}

/// The policies that one rule's quotas have come to. Calls share a batch only if they share a policy.
pub(crate) struct QuotaPolicies {
    rule: Rule,
    kept: RwLock<HashMap<Unchecked, Policy>>,
}

impl QuotaPolicies {
    pub(crate) fn new(rule: &Rule) -> Self {
        Self { rule: rule.clone(), kept: RwLock::default() }
    }

    pub(crate) fn supply(&self, found: QuotaResult) -> Option<Supplied> {
        let supplied = found.transpose()?.and_then(|quota| Ok(self.check(quota)?));
        Some(supplied.unwrap_or_else(Supplied::Failed))
    }

    fn check(&self, Quota { key, limits }: Quota) -> Result<Supplied, RulesError> {
        let Some(limits) = limits else { return Ok(Supplied::Unlimited(key)) };
        let limits = limits.0?;
        if let Some(policy) = self.kept.read().get(&limits) {
            return Ok(Supplied::Policy(key, policy.clone()));
        }
        if limits.is_zero() {
            return Ok(Supplied::Zero(key));
        }
        let policy = limits.policy_under(&self.rule)?;
        let mut kept = self.kept.write();
        if kept.len() >= MAX_KEPT {
            kept.clear();
        }
        Ok(Supplied::Policy(key, kept.entry(limits).or_insert(policy).clone()))
    }
}
