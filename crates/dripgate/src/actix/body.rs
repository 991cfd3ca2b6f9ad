//! Lets a verdict meter a request's body, and travel in the response's.

use std::pin::Pin;
use std::task::{Context, Poll};

use actix_web::HttpMessage;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::http::header::{HeaderName, HeaderValue};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body::{Body, Frame, SizeHint};

use crate::http::meter::REQUEST_HEADERS;
use crate::http::{ByteCount, Verdict, VerdictBody};

/// Makes the request ask for a body that can be read, and counts its own.
pub(super) fn meter_request(request: &mut ServiceRequest, count: ByteCount) {
    for (name, value) in REQUEST_HEADERS {
        let (headers, name) = (request.headers_mut(), HeaderName::from_static(name));
        match value {
            Some(value) => headers.insert(name, HeaderValue::from_static(value)),
            None => headers.remove(name),
        };
    }
    let counted = request.take_payload().inspect_ok(move |bytes| count.add(bytes.len()));
    request.set_payload(Payload::Stream { payload: Box::pin(counted) });
}

/// Gives the verdict to the body. Here a WebSocket is a body too, so it needs nothing more.
pub(super) async fn carry(
    verdict: Verdict,
    response: ServiceResponse<impl MessageBody + 'static>,
) -> ServiceResponse {
    let (request, response) = response.into_parts();
    let (head, body) = response.into_parts();
    let (size, length) = (body.size(), verdict.body_length(head.status().as_u16(), head.headers()));
    let body = verdict.carry_in(Frames(body.boxed()), length).await;
    ServiceResponse::new(request, head.set_body(Carrying { body, size }.boxed()))
}

/// actix-web's body as an `http_body::Body`.
struct Frames(BoxBody);

impl Body for Frames {
    type Data = Bytes;
    type Error = <BoxBody as MessageBody>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.0).poll_next(context).map_ok(Frame::data)
    }

    fn size_hint(&self) -> SizeHint {
        match self.0.size() {
            BodySize::None => SizeHint::with_exact(0),
            BodySize::Sized(length) => SizeHint::with_exact(length),
            BodySize::Stream => SizeHint::new(),
        }
    }
}

/// The way back from [`Frames`].
struct Carrying {
    body: VerdictBody<Frames>,
    size: BodySize,
}

impl MessageBody for Carrying {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        frame.map_ok(|frame| frame.into_data().unwrap_or_default())
    }
}
