//! The gate: it applies [rules](crate::rules) to HTTP requests, and knows no framework.
//!
//! The tower layer, the actix-web middleware and the server are all thin over it. Use it directly
//! for any other framework:
//!
//! ```
//! use dripgate::http::{Client, Gate, Request};
//! use dripgate::rules::Rules;
//! use dripgate::{Policy, RateLimiter};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = Policy::new("site", ["1/min".parse()?])?;
//! let gate = Gate::new(RateLimiter::in_memory(), Rules::per_address(policy));
//! let request = Request::new("GET", "/search?q=tea", Client::Peer("192.0.2.7".parse()?));
//!
//! assert!(gate.check(&request).await.response().is_none());
//! let refusal = gate.check(&request).await.response().expect("one a minute");
//! assert_eq!(refusal.status(), 429);
//! # Ok(())
//! # }
//! ```

mod active;
#[cfg(any(feature = "tower", feature = "actix"))]
pub(crate) mod adapter;
pub(crate) mod address;
mod audit;
mod body;
mod body_key;
mod buffering;
mod caching;
pub(crate) mod correction;
pub(crate) mod cors;
#[cfg(feature = "tower")]
pub(crate) mod direct;
pub(crate) mod explain;
pub(crate) mod fields;
pub(crate) mod gate;
mod grpc;
mod handlers;
pub(crate) mod identity;
mod index;
pub(crate) mod masking;
mod matching;
pub(crate) mod meter;
pub(crate) mod openai;
mod path;
mod planning;
mod preflight;
#[cfg(any(feature = "tower", feature = "actix"))]
pub(crate) mod quota;
mod rejection;
mod request;
#[cfg(any(feature = "tower", feature = "actix"))]
pub(crate) mod route_limits;
pub(crate) mod supplied;
mod true_cost;
mod untrusted;
pub(crate) mod verdict;

pub use self::body::{UpgradeGuard, VerdictBody};
pub use self::buffering::{BufferedBody, ContentLimits};
pub use self::explain::{Explanation, Finding};
pub use self::gate::Gate;
pub use self::grpc::Grpc;
pub use self::handlers::ClientAddress;
pub use self::identity::Identity;
pub use self::matching::Skip;
pub use self::meter::ByteCount;
pub use self::path::canonical_path;
#[cfg(any(feature = "tower", feature = "actix"))]
pub use self::quota::{Quota, QuotaResult};
pub use self::rejection::{Reason, Rejection};
pub use self::request::{Client, Content, Headers, Request};
pub use self::true_cost::TrueCost;
pub use self::verdict::Verdict;
pub use crate::charge::{Outcome, RuleOutcome};
pub use crate::rules::spelling::{host_name, is_same_header};
