//! The middleware's settings, and how it reads a request.

use std::thread;

use actix_web::HttpMessage;
use actix_web::dev::{Payload, ServiceRequest};
use actix_web::http::{Method, Version};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use http_body::Frame;
use http_body_util::{BodyDataStream, StreamBody};

use crate::http::adapter::{Caller, adapter};
use crate::http::supplied::Supplied;
use crate::http::{BufferedBody, Client, Content, Gate, Identity, Request, Verdict};

pub(super) type Lookup = LocalBoxFuture<'static, Option<Supplied>>;

adapter! {
    /// Limits the requests to an app or a scope.
    ///
    /// Make it once, outside the closure of `HttpServer::new`, and clone it there. That closure runs
    /// for each worker, and each worker would otherwise count by itself.
    RateLimit reads ServiceRequest
}

impl RateLimit {
    fn view<'a>(&self, request: &'a ServiceRequest, caller: &'a Caller) -> Request<'a> {
        // Not `realip_remote_addr`, which believes anybody's `Forwarded` header.
        let client = self.client(request.peer_addr());
        let target = request.uri().path_and_query().map_or("", |target| target.as_str());
        let seen = Request::new(request.method().as_str(), target, client);
        let seen = request.uri().host().map_or(seen, |host| seen.with_host(host));
        seen.with_headers(request.headers()).with_caller(caller)
    }

    /// Plans the verdict, unless a quota has to be looked up or the body read first.
    pub(super) fn plan(
        &self,
        request: &ServiceRequest,
        verdict: &mut Verdict,
    ) -> Option<Box<Unplanned>> {
        let identity = match &self.identify {
            _ if !verdict.needs_identity() => None,
            Some(identify) => identify(request),
            None => request.extensions().get().cloned(),
        };
        let mut caller = Caller { identity, supplied: None };
        let lookup = caller.ask(self.supplier.as_ref(), request);
        let view = self.view(request, &caller);
        if lookup.is_some() || verdict.content_limits(&view).is_some() {
            return Some(Box::new(Unplanned { settings: self.clone(), caller, lookup }));
        }
        verdict.plan(&view);
        None
    }
}

pub(super) struct Unplanned {
    settings: RateLimit,
    caller: Caller,
    lookup: Option<Lookup>,
}

impl Unplanned {
    pub(super) async fn plan(self, request: &mut ServiceRequest, verdict: &mut Verdict) {
        let Self { settings, mut caller, lookup } = self;
        if let Some(lookup) = lookup {
            caller.supplied = lookup.await;
        }
        let Some(limits) = verdict.content_limits(&settings.view(request, &caller)) else {
            return verdict.plan(&settings.view(request, &caller));
        };
        let payload = if is_handshake(request) { Payload::None } else { request.take_payload() };
        let body = match payload {
            Payload::None => None,
            payload => {
                let frames = payload.map(|piece| piece.map(Frame::data));
                Some(limits.read(StreamBody::new(frames)).await)
            }
        };
        let content = body.as_ref().map_or(Content::Whole(&[]), BufferedBody::content);
        verdict.plan(&settings.view(request, &caller).with_content(content));
        if let Some(body) = body {
            request.set_payload(Payload::Stream { payload: Box::pin(BodyDataStream::new(body)) });
        }
    }
}

/// actix-web gives what follows a WebSocket's handshake as its body. With no type, the `Json` and
/// `Form` extractors do not read that.
fn is_handshake(request: &ServiceRequest) -> bool {
    let headers = request.headers();
    (request.method() == Method::GET && request.version() == Version::HTTP_11)
        && request.head().upgrade()
        && headers.get("content-length").is_none_or(|length| length == "0")
        && !(headers.contains_key("transfer-encoding") || headers.contains_key("content-type"))
}

impl From<Gate> for RateLimit {
    fn from(gate: Gate) -> Self {
        let is_on_worker = thread::current().name().is_some_and(|name| {
            name.starts_with("actix-server worker") || name.starts_with("actix-rt|")
        });
        if is_on_worker && gate.limiter().answers_at_once() {
            tracing::warn!(
                "RateLimit or Limits was made on a worker. If its limiter was too, each worker counts \
                 by itself: make both outside the closure of HttpServer::new, and clone it there"
            );
        }
        Self::of(gate)
    }
}
