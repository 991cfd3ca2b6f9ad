//! The layer's settings, and how it reads a request.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{Extensions, Uri};
use tower_layer::Layer;

use super::RateLimit;
use crate::http::{Client, Gate, Identity, Request};
use crate::rules::Rules;
use crate::{Policy, RateLimiter};

type Identify = Arc<dyn Fn(&Parts) -> Option<Identity> + Send + Sync>;

/// Limits the requests to a tower service.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer {
    gate: Gate,
    identify: Option<Identify>,
    is_behind_local_proxy: bool,
}

impl RateLimitLayer {
    /// Applies `rules`, with their buckets in `limiter`.
    pub fn new(limiter: RateLimiter, rules: Rules) -> Self {
        Gate::new(limiter, rules).into()
    }

    /// Applies one policy to every request, keyed by the peer's address.
    pub fn per_address(limiter: RateLimiter, policy: Policy) -> Self {
        Self::new(limiter, Rules::per_address(policy))
    }

    /// Says who a request's caller is. `identify` must verify whatever it takes from the request.
    ///
    /// Without this, the identity is the [`Identity`] that an outer layer has put in the request's
    /// extensions, which suits authentication that is async.
    pub fn identify(
        self,
        identify: impl Fn(&Parts) -> Option<Identity> + Send + Sync + 'static,
    ) -> Self {
        Self { identify: Some(Arc::new(identify)), ..self }
    }

    /// Takes a connection that has no address, as on a Unix socket, to be a trusted proxy's.
    pub fn behind_local_proxy(self) -> Self {
        Self { is_behind_local_proxy: true, ..self }
    }

    /// The layer's gate, which can swap the rules while it runs.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    pub(super) fn identity(&self, parts: &Parts) -> Option<Identity> {
        match &self.identify {
            Some(identify) => identify(parts),
            None => parts.extensions.get().cloned(),
        }
    }

    /// The request as the gate sees it.
    #[inline]
    pub(super) fn view<'a, B>(&self, request: &'a http::Request<B>) -> Request<'a> {
        let client = Client::of_socket(peer(request.extensions()), self.is_behind_local_proxy);
        Request::from_http(request.method(), whole_uri(request), request.headers(), client)
    }
}

#[inline]
fn peer(extensions: &Extensions) -> Option<SocketAddr> {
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
        Self { gate, identify: None, is_behind_local_proxy: false }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, self.clone())
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer").field("gate", &self.gate).finish_non_exhaustive()
    }
}
