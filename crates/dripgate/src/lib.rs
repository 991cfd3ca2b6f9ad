//! Exact rate limiting, in memory or shared through Redis.
//!
//! ```
//! use dripgate::{Policy, RateLimiter};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> dripgate::Result<()> {
//! let limiter = RateLimiter::in_memory(); // or RateLimiter::connect("redis://cache:6379").await?
//! let api = Policy::new("api", ["10/s".parse()?, "10,000/day".parse()?])?;
//!
//! let decision = limiter.bucket(&api, "alice").try_consume(1).await?;
//! assert!(decision.allowed());
//! assert_eq!(decision.remaining(), 9);
//! # Ok(())
//! # }
//! ```
//!
//! A [`Limit`] is one allowance, and a [`Policy`] is a set of them. A [`Key`] says who is limited.
//! A [`Bucket`] joins a policy and a key and has the verbs, and a [`Decision`] is their answer.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` (default) | The Redis store, on standalone, Sentinel and Cluster |
//! | `redis-tls` | `rediss://` URLs |
//! | `calendar` | Windows of calendar days, weeks and months |
//! | `rules` | Rules files, which say what gets which policy under which key |
//! | `serde` | `Serialize` and `Deserialize` for limits and policies, spelt as in a rules file |
//! | `http` | The gate, which applies rules and live exceptions to requests and knows no framework |
//! | `metering` | A rule's `cost_body`, which reads the cost from a response's body |
//! | `tower`, `axum`, `tonic` | A tower layer, and the peer's address from axum or tonic |
//! | `actix` | Middleware for actix-web |
//! | `conformance` | A test suite for custom stores |
//! | `reqwest`, `tower-client` | Pacing of outbound HTTP calls |

#[cfg(feature = "actix")]
pub mod actix;
mod algorithm;
#[cfg(feature = "calendar")]
mod calendar;
#[cfg(feature = "http")]
mod charge;
mod clock;
mod decision;
mod engine;
mod error;
#[cfg(feature = "http")]
pub mod exceptions;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "http")]
#[doc(hidden)]
pub mod internal;
mod interned;
mod key;
mod limit;
mod limiter;
#[cfg(any(feature = "reqwest", feature = "tower-client"))]
pub mod outbound;
mod policy;
mod rate;
#[cfg(feature = "rules")]
pub mod rules;
mod runtime;
pub mod store;
mod time;
#[cfg(feature = "tower")]
pub mod tower;

#[cfg(feature = "calendar")]
pub use calendar::Calendar;
pub use clock::ManualClock;
pub use decision::{Decision, LimitStatus};
pub use engine::Refusal;
pub use error::{Error, Result};
pub use key::Key;
pub use limit::{Algorithm, Limit, LimitSettings};
pub use limiter::{
    Blocking, Bucket, Buckets, Health, Permit, RateLimiter, Reservation, Throttled, ThrottledBytes,
    TicketedBucket,
};
pub use policy::{OnOutage, Policy, PolicyBuilder};
pub use rate::{Rate, parse_period};
pub use time::{DAY, HOUR, MINUTE, SECOND};

/// The guides' examples, compiled and run with the other documentation tests.
#[cfg(doctest)]
mod guides;
