//! Reading and checking rules.

mod errors;
mod reading;
