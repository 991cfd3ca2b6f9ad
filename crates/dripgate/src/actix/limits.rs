//! Limits beside the routes of an actix-web app.

use std::sync::Arc;

use actix_web::HttpRequest;
use actix_web::dev::ServiceRequest;
use futures_util::FutureExt;

use super::RateLimit;
use super::middleware::Lookup;
use crate::http::adapter::Supplier;
use crate::http::quota::QuotaPolicies;
use crate::http::route_limits::route_limits;
use crate::http::{Identity, QuotaResult};
use crate::rules::{KeyPart, RuleBuilder, Rules, RulesError};

route_limits! {
    /// Makes the middleware for a limit that stands beside its route. It holds what all of them
    /// share. Make it once, outside the closure of `HttpServer::new`, and clone it there.
    ///
    /// ```
    /// use actix_web::{App, web};
    /// use dripgate::RateLimiter;
    /// use dripgate::actix::Limits;
    ///
    /// let limits = Limits::new(RateLimiter::in_memory()).behind(["10.0.0.0/8"])?;
    /// let login = web::post().to(async || "hi").wrap(limits.limit("login", "5/min").per_address()?);
    /// let app = App::new().route("/login", login);
    /// # Ok::<(), dripgate::rules::RulesError>(())
    /// ```
    RateLimit reads ServiceRequest
}

impl RouteLimit {
    /// Takes each request's key and limits from `look_up`. A request for which it finds no
    /// [`Quota`](crate::http::Quota) gets this limit, by address.
    ///
    /// It runs before anything is counted, so put a limit by address outside a costly one. It must
    /// not keep the request, which actix-web's router needs to itself.
    pub fn per_quota<F: Future<Output = QuotaResult> + 'static>(
        self,
        look_up: impl FnOnce(HttpRequest) -> F + Clone + Send + Sync + 'static,
    ) -> Result<RateLimit, RulesError> {
        self.build_with_quotas(move |request, policies| {
            let found = look_up.clone()(request.request().clone());
            found.map(move |found| policies.supply(found)).boxed_local()
        })
    }
}
