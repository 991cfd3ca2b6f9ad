//! The gate, which holds the rules in force and begins each verdict.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Response;

use super::active::{Active, RejectionHook};
use super::{ContentLimits, Explanation, Rejection, Request, Verdict, address, audit, explain};
use crate::charge::{Charger, Observer, Owners, Target, Verb, telemetry};
use crate::exceptions::{Facts, Lookup};
use crate::rules::{Rule, Rules};
use crate::{RateLimiter, Result};

/// Applies rules to requests. It is cheap to clone, and clones share their rules.
#[derive(Clone)]
pub struct Gate {
    limiter: RateLimiter,
    pub(super) active: Arc<ArcSwap<Active>>,
}

/// A gate that tells `observer` of each outcome that it counts, and logs keys through `mask`.
pub fn observed_gate(
    limiter: RateLimiter,
    rules: Rules,
    observer: Observer,
    mask: impl Fn(String) -> String + Send + Sync + 'static,
    owners: Arc<dyn Owners>,
) -> Gate {
    let mut charger = Charger::new(limiter, rules, Some(observer));
    charger.mask.0 = Some(Arc::new(mask));
    charger.owners = Some(owners);
    Gate::of(charger, None)
}

/// The private addresses that forward for different clients, and that the rules do not trust.
pub fn untrusted_proxies(gate: &Gate) -> Vec<IpAddr> {
    gate.active.load().untrusted.proxies(std::time::Instant::now())
}

/// A verdict for one call of [`check_in_place`] or [`charge`]. Until that has succeeded it has no
/// rejection, and must not be taken for consent.
#[inline]
pub fn blank_verdict(gate: &Gate, verb: Verb) -> Verdict {
    Verdict::new(gate.active.load(), verb)
}

/// As [`Gate::content_limits`], under the rules that the verdict has loaded.
#[inline]
pub fn content_limits(blank: &Verdict, request: &Request<'_>) -> Option<ContentLimits> {
    blank.content_limits(request)
}

/// As [`Gate::check`], without copying the verdict in and out of a future.
#[inline]
pub fn check_in_place<'a>(
    blank: &'a mut Verdict,
    request: &Request<'_>,
) -> impl Future<Output = ()> + use<'a> {
    blank.plan(request);
    blank.decide()
}

/// Charges targets that were found by other means than matching a request.
#[inline]
pub async fn charge(blank: &mut Verdict, targets: &[Target<'_>]) -> Result<()> {
    targets.iter().try_for_each(|target| blank.add(target))?;
    blank.try_decide().await
}

/// Whether a block under all rules names one of these fields' values, which need be in no key.
/// `address_field` holds the client's address. A block is counted and logged.
#[inline]
pub fn blocks_any<'a>(
    gate: &Gate,
    mut fields: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    address_field: &str,
) -> bool {
    if !gate.limiter.exceptions().replica.has_any() {
        return false;
    }
    let active = gate.active.load();
    let Charger { rules, mask, .. } = &active.charger;
    let find_caller = |lookup: Option<&Lookup<'_>>| {
        let lookup = lookup?;
        fields.find_map(|(field, value)| {
            let (field, value) = (str::from_utf8(field).ok()?, str::from_utf8(value).ok()?);
            let address = if field == address_field { value.parse().ok() } else { None };
            Some(lookup.block_on((field, value), address, rules)?.caller().to_string())
        })
    };
    let caller = active.charger.look_up(|| Facts::BY_NAME, find_caller);
    caller.inspect(|caller| telemetry::report_blocked(None, caller, mask)).is_some()
}

impl Gate {
    /// A gate that keeps the buckets of `rules` in `limiter`.
    ///
    /// The first gate on a limiter blocks until it has the [exceptions](RateLimiter::exceptions).
    pub fn new(limiter: RateLimiter, rules: Rules) -> Self {
        Self::with_hook(limiter, rules, None)
    }

    fn with_hook(limiter: RateLimiter, rules: Rules, hook: Option<RejectionHook>) -> Self {
        audit::log_warnings(&rules);
        Self::of(Charger::new(limiter, rules, None), hook)
    }

    fn of(charger: Charger, hook: Option<RejectionHook>) -> Self {
        let limiter = charger.limiter.clone();
        Self { limiter, active: Arc::new(ArcSwap::from_pointee(Active::new(charger, hook))) }
    }

    /// A gate of its own for other rules, with this one's limiter and hook.
    #[cfg(any(feature = "tower", feature = "actix"))]
    pub(crate) fn beside(&self, rules: Rules) -> Self {
        Self::with_hook(self.limiter.clone(), rules, self.active.load().on_rejection.clone())
    }

    fn replace(&self, rules: Option<Rules>, hook: Option<RejectionHook>) {
        self.active.rcu(|active| {
            let rules = rules.as_ref().unwrap_or(&active.charger.rules).clone();
            let mut charger = Charger::new(self.limiter.clone(), rules, active.charger.observer);
            charger.mask = active.charger.mask.clone();
            charger.owners = active.charger.owners.clone();
            Active::new(charger, hook.clone().or(active.on_rejection.clone()))
        });
    }

    /// Lets `hook` change the response to each rejected request. gRPC responses do not pass it.
    #[must_use]
    pub fn on_rejection(
        self,
        hook: impl Fn(&Rejection, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.replace(None, Some(Arc::new(hook)));
        self
    }

    /// Puts other rules in force at once. Usage is kept, by the names of rules and limits.
    pub fn set_rules(&self, rules: Rules) {
        audit::log_warnings(&rules);
        self.replace(Some(rules), None);
    }

    /// The rules in force.
    pub fn rules(&self) -> Rules {
        self.active.load().charger.rules.clone()
    }

    /// The limiter that keeps the buckets.
    pub fn limiter(&self) -> &RateLimiter {
        &self.limiter
    }

    /// How much of a request's body to read before [`check`](Self::check). `None` if no rule that
    /// applies takes a key from it. Give the request its headers and its identity first.
    ///
    /// ```
    /// # use dripgate::http::{BufferedBody, Client, Gate, Request, Verdict};
    /// async fn judge<B>(
    ///     gate: &Gate,
    ///     request: Request<'_>,
    ///     body: B,
    /// ) -> (Verdict, BufferedBody<B>)
    /// where
    ///     B: http_body::Body<Data = bytes::Bytes> + Unpin,
    /// {
    ///     let body = match gate.content_limits(&request) {
    ///         Some(limits) => limits.read(body).await,
    ///         None => body.into(),
    ///     };
    ///     (gate.check(&request.with_content(body.content())).await, body)
    /// }
    /// ```
    #[inline]
    pub fn content_limits(&self, request: &Request<'_>) -> Option<ContentLimits> {
        self.active.load().content_limits(request)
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
        Self::judge(blank_verdict(self, Verb::Rehearse), request)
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
        blank_verdict(self, Verb::Serve)
    }

    /// What each rule makes of a request, in the rules' order. No bucket is touched.
    pub fn explain(&self, request: &Request<'_>) -> Vec<Explanation> {
        explain::explain(&self.active.load(), request)
    }

    /// The client's address, after trusted proxies.
    pub fn client_address(&self, request: &Request<'_>) -> Option<IpAddr> {
        address::of_client(request, &self.active.load().routes.rules.0.client_ip)
            .map(|address| address.ip)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.rules();
        let names: Vec<_> = rules.iter().map(Rule::name).collect();
        f.debug_struct("Gate").field("limiter", &self.limiter).field("rules", &names).finish()
    }
}
