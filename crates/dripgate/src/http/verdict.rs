//! One request's way through the gate: its charges, the answer, and what remains to settle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response};
use smallvec::SmallVec;

use super::charge::{Charge, Charges};
use super::fields::{Fields, whole_seconds};
use super::gate::Active;
use super::{Grpc, Headers, Outcome, Reason, Rejection, Request, grpc, telemetry};
use crate::engine::{Operation, Step};
use crate::limiter::{Patience, Place};
use crate::rules::Rule;
use crate::{Decision, Key, Reservation, Result};

/// The gate's answer to a request. Dropping it keeps the charges as they are.
///
/// First [`wait_or_reject`](Self::wait_or_reject), and send its [`response`](Self::response) if it
/// has one. Otherwise serve the request, [`finish`](Self::finish) with the result, and
/// [`write_headers`](Self::write_headers).
#[must_use = "a request that was rejected must not go ahead"]
pub struct Verdict {
    // A guard spares all threads a shared count. When a thread has many, the rest become counts.
    active: Guard<Arc<Active>>,
    charges: Charges,
    rejection: Option<Rejection>,
    /// The decision over the enforced rules, where there are several.
    combined: Option<Box<Decision>>,
    /// The enforced rules' reservation, while the request waits in a queue.
    queued: Option<Box<Reservation>>,
    /// Nobody waits for the request, so a queue charges it at once.
    is_rehearsal: bool,
    /// Reservations that await the response, each with its rule's position.
    holds: Vec<(usize, Reservation)>,
}

/// What became of a request under one rule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RuleOutcome<'a> {
    /// The rule.
    pub rule: &'a Rule,
    /// The key that the request had under it.
    pub key: &'a Key,
    /// What became of the request.
    pub outcome: Outcome,
}

impl Verdict {
    #[inline]
    pub(super) fn new(active: Guard<Arc<Active>>) -> Self {
        let (charges, holds) = (Charges::new(), Vec::new());
        let (rejection, combined, queued) = (None, None, None);
        Self { active, charges, rejection, combined, queued, is_rehearsal: false, holds }
    }

    pub(super) fn rehearsed(self) -> Self {
        Self { is_rehearsal: true, ..self }
    }

