//! The gate, and all that it prepares for one set of rules.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Response;

use super::charge::{Charge, Charges};
use super::fields::PolicyHeaders;
use super::index::Index;
use super::matching::Matcher;
use super::path::Path;
use super::telemetry::{self, Instruments};
use super::{Explanation, Reason, Rejection, Request, Verdict, address, explain};
use crate::rules::network::ClientIp;
use crate::rules::{Pattern, Rule, Rules};
use crate::{Decision, Key, RateLimiter};

type RejectionHook = Arc<dyn Fn(&Rejection, &mut Response<Bytes>) + Send + Sync>;

/// Applies rules to requests. It is cheap to clone, and clones share their rules.
#[derive(Clone)]
pub struct Gate {
    limiter: RateLimiter,
    active: Arc<ArcSwap<Active>>,
}

/// The rules in force. A request keeps those that it began under.
pub(super) struct Active {
    pub(super) limiter: RateLimiter,
    pub(super) rules: Rules,
    pub(super) index: Index,
    /// False if every pattern is `/**`, as with one limit for a whole site.
    reads_paths: bool,
    /// One for each rule.
    pub(super) states: Vec<RuleState>,
    pub(super) on_rejection: Option<RejectionHook>,
}

pub(super) struct RuleState {
    /// The rule that this one brings along.
    pub(super) guard: Option<usize>,
    /// One for each of the rule's policies.
    pub(super) policy_headers: Vec<PolicyHeaders>,
    /// Whether there is more to do after the decision: a wait in a queue, or a refund.
    pub(super) needs_reservation: bool,
    pub(super) instruments: Instruments,
}

impl Active {
    fn new(limiter: &RateLimiter, rules: &Rules, on_rejection: Option<RejectionHook>) -> Self {
        let state = |rule: &Rule| {
            let policies = &rule.0.variants.policies;
            let guard = rule.guard().and_then(|name| rules.position(name));
            RuleState {
                // A shadow rule must not get a request refused, even by way of its guard.
                guard: guard.filter(|guard| !rule.is_shadow() || rules.0.rules[*guard].is_shadow()),
                policy_headers: policies.iter().map(PolicyHeaders::of).collect(),
                needs_reservation: rule.needs_response() || policies.iter().any(|p| p.has_queue()),
                instruments: Instruments::default(),
            }
        };
        Self {
            limiter: limiter.clone(),
            rules: rules.clone(),
            index: Index::of(rules),
            reads_paths: rules.iter().any(|rule| {
                let is_narrow =
                    |pattern: &Pattern| !pattern.is_open || !pattern.segments.is_empty();
                !rule.exceptions().is_empty() || rule.patterns().iter().any(is_narrow)
            }),
            states: rules.iter().map(state).collect(),
            on_rejection,
        }
    }

    pub(super) fn rule(&self, position: usize) -> &Rule {
        &self.rules.0.rules[position]
    }

    pub(super) fn client_ip(&self) -> &ClientIp {
        &self.rules.0.client_ip
    }

    /// `None` if the path has too many readings.
    #[inline]
    pub(super) fn read_path<'a>(&self, request: &Request<'a>) -> Option<Path<'a>> {
        Path::read(if self.reads_paths { request.path } else { "" })
    }

    /// Lists the buckets that a request is to be charged to.
    pub(super) fn plan(&self, request: &Request<'_>, charges: &mut Charges) -> Result<(), Reason> {
        let Some(path) = &self.read_path(request) else {
            let is_enforced = |rule: &Rule| !rule.is_shadow() && !rule.patterns().is_empty();
            return if self.rules.iter().any(is_enforced) {
                Err(Reason::PathTooLong)
            } else {
                Ok(())
            };
        };
        let matcher = Matcher::new(self, request, path);
        for &position in &matcher.rules() {
            let rule = self.rule(position);
            match matcher.key(rule) {
                Ok(key) => {
                    if let Some(charge) = Charge::new(position, rule, matcher.tier(), key) {
                        charges.push(charge);
                    }
                }
                Err(reason) if rule.is_shadow() => {
                    telemetry::report_lost(&Rejection::new(reason).detail())
                }
                Err(reason) => return Err(reason),
            }
        }
        Ok(())
    }
}

