//! `dripgate serve`: start, run and drain.
//!
//! The main thread accepts connections and takes signals. Each worker thread serves its
//! connections from start to end, with upstream pools of its own.

mod announce;
mod open_files;
mod reload;
mod rule_changes;
mod workers;
#[cfg_attr(not(target_os = "linux"), path = "writers_unknown.rs")]
mod writers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use dripgate::RateLimiter;
use dripgate::internal::{finish_detached_calls, release_all_slots};
use open_files::MaxConnections;
use reload::Loader;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use workers::{ListenerKind, Workers};

use crate::config::ServeOptions;
use crate::net::{Amounts, Listener};
use crate::state::{Metrics, Server};
use crate::upstream::Quota;
use crate::{access_log, line_writer};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn run(options: ServeOptions) -> Result<()> {
    crate::logging::install(options.logs.log_format, options.logs.log_level)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(options));
    // The process is about to end, while other threads may still be using this runtime's timers.
    std::mem::forget(runtime);
    line_writer::flush();
    outcome
}

async fn serve(options: ServeOptions) -> Result<()> {
    let hangups = signal(SignalKind::hangup())?;
    let max_connections = MaxConnections::new(&options);
    options.logs.access_log.as_deref().map(access_log::open).transpose()?;
    let metrics = Metrics::install()?;
    let store = options.store.open().await?;
    let mut loader = Loader::new();
    let config = loader.load(&options, &store.limiter, None).await?;

    let budget = |slots| Amounts { slots, bytes: (options.max_buffer_mib as usize) << 20 };
    let control =
        bind("control", "--control", options.control.address, budget(max_connections.control))?;
    let listen = options.gateway.listen;
    let gateway = listen
        .map(|it| bind("gateway", "--listen", it, budget(max_connections.gateway)))
        .transpose()?;
    let envoy = (options.envoy.envoy_listen)
        .map(|it| bind("envoy", "--envoy-listen", it, budget(max_connections.envoy)))
        .transpose()?;
    let mut stop = StopSignals::new()?;
    let config = tokio::sync::watch::Sender::new(Arc::new(config));
    let (reload_error, stopping) = Default::default();
    let server = Arc::new(Server { options, config, reload_error, store, metrics, stopping });
    let draining = CancellationToken::new();
    let workers = Workers::start(&server, &Quota::new(max_connections.gateway), &draining)?;
    loader.keep_reloading(Arc::clone(&server), hangups)?;
    tokio::spawn(probe(server.limiter().clone()));
    let gateway_address = gateway.as_ref().map(Listener::address).transpose()?;
    let envoy_address = envoy.as_ref().map(Listener::address).transpose()?;
    announce::announce(&server, control.address()?, gateway_address, envoy_address)?;

    let run = async |listener: Option<Listener>, kind| {
        let Some(listener) = listener else { return };
        listener.run(&draining, workers.dispatcher(kind)).await;
    };
    let control = run(Some(control), ListenerKind::Control);
    let (gateway, envoy) = (run(gateway, ListenerKind::Gateway), run(envoy, ListenerKind::Envoy));
    tokio::select! {
        _ = async { tokio::join!(control, gateway, envoy) } => {
            tracing::info!("drained");
        }
        () = drain_when_told(&server, &mut stop, &draining) => {
            tracing::warn!("stopping with connections still open");
        }
    }
    // The clients that are cut off owe what they have used, and will try another instance at once.
    let last_calls = async {
        workers.stop().await;
        let limiter = server.limiter();
        tokio::join!(
            finish_detached_calls(limiter),
            release_all_slots(limiter),
            save_exceptions(limiter)
        )
    };
    let _ = tokio::time::timeout(RELEASE_TIMEOUT, last_calls).await;
    Ok(())
}

/// Nothing announces a flush or an eviction, so this server's copy may be the last.
async fn save_exceptions(limiter: &RateLimiter) {
    let exceptions = limiter.exceptions();
    if !exceptions.list().is_empty() {
        let _ = exceptions.refresh().await;
    }
}

/// Lets a server with no traffic notice an outage, and its end.
async fn probe(limiter: RateLimiter) {
    loop {
        // The limiter logs and counts an outage itself.
        let _ = limiter.check_passively().await;
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}

fn bind(name: &'static str, flag: &str, address: SocketAddr, max: Amounts) -> Result<Listener> {
    Listener::bind(name, address, max).map_err(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => anyhow::anyhow!(
            "cannot listen on {address}: address already in use; choose another with {flag}"
        ),
        _ => anyhow::anyhow!("cannot listen on {address} ({flag}): {error}"),
    })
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
