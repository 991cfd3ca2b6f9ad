//! The commands for choosing, checking and mending limits, the status page and the alerts.

#[path = "../support/mod.rs"]
mod support;

mod alerts;
mod buckets;
mod command;
mod describing;
mod replay;
mod suggest;
