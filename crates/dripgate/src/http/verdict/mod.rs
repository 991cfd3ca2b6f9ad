//! A request's charge, as HTTP answers and corrects it.

mod answer;
mod ending;
mod open_charge;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use tokio::time::{Instant, timeout_at};

use self::open_charge::OpenCharge;
use super::active::Active;
use super::cors::Cors;
use super::meter::Meter;
use super::supplied::Supplied;
use super::{Reason, Rejection, Request, TrueCost};
use crate::charge::{Charge, RuleCharge, RuleOutcome, Target, Verb};
use crate::rules::Rule;
use crate::time::{Micros, micros};
use crate::{Decision, Error, Reservation, Result};

/// The gate's answer to a request.
///
/// First [`wait_or_reject`](Self::wait_or_reject), and send its [`response`](Self::response) if it
/// has one. Otherwise serve the request, [`finish`](Self::finish) with the result, and
/// [`write_headers`](Self::write_headers). It borrows nothing and keeps the rules that it began
/// under, so it may be finished as late as the end of the response's body, on any thread.
///
/// One that [needs the body](Self::needs_body) lives on after the head: [`carry`](Self::carry) does
/// the rest for an `http_body::Body`. Dropping it [ends](Self::end) it in the background.
#[must_use = "a request that was rejected must not go ahead"]
pub struct Verdict {
    // A guard spares the threads a shared count, for up to eight verdicts on each.
    active: Guard<Arc<Active>>,
    charge: Charge,
    rejection: Option<Rejection>,
    cors: Cors,
    pub(super) is_head: bool,
    /// The charges that the response's head has left open.
    open: Vec<OpenCharge>,
    /// Set while a rule has its cost to read from the body.
    meter: Option<Box<Meter>>,
    /// Set while a rule has its cost to hear from the handler.
    reported: Option<TrueCost>,
}

/// The charges that [`Verb::Reserve`] holds: the enforced rules' together, then each shadow rule's.
/// Each comes with its positions in [`Verdict::outcomes`].
pub fn take_reservations(verdict: &mut Verdict) -> Vec<(Vec<usize>, Reservation)> {
    verdict.charge.holds.drain(..).map(|(group, hold)| (group.into_vec(), hold)).collect()
}

/// The cost that each of [`Verdict::outcomes`] was charged, if that was under its rule's base limits.
pub fn base_costs(verdict: &Verdict) -> impl Iterator<Item = Option<u64>> {
    let rules = &verdict.active.charger.rules;
    let is_base = |it: &RuleCharge| it.policy(rules).is(rules.at(it.rule).base_policy());
    verdict.charge.parts.iter().map(move |part| is_base(part).then_some(part.cost))
}

/// As [`Verdict::wait_or_reject`], but a request whose turn will not come by `deadline` is refused.
pub async fn wait_or_reject_by(verdict: &mut Verdict, deadline: Instant) {
    // A waiter gives up a little late, and may ask the store once more.
    const MARGIN: Duration = Duration::from_millis(20);
    if !verdict.charge.is_queued() {
        return;
    }
    let left = deadline.saturating_duration_since(Instant::now() + MARGIN);
    let wait = if verdict.delay() > left { 0 } else { micros(left) };
    let until = verdict.active.charger.limiter.clock().now() + wait;
    if let Err(late) = timeout_at(deadline, Box::pin(verdict.take_turn(Some(until)))).await {
        verdict.reject(Reason::StoreUnavailable, Some(&late));
    }
}

impl Verdict {
    #[inline]
    pub(super) fn new(active: Guard<Arc<Active>>, verb: Verb) -> Self {
        Self {
            active,
            charge: Charge::new(verb),
            rejection: None,
            cors: Cors::Off,
            is_head: false,
            open: Vec::new(),
            meter: None,
            reported: None,
        }
    }

    /// The answer to a request that is refused and counted already. The only rule must be plain, so
    /// that it gives every key its base limits.
    #[cfg(feature = "tower")]
    pub(super) fn answer_refusal(
        active: Guard<Arc<Active>>,
        key: crate::Key,
        refusal: Decision,
        headers: &http::HeaderMap,
    ) -> http::Response<bytes::Bytes> {
        let mut verdict = Self::new(active, Verb::Serve);
        let rule = verdict.active.charger.rules.at(0);
        let target = Target { rule, key, tier: None, cost: 0, is_estimate: false, policy: None };
        verdict.charge.add(0, target, None);
        verdict.rejection = Rejection::of(&refusal);
        verdict.charge.parts[0].decision = Some(refusal);
        verdict.response_for(headers).expect("a refusal has a rejection")
    }

