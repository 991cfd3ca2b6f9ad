//! A tower layer, for axum, tonic and hyper.
//!
//! It decides before the handler runs, and reads a body only for a `body.NAME` key. A handler finds
//! the [`Decision`](crate::Decision) in the request's extensions, if any rule was enforced.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use dripgate::tower::RateLimitLayer;
//! use dripgate::{Policy, RateLimiter};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = Policy::new("site", ["100/min".parse()?])?;
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::per_address(RateLimiter::in_memory(), policy));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(())
//! # }
//! ```
//!
//! The peer's address comes from axum's `ConnectInfo` under the `axum` feature, from tonic's
//! `TcpConnectInfo` under `tonic`, or else from a `SocketAddr` in the request's extensions.

mod future;
#[cfg(feature = "axum")]
mod handlers;
mod layer;
mod limits;
mod metering;
mod service;
mod unplanned;

pub use self::future::{ResponseBody, ResponseFuture};
pub use self::layer::RateLimitLayer;
pub use self::limits::{Limits, RouteLimit};
pub use self::service::RateLimit;
