//! One bucket that a request is charged to.

use smallvec::SmallVec;

use super::Outcome;
use super::fields::PolicyHeaders;
use super::gate::Active;
use crate::rules::Rule;
use crate::{Buckets, Decision, Key, Policy, Reservation};

pub(super) type Charges = SmallVec<[Charge; 1]>;

pub(super) struct Charge {
    /// The rule's position.
    pub(super) rule: usize,
    /// Which of the rule's policies applies.
    variant: usize,
    pub(super) is_shadow: bool,
    pub(super) key: Key,
    /// `None` until the store has answered.
    pub(super) decision: Option<Decision>,
    pub(super) outcome: Outcome,
}

impl Charge {
    /// `None` if the caller is unlimited.
    #[inline]
    pub(super) fn new(position: usize, rule: &Rule, tier: Option<&str>, key: Key) -> Option<Self> {
        Some(Self {
            rule: position,
            variant: rule.0.variants.choose(tier, &key)?,
            is_shadow: rule.is_shadow(),
            key,
            decision: None,
            outcome: Outcome::Unavailable,
        })
    }

    pub(super) fn policy<'a>(&self, active: &'a Active) -> &'a Policy {
        &active.rule(self.rule).0.variants.policies[self.variant]
    }

    pub(super) fn policy_headers<'a>(&self, active: &'a Active) -> &'a PolicyHeaders {
        &active.states[self.rule].policy_headers[self.variant]
    }

    /// The charges' buckets, each at its rule's cost.
    pub(super) fn buckets<'a>(active: &'a Active, charges: &[&mut Self]) -> Buckets<'a> {
        charges.iter().fold(active.limiter.buckets(), |buckets, charge| {
            buckets.and(charge.policy(active), &charge.key).costing(active.rule(charge.rule).cost())
        })
    }

    /// Gives each charge its decision, and returns the one over them all.
    pub(super) fn decide(charges: &mut [&mut Self], reservation: &Reservation) -> Decision {
        for (charge, decision) in charges.iter_mut().zip(reservation.decisions()) {
            charge.decision = Some(decision);
        }
        reservation.decision()
    }

    /// Adds to `holds` the charges that are not final until the response.
    pub(super) fn hold(
        active: &Active,
        charges: &[&mut Self],
        reservation: Reservation,
        holds: &mut Vec<(usize, Reservation)>,
    ) {
        let rules = charges.iter().map(|charge| charge.rule);
        let is_open = |rule: usize| active.rule(rule).needs_response();
        if reservation.allowed() && rules.clone().any(is_open) {
            holds.extend(rules.zip(reservation.split()).filter(|(rule, _)| is_open(*rule)));
        }
    }
}
