//! `dripgate serve`: start, run and drain.
//!
//! The main thread accepts connections and takes signals. Each worker thread serves its
//! connections from start to end, with upstream pools of its own.

mod announce;
mod reload;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use dripgate::RateLimiter;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use workers::{ListenerKind, Workers};

use crate::config::ServeOptions;
use crate::files::Files;
use crate::net::Listener;
use crate::state::{Config, Metrics, Server};

const DEFAULT_MAX_CONNECTIONS: u32 = 10_000;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn run(options: ServeOptions) -> Result<()> {
    crate::logging::install(options.logs.log_format, options.logs.log_level);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(options));
    // The process is about to end, while other threads may still be using this runtime's timers.
    std::mem::forget(runtime);
    outcome
}

async fn serve(options: ServeOptions) -> Result<()> {
    let hangups = signal(SignalKind::hangup())?;
    let max_connections = max_connections(&options);
    let metrics = Metrics::install()?;
    let store = options.store.open().await?;
    let mut files = Files::default();
    let config = Config::load(&options, &store.limiter, None, &mut files).await?;

    let control = bind("control", "--control", options.control.address, max_connections)?;
    let listen = options.gateway.listen;
    let gateway = listen.map(|it| bind("gateway", "--listen", it, max_connections)).transpose()?;
    let mut stop = StopSignals::new()?;
    let config = ArcSwap::from_pointee(config);
    let (reloaded, stopping) = Default::default();
    let server = Arc::new(Server { options, config, reloaded, store, metrics, stopping });
    let draining = CancellationToken::new();
    let workers = Workers::start(&server, &draining)?;
    reload::start(Arc::clone(&server), files, hangups)?;
    tokio::spawn(probe(server.limiter().clone()));
    let gateway_address = gateway.as_ref().map(Listener::address).transpose()?;
    announce::announce(&server, control.address()?, gateway_address);

    let gateway = async {
        let Some(gateway) = gateway else { return };
        gateway.run(&draining, workers.dispatcher(ListenerKind::Gateway)).await;
    };
    tokio::select! {
        _ = async { tokio::join!(control.run(&draining, workers.dispatcher(ListenerKind::Control)), gateway) } => {
            tracing::info!("drained");
        }
        () = drain_when_told(&server, &mut stop, &draining) => {
            tracing::warn!("stopping with connections still open");
        }
    }
    Ok(())
}

/// Lets a server with no traffic notice an outage, and its end.
async fn probe(limiter: RateLimiter) {
    loop {
        // The limiter logs and counts an outage itself.
        let _ = limiter.check().await;
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}

fn bind(name: &'static str, flag: &str, address: SocketAddr, max: u32) -> Result<Listener> {
    Listener::bind(name, address, max).map_err(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => anyhow::anyhow!(
            "cannot listen on {address}: address already in use; choose another with {flag}"
        ),
        _ => anyhow::anyhow!("cannot listen on {address} ({flag}): {error}"),
    })
}

/// Raises the open-file limit as far as it goes, and keeps the default cap within it.
fn max_connections(options: &ServeOptions) -> u32 {
    const OTHER_FILES: u64 = 512;
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    // A gateway's connection needs a second one, to its upstream.
    let files_each = if options.gateway.listen.is_some() { 2 } else { 1 };
    let room = files.saturating_sub(OTHER_FILES).max(files / 2) / files_each;
    let room = u32::try_from(room).unwrap_or(u32::MAX);
    let max = options.max_connections.unwrap_or(DEFAULT_MAX_CONNECTIONS.min(room));
    if max > room || room < DEFAULT_MAX_CONNECTIONS / 2 {
        tracing::warn!("the limit of {files} open files leaves room for {room} connections");
    }
    max
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Returns when the drain has had its time, or at a second signal.
async fn drain_when_told(server: &Server, stop: &mut StopSignals, draining: &CancellationToken) {
    stop.next().await;
    server.stopping.store(true, Ordering::Relaxed);
    tracing::info!("draining; a second signal stops at once");
    let drain = async {
        tokio::time::sleep(server.options.drain_delay.unwrap_or_default()).await;
        draining.cancel();
        tokio::time::sleep(server.options.drain_timeout).await;
    };
    tokio::select! {
        () = drain => {}
        () = stop.next() => {}
    }
}
