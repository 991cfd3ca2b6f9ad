//! Keeps a lane connected, and a node's breaker open for as long as it does not answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep};

use super::connect::{Connection, as_outage, silent, within};
use super::job::{JobResult, Obstacle};
use super::lane::Driver;
use super::settings::{Address, Settings};
use super::trial;
use crate::error::{Error, Result};
use crate::runtime::Deadline;

/// The pause between attempts to reach a node that is down.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What all the lanes to one node share.
pub(super) struct Peer {
    pub(super) settings: Arc<Settings>,
    pub(super) address: Address,
    /// A key that the node serves, and that never exists.
    pub(super) probe_key: Mutex<String>,
    pub(super) breaker: Breaker,
    /// Whether it has had a call since a Cluster's watcher last looked.
    pub(super) was_called: AtomicBool,
    /// Asks for the next heartbeat to be a write.
    pub(super) needs_write: AtomicBool,
}

/// Spares calls the wait for a node that is known to be down.
#[derive(Default)]
pub(super) struct Breaker {
    /// While this holds an error, calls get it at once.
    failure: RwLock<Option<Error>>,
    /// Whether it does, for calls to read without the lock.
    is_open: AtomicBool,
    /// Why the node takes no writes. Calls still go to it, since they may not need any.
    pub(super) refusal: RwLock<Option<Error>>,
    /// Set once the main lane has connected, or has failed to.
    pub(super) first_attempt: SetOnce<()>,
    /// Asks for the layout to be looked up again, since another node may have taken over.
    pub(super) trouble: Arc<Notify>,
}

impl Breaker {
    pub(super) fn new(trouble: Arc<Notify>) -> Self {
        Self { trouble, ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<()> {
        let failure = self.is_open.load(Relaxed).then(|| self.failure.read().clone());
        let Some(failure) = failure.flatten() else { return Ok(()) };
        self.trouble.notify_one();
        Err(failure)
    }

    fn set(&self, failure: Option<Error>) {
        let mut held = self.failure.write();
        self.is_open.store(failure.is_some(), Relaxed);
        *held = failure;
    }

    fn open(&self, failure: Error) {
        self.set(Some(failure));
        self.trouble.notify_one();
    }

    pub(super) fn close(&self) {
        self.set(None);
    }

    /// Also fails if the node answers but takes no writes.
    pub(super) fn check_writes(&self) -> Result<()> {
        self.check()?;
        self.refusal.read().clone().map_or(Ok(()), Err)
    }
}

/// Why a connection was given up.
pub(super) enum Ending {
    /// The node may well answer on a new connection, and calls wait for that.
    Lost(Error),
    /// The node is down or silent.
    Down(Error),
    Retired,
}

impl Driver {
    pub(super) async fn run(mut self) {
        while !self.queue.is_closed() || !self.queue.is_empty() {
            let began = Instant::now();
            let ending = match self.connect().await.map_err(as_outage) {
                Ok(connection) => {
                    self.peer.breaker.close();
                    self.is_connected.store(true, Relaxed);
                    let _was_first = self.peer.breaker.first_attempt.set(());
                    self.serve(connection).await
                }
                Err(error) => Ending::Down(error),
            };
            self.is_connected.store(false, Relaxed);
            match ending {
                Ending::Retired => return,
                Ending::Lost(_) if began.elapsed() > RETRY_PAUSE => {
                    self.peer.breaker.trouble.notify_one();
                }
                Ending::Lost(error) | Ending::Down(error) => {
                    self.give_up(error, self.is_main);
                    let _was_first = self.peer.breaker.first_attempt.set(());
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// A node that has kept one call waiting out its deadline keeps no other waiting.
    pub(super) fn ending_for(&mut self, error: Error, sent: Instant) -> Ending {
        let error = as_outage(error);
        if sent.elapsed() < self.peer.settings.deadline {
            return Ending::Lost(error);
        }
        self.give_up(error.clone(), true);
        Ending::Down(error)
    }

    /// Hands back the jobs that have not been sent.
    fn give_up(&mut self, error: Error, is_node_down: bool) {
        self.is_connected.store(false, Relaxed);
        if is_node_down {
            self.peer.breaker.open(error.clone());
        }
        while let Ok(job) = self.queue.try_recv() {
            job.finish(JobResult::NotRun(Obstacle::Down(error.clone())));
        }
    }

    /// A new connection, on which the node has answered a script.
    async fn connect(&mut self) -> Result<Connection> {
        let Peer { settings, address, probe_key, breaker, .. } = &*self.peer.clone();
        let probe_key = probe_key.lock().clone();
        let mut attempt = std::pin::pin!(within(settings.connect_timeout(), address, async {
            let connection = Connection::to_node(settings, address).await?;
            let report = trial::read_only(&connection, settings, &probe_key).await?;
            if report.refusal.is_some() {
                *breaker.refusal.write() = report.refusal;
            }
            report.unfit.map_or(Ok(connection), Err)
        }));
        match Deadline::new(settings.deadline).wait_for(&mut attempt).await {
            Some(result) => result,
            None => {
                self.give_up(silent(address, settings.deadline), self.is_main);
                attempt.await
            }
        }
    }
}
