//! Limits beside the routes of a tower service.

use std::sync::Arc;

use futures_util::FutureExt;
use http::request::Parts;

use super::RateLimitLayer;
use super::layer::Lookup;
use crate::http::adapter::Supplier;
use crate::http::quota::QuotaPolicies;
use crate::http::route_limits::route_limits;
use crate::http::{Identity, QuotaResult};
use crate::rules::{KeyPart, RuleBuilder, Rules, RulesError};

route_limits! {
    /// Makes the layer for a limit that stands beside its route. It holds what all of them share,
    /// and is cheap to clone.
    ///
    /// ```
    /// use axum::{Router, routing::post};
    /// use dripgate::RateLimiter;
    /// use dripgate::tower::Limits;
    ///
    /// let limits = Limits::new(RateLimiter::in_memory()).behind(["10.0.0.0/8"])?;
    /// let app: Router = Router::new()
    ///     .route("/login", post(async || "hi").route_layer(limits.limit("login", "5/min").per_address()?));
    /// # Ok::<(), dripgate::rules::RulesError>(())
    /// ```
    RateLimitLayer reads Parts
}

impl RouteLimit {
    /// Takes each request's key and limits from `look_up`. A request for which it finds no
    /// [`Quota`](crate::http::Quota) gets this limit, by address.
    ///
    /// It runs before anything is counted, so put a limit by address outside a costly one.
    pub fn per_quota<F: Future<Output = QuotaResult> + Send + 'static>(
        self,
        look_up: impl FnOnce(Parts) -> F + Clone + Send + Sync + 'static,
    ) -> Result<RateLimitLayer, RulesError> {
        self.build_with_quotas(move |request, policies| {
            look_up.clone()(request.clone()).map(move |found| policies.supply(found)).boxed()
        })
    }
}
