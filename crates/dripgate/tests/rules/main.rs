//! Reading and checking rules.

mod errors;
mod reading;
mod sizes;
