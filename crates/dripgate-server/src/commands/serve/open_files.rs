//! Divides the open-file limit, so that no flood can use it all up.

use crate::config::ServeOptions;

const DEFAULT_MAX_CONNECTIONS: usize = 10_000;
/// For Redis, reloads, name lookups, and connections on their way out.
const RESERVED_FILES: usize = 768;
const FILES_PER_THREAD: usize = 4;

/// The most connections on each address.
pub(super) struct MaxConnections {
    pub(super) control: usize,
    /// The gateway may also have this many to its upstreams.
    pub(super) gateway: usize,
    pub(super) envoy: usize,
}

impl MaxConnections {
    /// Raises the limit as far as it goes, and keeps the caps within it.
    pub(super) fn new(options: &ServeOptions) -> Self {
        let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
        let files = usize::try_from(files).unwrap_or(usize::MAX);
        let reserved = RESERVED_FILES + FILES_PER_THREAD * options.threads();
        let room = files.saturating_sub(reserved).max(files / 4);
        let wanted = options.max_connections.map(|it| it as usize);
        let max = wanted.unwrap_or(DEFAULT_MAX_CONNECTIONS);
        // The control address keeps at least a sixteenth.
        let gateway = options.gateway.listen.map(|_| max.min((room - room / 16) / 2));
        let left = room - 2 * gateway.unwrap_or(0);
        let envoy = options.envoy.envoy_listen.map_or(0, |_| max.min(left / 2));
        let control = max.min(left - envoy);
        let fitted = gateway.unwrap_or(control);
        if fitted < wanted.unwrap_or(DEFAULT_MAX_CONNECTIONS / 2) {
            tracing::warn!("the limit of {files} open files leaves room for {fitted} connections");
        }
        Self { control, gateway: gateway.unwrap_or(0), envoy }
    }
}
