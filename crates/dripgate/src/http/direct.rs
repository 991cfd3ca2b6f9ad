//! The commonest layer, one limit by address in memory, decides a request with no plan.
//!
//! A request that it does not decide has been charged nothing, and goes the general way.

use bytes::Bytes;
use http::{HeaderMap, Response};

use super::active::Active;
use super::cors::Cors;
use super::fields::Fields;
use super::{Gate, Request, Verdict, address};
use crate::Decision;
use crate::policy::PolicyHeaders;

pub(crate) enum Direct {
    Passed(Decision, Fields),
    Refused(Response<Bytes>),
}

impl Gate {
    /// `request` is called only if the rules suit. It is told whether the request needs its identity,
    /// and gives `None` if that is not at hand.
    #[inline]
    pub(crate) fn check_directly<'a>(
        &self,
        headers: &HeaderMap,
        request: impl FnOnce(bool) -> Option<Request<'a>>,
    ) -> Option<Direct> {
        let active = self.active.load();
        let Active { charger, routes, untrusted, is_direct: true, .. } = &**active else {
            return None;
        };
        let (request, rules) = (request(charger.exceptions.replica.has_names())?, &charger.rules);
        // It could be a preflight.
        if request.method == "OPTIONS" {
            return None;
        }
        let client = address::of_client(&request, &rules.0.client_ip)?;
        let (rule, facts) = (rules.at(0), || routes.facts(&request));
        let key = rule.0.recipe.address(client.ip);
        if charger.look_up(facts, |lookup| lookup.is_some_and(|it| it.may_affect(rule, &key))) {
            return None;
        }
        let decision = charger.take_at_once(0, &key)?;
        untrusted.watch(&request, &rules.0.client_ip);
        if !decision.allowed() {
            return Some(Direct::Refused(Verdict::answer_refusal(active, key, decision, headers)));
        }
        let limits = [(PolicyHeaders::of(rule.base_policy()), &decision)].into_iter();
        let fields = Fields::new(rules.0.header_style, Cors::Off.exposure(), &decision, limits);
        Some(Direct::Passed(decision, fields))
    }
}
