//! Middleware for actix-web.
//!
//! It decides before the handler runs, and reads a body only for a `body.NAME` key. A handler takes
//! the [`Decision`](crate::Decision) as `Option<ReqData<Decision>>`.
//!
//! ```no_run
//! use actix_web::{App, HttpServer, web};
//! use dripgate::actix::RateLimit;
//! use dripgate::{Policy, RateLimiter};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = Policy::new("site", ["100/min".parse()?])?;
//! let limit = RateLimit::per_address(RateLimiter::in_memory(), policy);
//!
//! HttpServer::new(move || App::new().wrap(limit.clone()).route("/", web::get().to(async || "hi")))
//!     .bind("127.0.0.1:3000")?
//!     .run()
//!     .await?;
//! # Ok(())
//! # }
//! ```

mod body;
mod convert;
mod handlers;
mod limits;
mod middleware;
mod service;

pub use self::handlers::WithLimits;
pub use self::limits::{Limits, RouteLimit};
pub use self::middleware::RateLimit;
pub use self::service::RateLimitService;
