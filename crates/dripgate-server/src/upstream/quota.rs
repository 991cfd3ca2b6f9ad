//! The cap on connections to upstreams, over all threads and pools.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Failure;
use crate::net::CONNECT_TIMEOUT;

/// As large as the gateway's budget for requests, so a request waits here only while idle
/// connections, or those of a client that had to give way, are closing.
#[derive(Clone)]
pub(crate) struct Quota {
    permits: Arc<Semaphore>,
    max: usize,
}

impl Quota {
    pub(crate) fn new(max: usize) -> Self {
        // A new connection and a new stream can take the last slot at the same moment.
        Self { permits: Arc::new(Semaphore::new(max + 1)), max }
    }

    pub(super) async fn acquire(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let permit =
            tokio::time::timeout(CONNECT_TIMEOUT, Arc::clone(&self.permits).acquire_owned());
        permit.await.ok().and_then(Result::ok).ok_or(Failure::TooManyConnections)
    }

    /// Whether an idle connection could stand in the way of another pool's request.
    pub(super) fn is_scarce(&self) -> bool {
        self.permits.available_permits() <= self.max / 16
    }
}
