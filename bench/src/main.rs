//! Times Dripgate beside its peers and prints Markdown tables. Run it through `scripts/bench`.
//!
//! A suite is a function that measures its cases with [`Options::alternate`], prints a
//! [`report::Table`], and holds each ratio to its target through the [`Scorecard`].

mod algorithms;
mod api;
mod envoy;
mod gateway;
mod last_known;
mod layer;
mod memory;
mod meter;
mod options;
mod redis;
mod replay;
mod report;
mod traffic;
mod web;
mod worker;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use crate::options::Options;
use crate::report::Scorecard;

/// Times Dripgate beside its peers, on servers that it starts itself.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Arguments {
    /// The suites to run [default: all]
    suites: Vec<Suite>,
    /// Exit with a failure if a target is missed
    #[arg(long, conflicts_with = "smoke")]
    check: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// The Redis store, against a script call per decision and against compare-and-swap
    Redis,
    /// The memory store, against governor
    Memory,
    /// The tower layer on axum, against tower_governor
    Layer,
    /// The gateway, against nginx with limit_req
    Gateway,
    /// The gateway on Redis, against nginx with Lua and against Traefik
    GatewayRedis,
    /// The gateway's CPU time for a model's stream, with cost_body and without
    Meter,
    /// The decision API, against a bare hyper server
    Api,
    /// Envoy's rate limit service, against a bare gRPC server and one that counts in Redis
    Envoy,
    /// The last-known state: its cost, and floods of refused calls
    Local,
    /// Every algorithm on both stores
    Algorithms,
    /// `dripgate replay` on each log format, against a million lines a second
    Replay,
}

fn main() -> ExitCode {
    if let Some(job) = worker::Job::of_this_process() {
        job.run();
        return ExitCode::SUCCESS;
    }

    let Arguments { suites, check, options } = Arguments::parse();
    let suites = if suites.is_empty() { Suite::value_variants() } else { &suites };
    let mut scorecard = Scorecard::default();
    for suite in suites {
        match suite {
            Suite::Redis => redis::run(&options, &mut scorecard),
            Suite::Memory => memory::run(&options, &mut scorecard),
            Suite::Layer => layer::run(&options, &mut scorecard),
            Suite::Gateway => gateway::in_memory::run(&options, &mut scorecard),
            Suite::GatewayRedis => gateway::on_redis::run(&options, &mut scorecard),
            Suite::Meter => meter::run(&options, &mut scorecard),
            Suite::Api => api::run(&options, &mut scorecard),
            Suite::Envoy => envoy::run(&options, &mut scorecard),
            Suite::Local => last_known::run(&options, &mut scorecard),
            Suite::Algorithms => algorithms::run(&options, &mut scorecard),
            Suite::Replay => replay::run(&options, &mut scorecard),
        }
    }

    if !options.selected_any() {
        eprintln!("error: no case matches --only");
        return ExitCode::FAILURE;
    }
    if options.smoke {
        println!("\nThis was a smoke run: its figures mean nothing.");
        return ExitCode::SUCCESS;
    }
    scorecard.print();
    if check && !scorecard.passed() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
