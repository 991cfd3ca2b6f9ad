//! The settings that the tower layer and the actix-web middleware have in common.

use std::sync::Arc;

use super::supplied::Supplied;
use super::{Identity, Request};
use crate::Key;

/// A function of the application's over a framework's request.
pub(crate) type Reader<Request, Output> = Arc<dyn Fn(&Request) -> Output + Send + Sync>;

/// Gives a request its key at once, or starts the `Lookup` of its quota.
pub(crate) enum Supplier<Request, Lookup> {
    Key(Reader<Request, Option<Key>>),
    Quota(Reader<Request, Lookup>),
}

impl<Request, Lookup> Clone for Supplier<Request, Lookup> {
    fn clone(&self) -> Self {
        match self {
            Self::Key(key) => Self::Key(Arc::clone(key)),
            Self::Quota(look_up) => Self::Quota(Arc::clone(look_up)),
        }
    }
}

/// What the application has said of a request.
#[derive(Default)]
pub(crate) struct Caller {
    pub(crate) identity: Option<Identity>,
    pub(crate) supplied: Option<Supplied>,
}

impl Caller {
    /// Takes the key, or returns the look-up that has yet to give it.
    #[inline]
    pub(crate) fn ask<R, Lookup>(
        &mut self,
        supplier: Option<&Supplier<R, Lookup>>,
        request: &R,
    ) -> Option<Lookup> {
        match supplier? {
            Supplier::Key(key) => self.supplied = key(request).map(Supplied::Key),
            Supplier::Quota(look_up) => return Some(look_up(request)),
        }
        None
    }
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn with_caller(self, caller: &'a Caller) -> Self {
        Self { identity: caller.identity.as_ref(), supplied: caller.supplied.as_ref(), ..self }
    }
}

/// Defines an adapter whose `identify` reads a `$Request`. It must implement `From<Gate>`, and have
/// a `Lookup` in scope: its future of an `Option<Supplied>`.
macro_rules! adapter {
    ($(#[$documentation:meta])* $Adapter:ident reads $Request:ty) => {
        $(#[$documentation])*
        #[derive(Clone)]
        #[must_use]
        pub struct $Adapter {
            gate: Gate,
            identify: Option<$crate::http::adapter::Reader<$Request, Option<Identity>>>,
            pub(super) supplier: Option<$crate::http::adapter::Supplier<$Request, Lookup>>,
            is_behind_local_proxy: bool,
        }

        impl $Adapter {
            /// Applies `rules`, with their buckets in `limiter`.
            pub fn new(limiter: $crate::RateLimiter, rules: $crate::rules::Rules) -> Self {
                Gate::new(limiter, rules).into()
            }

            /// Applies one policy to every request, keyed by the peer's address.
            pub fn per_address(limiter: $crate::RateLimiter, policy: $crate::Policy) -> Self {
                Self::new(limiter, $crate::rules::Rules::per_address(policy))
            }

            /// As [`per_address`](Self::per_address), behind proxies at these addresses or ranges,
            /// such as `10.0.0.0/8`. They name the client in `X-Forwarded-For`.
            ///
            /// # Errors
            ///
            /// If one is not an address or a range, or covers every address.
            pub fn per_address_behind(
                limiter: $crate::RateLimiter,
                policy: $crate::Policy,
                trusted_proxies: impl IntoIterator<Item: ToString>,
            ) -> std::result::Result<Self, $crate::rules::RulesError> {
                let rules = $crate::rules::Rules::per_address(policy);
                Ok(Self::new(limiter, rules.with_trusted_proxies(trusted_proxies)?))
            }

            /// Says who a request's caller is. `identify` must verify whatever it takes from it.
            ///
            /// Without this, the identity is the [`Identity`] that outer middleware has put in the
            /// request's extensions, which suits authentication that is async.
            pub fn identify(
                self,
                identify: impl Fn(&$Request) -> Option<Identity> + Send + Sync + 'static,
            ) -> Self {
                Self { identify: Some(std::sync::Arc::new(identify)), ..self }
            }

            /// Takes a connection that has no address, as on a Unix socket, to be a trusted proxy's.
            pub fn behind_local_proxy(self) -> Self {
                Self { is_behind_local_proxy: true, ..self }
            }

            /// Its gate, which can swap the rules while it runs.
            pub fn gate(&self) -> &Gate {
                &self.gate
            }

            fn of(gate: Gate) -> Self {
                Self { gate, identify: None, supplier: None, is_behind_local_proxy: false }
            }

            pub(super) fn with_rules(self, rules: $crate::rules::Rules) -> Self {
                Self { gate: self.gate.beside(rules), supplier: None, ..self }
            }

            /// The client's address, after trusted proxies.
            #[cfg_attr(not(any(feature = "axum", feature = "actix")), allow(dead_code))]
            pub(super) fn client_address(
                &self,
                peer: Option<std::net::SocketAddr>,
                headers: &impl $crate::http::Headers,
            ) -> Option<std::net::IpAddr> {
                let request = Request::new("", "", self.client(peer));
                self.gate.client_address(&request.with_headers(headers))
            }

            #[inline]
            fn client(&self, peer: Option<std::net::SocketAddr>) -> Client {
                match peer {
                    Some(peer) => Client::Peer(peer.ip()),
                    None if self.is_behind_local_proxy => Client::Proxy,
                    None => Client::Unknown,
                }
            }
        }

        impl std::fmt::Debug for $Adapter {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($Adapter)).field("gate", &self.gate).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use adapter;
