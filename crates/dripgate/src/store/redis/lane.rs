//! The queue and the connection for one node.
//!
//! While batches are in flight the next one gathers. There is no timer, so a lone call leaves at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::batch;
use super::connect::{Connection, command, unavailable, within};
use super::job::Job;
use super::settings::{Address, Settings};
use super::supervisor::{Breaker, Ending};
use crate::error::Result;

const MAX_QUEUE: usize = 65_536;
const MAX_BATCH: usize = 1024;
const MAX_IN_FLIGHT: usize = 2;
/// An idle connection is tried this often, so that no call has to find out that it is dead.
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
        trouble: Arc<Notify>,
    ) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUE);
        let breaker = Arc::new(Breaker::new(trouble));
        let lane = Self { queue: sender, breaker: breaker.clone(), address: address.clone() };
        runtime.spawn(Driver { settings, address, queue, breaker }.run());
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
    pub(super) queue: mpsc::Receiver<Job>,
    pub(super) breaker: Arc<Breaker>,
}

impl Driver {
    pub(super) async fn serve(&mut self, mut connection: Connection) -> Ending {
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
                            self.breaker.trouble.notify_one();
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
}
