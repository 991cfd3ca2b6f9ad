//! Where a command finds the buckets: behind a running server, or in Redis.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use dripgate::rules::Rules;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::output::{plain, warn};
use super::remote::Remote;
use crate::config::{Document, OpenStore, StoreOptions};
use crate::exceptions::Context;
use crate::files::Files;
use crate::identity::Identities;
use crate::net::parse_address;
use crate::problem::Problem;

#[derive(clap::Args)]
pub(super) struct DestinationOptions {
    /// Ask no server, and go to Redis under these rules
    #[arg(long, value_name = "FILE", conflicts_with_all = ["control", "token_file"])]
    rules: Option<PathBuf>,

    #[command(flatten)]
    addresses: Addresses,
}

/// For a command that has its rules file as an argument of its own.
#[derive(clap::Args)]
pub(super) struct Addresses {
    /// Ask the server with this control address [default: DRIPGATE_CONTROL, or 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    control: Option<SocketAddr>,

    /// A file with that server's token; or set DRIPGATE_ADMIN_TOKEN or DRIPGATE_TOKEN to the token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    #[command(flatten)]
    store: StoreOptions,
}

pub(super) enum Destination {
    Server(Remote),
    Redis { rules: Rules, identities: Box<Identities>, store: OpenStore },
}

impl Destination {
    /// Posts `body` to the server at `path`, or does on Redis what the server would.
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        on_redis: impl AsyncFnOnce(Context<'_>) -> Result<T, Problem>,
    ) -> Result<T> {
        match self {
            Self::Server(server) => server.ask(path, body).await,
            Self::Redis { rules, identities, store } => {
                // Boxed, or its state nests too deep for the compiler.
                Box::pin(on_redis(Context { rules, identities, store })).await.map_err(plain)
            }
        }
    }
}

/// Whether the command line names Redis. REDIS_URL alone may be meant for a server.
pub(super) fn names_redis(arguments: &ArgMatches) -> bool {
    let is_typed = |id| arguments.value_source(id) == Some(ValueSource::CommandLine);
    is_typed("redis") || is_typed("redis_file")
}

impl DestinationOptions {
    pub(super) async fn open(&self, arguments: &ArgMatches) -> Result<Destination> {
        self.addresses.open(self.rules.as_deref(), arguments).await
    }
}

impl Addresses {
    /// Whether the command line names a server or Redis.
    pub(super) fn are_given(&self, arguments: &ArgMatches) -> bool {
        self.control.is_some() || self.token_file.is_some() || names_redis(arguments)
    }

    /// With `rules` it goes to Redis, and otherwise to a server.
    pub(super) async fn open(
        &self,
        rules: Option<&Path>,
        arguments: &ArgMatches,
    ) -> Result<Destination> {
        let Some(rules) = rules else {
            ensure!(
                !names_redis(arguments),
                "Redis holds usage but not limits: give --rules FILE too, \
                 or leave Redis out to ask a running server"
            );
            return Remote::new(self.control, self.token_file.as_deref()).map(Destination::Server);
        };
        ensure!(
            self.store.url()?.is_some(),
            "--rules needs --redis or REDIS_URL; for buckets in a server's memory, leave --rules out"
        );
        let document = Document::read(rules, &mut Files::default())?;
        let identities = Identities::of_api_keys(&document, &mut Files::default());
        let identities = Box::new(identities.unwrap_or_else(|error| {
            warn(format!("going on without the API keys' owners and tiers: {error:#}"));
            Identities::default()
        }));
        Ok(Destination::Redis {
            rules: document.rules,
            identities,
            store: self.store.open().await?,
        })
    }
}
