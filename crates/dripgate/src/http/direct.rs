//! The commonest layer, one limit by address in memory, lets a request pass with no verdict.
//!
//! A request that it does not let pass has been charged nothing, and goes the general way.

use super::active::Active;
use super::cors::Cors;
use super::fields::Fields;
use super::matching::Routes;
use super::{Gate, Request, address};
use crate::Decision;
use crate::charge::Charger;
use crate::policy::PolicyHeaders;
use crate::rules::KeyPart;

/// Whether the rules ask nothing of a request but its address.
pub(super) fn suits(charger: &Charger, routes: &Routes) -> bool {
    routes.for_all.as_deref() == Some(&[0])
        && charger.is_plain(0)
        && charger.rules.at(0).key_parts() == [KeyPart::Ip]
        && charger.rules.0.cors_origins.is_empty()
}

impl Gate {
    /// `request` is called only if the rules suit.
    #[inline]
    pub(crate) fn pass_directly<'a>(
        &self,
        request: impl FnOnce() -> Request<'a>,
    ) -> Option<(Decision, Fields)> {
        let active = self.active.load();
        let Active { charger, untrusted, is_direct: true, .. } = &**active else { return None };
        let (request, rules) = (request(), &charger.rules);
        // It could be a preflight.
        if request.method == "OPTIONS" {
            return None;
        }
        let client = address::of_client(&request, &rules.0.client_ip)?;
        let decision = charger.pass_at_once(0, &rules.at(0).0.recipe.address(client.ip))?;
        untrusted.watch(&request, &rules.0.client_ip);
        let limits = [(PolicyHeaders::of(rules.at(0).base_policy()), &decision)].into_iter();
        let fields = Fields::new(rules.0.header_style, Cors::Off.exposure(), &decision, limits);
        Some((decision, fields))
    }
}
