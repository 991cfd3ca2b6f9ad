//! Turns the rules that a request matches into targets.

use super::active::Active;
use super::buffering::ContentLimits;
use super::matching::{Matcher, Routes};
use super::supplied::Supplied;
use super::{Identity, Reason, Rejection, Request, address, preflight};
use crate::charge::{Charge, Target, telemetry};
use crate::exceptions::{Facts, Lookup};
use crate::rules::Rule;

impl Active {
    /// How much of the body to read. `None` if no rule that applies takes a key from it.
    #[inline]
    pub(super) fn content_limits(&self, request: &Request<'_>) -> Option<ContentLimits> {
        let Self { charger, routes, .. } = self;
        if !routes.reads_bodies {
            return None;
        }
        charger.look_up(|| routes.facts(request), |lookup| routes.content_limits(lookup, request))
    }

    /// Adds a target for each rule that applies to the request, unless the caller is blocked.
    #[inline]
    pub(super) fn plan(&self, request: &Request<'_>, charge: &mut Charge) -> Result<(), Reason> {
        let Self { charger, routes, .. } = self;
        charger.look_up(|| routes.facts(request), |lookup| routes.plan(lookup, request, charge))
    }
}

impl Routes {
    fn content_limits(
        &self,
        lookup: Option<&Lookup<'_>>,
        request: &Request<'_>,
    ) -> Option<ContentLimits> {
        if lookup.and_then(Lookup::block).is_some() {
            return None;
        }
        let path = self.read_path(request)?;
        let matcher = Matcher::new(self, request, &path, lookup);
        let positions = matcher.rules();
        let applying = positions.iter().map(|&position| self.rules.at(position));
        let readers =
            applying.filter(|rule| rule.needs_content() && !matcher.is_separate_preflight(rule));
        let is_enforced = readers.map(|rule| !rule.is_shadow()).max()?;
        Some(ContentLimits::new(request.headers, is_enforced))
    }

    #[inline]
    pub(super) fn facts<'a>(&self, request: &Request<'a>) -> Facts<'a> {
        let address = address::of_client(request, &self.rules.0.client_ip);
        Facts {
            address: address.map(|address| address.ip),
            is_own_address: address.is_some_and(|address| address.is_clients_own),
            credentials: request.identity.map(Identity::credentials).unwrap_or_default(),
            is_by_name: false,
        }
    }

    fn plan(
        &self,
        lookup: Option<&Lookup<'_>>,
        request: &Request<'_>,
        charge: &mut Charge,
    ) -> Result<(), Reason> {
        if let Some(block) = lookup.and_then(Lookup::block) {
            charge.block_everywhere(block);
            return Ok(());
        }
        let Some(path) = &self.read_path(request) else {
            let is_enforced = |rule: &Rule| !rule.is_shadow() && !rule.patterns().is_empty();
            return if self.rules.iter().any(is_enforced) {
                Err(Reason::PathTooLong)
            } else {
                Ok(())
            };
        };
        let matcher = Matcher::new(self, request, path, lookup);
        for &position in &*matcher.rules() {
            let rule = self.rules.at(position);
            if matcher.is_separate_preflight(rule) {
                plan_preflight(&matcher, position, charge)?;
                continue;
            }
            let (tier, cost) = (matcher.tier(rule), rule.cost());
            let mut target = match matcher.key(rule) {
                Ok(key) => Target { rule, key, tier, cost, is_estimate: true, policy: None },
                Err(why) => {
                    reject_unless_shadow(rule, why)?;
                    continue;
                }
            };
            match request.supplied {
                None | Some(Supplied::Key(_)) => {}
                Some(Supplied::Policy(_, policy)) => target.policy = Some(policy.clone()),
                // An operator's word outranks the database's, as it does for any other quota.
                Some(Supplied::Zero(_) | Supplied::Unlimited(_)) if matcher.is_ruled_on(rule) => {}
                Some(Supplied::Zero(_)) => return reject_unless_shadow(rule, Reason::NoQuota),
                Some(Supplied::Unlimited(_)) => continue,
                Some(Supplied::Failed(_)) => {
                    return reject_unless_shadow(rule, Reason::QuotaUnknown);
                }
            }
            charge.add(position, target, lookup);
        }
        Ok(())
    }
}

/// The policy is chosen under the address's own key, so that its override holds for preflights too.
#[cold]
fn plan_preflight(
    matcher: &Matcher<'_>,
    position: usize,
    charge: &mut Charge,
) -> Result<(), Reason> {
    let rule = matcher.routes.rules.at(position);
    let key = match matcher.anonymous_key(rule) {
        Ok(key) => key,
        Err(why) => return reject_unless_shadow(rule, why),
    };
    let (tier, cost, added) = (rule.preflight_tier(), preflight::cost(rule), charge.parts.len());
    charge.add(
        position,
        Target { rule, key, tier, cost, is_estimate: true, policy: None },
        matcher.lookup,
    );
    if let Some(part) = charge.parts.get_mut(added) {
        part.key.push(preflight::KEY_SUFFIX);
    }
    Ok(())
}

fn reject_unless_shadow(rule: &Rule, why: Reason) -> Result<(), Reason> {
    if !rule.is_shadow() {
        return Err(why);
    }
    telemetry::report_lost(&match why {
        Reason::BodyTooLarge | Reason::BodyTooSlow => {
            "The body is too large or slow for a shadow rule."
        }
        _ => Rejection::new(why).detail(),
    });
    Ok(())
}
