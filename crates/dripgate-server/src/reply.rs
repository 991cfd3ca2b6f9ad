//! The responses that the server makes itself.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use serde::Serialize;

pub(crate) type Reply = Response<Body>;
pub(crate) type Body = Full<Bytes>;

pub(crate) fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
}

pub(crate) fn empty(status: StatusCode) -> Reply {
    let mut reply = Reply::default();
    *reply.status_mut() = status;
    reply
}

// Inlined, so that the type is checked as it is compiled.
#[inline(always)]
pub(crate) fn content(status: StatusCode, kind: &'static str, bytes: impl Into<Bytes>) -> Reply {
    let mut reply = empty(status).map(|_| body(bytes));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Reply {
    content(status, "application/json", json_line(value))
}

/// Ends in a newline, so that `curl` leaves the prompt where it belongs.
pub(crate) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = Vec::with_capacity(256);
    serde_json::to_writer(&mut line, value).expect("replies have only strings as map keys");
    line.push(b'\n');
    line
}
