//! A call on its way to Redis, and what can come of it.

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::script::Script;
use super::settings::Address;
use crate::engine::Operation;
use crate::error::Error;
use crate::policy::Policy;
use crate::store::Answer;
use crate::time::Micros;

pub(super) struct Job {
    pub(super) tasks: SmallVec<[Task; 1]>,
    /// The least script that serves it.
    pub(super) script: Script,
    /// The manual clock's time, if there is one.
    pub(super) clock: Option<Micros>,
    /// The Cluster slot, if keys of different slots may not share a script call.
    pub(super) slot: Option<u16>,
    pub(super) hints: RetryHints,
    pub(super) done: oneshot::Sender<JobResult>,
}

pub(super) struct Task {
    pub(super) key: String,
    pub(super) policy: Policy,
    pub(super) operation: Operation,
}

/// What earlier attempts have taught about how to send a call.
#[derive(Clone, Default)]
pub(super) struct RetryHints {
    /// Its slot is migrating, or a proxy routes it, so it shares a script call with no other key.
    pub(super) alone: bool,
    /// It goes to the node that imports its slot, after `ASKING`.
    pub(super) asking: bool,
    /// The node lacks the script, so its text goes along.
    pub(super) with_script: bool,
    /// A short script has left it.
    pub(super) is_general: bool,
    /// Instants, on Redis's clock, whose calendar windows the script has asked for.
    pub(super) instants: Vec<Micros>,
}

pub(super) enum JobResult {
    Done(Box<Answer>),
    /// It provably did not run, and may be sent again.
    NotRun(Obstacle),
    /// It failed, and may have run.
    Failed(Error),
}

#[derive(Clone)]
pub(super) enum Obstacle {
    Moved(Address),
    Ask(Address),
    /// Its keys, or those it travelled with, are in a slot that is migrating.
    Migrating,
    CrossSlot,
    NoScript,
    /// Scripts may not call `TIME`. The connection sends the time from now on.
    NeedsTime,
    NeedsGeneralScript,
    NeedsWindow(Micros),
    /// The node cannot serve it, though another connection or node might.
    Down(Error),
}

impl Job {
    pub(super) fn finish(self, result: JobResult) {
        // The caller may have gone.
        let _ = self.done.send(result);
    }
}
