//! The subcommands.

mod api_key;
mod buckets;
mod check;
mod docs;
mod explain;
mod output;
mod replay;
pub(crate) mod serve;

use std::path::Path;

use anyhow::Result;
pub(crate) use api_key::NewKey;
pub(crate) use buckets::{Add, Inspect, Reset};
pub(crate) use check::Check;
pub(crate) use docs::Docs;
use dripgate::rules::Rules;
pub(crate) use explain::Explain;
pub(crate) use output::print;
pub(crate) use replay::Replay;

use crate::config::Document;
use crate::files::Files;

/// How a command that did its work ends.
pub(crate) enum Exit {
    Success,
    /// It found what a flag told it to fail on.
    CheckFailed,
}

fn read_rules(path: &Path) -> Result<Rules> {
    Ok(Document::read(path, &mut Files::default())?.rules)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// `NAME=VALUE`, or the like with another divider.
fn parse_pair(text: &str, divider: char) -> Result<(String, String), String> {
    let (name, value) = text.split_once(divider).ok_or(format!("expected NAME{divider}VALUE"))?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
