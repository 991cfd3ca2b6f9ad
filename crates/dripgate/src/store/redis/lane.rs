//! A queue and a connection to one node, on one runtime.
//!
//! While batches are in flight the next one gathers, until it is half as large as they are. There is
//! no timer, so a lone call leaves at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;
use tokio::task::yield_now;
use tokio::time::Instant;

use super::batch;
use super::connect::{
    Connection, command, describe, has_code, is_forbidden, refusal_code, unavailable, within,
};
use super::job::{Job, JobResult, Obstacle};
use super::settings::Address;
use super::supervisor::{Ending, Peer};
use crate::error::Result;

const MAX_QUEUE: usize = 65_536;
const MAX_BATCH: usize = 1024;
/// So many calls may go to an idle server in two halves, so that it and the callers each work on one.
/// A Cluster's nodes overlap without that.
const SMALLEST_SPLIT: usize = 32;
/// With so many calls, the lane does not yield to gather more. Whatever the runtime woke meanwhile would
/// run before their batch is written, while Redis stands idle.
const WORTH_SENDING: usize = 16;
/// Calls in flight beyond this would only wait in Redis, where their callers cannot withdraw them.
const MAX_IN_FLIGHT: usize = 2 * MAX_BATCH;
/// A node that has taken no write is probed this often, so that no call has to find out how it is.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);

/// The lane ends when this is dropped.
pub(super) struct Lane {
    queue: mpsc::Sender<Job>,
    is_connected: Arc<AtomicBool>,
}

impl Lane {
    /// `is_main` says that the node is down if this lane cannot connect.
    pub(super) fn start(runtime: &Handle, peer: Arc<Peer>, is_main: bool) -> Self {
        let ((sender, queue), is_connected) =
            (mpsc::channel(MAX_QUEUE), Arc::<AtomicBool>::default());
        runtime.spawn(Driver { peer, queue, is_main, is_connected: is_connected.clone() }.run());
        Self { queue: sender, is_connected }
    }

    /// Whether the lane's runtime has shut down.
    pub(super) fn has_ended(&self) -> bool {
        self.queue.is_closed()
    }

    pub(super) fn is_connected(&self) -> bool {
        self.is_connected.load(Relaxed) && !self.has_ended()
    }

    pub(super) fn submit(&self, job: Job, address: &Address) -> Result<()> {
        self.queue.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => unavailable(address, format!("{MAX_QUEUE} calls wait")),
            TrySendError::Closed(_) => unavailable(address, "the runtime is shutting down"),
        })
    }
}

/// The lane's task. Its supervisor hands it one connection after another.
pub(super) struct Driver {
    pub(super) peer: Arc<Peer>,
    pub(super) queue: mpsc::Receiver<Job>,
    pub(super) is_main: bool,
    pub(super) is_connected: Arc<AtomicBool>,
}

/// What a node is sent to see how it is.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    /// Hosts that bill for commands do not count it.
    Ping,
    /// For a user who may not `PING`. Every user may say it.
    Hello,
    /// A write that changes nothing, which a full or read-only node refuses like any other.
    Write,
}

/// The calls that have left the queue, and when the next batch of them is due.
#[derive(Default)]
struct Traffic {
    gathered: Vec<Job>,
    in_flight: usize,
    /// The last batch answered several callers, who are likely to call again.
    is_crowded: bool,
    /// Callers who are back by then took less time than the last batch did. Slower ones keep the server
    /// waiting either way, so a second script call would only add to their work.
    splits_until: Option<Instant>,
}

impl Traffic {
    fn is_due(&self) -> bool {
        let count = self.gathered.len();
        count > 0 && 2 * count >= self.in_flight && self.in_flight < MAX_IN_FLIGHT
    }

    fn next_batch(&mut self, now: Instant) -> Option<Vec<Job>> {
        let count = self.is_due().then_some(self.gathered.len())?;
        let is_split = self.in_flight == 0
            && count >= SMALLEST_SPLIT
            && self.gathered[0].slot.is_none()
            && Some(now) < self.splits_until;
        let mut rest = Vec::with_capacity(count);
        rest.extend(self.gathered.drain(if is_split { count / 2 } else { count }..));
        let mut batch = std::mem::replace(&mut self.gathered, rest);
        batch.retain(|job| !job.done.is_closed());
        self.in_flight += batch.len();
        (!batch.is_empty()).then_some(batch)
    }

    /// Returns the calls that a connection which has ended will not send.
    fn hand_back(self, ending: &Ending, address: &Address) {
        let error = match ending {
            Ending::Lost(error) | Ending::Down(error) => error.clone(),
            Ending::Retired => unavailable(address, "it is no longer a primary"),
        };
        for job in self.gathered {
            job.finish(JobResult::NotRun(Obstacle::Down(error.clone())));
        }
    }
}

