//! One bucket that a request is charged to.

use smallvec::SmallVec;

use super::Outcome;
use super::fields::Advert;
use super::gate::Active;
use crate::rules::Rule;
use crate::{Decision, Key, Policy, Reservation, Result};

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

    pub(super) fn advert<'a>(&self, active: &'a Active) -> &'a Advert {
        &active.states[self.rule].adverts[self.variant]
    }

    /// Makes the charges, all or nothing, and adds to `holds` those that are not final.
    pub(super) async fn ask(
        active: &Active,
        charges: &mut [&mut Self],
        holds: &mut Vec<(usize, Reservation)>,
    ) -> Result<Decision> {
        let buckets = charges.iter().fold(active.limiter.buckets(), |buckets, charge| {
            buckets.and(charge.policy(active), &charge.key).costing(active.rule(charge.rule).cost())
        });
        let reservation = buckets.queue(1).await?;
        for (charge, decision) in charges.iter_mut().zip(reservation.decisions()) {
            charge.decision = Some(decision);
        }
        let decision = reservation.decision();
        let rules = charges.iter().map(|charge| charge.rule);
        let is_open = |rule: usize| active.rule(rule).needs_response();
        if decision.allowed() && rules.clone().any(is_open) {
            holds.extend(rules.zip(reservation.split()).filter(|(rule, _)| is_open(*rule)));
        }
        Ok(decision)
    }
}
