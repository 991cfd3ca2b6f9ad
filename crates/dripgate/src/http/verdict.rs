//! A request's charge, as HTTP answers and corrects it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use futures_util::future::{join, join_all};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use tokio::time::{Instant, timeout_at};

use super::active::Active;
use super::correction::{Corrections, header_cost};
use super::cors::Cors;
use super::fields::Fields;
use super::meter::{ByteCount, Meter, REQUEST_HEADERS};
use super::open_charge::OpenCharge;
use super::rejection::report_undecided;
use super::supplied::Supplied;
use super::{Grpc, Headers, Reason, Rejection, Request, TrueCost, grpc};
use crate::charge::{Charge, RuleOutcome, Target, Verb, telemetry};
use crate::limiter::Slot;
use crate::policy::PolicyHeaders;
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
    // A guard spares all threads a shared count.
    active: Guard<Arc<Active>>,
    verb: Verb,
    charge: Charge,
    rejection: Option<Rejection>,
    cors: Cors,
    is_head: bool,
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
            verb,
            charge: Charge::default(),
            rejection: None,
            cors: Cors::Off,
            is_head: false,
            open: Vec::new(),
            meter: None,
            reported: None,
        }
    }

    /// Whether an adapter has any need to ask who the caller is.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn needs_identity(&self) -> bool {
        let charger = &self.active.charger;
        charger.rules.needs_identity() || charger.exceptions.replica.has_names()
    }

    /// As [`Gate::content_limits`](super::Gate::content_limits), under this verdict's rules.
    #[cfg(any(feature = "tower", feature = "actix"))]
    #[inline]
    pub(crate) fn content_limits(&self, request: &Request<'_>) -> Option<super::ContentLimits> {
        self.active.routes.content_limits(&self.active.charger, request)
    }

    /// The first half of [`Gate::check`](super::Gate::check), which reads the request.
    pub(crate) fn plan(&mut self, request: &Request<'_>) {
        self.is_head = request.method == "HEAD";
        self.cors = Cors::of(&self.active.charger.rules, request.headers);
        self.active.untrusted.watch(request, &self.active.routes.rules.0.client_ip);
        if let Err(reason) =
            self.active.routes.plan(&self.active.charger, request, &mut self.charge)
        {
            self.charge = Charge::default();
            self.reject(reason, request.supplied.and_then(Supplied::failure));
        }
        self.active.audit.watch(&self.active.routes, request);
        if self.verb == Verb::Serve && self.metered_rules().next().is_some() {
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
            self.charge = Charge::default();
            self.reject(Reason::LengthRequired, None);
        }
    }

    #[inline]
    pub(super) fn add(&mut self, target: &Target<'_>) -> Result<()> {
        let name = target.rule.name();
        let unknown = || Error::invalid(format!("no rule in force is named {name:?}"));
        let position = self.active.charger.rules.position(name).ok_or_else(unknown)?;
        self.charge.ignores_blocks = matches!(self.verb, Verb::Surcharge | Verb::Refund);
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
        self.charge.run(&self.active.charger, self.verb).await?;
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
        report_undecided(*self.rejection.insert(Rejection::new(reason)), cause);
    }

    /// The headers and the decision of each rule that was enforced.
    #[inline]
    fn enforced(&self) -> impl Iterator<Item = (&PolicyHeaders, &Decision)> {
        let rules = &self.active.charger.rules;
        self.charge.enforced().map(|(part, it)| (PolicyHeaders::of(part.policy(rules)), it))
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

    /// Whether [`finish`](Self::finish) or [`end`](Self::end) has anything to do.
    #[inline]
    pub fn needs_response(&self) -> bool {
        self.charge.is_open(&self.active.charger) || self.needs_body()
    }

    /// Whether the verdict must live until the response's body, stream or WebSocket ends.
    ///
    /// It can become true at [`finish`](Self::finish), for a `cost_header` or a gRPC status that
    /// may be a trailer.
    #[inline]
    pub fn needs_body(&self) -> bool {
        !(self.open.is_empty() && self.charge.slots.is_empty())
            || self.is_metered()
            || self.reported.is_some()
    }

    /// Whether a rule has its cost to read from the response's body, by `cost_body`.
    #[inline]
    pub fn is_metered(&self) -> bool {
        self.meter.is_some() && self.rejection.is_none()
    }

    /// If it [is metered](Self::is_metered), makes the request ask for a whole, uncompressed body.
    pub fn narrow_request(&self, headers: &mut HeaderMap) {
        for (name, value) in REQUEST_HEADERS.into_iter().filter(|_| self.is_metered()) {
            match value {
                Some(value) => headers.insert(name, HeaderValue::from_static(value)),
                None => headers.remove(name),
            };
        }
    }

    /// If it [is metered](Self::is_metered), a counter to tell of the request's body as it is read.
    /// Without this an estimate goes by `Content-Length`, which a chunked request lacks.
    #[inline]
    pub fn count_request(&mut self) -> Option<ByteCount> {
        Some(self.meter.as_mut()?.count_request())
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

    pub(super) fn is_head(&self) -> bool {
        self.is_head
    }

    /// Applies `refund_on` and `cost_header` to the head of the response that the request got.
    ///
    /// A charge stays as it is if the header is missing or no number, or if the store fails.
    /// Dropping the future leaves the corrections to go on in the background.
    pub fn finish<H: Headers>(
        &mut self,
        status: u16,
        headers: &H,
    ) -> impl Future<Output = ()> + Send + use<H> {
        let (status, mut corrections) = (grpc::effective_status(status, headers), Vec::new());
        let is_pending = !self.charge.holds.is_empty() && grpc::awaits_status(status, headers);
        for (rule, hold) in self.charge.take_holds(&self.active.charger) {
            if is_pending && rule.needs_response() {
                let mut open = OpenCharge::new(rule, hold, None);
                open.read_fields(headers);
                self.open.push(open);
            } else if self.meter.is_some() && rule.cost_body().is_some() || rule.0.is_cost_reported
            {
                self.open.push(OpenCharge::new(rule, hold, Some(status)));
            } else if rule.refunds(status) {
                corrections.push((hold, None));
            } else if let Some(cost) = header_cost(rule, headers) {
                corrections.push((hold, Some(cost)));
            } else if rule.cost_header().is_some() {
                self.open.push(OpenCharge::new(rule, hold, Some(status)));
            }
        }
        self.meter.take_if(|_| !self.open.iter().any(OpenCharge::is_metered));
        if let Some(meter) = &mut self.meter {
            meter.begin(self.open.iter().map(|it| &it.rule), headers);
        }
        self.correct(corrections, Vec::new())
    }

    /// Looks for `cost_body` in the next bytes of the response's body, as the service sent them.
    #[inline]
    pub fn read_body(&mut self, bytes: &[u8]) {
        if let Some(meter) = &mut self.meter {
            meter.read(bytes);
        }
    }

    /// Whether the body has told the client that it is over, and no trailer could add anything.
    pub(super) fn has_read_all(&mut self) -> bool {
        self.meter.as_mut().is_some_and(|it| it.is_done())
            && self.open.iter().all(OpenCharge::is_metered)
    }

    pub(super) fn awaits_trailers(&self) -> bool {
        self.open.iter().any(OpenCharge::awaits_trailers)
    }

    /// Looks for `cost_header` and a gRPC call's status in the response's trailers.
    pub fn read_trailers(&mut self, trailers: &impl Headers) {
        self.open.iter_mut().for_each(|it| it.read_fields(trailers));
    }

    /// Settles what the response's head left open, and frees its slots. Await it before the client
    /// can see the end of the body. Dropping the future leaves it to go on in the background.
    pub fn end(mut self) -> impl Future<Output = ()> + Send + use<> {
        self.begin_ending(true)
    }

    /// The one last step, whether the body ended or the verdict was dropped. After it,
    /// [`needs_body`](Self::needs_body) is false.
    pub(super) fn begin_ending(&mut self, is_complete: bool) -> Corrections {
        let (mut meter, reported) = (self.meter.take(), self.reported.take());
        if meter.is_some() || reported.is_some() {
            // These are left if no response came.
            let holds = self.charge.take_holds(&self.active.charger);
            self.open.extend(holds.map(|(rule, hold)| OpenCharge::new(rule, hold, None)));
        }
        let close = |it: OpenCharge| it.close(meter.as_deref_mut(), reported.as_ref(), is_complete);
        let corrections = self.open.drain(..).filter_map(close).collect();
        // A slot that is dropped makes this process's next call on its bucket wait for the release.
        let mut slots = std::mem::take(&mut self.charge.slots);
        slots.retain(|_| is_complete);
        self.correct(corrections, slots)
    }

    /// Settles each charge at its cost, or with none cancels it, and releases the slots.
    fn correct(&self, costs: Vec<(Reservation, Option<u64>)>, slots: Vec<Slot>) -> Corrections {
        if costs.is_empty() && slots.is_empty() {
            return Corrections::default();
        }
        Corrections::new(&self.active.charger.limiter, async move {
            let corrections = join_all(costs.into_iter().map(|(hold, cost)| hold.correct(cost)));
            let (results, _) =
                join(corrections, join_all(slots.into_iter().map(Slot::release))).await;
            results.into_iter().filter_map(Result::err).for_each(|it| telemetry::report_lost(&it));
        })
    }

    #[inline]
    pub(crate) fn fields(&self) -> Fields {
        let Some(overall) = self.decision() else { return Fields::default() };
        let style = self.active.charger.rules.0.header_style;
        Fields::new(style, self.cors.exposure(), overall, self.enforced())
    }

    /// Adds the headers that tell the caller how its limits stand, one line for each.
    ///
    /// It adds none if `headers` let a shared cache give the response to other callers.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        self.fields().write(headers);
    }

    /// The answer to a rejected request: its status, `Retry-After`, the limits, and a JSON body.
    pub fn response(&self) -> Option<Response<Bytes>> {
        let rejection = self.rejection()?;
        let violated = self.enforced().filter(|(_, decision)| !decision.allowed());
        let violated = violated.filter_map(|(headers, it)| headers.quoted_name(it.tightest()?));
        let mut response = rejection.bare_response(&self.cors, Some(self.fields()));
        let style = self.active.charger.rules.error_style();
        rejection.write(style, &self.cors, violated, &mut response);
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
        let mut response = rejection.bare_response(&self.cors, Some(self.fields()));
        grpc::write_status(rejection, response.headers_mut());
        Some(response)
    }

    /// [`response`](Self::response) or [`grpc_response`](Self::grpc_response), whichever the sender
    /// of a request with these headers understands.
    #[inline]
    pub fn response_for(&self, request_headers: &impl Headers) -> Option<Response<Bytes>> {
        self.rejection()?;
        let Some(kind) = Grpc::of(request_headers) else { return self.response() };
        let mut response = self.grpc_response()?;
        // A gRPC-Web client accepts only the type that it sent.
        let sent = (request_headers as &dyn Headers).last("content-type");
        if let (Grpc::Web, Some(Ok(sent))) = (kind, sent.map(HeaderValue::from_str)) {
            response.headers_mut().insert(CONTENT_TYPE, sent);
            self.cors.expose_grpc_status(response.headers_mut());
        }
        Some(response)
    }
}

impl Drop for Verdict {
    #[inline]
    fn drop(&mut self) {
        if self.needs_body() {
            drop(self.begin_ending(false));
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
