//! Reloads on SIGHUP, and when a file that the configuration was read from changes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dripgate::RateLimiter;
use tokio::runtime::Handle;
use tokio::signal::unix::Signal;

use super::rule_changes::log_reload;
use super::writers::Writers;
use crate::config::ServeOptions;
use crate::files::Files;
use crate::state::{Config, Server};

const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// Loads the configuration, and only ever from finished files.
pub(super) struct Loader {
    /// What the last load read. After a failure, it ends with the file at fault.
    files: Files,
    writers: Writers,
}

impl Loader {
    pub(super) fn new() -> Self {
        Self { files: Files::default(), writers: Writers::new() }
    }

    pub(super) async fn load(
        &mut self,
        options: &ServeOptions,
        limiter: &RateLimiter,
        previous: Option<&Config>,
    ) -> Result<Config> {
        loop {
            self.files = Files::default();
            let loaded = Config::load(options, limiter, previous, &mut self.files).await;
            if let Some(file) = self.writers.find(&self.files) {
                drop(loaded);
                tracing::warn!(?file, "waiting to load a file that is still open for writing");
                while self.writers.find(&self.files).is_some() {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
            // A writer may have finished between the reading and the check.
            } else if self.files.reread() == self.files {
                return loaded;
            } else {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Uses a thread of its own, so that a slow disk or a large file delays no connection.
    pub(super) fn keep_reloading(self, server: Arc<Server>, hangups: Signal) -> Result<()> {
        let runtime = Handle::current();
        let thread = std::thread::Builder::new().name("reload".to_owned());
        thread.spawn(move || runtime.block_on(self.watch(&server, hangups)))?;
        Ok(())
    }

    async fn watch(mut self, server: &Server, mut hangups: Signal) {
        let mut last_seen = self.files.clone();
        loop {
            let told = tokio::time::timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
            self.writers.watch(&self.files);
            let now = self.files.reread();
            // A script may write a file in several steps, so a change counts once two polls agree.
            if told || now != self.files && now == last_seen {
                self.reload(server).await;
            }
            last_seen = now;
        }
    }

    async fn reload(&mut self, server: &Server) {
        let previous = server.config();
        let loaded = self.load(&server.options, server.limiter(), Some(&previous)).await;
        let outcome = if loaded.is_ok() { "ok" } else { "failed" };
        metrics::counter!("dripgate_reloads_total", "outcome" => outcome).increment(1);
        metrics::gauge!("dripgate_rules_stale").set(u8::from(loaded.is_err()));
        *server.reload_error.lock() = loaded.as_ref().err().map(|error| format!("{error:#}"));
        match loaded.map(Arc::new) {
            Ok(config) => {
                server.config.send_replace(Arc::clone(&config));
                log_reload(&previous.rules, &config.rules);
            }
            Err(error) => tracing::error!("not reloaded, so the old rules stay: {error:#}"),
        }
    }
}
