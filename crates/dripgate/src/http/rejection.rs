//! Why a request is turned away, and the words for it.

use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::cors::Cors;
use super::fields::{Fields, whole_seconds};
use super::openai::OpenAiError;
use crate::charge::telemetry::LogThrottle;
use crate::rules::ErrorStyle;
use crate::{Decision, Refusal};

/// Why the gate turns a request away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// 429: a limit is used up, or its queue is full.
    Exhausted,
    /// 429: the caller is banned for now.
    Banned,
    /// 429: the request costs more than a limit holds.
    TooCostly,
    /// 429: the application gives the caller a quota of 0.
    NoQuota,
    /// 403: the caller is blocked, by an exception or by a rule.
    Blocked,
    /// 503: the store cannot answer, and a rule denies requests meanwhile.
    StoreUnavailable,
    /// 503: the application's function for the caller's quota failed.
    QuotaUnknown,
    /// 400: the request gives two values for one part of a key.
    AmbiguousKey,
    /// 411: a rule has `cost_body`, and the request's body can be neither counted nor known in size.
    LengthRequired,
    /// 414: the path has too many readings for its length.
    PathTooLong,
    /// 500: a rule needs the client's address, and the server was not set up to give it.
    NoAddress,
    /// 413: a rule takes a key from the body, which is over 4 MiB or 10,000 form fields.
    BodyTooLarge,
    /// 408: a rule takes a key from the body, which did not arrive in time.
    BodyTooSlow,
    /// 415: a rule takes a key from the body, which is compressed, or neither JSON nor a form.
    BodyUnsupported,
    /// 400: a rule takes a key from the body, which is cut short or malformed.
    BodyMalformed,
    /// 400: the field that a rule takes as a key is neither text nor a whole number.
    KeyNotText,
    /// 500: a rule takes a key from the body, and the gate was not given it.
    BodyUnread,
    /// 500: a handler takes a [`TrueCost`](super::TrueCost), which no limit would hear of.
    NoEstimate,
    /// 500: a handler passed on an [invalid](crate::Error::is_invalid) call's error.
    Misused,
}

impl Reason {
    /// Its status, and its name in metrics, logs and OpenAI's errors.
    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::Exhausted => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::Banned => (StatusCode::TOO_MANY_REQUESTS, "banned"),
            Self::TooCostly => (StatusCode::TOO_MANY_REQUESTS, "too_costly"),
            Self::NoQuota => (StatusCode::TOO_MANY_REQUESTS, "no_quota"),
            Self::Blocked => (StatusCode::FORBIDDEN, "blocked"),
            Self::StoreUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "store_error"),
            Self::QuotaUnknown => (StatusCode::SERVICE_UNAVAILABLE, "quota_unknown"),
            Self::AmbiguousKey => (StatusCode::BAD_REQUEST, "ambiguous_key"),
            Self::LengthRequired => (StatusCode::LENGTH_REQUIRED, "length_required"),
            Self::PathTooLong => (StatusCode::URI_TOO_LONG, "path_too_long"),
            Self::NoAddress => (StatusCode::INTERNAL_SERVER_ERROR, "no_address"),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::BodyTooSlow => (StatusCode::REQUEST_TIMEOUT, "body_too_slow"),
            Self::BodyUnsupported => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "body_unsupported"),
            Self::BodyMalformed => (StatusCode::BAD_REQUEST, "body_malformed"),
            Self::KeyNotText => (StatusCode::BAD_REQUEST, "key_not_text"),
            Self::BodyUnread => (StatusCode::INTERNAL_SERVER_ERROR, "body_unread"),
            Self::NoEstimate => (StatusCode::INTERNAL_SERVER_ERROR, "no_estimate"),
            Self::Misused => (StatusCode::INTERNAL_SERVER_ERROR, "misused"),
        }
    }
}

/// A request that is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection {
    reason: Reason,
    retry_after: Option<Duration>,
}

impl Rejection {
    pub(crate) fn new(reason: Reason) -> Self {
        let may_pass_soon = matches!(reason, Reason::StoreUnavailable | Reason::QuotaUnknown);
        let retry_after = may_pass_soon.then_some(crate::SECOND);
        Self { reason, retry_after }
    }

    pub(super) fn of(decision: &Decision) -> Option<Self> {
        let reason = match decision.refusal()? {
            Refusal::Exhausted | Refusal::QueueFull => Reason::Exhausted,
            Refusal::Banned => Reason::Banned,
            Refusal::TooCostly => Reason::TooCostly,
            Refusal::StoreUnavailable => Reason::StoreUnavailable,
        };
        Some(Self { reason, retry_after: decision.retry_after() })
    }

    /// Why it is turned away.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The wait after which it could pass, if any wait can help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The status to answer with.
    pub fn status(&self) -> StatusCode {
        self.reason.status_and_code().0
    }

