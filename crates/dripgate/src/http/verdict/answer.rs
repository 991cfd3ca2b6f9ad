//! What a verdict tells the caller: the limit headers, and the answer to a rejected request.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};

use super::Verdict;
use crate::Decision;
use crate::http::fields::Fields;
use crate::http::{Grpc, Headers, grpc};
use crate::policy::PolicyHeaders;

impl Verdict {
    /// The headers and the decision of each rule that was enforced.
    #[inline]
    fn enforced(&self) -> impl Iterator<Item = (&PolicyHeaders, &Decision)> {
        let rules = &self.active.charger.rules;
        self.charge.enforced().map(|(part, it)| (PolicyHeaders::of(part.policy(rules)), it))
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
        let style = self.active.charger.rules.error_style();
        let mut response = rejection.full_response(style, &self.cors, self.fields(), violated);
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
        let mut response = rejection.bare_response(&self.cors, self.fields());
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
