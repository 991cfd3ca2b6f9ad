//! The layer's settings, and how it reads a request.

use std::net::SocketAddr;

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Extensions, Uri};

use crate::http::adapter::adapter;
use crate::http::supplied::Supplied;
use crate::http::{Client, Gate, Identity, Request};

pub(super) type Lookup = BoxFuture<'static, Option<Supplied>>;

adapter! {
    /// Limits the requests to a tower service.
    RateLimitLayer reads Parts
}

impl RateLimitLayer {
    pub(super) fn identity(&self, parts: &Parts) -> Option<Identity> {
        match &self.identify {
            Some(identify) => identify(parts),
            None => parts.extensions.get().cloned(),
        }
    }

    /// As [`view`](Self::view), with its identity if that is needed. `None` if it takes a call to `identify`.
    #[inline]
    pub(super) fn view_at_hand<'a, B: 'static>(
        &self,
        request: &'a http::Request<B>,
        needs_identity: bool,
    ) -> Option<Request<'a>> {
        match needs_identity {
            true if self.identify.is_some() => None,
            true => Some(self.view(request).with_identity(request.extensions().get())),
            false => Some(self.view(request)),
        }
    }

    /// The request as the gate sees it.
    #[inline]
    pub(super) fn view<'a, B: 'static>(&self, request: &'a http::Request<B>) -> Request<'a> {
        let client = self.client(peer(request.extensions()));
        Request::from_http(request.method(), whole_uri(request), request.headers(), client)
            .with_body(request.method() == http::Method::OPTIONS && has_body(request.body()))
    }
}

/// A service may take any type for a body, so only axum's can be asked.
#[cfg_attr(not(feature = "axum"), allow(unused_variables))]
fn has_body(body: &dyn std::any::Any) -> bool {
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_ref::<axum::body::Body>() {
        return !http_body::Body::is_end_stream(body);
    }
    false
}

#[inline]
pub(super) fn peer(extensions: &Extensions) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = extensions.get() {
        return Some(*peer);
    }
    #[cfg(feature = "axum")]
    if let Some(axum::extract::connect_info::MockConnectInfo(peer)) = extensions.get() {
        return Some(*peer);
    }
    #[cfg(feature = "tonic")]
    if let Some(connection) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return connection.remote_addr();
    }
    extensions.get().copied()
}

/// Inside a nested router, axum has cut off the prefix that the rules were written with.
fn whole_uri<B>(request: &http::Request<B>) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions().get() {
        return uri;
    }
    request.uri()
}

impl From<Gate> for RateLimitLayer {
    fn from(gate: Gate) -> Self {
        Self::of(gate)
    }
}
