//! What the charges under one set of rules share, and who observes them.

use std::sync::Arc;

use smol_str::SmolStr;

use super::target::RuleCharge;
use super::telemetry::{Instruments, KeyMask, RuleOutcome};
use crate::exceptions::{Exceptions, Facts, Lookup};
use crate::rules::{Rule, Rules};
use crate::{Key, Policy, RateLimiter};

/// Is told of each outcome that the metrics count.
pub(crate) type Observer = fn(RuleOutcome<'_>);

/// Knows more of a caller than its key says.
pub trait Owners: Send + Sync {
    /// The identity fields that all who have this key under the rule share.
    fn shared_fields(&self, rule: &Rule, key: &Key) -> &[(SmolStr, SmolStr)];
}

pub(crate) struct Charger {
    pub(crate) limiter: RateLimiter,
    pub(crate) rules: Rules,
    pub(crate) exceptions: Exceptions,
    pub(crate) observer: Option<Observer>,
    pub(crate) mask: KeyMask,
    pub(crate) owners: Option<Arc<dyn Owners>>,
    /// One for each rule.
    pub(super) states: Vec<RuleState>,
}

pub(super) struct RuleState {
    /// Whether a request has more to do after the decision: a wait, a refund or a release.
    pub(super) needs_reservation: bool,
    pub(super) instruments: Instruments,
}

impl Charger {
    pub(crate) fn new(limiter: RateLimiter, rules: Rules, observer: Option<Observer>) -> Self {
        let state = |rule: &Rule| RuleState {
            needs_reservation: rule.needs_response()
                || rule.0.variants.policies.iter().any(Policy::has_queue),
            instruments: Instruments::default(),
        };
        let exceptions = limiter.exceptions().clone();
        let (states, mask) = (rules.iter().map(state).collect(), KeyMask::default());
        Self { states, limiter, rules, exceptions, observer, mask, owners: None }
    }

    /// What is known of a caller who is named by a key alone.
    pub(crate) fn facts_by_name(&self, rule: &Rule, key: &Key) -> Facts<'_> {
        let mut facts = Facts::BY_NAME;
        if let Some(owners) = &self.owners {
            facts.credentials.fields = owners.shared_fields(rule, key);
        }
        facts
    }

    /// Gives `then` the caller beside the exceptions, or nothing if nobody is blocked or has one.
    #[inline]
    pub(crate) fn look_up<'a, T>(
        &self,
        facts: impl FnOnce() -> Facts<'a>,
        then: impl FnOnce(Option<&Lookup<'_>>) -> T,
    ) -> T {
        let (replica, index) = (&self.exceptions.replica, self.exceptions.replica.index());
        if index.is_none() && !self.rules.0.has_blocks {
            return then(None);
        }
        then(Some(&Lookup::new(replica, index.as_ref(), facts())))
    }

    #[inline]
    pub(crate) fn outcome<'a>(&'a self, part: &'a RuleCharge) -> RuleOutcome<'a> {
        let RuleCharge { rule, key, outcome, decision, .. } = part;
        let (rule, decision) = (self.rules.at(*rule), decision.as_ref());
        let tier = part.tier.map(|position| rule.0.variants.tier_at(position.into()));
        RuleOutcome {
            rule,
            key,
            tier,
            policy: part.policy(&self.rules),
            outcome: *outcome,
            decision,
        }
    }

    /// Whether a rule gives every caller its own policy, for good, and that is kept in memory.
    #[cfg(feature = "tower")]
    pub(crate) fn is_plain(&self, position: usize) -> bool {
        let rule = self.rules.at(position);
        !(rule.is_shadow() || self.states[position].needs_reservation || self.rules.0.has_blocks)
            && rule.0.variants.is_uniform()
            && self.limiter.answers_at_once()
    }

    /// Decides and counts a call under a [plain](Self::is_plain) rule, whose caller no exception
    /// affects. `None` if it must go the general way, and then nothing is charged or counted.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn take_at_once(&self, position: usize, key: &Key) -> Option<crate::Decision> {
        if !super::telemetry::skip_timing() {
            return None;
        }
        let rule = self.rules.at(position);
        let policy = rule.base_policy();
        let decision = self.limiter.take_at_once(policy, key, rule.cost())?;
        let outcome = super::Outcome::of(&decision, false);
        let seen =
            RuleOutcome { rule, key, tier: None, policy, outcome, decision: Some(&decision) };
        self.count(position, seen);
        Some(decision)
    }

    #[inline]
    pub(super) fn count(&self, position: usize, seen: RuleOutcome<'_>) {
        self.states[position].instruments.count(seen, &self.mask);
        if let Some(observer) = self.observer {
            observer(seen);
        }
    }
}
