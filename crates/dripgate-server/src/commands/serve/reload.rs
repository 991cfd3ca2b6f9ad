//! Reloads on SIGHUP, and when a file that the configuration was read from changes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::signal::unix::Signal;

use crate::files::Files;
use crate::state::{Config, Server};

const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// Uses a thread of its own, so that a slow disk or a large file delays no connection.
pub(super) fn start(server: Arc<Server>, files: Files, hangups: Signal) -> Result<()> {
    let runtime = Handle::current();
    let thread = std::thread::Builder::new().name("reload".to_owned());
    thread.spawn(move || runtime.block_on(watch(&server, files, hangups)))?;
    Ok(())
}

async fn watch(server: &Server, mut loaded: Files, mut hangups: Signal) {
    let mut last_seen = loaded.clone();
    loop {
        let told = tokio::time::timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
        let now = loaded.reread();
        // A half-written file can be valid, so a change counts once two polls agree.
        if told || now != loaded && now == last_seen {
            loaded = reload(server).await;
        }
        last_seen = now;
    }
}

/// Returns the files to watch next, which after a failure end with the one at fault.
async fn reload(server: &Server) -> Files {
    let mut files = Files::default();
    let previous = server.config.load_full();
    let loaded = Config::load(&server.options, server.limiter(), Some(&previous), &mut files).await;
    let outcome = if loaded.is_ok() { "ok" } else { "failed" };
    metrics::counter!("dripgate_reloads_total", "outcome" => outcome).increment(1);
    match loaded {
        Ok(config) => {
            let rules = config.rules.iter().count();
            server.config.store(Arc::new(config));
            server.reloaded.send_replace(());
            tracing::info!(rules, "reloaded");
        }
        Err(error) => tracing::error!("not reloaded, so the old rules stay: {error:#}"),
    }
    files
}
