//! Keeps a lane connected, and its breaker open for as long as it is not.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep};

use super::connect::{Connection, as_outage, command, silent, within};
use super::job::{JobResult, Obstacle};
use super::lane::Driver;
use super::plan::SCRIPT;
use crate::error::{Error, Result};
use crate::runtime::Deadline;

/// The pause between attempts to reach a node that is down.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Spares calls the wait for a node that is known to be down.
pub(super) struct Breaker {
    /// While this holds an error, calls get it at once.
    failure: RwLock<Option<Error>>,
    /// Why the node takes no writes. Calls still go to it, since they may not need any.
    pub(super) refusal: RwLock<Option<Error>>,
    first_attempt: SetOnce<()>,
    /// Asks for the layout to be looked up again, since another node may have taken over.
    pub(super) trouble: Arc<Notify>,
}

impl Breaker {
    pub(super) fn new(trouble: Arc<Notify>) -> Self {
        let (failure, refusal) = Default::default();
        Self { failure, refusal, first_attempt: SetOnce::new(), trouble }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Some(failure) = self.failure.read().clone() else { return Ok(()) };
        self.trouble.notify_one();
        Err(failure)
    }

    /// Also fails if the node answers but takes no writes.
    pub(super) fn check_writes(&self) -> Result<()> {
        self.check()?;
        self.refusal.read().clone().map_or(Ok(()), Err)
    }

    /// Waits until the lane has connected, or has failed to.
    pub(super) async fn first_attempt(&self) {
        self.first_attempt.wait().await;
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
            let connection = self.connect().await.map_err(as_outage);
            *self.breaker.failure.write() = connection.as_ref().err().cloned();
            let _was_first = self.breaker.first_attempt.set(());
            let ending = match connection {
                Ok(connection) => self.serve(connection).await,
                Err(error) => Ending::Down(error),
            };
            match ending {
                Ending::Retired => return,
                Ending::Lost(_) if began.elapsed() > RETRY_PAUSE => {
                    self.breaker.trouble.notify_one();
                }
                Ending::Lost(error) | Ending::Down(error) => {
                    self.trip(error);
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// A node that has kept one call waiting out its deadline keeps no other waiting.
    pub(super) fn ending_for(&mut self, error: Error, sent: Instant) -> Ending {
        if sent.elapsed() < self.settings.deadline {
            return Ending::Lost(error);
        }
        self.trip(error.clone());
        Ending::Down(error)
    }

    /// Opens the breaker, and hands back the jobs that have not been sent.
    fn trip(&mut self, error: Error) {
        *self.breaker.failure.write() = Some(error.clone());
        self.breaker.trouble.notify_one();
        while let Ok(job) = self.queue.try_recv() {
            job.finish(JobResult::NotRun(Obstacle::Down(error.clone())));
        }
    }

    /// A new connection, on which the node has answered a script.
    async fn connect(&mut self) -> Result<Connection> {
        let (settings, address) = (self.settings.clone(), self.address.clone());
        let mut attempt = std::pin::pin!(within(settings.connect_timeout(), &address, async {
            let mut connection = Connection::open(settings.node(&address)).await?;
            // Either may be forbidden, and calls then load the script themselves.
            let greetings = [&["SCRIPT", "LOAD", SCRIPT], &["EVAL", "return 1", "0"]];
            let _replies = connection.ask(greetings.map(|words| command(words))).await?;
            Ok(connection)
        }));
        match Deadline::new(settings.deadline).wait_for(&mut attempt).await {
            Some(result) => result,
            None => {
                self.trip(silent(&address, settings.deadline));
                attempt.await
            }
        }
    }
}
