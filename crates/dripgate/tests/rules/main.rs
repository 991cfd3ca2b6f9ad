//! Reading and checking rules.

mod errors;
mod reading;
#[cfg(feature = "serde")]
mod serde;
mod sizes;