impl Gate {
    /// A gate that keeps the buckets of `rules` in `limiter`.
    pub fn new(limiter: RateLimiter, rules: Rules) -> Self {
        let active = Arc::new(ArcSwap::from_pointee(Active::new(&limiter, &rules, None)));
        Self { limiter, active }
    }

    /// Lets `hook` change the response to each rejected request. gRPC responses do not pass it.
    #[must_use]
    pub fn on_rejection(
        self,
        hook: impl Fn(&Rejection, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        let hook: RejectionHook = Arc::new(hook);
        self.active.rcu(|active| Active::new(&self.limiter, &active.rules, Some(hook.clone())));
        self
    }

    /// Puts other rules in force at once. Usage is kept, by the names of rules and limits.
    pub fn set_rules(&self, rules: Rules) {
        self.active.rcu(|active| Active::new(&self.limiter, &rules, active.on_rejection.clone()));
    }

    /// The rules in force.
    pub fn rules(&self) -> Rules {
        self.active.load().rules.clone()
    }

    /// The limiter that keeps the buckets.
    pub fn limiter(&self) -> &RateLimiter {
        &self.limiter
    }

    /// Charges a request to every rule that applies to it, or to none.
    ///
    /// This never sleeps. An allowed request may still have to [wait for its
    /// turn](Verdict::wait_or_reject), and is then charged at its turn.
    pub fn check(&self, request: &Request<'_>) -> impl Future<Output = Verdict> + Send + use<> {
        Self::judge(self.begin(), request)
    }

    /// As [`check`](Self::check), for a request that is not served, such as one from a log. Nobody
    /// waits for it, so a queue charges it at once and holds its place until its turn.
    pub fn rehearse(&self, request: &Request<'_>) -> impl Future<Output = Verdict> + Send + use<> {
        Self::judge(self.begin().rehearsed(), request)
    }

    #[inline]
    fn judge(
        mut verdict: Verdict,
        request: &Request<'_>,
    ) -> impl Future<Output = Verdict> + Send + use<> {
        verdict.plan(request);
        async move {
            verdict.decide().await;
            verdict
        }
    }

    /// A verdict that is yet to be planned and decided, under the rules now in force.
    #[inline]
    pub(crate) fn begin(&self) -> Verdict {
        Verdict::new(self.active.load())
    }

    /// Counts and logs a decision that was made by a rule's name rather than by [`check`](Self::check).
    ///
    /// The verdict gives the headers for it, and under a shadow rule has no rejection. `None` if
    /// there is no such rule, or the caller is unlimited.
    pub fn record(
        &self,
        rule: &str,
        tier: Option<&str>,
        key: Key,
        decision: Decision,
    ) -> Option<Verdict> {
        let active = self.active.load();
        let position = active.rules.position(rule)?;
        let charge = Charge::new(position, active.rule(position), tier, key)?;
        Some(Verdict::recorded(active, charge, decision))
    }

    /// What each rule makes of a request, in the rules' order. No bucket is touched.
    pub fn explain(&self, request: &Request<'_>) -> Vec<Explanation> {
        explain::explain(&self.active.load(), request)
    }

    /// The client's address, after trusted proxies.
    pub fn client_address(&self, request: &Request<'_>) -> Option<IpAddr> {
        address::of_client(request, self.active.load().client_ip()).map(|address| address.ip)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.rules();
        let names: Vec<_> = rules.iter().map(Rule::name).collect();
        f.debug_struct("Gate").field("limiter", &self.limiter).field("rules", &names).finish()
    }
}