    /// A sentence for the caller. It holds nothing from the request.
    pub fn detail(&self) -> &'static str {
        // These go into JSON as they are, so they have no quotes or backslashes.
        match self.reason {
            Reason::Exhausted => "The rate limit is used up for now.",
            Reason::Banned => "Requests are refused for a while, after too many.",
            Reason::TooCostly => "The request costs more than the rate limit ever allows.",
            Reason::Blocked => "Requests from this caller are blocked.",
            Reason::NoQuota => "The caller's quota is 0.",
            Reason::StoreUnavailable | Reason::QuotaUnknown => {
                "The rate limit cannot be checked at the moment."
            }
            Reason::AmbiguousKey => {
                "The request gives two values for a header, query parameter, body field or path \
                 segment that its rate limit depends on. A URL within a JSON string can give one too, \
                 unless each & in it is written as a Unicode escape."
            }
            Reason::LengthRequired => "The request needs a Content-Length, since it is metered.",
            Reason::PathTooLong => "The path is too long for one that is not in canonical form.",
            Reason::NoAddress => {
                "The rate limiter was given no client address. With axum, turn on the axum feature \
                 of dripgate and serve app.into_make_service_with_connect_info::<SocketAddr>(). \
                 With tonic, turn on its tonic feature. With hyper, put the peer's SocketAddr in \
                 the request's extensions. On a Unix socket, call behind_local_proxy(). \
                 For ClientAddress in actix-web, give the app its Limits with app_data. \
                 A proxy in front must send the client's address in the configured header, \
                 which is X-Forwarded-For by default."
            }
            Reason::BodyTooLarge => {
                "The rate limit depends on the body, which is over 4 MiB or 10,000 form fields."
            }
            Reason::BodyTooSlow => "The body took too long to arrive.",
            Reason::BodyUnsupported => {
                "The rate limit depends on the body. Send it in UTF-8 and uncompressed, with one \
                 Content-Type: application/json or application/x-www-form-urlencoded."
            }
            Reason::BodyMalformed => {
                "The rate limit depends on the body, which must be one whole JSON object or a \
                 URL-encoded form, in UTF-8."
            }
            Reason::KeyNotText => {
                "The field that the rate limit depends on must be text or a whole number, and not \
                 in a list."
            }
            Reason::BodyUnread => {
                "A rule takes a key from the body, which the rate limiter was not given. With \
                 tower, turn on the axum feature of dripgate, and give the layer requests whose \
                 body is axum::body::Body. With a Gate, call Request::with_content."
            }
            Reason::NoEstimate => {
                "The handler takes a TrueCost, but no limit on its route has an estimate to correct. \
                 Call estimate on that limit."
            }
            Reason::Misused => "The rate limiter was called wrongly. The server's log says how.",
        }
    }

    /// Counts and logs it, for a request that no rule could decide or an extractor cannot serve.
    pub(crate) fn report(self, cause: Option<&dyn std::error::Error>) -> Self {
        // A caller's bad requests must not crowd out the operator's own faults.
        static THROTTLES: [LogThrottle; 2] = [const { LogThrottle::new() }; 2];
        let (status, reason) = self.reason.status_and_code();
        let is_callers_fault = status.is_client_error();
        metrics::counter!("dripgate_rejected_total", "reason" => reason).increment(1);
        let throttle = &THROTTLES[usize::from(is_callers_fault)];
        let Some(suppressed) = throttle.admit(SystemTime::now()) else { return self };
        let (detail, cause) = (self.detail(), cause.map(tracing::field::display));
        match is_callers_fault {
            true => tracing::warn!(target: "dripgate::violation", reason, suppressed, "{detail}"),
            false => tracing::error!(reason, cause, suppressed, "{detail}"),
        }
        self
    }

    /// The headers that every form of response has.
    pub(super) fn bare_response(&self, cors: &Cors, fields: Fields) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, whole_seconds(wait).into());
        }
        cors.allow(headers);
        fields.write(headers);
        headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
        cors.expose_retry_after(headers);
        response
    }

    /// The response with its status and its body. `violated` holds limits' names, already in quotes.
    pub(super) fn full_response<'a>(
        &self,
        style: ErrorStyle,
        cors: &Cors,
        fields: Fields,
        violated: impl Iterator<Item = &'a str>,
    ) -> Response<Bytes> {
        let mut response = self.bare_response(cors, fields);
        *response.status_mut() = self.status();
        match style {
            ErrorStyle::Problem => {
                *response.body_mut() = self.problem(violated).into();
                let problem = const { HeaderValue::from_static("application/problem+json") };
                response.headers_mut().insert(CONTENT_TYPE, problem);
            }
            ErrorStyle::OpenAi => {
                let (message, (_, code)) = (&self.message(violated), self.reason.status_and_code());
                let error = OpenAiError { message, code, param: None, wait: self.retry_after };
                error.write(&mut response);
                cors.expose_openai_retry(response.headers_mut());
            }
        }
        response
    }

    /// All that there is to say, for a client that shows its user nothing else.
    fn message<'a>(&self, violated: impl Iterator<Item = &'a str>) -> String {
        let mut message = self.detail().to_owned();
        let violated = Vec::from_iter(violated).join(", ");
        if !violated.is_empty() {
            message += &format!(" Limit: {violated}.");
        }
        if let Some(wait) = self.retry_after {
            message += &format!(" Try again in {} s.", whole_seconds(wait));
        }
        message
    }

    /// An RFC 9457 problem.
    fn problem<'a>(&self, mut violated: impl Iterator<Item = &'a str>) -> String {
        const TYPES: &str = "https://iana.org/assignments/http-problem-types#";
        let status = self.status();
        let kind = match self.reason {
            Reason::Exhausted | Reason::TooCostly | Reason::NoQuota => [TYPES, "quota-exceeded"],
            Reason::Banned => [TYPES, "abnormal-usage-detected"],
            Reason::StoreUnavailable | Reason::QuotaUnknown => {
                [TYPES, "temporary-reduced-capacity"]
            }
            _ => ["about:blank", ""],
        };
        let title = status.canonical_reason().unwrap_or_default();
        let mut body = String::with_capacity(256);
        body.extend([r#"{"type":""#, kind[0], kind[1], r#"","title":""#, title]);
        body.extend([r#"","status":"#, status.as_str(), r#","detail":""#, self.detail(), "\""]);
        if let Some(first) = violated.next() {
            body.extend([r#","violated-policies":["#, first]);
            body.extend(violated.flat_map(|name| [",", name]));
            body.push(']');
        }
        body.push('}');
        body
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail())
    }
}
