//! What a handler needs to ask a limiter by itself, and to answer as the gate would.

use std::net::IpAddr;

use bytes::Bytes;
use http::{HeaderMap, Response};

use super::cors::Cors;
use super::fields::{Fields, quoted_name};
use super::{Reason, Rejection};
use crate::policy::PolicyHeaders;
use crate::rules::{ErrorStyle, HeaderStyle};
use crate::{Decision, Error, Key};

/// An extractor for the client's address, after the trusted proxies of the application's `Limits`.
///
/// axum takes those from its state, and actix-web from its `app_data`. As a [`Key`], an IPv6
/// address stands for its /64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientAddress(pub IpAddr);

impl From<ClientAddress> for Key {
    fn from(ClientAddress(address): ClientAddress) -> Self {
        address.into()
    }
}

impl Decision {
    /// Adds the `RateLimit` fields of its [tightest](Self::tightest) limit.
    ///
    /// It adds none if `headers` let a shared cache give the response to other callers.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        self.fields().write(headers);
    }

    pub(crate) fn fields(&self) -> Fields {
        let written = self.tightest().map(PolicyHeaders::of_limit);
        let limit = written.iter().map(|written| (written, self));
        Fields::new(HeaderStyle::default(), Cors::Off.exposure(), self, limit)
    }
}

impl Error {
    /// The answer that the gate would give: 429 for a refusal, 503 if the store failed, and
    /// otherwise 500. The message of any but a refusal is logged, and not sent.
    pub fn response(&self) -> Response<Bytes> {
        let rejection = self.rejection();
        if self.decision().is_none() {
            rejection.report(Some(self));
        }
        rejection.response(self.decision())
    }

    pub(crate) fn rejection(&self) -> Rejection {
        let reason = if self.is_invalid() { Reason::Misused } else { Reason::StoreUnavailable };
        self.decision().and_then(Rejection::of).unwrap_or(Rejection::new(reason))
    }
}

impl Rejection {
    pub(crate) fn response(&self, decision: Option<&Decision>) -> Response<Bytes> {
        let fields = decision.map(Decision::fields).unwrap_or_default();
        let tightest = decision.and_then(Decision::tightest);
        let name = tightest.map(|limit| quoted_name(limit.policy(), limit.name()));
        self.full_response(ErrorStyle::default(), &Cors::Off, fields, name.as_deref().into_iter())
    }
}
