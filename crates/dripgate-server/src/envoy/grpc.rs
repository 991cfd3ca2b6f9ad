//! Unary gRPC calls over HTTP/2: one message in, and one message or an error out.

use std::borrow::Cow;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use hyper::body::Frame;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use crate::net::{RequestBody, Unread};

pub(super) const MAX_MESSAGE_BYTES: usize = 256 * 1024;
/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Code {
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    Unauthenticated = 16,
}

pub(super) struct Failure {
    pub(super) code: Code,
    pub(super) detail: Cow<'static, str>,
}

impl Code {
    pub(super) fn because(self, detail: impl Into<Cow<'static, str>>) -> Failure {
        Failure { code: self, detail: detail.into() }
    }
}

impl From<dripgate::Error> for Failure {
    fn from(error: dripgate::Error) -> Self {
        let code = if error.is_invalid() { Code::InvalidArgument } else { Code::Unavailable };
        code.because(error.to_string())
    }
}

pub(super) async fn read<M: Message + Default>(
    body: RequestBody,
    max_wait: Duration,
) -> Result<M, Failure> {
    let malformed = || Code::InvalidArgument.because("the call must hold one whole message");
    let read = body.read_whole(PREFIX_BYTES + MAX_MESSAGE_BYTES, max_wait).await;
    let mut bytes = read.map_err(|why| match why {
        Unread::TooLarge => Code::ResourceExhausted
            .because(format!("the message is over {} KiB", MAX_MESSAGE_BYTES / 1024)),
        Unread::TooSlow => Code::DeadlineExceeded.because("the message took too long to arrive"),
        Unread::Broken => malformed(),
    })?;
    match (bytes.try_get_u8(), bytes.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == bytes.len() => {
            M::decode(bytes).map_err(|error| Code::InvalidArgument.because(error.to_string()))
        }
        (Ok(1), _) => Err(Code::Unimplemented.because("compressed messages are not supported")),
        _ => Err(malformed()),
    }
}

/// The value of `grpc-timeout`, such as `20m`.
pub(super) fn timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => dripgate::HOUR,
        b'M' => dripgate::MINUTE,
        b'S' => dripgate::SECOND,
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count)
}

pub(super) fn reply(message: &impl Message) -> Response<Body> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode(&mut bytes).expect("a vector grows");
    with_type(Body { message: Some(bytes.into()), has_trailers: true })
}

/// The status stands in the headers, and nothing follows.
pub(super) fn failure(Failure { code, detail }: &Failure) -> Response<Body> {
    let mut response = with_type(Body { message: None, has_trailers: false });
    let detail = HeaderValue::try_from(utf8_percent_encode(detail, ESCAPED).to_string());
    response.headers_mut().insert(STATUS, (*code as u16).into());
    response.headers_mut().extend(detail.map(|it| (HeaderName::from_static("grpc-message"), it)));
    response
}

fn with_type(body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

pub(crate) struct Body {
    message: Option<Bytes>,
    has_trailers: bool,
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = self.message.take().map(Frame::data).or_else(|| {
            let ok = || HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]);
            std::mem::take(&mut self.has_trailers).then(|| Frame::trailers(ok()))
        });
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        !self.has_trailers
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        // Not exact, which would add a Content-Length.
        let mut hint = hyper::body::SizeHint::new();
        hint.set_upper(self.message.as_ref().map_or(0, |it| it.len() as u64));
        hint
    }
}