    /// Whether an adapter has any need to ask who the caller is.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn needs_identity(&self) -> bool {
        let charger = &self.active.charger;
        charger.rules.needs_identity() || charger.exceptions.replica.has_names()
    }

    /// As [`Gate::content_limits`](super::Gate::content_limits), under this verdict's rules.
    #[inline]
    pub(crate) fn content_limits(&self, request: &Request<'_>) -> Option<super::ContentLimits> {
        self.active.content_limits(request)
    }

    /// Whether the handler is to be given a [`TrueCost`], even if this request is charged nothing.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn hears_cost(&self) -> bool {
        self.active.charger.rules.0.is_any_cost_reported
    }

    /// Listens to the `outer` layer's [`TrueCost`], or else to a new one.
    #[cfg(any(feature = "tower", feature = "actix"))]
    pub(crate) fn hear_cost(&mut self, outer: Option<TrueCost>) -> TrueCost {
        self.reported.insert(outer.unwrap_or_else(TrueCost::new)).clone()
    }

    /// The first half of [`Gate::check`](super::Gate::check), which reads the request.
    pub(crate) fn plan(&mut self, request: &Request<'_>) {
        self.is_head = request.method == "HEAD";
        self.cors = Cors::of(&self.active.charger.rules, request.headers);
        self.active.untrusted.watch(request, &self.active.routes.rules.0.client_ip);
        if let Err(reason) = self.active.plan(request, &mut self.charge) {
            self.charge = Charge::new(self.charge.verb);
            self.reject(reason, request.supplied.and_then(Supplied::failure));
        }
        self.active.audit.watch(&self.active.routes, request);
        if self.charge.verb == Verb::Serve && self.metered_rules().next().is_some() {
            self.meter = Some(Box::new(Meter::new(request.headers)));
        }
    }

    #[inline]
    fn metered_rules(&self) -> impl Iterator<Item = &Rule> {
        let rules = self.charge.parts.iter().map(|part| self.active.charger.rules.at(part.rule));
        rules.filter(|rule| rule.0.cost_body.is_some())
    }

    /// Between planning and deciding, rejects a request whose size an estimate could not know.
    #[cfg(feature = "tower")]
    pub(crate) fn require_length(&mut self) {
        if self.metered_rules().any(|rule| !rule.is_shadow()) {
            self.charge = Charge::new(self.charge.verb);
            self.reject(Reason::LengthRequired, None);
        }
    }

    #[inline]
    pub(super) fn add(&mut self, target: &Target<'_>) -> Result<()> {
        let name = target.rule.name();
        let unknown = || Error::invalid(format!("no rule in force is named {name:?}"));
        let position = self.active.charger.rules.position(name).ok_or_else(unknown)?;
        let charger = &self.active.charger;
        let facts = || charger.facts_by_name(target.rule, &target.key);
        charger.look_up(facts, |lookup| self.charge.add(position, target.clone(), lookup));
        Ok(())
    }

    /// The second half of [`Gate::check`](super::Gate::check), which asks the store.
    #[inline]
    pub(crate) async fn decide(&mut self) {
        if self.rejection.is_none()
            && let Err(error) = self.try_decide().await
        {
            self.reject(Reason::StoreUnavailable, Some(&error));
        }
    }

    #[inline]
    pub(super) async fn try_decide(&mut self) -> Result<()> {
        self.charge.run(&self.active.charger).await?;
        self.rejection = match self.charge.block {
            Some(_) => Some(Rejection::new(Reason::Blocked)),
            None => self.decision().and_then(Rejection::of),
        };
        if self.needs_response() || self.charge.is_queued() {
            // A thread has only a few cheap guards, so a verdict that lives on takes a count.
            self.active = Guard::from_inner(Arc::clone(&self.active));
        }
        Ok(())
    }

    #[cold]
    fn reject(&mut self, reason: Reason, cause: Option<&dyn std::error::Error>) {
        self.rejection = Some(Rejection::new(reason).report(cause));
    }

    /// Why the request is turned away. `None` if it may go ahead.
    #[inline]
    pub fn rejection(&self) -> Option<&Rejection> {
        self.rejection.as_ref()
    }

    /// The rule under which the caller is blocked. `None` if it is not, or is under every rule.
    pub fn blocking_rule(&self) -> Option<&Rule> {
        Some(self.active.charger.rules.at(self.charge.block.as_ref()?.rule?))
    }

    /// The decision over all the rules that were enforced. `None` if none was.
    #[inline]
    pub fn decision(&self) -> Option<&Decision> {
        self.charge.decision()
    }

    /// What became of the request under each rule that applied to it.
    pub fn outcomes(&self) -> impl Iterator<Item = RuleOutcome<'_>> {
        self.charge.parts.iter().map(|part| self.active.charger.outcome(part))
    }

    /// The least that the request has to wait in a leaky bucket's queue, as of its arrival.
    #[inline]
    pub fn delay(&self) -> Duration {
        self.decision().map_or(Duration::ZERO, Decision::delay)
    }

    /// Waits for the request's turn, if it is in a queue, and charges it then. Dropping the verdict
    /// meanwhile gives its place up.
    ///
    /// The request is rejected after all if a ban has begun by then, if the store fails and a rule
    /// denies requests meanwhile, or if another limit has run out for longer than a full queue takes.
    #[inline]
    pub async fn wait_or_reject(&mut self) {
        if self.charge.is_queued() {
            Box::pin(self.take_turn(None)).await;
        }
    }

    async fn take_turn(&mut self, until: Option<Micros>) {
        // Whoever drops this future and goes on must not find the request allowed.
        self.rejection = Some(Rejection::new(Reason::Exhausted));
        match self.charge.take_turn(&self.active.charger, until).await {
            Ok(()) => self.rejection = self.decision().and_then(Rejection::of),
            Err(error) => self.reject(Reason::StoreUnavailable, Some(&error)),
        }
    }
}

impl fmt::Debug for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcomes: Vec<_> = self.outcomes().map(|o| (o.rule.name(), o.key, o.outcome)).collect();
        f.debug_struct("Verdict")
            .field("rejection", &self.rejection)
            .field("outcomes", &outcomes)
            .finish()
    }
}