    /// Whether an adapter has any need to ask who the caller is.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn needs_identity(&self) -> bool {
        self.active.rules.needs_identity()
    }

    /// The first half of [`Gate::check`](super::Gate::check), which reads the request.
    pub(crate) fn plan(&mut self, request: &Request<'_>) {
        if let Err(reason) = self.active.plan(request, &mut self.charges) {
            self.charges.clear();
            self.reject(reason, None);
        }
    }

    pub(super) fn recorded(
        active: Guard<Arc<Active>>,
        mut charge: Charge,
        decision: Decision,
    ) -> Self {
        let mut verdict = Self::new(active);
        verdict.rejection = Rejection::of(&decision).filter(|_| !charge.is_shadow);
        charge.decision = Some(decision);
        verdict.charges.push(charge);
        verdict.report(None);
        verdict
    }

    /// The second half of [`Gate::check`](super::Gate::check), which asks the store.
    #[inline]
    pub(crate) async fn decide(&mut self) {
        if self.charges.is_empty() {
            return;
        }
        let started = telemetry::start_timing(self.active.limiter.answers_at_once());
        let asked = match &mut *self.charges {
            [only] if !self.active.states[only.rule].needs_reservation && !only.is_shadow => {
                let operation = Operation::Take { cost: self.active.rule(only.rule).cost() };
                let step = Step { policy: only.policy(&self.active), key: &only.key, operation };
                let decision = self.active.limiter.decide(step).await;
                decision.map(|decision| only.decision = Some(decision))
            }
            _ => self.ask_all().await,
        };
        match asked {
            Ok(()) => self.rejection = self.decision().and_then(Rejection::of),
            Err(error) => self.reject(Reason::StoreUnavailable, Some(&error)),
        }
        self.report(started.map(|started| started.elapsed()));
    }

    async fn ask_all(&mut self) -> Result<()> {
        let Self { active, charges, combined, queued, holds, is_rehearsal, .. } = self;
        let mut enforced: SmallVec<[_; 4]> = charges.iter_mut().filter(|c| !c.is_shadow).collect();
        let buckets = Charge::buckets(active, &enforced);
        let reservation =
            if *is_rehearsal { buckets.rehearse(1).await? } else { buckets.queue(1).await? };
        let (decision, is_allowed) =
            (Charge::decide(&mut enforced, &reservation), reservation.allowed());
        *combined = (enforced.len() > 1).then(|| Box::new(decision));
        match reservation.place {
            Some(_) => *queued = Some(Box::new(reservation)),
            None => Charge::hold(active, &enforced, reservation, holds),
        }
        drop(enforced);
        // Each is asked alone, so that it can keep no other from being charged.
        for shadow in charges.iter_mut().filter(|charge| charge.is_shadow && is_allowed) {
            let shadow = &mut [shadow];
            match Charge::buckets(active, shadow).rehearse(1).await {
                Ok(reservation) => {
                    let _ = Charge::decide(shadow, &reservation);
                    Charge::hold(active, shadow, reservation, holds);
                }
                Err(error) => telemetry::report_lost(&error),
            }
        }
        Ok(())
    }

    #[cold]
    fn reject(&mut self, reason: Reason, cause: Option<&crate::Error>) {
        let rejection = *self.rejection.insert(Rejection::new(reason));
        telemetry::report_undecided(rejection, cause);
    }

    #[inline]
    fn report(&mut self, elapsed: Option<Duration>) {
        let is_refused = self.decision().is_some_and(|decision| !decision.allowed());
        for charge in &mut self.charges {
            charge.outcome = match charge.decision.as_ref() {
                Some(decision) if !(is_refused && decision.allowed()) => {
                    Outcome::of(decision, charge.is_shadow)
                }
                _ if is_refused => Outcome::Spared,
                _ => Outcome::Unavailable,
            };
            let name = self.active.rule(charge.rule).name();
            let instruments = &self.active.states[charge.rule].instruments;
            instruments.count(name, &charge.key, charge.outcome, charge.decision.as_ref());
            if let Some(elapsed) = elapsed {
                instruments.time(name, elapsed);
            }
        }
    }

    fn enforced(&self) -> impl Iterator<Item = (&Charge, &Decision)> {
        let enforced = self.charges.iter().filter(|charge| !charge.is_shadow);
        enforced.filter_map(|charge| Some((charge, charge.decision.as_ref()?)))
    }

    /// Why the request is turned away. `None` if it may go ahead.
    #[inline]
    pub fn rejection(&self) -> Option<&Rejection> {
        self.rejection.as_ref()
    }

    /// The decision over all the rules that were enforced. `None` if none was.
    #[inline]
    pub fn decision(&self) -> Option<&Decision> {
        self.combined.as_deref().or_else(|| self.enforced().next().map(|(_, decision)| decision))
    }

    /// What became of the request under each rule that applied to it.
    pub fn outcomes(&self) -> impl Iterator<Item = RuleOutcome<'_>> {
        self.charges.iter().map(|charge| RuleOutcome {
            rule: self.active.rule(charge.rule),
            key: &charge.key,
            outcome: charge.outcome,
        })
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
    /// denies requests meanwhile, or if another limit has run out for longer than the queue's period.
    #[inline]
    pub async fn wait_or_reject(&mut self) {
        if self.queued.is_some() {
            let policies = self.charges.iter().map(|charge| charge.policy(&self.active));
            let longest = policies.map(|policy| policy.queue_period()).max().unwrap_or(0);
            Box::pin(self.take_turn(Patience::Pause(longest))).await;
        }
    }

    /// As [`wait_or_reject`](Self::wait_or_reject), but it waits for as long as any limit asks, and
    /// returns only once the request has paid.
    pub async fn wait_for_turn(&self) {
        if let Some(place) = self.queued.as_ref().and_then(|queued| queued.place.as_ref()) {
            // Only impatience ends a wait in an error.
            let _ = place.wait(Patience::Never).await;
        }
    }

    async fn take_turn(&mut self, patience: Patience) {
        let Some(mut reservation) = self.queued.take() else { return };
        // Whoever drops this future and goes on must not find the request allowed.
        self.rejection = Some(Rejection::new(Reason::Exhausted));
        if let Err(error) = reservation.wait(patience).await {
            return self.reject(Reason::StoreUnavailable, Some(&error));
        }
        let mut enforced: SmallVec<[_; 4]> =
            self.charges.iter_mut().filter(|c| !c.is_shadow).collect();
        let decision = Charge::decide(&mut enforced, &reservation);
        Charge::hold(&self.active, &enforced, *reservation, &mut self.holds);
        self.rejection = Rejection::of(&decision);
        self.combined = (enforced.len() > 1).then(|| Box::new(decision));
        for charge in enforced.iter_mut().filter(|_| self.rejection.is_some()) {
            let Some(refusal) = charge.decision.as_ref().filter(|it| !it.allowed()) else {
                continue;
            };
            charge.outcome = Outcome::of(refusal, false);
            let (name, state) =
                (self.active.rule(charge.rule).name(), &self.active.states[charge.rule]);
            state.instruments.count(name, &charge.key, charge.outcome, Some(refusal));
        }
    }

    /// Whether [`finish`](Self::finish) has anything to do.
    #[inline]
    pub fn needs_response(&self) -> bool {
        let is_open = |charge: &Charge| self.active.rule(charge.rule).needs_response();
        !self.holds.is_empty() || (self.queued.is_some() && self.charges.iter().any(is_open))
    }

    /// Applies `refund_on` and `cost_header` to the response that the request got.
    ///
    /// A charge stays as it is if the header is missing or no number, or if the store fails.
    pub fn finish<H: Headers>(
        &mut self,
        status: u16,
        headers: &H,
    ) -> impl Future<Output = ()> + Send + use<H> {
        if self.queued.as_ref().is_some_and(|it| it.place.as_ref().is_some_and(Place::is_over)) {
            self.take_turn(Patience::Never).now_or_never();
        }
        let headers: &dyn Headers = headers;
        let correct = |(rule, hold): (usize, Reservation)| {
            let rule = self.active.rule(rule);
            if rule.refunds(grpc::effective_status(status, headers)) {
                return Some((hold, None));
            }
            Some((hold, Some(headers.last(rule.cost_header()?)?.parse().ok()?)))
        };
        let corrections: Vec<_> = self.holds.drain(..).filter_map(correct).collect();
        async move {
            for (hold, true_cost) in corrections {
                let corrected = match true_cost {
                    Some(cost) => hold.settle(cost).await,
                    None => hold.cancel().await,
                };
                corrected.unwrap_or_else(|error| telemetry::report_lost(&error));
            }
        }
    }

    #[inline]
    pub(crate) fn fields(&self) -> Fields {
        let Some(overall) = self.decision() else { return Fields::default() };
        let rules = self
            .enforced()
            .map(|(charge, decision)| (charge.policy_headers(&self.active), decision));
        Fields::new(self.active.rules.0.header_style, overall, rules)
    }

    /// Adds the headers that tell the caller how its limits stand, one line for each.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        self.fields().write(headers);
    }

    /// The answer to a rejected request: its status, `Retry-After`, the limits, and a problem body.
    pub fn response(&self) -> Option<Response<Bytes>> {
        let rejection = self.rejection()?;
        let violated = self.enforced().filter(|(_, decision)| !decision.allowed()).filter_map(
            |(charge, decision)| {
                charge.policy_headers(&self.active).quoted_name(decision.tightest()?)
            },
        );
        let mut response = self.bare_response(rejection, rejection.problem(violated).into());
        *response.status_mut() = rejection.status();
        let problem = HeaderValue::from_static("application/problem+json");
        response.headers_mut().insert(CONTENT_TYPE, problem);
        if let Some(hook) = &self.active.on_rejection {
            hook(rejection, &mut response);
        }
        Some(response)
    }

    /// The answer to a rejected gRPC call, such as `RESOURCE_EXHAUSTED` with `RetryInfo`.
    ///
    /// Its HTTP status is 200, so it is no answer for a proxy that takes 200 for consent.
    pub fn grpc_response(&self) -> Option<Response<Bytes>> {
        let rejection = self.rejection()?;
        let mut response = self.bare_response(rejection, Bytes::new());
        grpc::write_status(rejection, response.headers_mut());
        Some(response)
    }

    fn bare_response(&self, rejection: &Rejection, body: Bytes) -> Response<Bytes> {
        let mut response = Response::new(body);
        if let Some(wait) = rejection.retry_after() {
            response.headers_mut().insert(RETRY_AFTER, whole_seconds(wait).into());
        }
        self.write_headers(response.headers_mut());
        response
    }

    /// [`response`](Self::response) or [`grpc_response`](Self::grpc_response), whichever the sender
    /// of a request with these headers understands.
    #[inline]
    pub fn response_for(&self, request_headers: &impl Headers) -> Option<Response<Bytes>> {
        self.rejection()?;
        if Grpc::of(request_headers).is_some() { self.grpc_response() } else { self.response() }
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
