//! The `dripgate` command.

mod config;
mod control;
mod gateway;
mod identity;
mod logging;
mod net;
mod reply;
mod serve;
mod store;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Exact rate limiting for services in any language, in memory or shared through Redis
#[derive(Parser)]
#[command(name = "dripgate", version)]
enum Command {
    /// Serve the decision API and forward auth, and with --listen a gateway
    Serve(Box<serve::Options>),
    /// Make an API key, and its entry for the key file
    ApiKey(identity::NewKey),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(options) => serve::run(*options),
        Command::ApiKey(new_key) => new_key.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
