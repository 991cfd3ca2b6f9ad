//! The queue and the connection for one node.
//!
//! While batches are in flight the next one gathers. There is no timer, so a lone call leaves at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::batch;
use super::connect::{Connection, command, unavailable, within};
use super::job::{Job, Obstacle, Verdict};
use super::plan::SCRIPT;
use super::settings::{Address, Settings};
use crate::error::{Error, Result};

const MAX_QUEUE: usize = 65_536;
const MAX_BATCH: usize = 1024;
const MAX_IN_FLIGHT: usize = 2;
/// The pause between attempts to reach a node that is down.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// An idle connection is tried this often, so that no call has to find out that it is dead.
const HEARTBEAT: Duration = Duration::from_millis(500);

/// The lane ends when this is dropped.
pub(super) struct Lane {
    queue: mpsc::Sender<Job>,
    breaker: Breaker,
    address: Address,
}

/// While it holds an error, calls get that at once.
type Breaker = Arc<RwLock<Option<Error>>>;

impl Lane {
    /// `trouble` is notified whenever the node fails.
    pub(super) fn start(
        runtime: &Handle,
        settings: Arc<Settings>,
        address: Address,
        trouble: Arc<Notify>,
    ) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUE);
        let lane = Self { queue: sender, breaker: Breaker::default(), address: address.clone() };
        runtime.spawn(
            Driver { settings, address, queue, breaker: lane.breaker.clone(), trouble }.run(),
        );
        lane
    }

    /// Whether the lane's runtime has shut down.
    pub(super) fn has_ended(&self) -> bool {
        self.queue.is_closed()
    }

    pub(super) fn submit(&self, job: Job) -> Result<()> {
        if let Some(error) = &*self.breaker.read() {
            return Err(error.clone());
        }
        self.queue.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => unavailable(&self.address, format!("{MAX_QUEUE} calls wait")),
            TrySendError::Closed(_) => unavailable(&self.address, "the runtime is shutting down"),
        })
    }
}

struct Driver {
    settings: Arc<Settings>,
    address: Address,
    queue: mpsc::Receiver<Job>,
    breaker: Breaker,
    trouble: Arc<Notify>,
}

/// Why a connection was given up.
enum Ending {
    /// The node may well answer on a new connection, and calls wait for that.
    Lost(Error),
    /// The node is down or silent.
    Down(Error),
    Retired,
}

impl Driver {
    async fn run(mut self) {
        while !self.queue.is_closed() || !self.queue.is_empty() {
            let began = Instant::now();
            let ending = match self.connect().await {
                Ok(connection) => self.serve(connection).await,
                Err(error) => Ending::Down(error),
            };
            match ending {
                Ending::Retired => return,
                Ending::Lost(_) if began.elapsed() > RETRY_PAUSE => self.trouble.notify_one(),
                Ending::Lost(error) | Ending::Down(error) => {
                    self.trip(error);
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Opens the breaker, and hands back the jobs that have not been sent.
    fn trip(&mut self, error: Error) {
        *self.breaker.write() = Some(error.clone());
        self.trouble.notify_one();
        while let Ok(job) = self.queue.try_recv() {
            job.finish(Verdict::NotRun(Obstacle::Down(error.clone())));
        }
    }

    /// Closes the breaker once the node has run a script on a new connection.
    async fn connect(&mut self) -> Result<Connection> {
        let (settings, address) = (self.settings.clone(), self.address.clone());
        let mut attempt = std::pin::pin!(within(settings.connect_timeout(), &address, async {
            let mut connection = Connection::open(settings.node(&address)).await?;
            // Either may be forbidden, and calls then load the script themselves.
            let greetings = [&["SCRIPT", "LOAD", SCRIPT], &["EVAL", "return 1", "0"]];
            let _replies = connection.ask(greetings.map(|words| command(words))).await?;
            Ok(connection)
        }));
        let connection = match tokio::time::timeout(settings.deadline, &mut attempt).await {
            Ok(result) => result?,
            Err(_) => {
                self.trip(unavailable(
                    &address,
                    format!("no answer within {:?}", settings.deadline),
                ));
                attempt.await?
            }
        };
        *self.breaker.write() = None;
        Ok(connection)
    }

    async fn serve(&mut self, mut connection: Connection) -> Ending {
        let deadline = self.settings.deadline;
        let mut in_flight = FuturesUnordered::new();
        let mut jobs = Vec::new();
        let mut ending = None;
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut was_used, mut is_crowded) = (false, false);
        loop {
            if let Some(ending) = ending.take_if(|_| in_flight.is_empty()) {
                return ending;
            }
            let has_room = ending.is_none() && in_flight.len() < MAX_IN_FLIGHT;
            tokio::select! {
                biased;
                Some((sent, result)) = in_flight.next() => match result {
                    Ok(batch::Report { jobs, troubled, demoted }) => {
                        is_crowded = jobs > 1;
                        if troubled {
                            self.trouble.notify_one();
                        }
                        ending = ending.or(demoted.map(Ending::Lost));
                    }
                    Err(error) => ending = Some(self.ending_for(error, sent)),
                },
                count = self.queue.recv_many(&mut jobs, MAX_BATCH), if has_room => {
                    if count == 0 {
                        ending = Some(Ending::Retired);
                        continue;
                    }
                    if is_crowded {
                        // Callers that have just been answered are about to call again.
                        tokio::task::yield_now().await;
                        let room = MAX_BATCH - jobs.len();
                        jobs.extend(std::iter::from_fn(|| self.queue.try_recv().ok()).take(room));
                    }
                    jobs.retain(|job| !job.done.is_closed());
                    was_used = true;
                    if !jobs.is_empty() {
                        let next = Vec::with_capacity(jobs.len());
                        let batch = std::mem::replace(&mut jobs, next);
                        let (sent, sending) = (Instant::now(), batch::send(connection.clone(), batch, deadline));
                        in_flight.push(async move { (sent, sending.await) });
                    }
                }
                _ = heartbeat.tick(), if ending.is_none() && in_flight.is_empty() => {
                    if !std::mem::take(&mut was_used) {
                        let (sent, ping) = (Instant::now(), connection.ask([command(&["TIME"])]));
                        if let Err(error) = within(deadline, &self.address, ping).await {
                            return self.ending_for(error, sent);
                        }
                    }
                }
            }
        }
    }

    /// A node that has kept one call waiting out its deadline keeps no other waiting.
    fn ending_for(&mut self, error: Error, sent: Instant) -> Ending {
        if sent.elapsed() < self.settings.deadline {
            return Ending::Lost(error);
        }
        self.trip(error.clone());
        Ending::Down(error)
    }
}
