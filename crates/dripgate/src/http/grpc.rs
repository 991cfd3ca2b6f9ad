//! Rejections that gRPC clients understand, and gRPC results as HTTP statuses.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::{Headers, Rejection};

/// The HTTP status that `google.rpc.Code` gives for each gRPC status, from 0.
const HTTP_STATUSES: [u16; 17] =
    [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];

/// A kind of gRPC call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grpc {
    /// gRPC itself, which needs HTTP/2 and trailers.
    Native,
    /// gRPC-Web, which is plain HTTP.
    Web,
}

impl Grpc {
    /// The kind of call that a request with these headers is, if it is one.
    pub fn of(headers: &impl Headers) -> Option<Self> {
        let kind = (headers as &dyn Headers).last("content-type")?;
        match kind.strip_prefix("application/grpc")?.split(['+', ';']).next()?.trim_end() {
            "" => Some(Self::Native),
            "-web" | "-web-text" => Some(Self::Web),
            _ => None,
        }
    }
}

/// A response's status for `refund_on`. A failed gRPC call is an HTTP 200, but must not count as one.
pub(super) fn effective_status(status: u16, headers: &dyn Headers) -> u16 {
    status_of(headers).filter(|_| status == 200).unwrap_or(status)
}

pub(super) fn status_of(fields: &dyn Headers) -> Option<u16> {
    let code = fields.last("grpc-status")?.parse().ok();
    Some(code.and_then(|code: usize| HTTP_STATUSES.get(code).copied()).unwrap_or(500))
}

/// Whether a response's head leaves the call's result to its trailers.
pub(super) fn awaits_status(status: u16, headers: &impl Headers) -> bool {
    status == 200 && Grpc::of(headers) == Some(Grpc::Native) && status_of(headers).is_none()
}

/// Writes a "trailers-only" answer: the whole status is in the headers, and there is no body.
pub(super) fn write_status(rejection: &Rejection, headers: &mut HeaderMap) {
    let code: u8 = match rejection.status() {
        StatusCode::FORBIDDEN => 7,
        StatusCode::TOO_MANY_REQUESTS => 8,
        StatusCode::SERVICE_UNAVAILABLE => 14,
        StatusCode::INTERNAL_SERVER_ERROR => 13,
        _ => 3,
    };
    let detail = rejection.detail();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", u16::from(code).into());
    let mut insert = |name, text: String| {
        headers.extend(HeaderValue::try_from(text).map(|value| (name, value)));
    };
    let name = http::HeaderName::from_static;
    insert(name("grpc-message"), detail.replace('%', "%25").replace(' ', "%20"));
    let Some(wait) = rejection.retry_after() else {
        // A negative push-back tells a client's retry policy not to retry.
        return insert(name("grpc-retry-pushback-ms"), "-1".to_owned());
    };
    insert(name("grpc-retry-pushback-ms"), wait.as_micros().div_ceil(1000).to_string());
    let status = status_with_retry_info(code, detail, wait);
    insert(name("grpc-status-details-bin"), STANDARD_NO_PAD.encode(status));
}

/// Encodes a `google.rpc.Status` whose one detail is a `google.rpc.RetryInfo`.
fn status_with_retry_info(code: u8, message: &str, wait: Duration) -> Vec<u8> {
    let delay = [number(1, wait.as_secs()), number(2, wait.subsec_nanos().into())].concat();
    let kind = b"type.googleapis.com/google.rpc.RetryInfo";
    let detail = [bytes(1, kind), bytes(2, &bytes(1, &delay))].concat();
    [number(1, code.into()), bytes(2, message.as_bytes()), bytes(3, &detail)].concat()
}

fn number(field: u8, value: u64) -> Vec<u8> {
    varint(field << 3, value)
}

fn bytes(field: u8, value: &[u8]) -> Vec<u8> {
    [&varint(field << 3 | 2, value.len() as u64), value].concat()
}

fn varint(tag: u8, mut value: u64) -> Vec<u8> {
    let mut encoded = vec![tag];
    while value >= 0x80 {
        encoded.push(value as u8 | 0x80);
        value >>= 7;
    }
    encoded.push(value as u8);
    encoded
}
