//! What the threads of a running server share.

mod cache;
mod config;
mod metrics;
mod most_refused;
mod per_thread;
mod recorder;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use cache::{ConfigCache, ThreadConfig};
pub(crate) use config::Config;
use dripgate::RateLimiter;
pub(crate) use most_refused::{MOST_REFUSED, RefusedKey};

pub(crate) use self::metrics::Metrics;
use crate::config::{OpenStore, ServeOptions};

pub(crate) struct Server {
    pub(crate) options: ServeOptions,
    pub(crate) config: tokio::sync::watch::Sender<Arc<Config>>,
    /// Why the last reload failed, if it did.
    pub(crate) reload_error: parking_lot::Mutex<Option<String>>,
    pub(crate) store: OpenStore,
    pub(crate) metrics: Metrics,
    pub(crate) stopping: AtomicBool,
}

impl Server {
    /// A clone, since a borrow would hold up a reload.
    pub(crate) fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    pub(crate) fn limiter(&self) -> &RateLimiter {
        &self.store.limiter
    }
}