impl Driver {
    pub(super) async fn serve(&mut self, mut connection: Connection) -> Ending {
        let (deadline, loaded) = (self.peer.settings.deadline, AtomicU64::new(0));
        let mut last_active = Instant::now();
        let (mut traffic, mut batches) = (Traffic::default(), FuturesUnordered::new());
        let (mut ending, mut was_called, mut has_written) = (None, false, false);
        let mut idle_probe = Probe::Ping;
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if let Some(ending) = ending.take_if(|_| batches.is_empty()) {
                traffic.hand_back(&ending, &self.peer.address);
                return ending;
            }
            let now = Instant::now();
            // A runtime that runs only now and then has sent no heartbeats, and may hold a dead connection.
            if now - std::mem::replace(&mut last_active, now) > 2 * HEARTBEAT
                && ending.is_none()
                && batches.is_empty()
            {
                ending = self.probe(&mut connection, &mut idle_probe).await;
                // Or a slow answer would bring on another probe, and calls would never leave.
                last_active = Instant::now();
                continue;
            }
            let is_open = ending.is_none();
            if is_open && let Some(batch) = traffic.next_batch(now) {
                let (sent, calls) = (Instant::now(), batch.len());
                let sending = batch::send(connection.clone(), batch, &loaded, deadline);
                batches.push(async move { (sent, calls, sending.await) });
            }
            let room = MAX_BATCH - traffic.gathered.len();
            tokio::select! {
                biased;
                Some((sent, calls, result)) = batches.next() => {
                    traffic.in_flight -= calls;
                    traffic.is_crowded = calls > 1;
                    traffic.splits_until = Some(Instant::now() + sent.elapsed());
                    was_called = true;
                    has_written |= result.as_ref().is_ok_and(|report| report.has_written);
                    ending = self.note_batch(result, sent).or(ending);
                }
                count = self.queue.recv_many(&mut traffic.gathered, room), if is_open && room > 0 => {
                    if count == 0 {
                        ending = Some(Ending::Retired);
                    } else if traffic.is_crowded && traffic.gathered.len() < WORTH_SENDING {
                        yield_now().await;
                        let more = std::iter::from_fn(|| self.queue.try_recv().ok());
                        traffic.gathered.extend(more.take(room - count));
                    }
                }
                // Lets the first half be written before the second follows.
                () = yield_now(), if is_open && traffic.is_due() => {}
                _ = heartbeat.tick(), if is_open && batches.is_empty() => {
                    let breaker = &self.peer.breaker;
                    let is_unproven = self.peer.needs_write.swap(false, Relaxed) || was_called;
                    if breaker.refusal.read().is_some() || (is_unproven && !has_written) {
                        ending = self.probe(&mut connection, &mut Probe::Write).await;
                    } else if !was_called || breaker.check().is_err() {
                        ending = self.probe(&mut connection, &mut idle_probe).await;
                    }
                    (was_called, has_written, last_active) = (false, false, Instant::now());
                }
            }
        }
    }

    /// Changes `probe` to one that the user may send, if need be.
    async fn probe(&mut self, connection: &mut Connection, probe: &mut Probe) -> Option<Ending> {
        let (sent, peer) = (Instant::now(), self.peer.clone());
        let question = match probe {
            Probe::Ping => command(&["PING"]),
            Probe::Hello => command(&["HELLO"]),
            Probe::Write => command(&["SET", &peer.probe_key.lock(), "", "XX"]),
        };
        let asking = within(peer.settings.deadline, &peer.address, connection.ask([question]));
        let [reply] = match asking.await {
            Ok(replies) => replies,
            Err(error) => return Some(self.ending_for(error, sent)),
        };
        peer.breaker.close();
        if *probe == Probe::Ping && is_forbidden(&reply) {
            *probe = Probe::Hello;
        }
        let is_demoted = has_code(&reply, "READONLY");
        let refusal = reply.err().filter(|error| refusal_code(error).is_some());
        let refusal = refusal.map(|error| describe(&peer.address, &error));
        // Only a write can show that writes are taken again.
        if refusal.is_some() || *probe == Probe::Write {
            peer.breaker.refusal.write().clone_from(&refusal);
        }
        refusal.filter(|_| is_demoted).map(Ending::Lost)
    }

    /// Why the connection is to be given up after this batch, if it is.
    fn note_batch(&mut self, result: Result<batch::Report>, sent: Instant) -> Option<Ending> {
        // Read first, so that busy lanes do not contend for it.
        if !self.peer.was_called.load(Relaxed) {
            self.peer.was_called.store(true, Relaxed);
        }
        match result {
            Ok(batch::Report { troubled, unfit, refusal, .. }) => {
                if refusal.is_some() {
                    *self.peer.breaker.refusal.write() = refusal;
                }
                if troubled {
                    self.peer.breaker.trouble.notify_one();
                }
                unfit.map(Ending::Lost)
            }
            Err(error) => Some(self.ending_for(error, sent)),
        }
    }
}
