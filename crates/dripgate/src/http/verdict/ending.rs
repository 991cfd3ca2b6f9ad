//! What the response does to a request's charge: its head, its body, and its end.

use futures_util::future::{join, join_all};
use http::{HeaderMap, HeaderValue};

use super::Verdict;
use super::open_charge::OpenCharge;
use crate::Reservation;
use crate::charge::telemetry;
use crate::http::correction::{Corrections, header_cost};
use crate::http::meter::{ByteCount, REQUEST_HEADERS};
use crate::http::{Headers, grpc};
use crate::limiter::Slot;

impl Verdict {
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
    pub(in crate::http) fn has_read_all(&mut self) -> bool {
        self.meter.as_mut().is_some_and(|it| it.is_done())
            && self.open.iter().all(OpenCharge::is_metered)
    }

    pub(in crate::http) fn awaits_trailers(&self) -> bool {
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
    pub(in crate::http) fn begin_ending(&mut self, is_complete: bool) -> Corrections {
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
}

impl Drop for Verdict {
    #[inline]
    fn drop(&mut self) {
        if self.needs_body() {
            drop(self.begin_ending(false));
        }
    }
}
