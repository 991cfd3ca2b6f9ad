//! What a call asks to have charged, and each bucket's part in the charge.

use super::telemetry::Outcome;
use crate::engine::{Operation, Step};
use crate::rules::{Rule, Rules};
use crate::{Decision, Key, Policy};

/// One bucket to charge.
#[derive(Clone, Debug)]
pub struct Target<'a> {
    /// The rule that it is counted under.
    pub rule: &'a Rule,
    /// Who is limited.
    pub key: Key,
    /// The caller's tier.
    pub tier: Option<&'a str>,
    /// The tokens to take.
    pub cost: u64,
    /// Whether settling replaces the cost.
    pub is_estimate: bool,
    /// A policy to apply in place of the rule's own for that tier and key.
    pub policy: Option<Policy>,
}

/// A target that has limits, and what became of it. It borrows nothing.
pub(crate) struct RuleCharge {
    /// The rule's position.
    pub(crate) rule: usize,
    pub(crate) policy: PolicySource,
    pub(crate) key: Key,
    /// A position among the rule's tiers.
    pub(super) tier: Option<u8>,
    pub(crate) cost: u64,
    pub(super) is_estimate: bool,
    pub(crate) is_shadow: bool,
    /// `None` until the store has answered.
    pub(crate) decision: Option<Decision>,
    pub(super) outcome: Outcome,
}

/// Why a call is refused with no bucket asked.
pub(crate) struct Block {
    /// The rule's position. `None` for a block that holds under every rule.
    pub(crate) rule: Option<usize>,
    /// The key or the caller, for the log.
    pub(super) whom: String,
}

pub(crate) enum PolicySource {
    /// A position among the rule's policies. A clone would touch a count that all threads share.
    Listed(usize),
    Given(Policy),
}

impl RuleCharge {
    #[inline]
    pub(crate) fn policy<'a>(&'a self, rules: &'a Rules) -> &'a Policy {
        match &self.policy {
            PolicySource::Listed(variant) => &rules.at(self.rule).0.variants.policies[*variant],
            PolicySource::Given(policy) => policy,
        }
    }

    #[inline]
    pub(super) fn step_to_take<'a>(&'a self, rules: &'a Rules) -> Step<'a> {
        let operation = Operation::Take { cost: self.cost };
        Step { policy: self.policy(rules), key: &self.key, operation }
    }
}
