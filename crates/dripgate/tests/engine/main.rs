//! The promises of the library's verbs, on memory and on each Redis topology.
#![cfg(all(feature = "redis", feature = "calendar"))]

mod algorithms;
mod bans;
mod bounds;
mod changing_limits;
mod fixture;
mod floods;
mod format;
mod in_flight;
mod memory;
mod outages;
#[cfg(all(feature = "reqwest", feature = "tower-client"))]
mod outbound;
mod paused;
mod policies;
mod reservations;
#[cfg(feature = "http")]
mod settlement;
mod several_buckets;
mod streams;
#[cfg(feature = "http")]
mod survey;
mod waiting;
mod waiting_at_random;
