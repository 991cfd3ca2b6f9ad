mod batch;
mod builder;
mod clock;
mod cluster;
mod connect;
mod credentials;
mod general;
mod inspect;
mod job;
#[cfg(feature = "http")]
pub(crate) mod journal;
mod lane;
#[cfg(feature = "http")]
pub(super) mod listing;
mod node;
mod open;
#[cfg(all(test, feature = "calendar"))]
mod parity;
mod plan;
mod read_mostly;
mod replay;
mod script;
mod sentinel;
mod settings;
mod short;
mod supervisor;
mod topology;
mod trial;
mod uniform;
mod url;
mod watcher;

use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

pub use self::builder::RedisStoreBuilder;
pub use self::credentials::Credentials;
use self::job::{Job, JobResult, Obstacle, RetryHints, Task};
use self::node::Node;
use self::script::Script;
use self::settings::Entry;
use self::topology::{Topology, slot_of};
use super::call::bucket_name;
use super::{Call, Reply, Response, Store};
use crate::engine::Step;
use crate::error::{Error, Result};
use crate::runtime;

/// A call that meets obstacle after obstacle pauses between attempts from this one on.
const QUICK_ATTEMPTS: u32 = 4;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(2);
const MAX_ATTEMPTS: u32 = 200;

/// Keeps buckets in Redis or Valkey: standalone, under Sentinel, or a Cluster. Clones share the
/// connections.
///
/// Concurrent calls travel in batches, and calls on one bucket merge into one read and one write. It
/// follows failovers and resharding by itself, and sends a call again only if it provably did not run.
///
/// `Display` says where it points, without passwords.
#[derive(Clone)]
pub struct RedisStore {
    topology: Arc<Topology>,
    /// Follows the topology, and is aborted when the last clone of the store is dropped.
    _watcher: Arc<JoinSet<()>>,
}

impl RedisStore {
    /// Sends the call once: to `node`, or else to the node that serves its keys. `None` if they are in
    /// different slots.
    fn send(
        &self,
        call: Call<'_>,
        hints: &RetryHints,
        node: Option<&Node>,
    ) -> Result<Option<Sent>> {
        let mut tasks = SmallVec::<[_; 1]>::with_capacity(call.steps.len());
        for step @ &Step { policy, operation, .. } in call.steps {
            let key = bucket_name(&self.topology.settings.prefix, step);
            tasks.push(Task { key, policy: policy.clone(), operation });
        }
        let is_key_by_key = self.topology.is_key_by_key();
        let slot = self.topology.splits_by_slot().then(|| slot_of(&tasks[0].key));
        let hints = RetryHints { alone: hints.alone || is_key_by_key, ..hints.clone() };
        let is_elsewhere =
            |task: &Task| is_key_by_key || slot.is_some_and(|slot| slot_of(&task.key) != slot);
        if tasks[1..].iter().any(is_elsewhere) {
            return Ok(None);
        }
        let script = if hints.is_general { Script::GENERAL } else { short::script_for(&tasks) };
        let (done, result) = oneshot::channel();
        let clock = call.clock.manual().map(|clock| clock.micros());
        let job = Job { tasks, script, clock, slot, hints, done };
        self.topology.submit(job, node)?;
        Ok(Some(Sent { result, slot }))
    }
}

/// Unlike Tokio's own, it returns even where the caller is blocking a runtime's worker.
async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

struct Sent {
    result: oneshot::Receiver<JobResult>,
    slot: Option<u16>,
}

impl Store for RedisStore {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        let (mut hints, mut target, mut was_down) = (RetryHints::default(), None, false);
        for attempt in 0..MAX_ATTEMPTS {
            if attempt >= QUICK_ATTEMPTS {
                runtime::sleep(ATTEMPT_PAUSE).await;
            }
            let node = target.take();
            let Sent { result, slot } = match self.send(call, &hints, node.as_deref()) {
                Ok(Some(sent)) => sent,
                Ok(None) => return Ok(Reply(Response::Split)),
                Err(error) => {
                    // An open breaker answers at once, so callers in a loop would otherwise keep their
                    // runtime from ever running the task that reconnects.
                    yield_once().await;
                    return Err(error.unapplied());
                }
            };
            let result =
                result.await.map_err(|_| Error::unavailable("the runtime has shut down"))?;
            let obstacle = match result {
                JobResult::Done(answer) => return Ok(Reply(Response::Applied(answer))),
                JobResult::Failed(error) => return Err(error),
                JobResult::NotRun(obstacle) => obstacle,
            };
            let was_asking = std::mem::take(&mut hints.asking);
            match obstacle {
                Obstacle::Moved(owner) => {
                    self.topology.split_by_slot();
                    target = Some(self.topology.redirect(&owner, slot));
                }
                Obstacle::Ask(importer) => {
                    (hints.asking, hints.alone) = (true, true);
                    target = Some(self.topology.redirect(&importer, None));
                }
                Obstacle::Migrating if call.steps.len() > 1 => return Ok(Reply(Response::Split)),
                Obstacle::Migrating => hints.alone = true,
                Obstacle::CrossSlot => self.topology.split_by_slot(),
                Obstacle::NoScript => {
                    hints.with_script = true;
                    (hints.asking, target) = (was_asking, node);
                }
                Obstacle::NeedsGeneralScript => {
                    hints.is_general = true;
                    (hints.asking, target) = (was_asking, node);
                }
                Obstacle::NeedsTime => (hints.asking, target) = (was_asking, node),
                Obstacle::NeedsWindow(instant) => hints.instants.push(instant),
                Obstacle::Down(error) if was_down => return Err(error.unapplied()),
                Obstacle::Down(_) => was_down = true,
            }
        }
        Err(Error::unavailable(format!("Redis turned the call away {MAX_ATTEMPTS} times"))
            .unapplied())
    }

    fn check_shards(&self) -> Result<()> {
        self.topology.check_nodes()
    }

    fn deadline(&self) -> Duration {
        self.topology.settings.deadline
    }
}

impl fmt::Display for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.topology.settings.entry {
            entry @ Entry::Sentinels { service, .. } => {
                write!(f, "Redis service {service:?} under Sentinel at {entry}")
            }
            entry if self.topology.is_cluster() => write!(f, "Redis Cluster at {entry}"),
            entry => write!(f, "Redis at {entry}"),
        }
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RedisStore({self})")
    }
}
