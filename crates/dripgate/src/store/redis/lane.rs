//! The queue and the connection for one node.
//!
//! While batches are in flight the next one gathers, until it is half as large as they are. There is
//! no timer, so a lone call leaves at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};
use tokio::task::yield_now;
use tokio::time::Instant;

use super::batch;
use super::connect::{Connection, command, describe, refusal_code, unavailable, within};
use super::job::{Job, JobResult, Obstacle};
use super::settings::{Address, Settings};
use super::supervisor::{Breaker, Ending};
use crate::error::Result;

const MAX_QUEUE: usize = 65_536;
const MAX_BATCH: usize = 1024;
/// Calls in flight beyond this would only wait in Redis, where their callers cannot withdraw them.
const MAX_IN_FLIGHT: usize = 2 * MAX_BATCH;
/// A node that has taken no write is tried this often, so that no call has to find out how it is.
const HEARTBEAT: Duration = Duration::from_millis(500);

/// The lane ends when this is dropped.
pub(super) struct Lane {
    queue: mpsc::Sender<Job>,
    pub(super) breaker: Arc<Breaker>,
    address: Address,
}

impl Lane {
    /// `trouble` is notified whenever the node fails.
    pub(super) fn start(
        runtime: &Handle,
        settings: Arc<Settings>,
        address: Address,
        probe_key: Arc<Mutex<String>>,
        trouble: Arc<Notify>,
    ) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUE);
        let breaker = Arc::new(Breaker::new(trouble));
        let lane = Self { queue: sender, breaker: breaker.clone(), address: address.clone() };
        runtime.spawn(Driver { settings, address, probe_key, queue, breaker }.run());
        lane
    }

    /// Whether the lane's runtime has shut down.
    pub(super) fn has_ended(&self) -> bool {
        self.queue.is_closed()
    }

    pub(super) fn submit(&self, job: Job) -> Result<()> {
        self.breaker.check()?;
        self.queue.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => unavailable(&self.address, format!("{MAX_QUEUE} calls wait")),
            TrySendError::Closed(_) => unavailable(&self.address, "the runtime is shutting down"),
        })
    }
}

/// The lane's task. Its supervisor hands it one connection after another.
pub(super) struct Driver {
    pub(super) settings: Arc<Settings>,
    pub(super) address: Address,
    probe_key: Arc<Mutex<String>>,
    pub(super) queue: mpsc::Receiver<Job>,
    pub(super) breaker: Arc<Breaker>,
}

/// The calls that have left the queue, and when the next batch of them is due.
#[derive(Default)]
struct Traffic {
    gathered: Vec<Job>,
    in_flight: usize,
    /// The last batch answered several callers, who are likely to call again.
    is_crowded: bool,
}

impl Traffic {
    fn next_batch(&mut self) -> Option<Vec<Job>> {
        let count = self.gathered.len();
        if count == 0 || 2 * count < self.in_flight || self.in_flight >= MAX_IN_FLIGHT {
            return None;
        }
        let mut batch = std::mem::replace(&mut self.gathered, Vec::with_capacity(count));
        batch.retain(|job| !job.done.is_closed());
        self.in_flight += batch.len();
        (!batch.is_empty()).then_some(batch)
    }

    /// Returns the calls that a connection which has ended will not send.
    fn hand_back(self, ending: &Ending) {
        let (Ending::Lost(error) | Ending::Down(error)) = ending else { return };
        for job in self.gathered {
            job.finish(JobResult::NotRun(Obstacle::Down(error.clone())));
        }
    }
}

impl Driver {
    pub(super) async fn serve(&mut self, mut connection: Connection) -> Ending {
        let deadline = self.settings.deadline;
        let (mut traffic, mut batches) = (Traffic::default(), FuturesUnordered::new());
        let (mut ending, mut has_written) = (None, false);
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if let Some(ending) = ending.take_if(|_| batches.is_empty()) {
                traffic.hand_back(&ending);
                return ending;
            }
            let is_open = ending.is_none();
            if is_open && let Some(batch) = traffic.next_batch() {
                let (sent, calls) = (Instant::now(), batch.len());
                let sending = batch::send(connection.clone(), batch, deadline);
                batches.push(async move { (sent, calls, sending.await) });
            }
            let room = MAX_BATCH - traffic.gathered.len();
            tokio::select! {
                biased;
                Some((sent, calls, result)) = batches.next() => {
                    traffic.in_flight -= calls;
                    traffic.is_crowded = calls > 1;
                    has_written |= result.as_ref().is_ok_and(|report| report.has_written);
                    ending = self.note_batch(result, sent).or(ending);
                }
                count = self.queue.recv_many(&mut traffic.gathered, room), if is_open && room > 0 => {
                    if count == 0 {
                        ending = Some(Ending::Retired);
                    } else if traffic.is_crowded {
                        yield_now().await;
                        let more = std::iter::from_fn(|| self.queue.try_recv().ok());
                        traffic.gathered.extend(more.take(room - count));
                    }
                }
                _ = heartbeat.tick(), if is_open && batches.is_empty() => {
                    if !std::mem::take(&mut has_written) || self.breaker.check_writes().is_err() {
                        ending = self.probe(&mut connection).await;
                    }
                }
            }
        }
    }

    /// Sends a write that changes nothing, which a full or read-only node refuses like any other.
    async fn probe(&mut self, connection: &mut Connection) -> Option<Ending> {
        let (sent, write) = (Instant::now(), command(&["SET", &self.probe_key.lock(), "", "XX"]));
        match within(self.settings.deadline, &self.address, connection.ask([write])).await {
            Ok([reply]) => {
                let refusal = reply.err().filter(|error| refusal_code(error).is_some());
                *self.breaker.refusal.write() =
                    refusal.map(|error| describe(&self.address, &error));
                None
            }
            Err(error) => Some(self.ending_for(error, sent)),
        }
    }

    /// Why the connection is to be given up after this batch, if it is.
    fn note_batch(&mut self, result: Result<batch::Report>, sent: Instant) -> Option<Ending> {
        match result {
            Ok(batch::Report { troubled, demoted, refusal, .. }) => {
                if refusal.is_some() {
                    *self.breaker.refusal.write() = refusal;
                }
                if troubled {
                    self.breaker.trouble.notify_one();
                }
                demoted.map(Ending::Lost)
            }
            Err(error) => Some(self.ending_for(error, sent)),
        }
    }
}
