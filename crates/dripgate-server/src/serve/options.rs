//! The flags of `dripgate serve`.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use dripgate::{Algorithm, Limit};

use crate::control::ControlOptions;
use crate::gateway::GatewayOptions;
use crate::logging::LogOptions;
use crate::net::Timeouts;
use crate::store::StoreOptions;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  dripgate serve --limit 100/min --algorithm sliding-log
  dripgate serve limits.toml --redis redis://cache:6379
  dripgate serve limits.toml --listen 0.0.0.0:8080 --upstream http://127.0.0.1:3000")]
#[command(group = clap::ArgGroup::new("limits").args(["rules", "limit"]).required(true))]
pub(crate) struct Options {
    /// The rules file; it is reloaded when it changes, and on SIGHUP
    #[arg(env = "DRIPGATE_RULES")]
    pub(crate) rules: Option<PathBuf>,

    /// In place of a file: one rule named "default", on every path, keyed by address
    #[arg(long, env = "DRIPGATE_LIMIT", value_name = "RATE")]
    limit: Option<Limit>,

    /// How --limit counts: a token bucket allows the count at once and refills at the rate, while a
    /// sliding log never allows more than the count in any period [default: token-bucket]
    #[arg(long, env = "DRIPGATE_ALGORITHM", value_name = "NAME", conflicts_with = "rules")]
    #[arg(value_parser = algorithm_parser())]
    algorithm: Option<Algorithm>,

    /// Threads that serve requests [default: one for each core]
    #[arg(long, env = "DRIPGATE_THREADS", value_name = "N")]
    pub(super) threads: Option<NonZeroU16>,

    /// The most open connections on each address [default: 10000, if the open-file limit allows]
    #[arg(long, env = "DRIPGATE_MAX_CONNECTIONS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub(super) max_connections: Option<u32>,

    #[command(flatten)]
    pub(super) store: StoreOptions,

    #[command(flatten)]
    pub(crate) gateway: GatewayOptions,

    #[command(flatten)]
    pub(crate) control: ControlOptions,

    #[command(flatten)]
    pub(crate) timeouts: Timeouts,

    /// After SIGTERM, how long to go on taking connections while /readyz fails [default: none]
    #[arg(long, env = "DRIPGATE_DRAIN_DELAY", value_name = "TIME", value_parser = parse_wait)]
    pub(super) drain_delay: Option<Duration>,

    /// After that, how long open requests get to finish
    #[arg(long, env = "DRIPGATE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "25s")]
    #[arg(value_parser = parse_wait)]
    pub(super) drain_timeout: Duration,

    #[command(flatten)]
    pub(super) logs: LogOptions,
}

impl Options {
    /// `--limit`, under `--algorithm`.
    pub(crate) fn limit(&self) -> Option<Limit> {
        let limit = self.limit.as_ref()?;
        Some(Limit::new(limit.name(), self.algorithm.unwrap_or_default(), limit.settings()?.rate))
    }
}

fn algorithm_parser() -> impl TypedValueParser<Value = Algorithm> {
    use Algorithm::{FixedWindow, LeakyBucket, SlidingCounter, SlidingLog, TokenBucket};
    let all = [TokenBucket, FixedWindow, SlidingLog, SlidingCounter, LeakyBucket];
    PossibleValuesParser::new(all.map(Algorithm::name))
        .try_map(move |name| all.into_iter().find(|it| it.name() == name).ok_or("unknown"))
}

/// Unlike a period, a wait may be zero.
fn parse_wait(text: &str) -> dripgate::Result<Duration> {
    match text {
        "0" | "0s" | "0ms" => Ok(Duration::ZERO),
        _ => dripgate::parse_period(text),
    }
}
