//! One primary, and the lanes to it.
//!
//! A runtime that calls often gets a lane of its own, which spares each call two changes of thread and
//! lets a server's workers share no queue. The main lane runs on the library's thread. It serves all
//! other calls, so a blocking one cannot deadlock a runtime, and it keeps the node's health known.

use std::cell::Cell;
use std::sync::Arc;

use tokio::runtime::{Handle, Id};
use tokio::sync::Notify;

use super::job::Job;
use super::lane::Lane;
use super::read_mostly::ReadMostly;
use super::settings::{Address, Settings};
use super::supervisor::{Breaker, Peer};
use crate::error::Result;
use crate::runtime;

/// A runtime that is made for a call or two should not cost Redis a connection.
const CALLS_BEFORE_OWN_LANE: u32 = 16;

pub(super) struct Node {
    pub(super) peer: Arc<Peer>,
    main_lane: Lane,
    own_lanes: ReadMostly<Vec<(Id, Lane)>>,
}

impl Node {
    /// `trouble` is notified whenever the node fails.
    pub(super) fn start(settings: Arc<Settings>, address: Address, trouble: Arc<Notify>) -> Self {
        let probe_key = format!("{}{{probe}}", settings.prefix).into();
        let (breaker, (was_called, needs_write)) = (Breaker::new(trouble), Default::default());
        let peer =
            Arc::new(Peer { settings, address, probe_key, breaker, was_called, needs_write });
        let main_lane = Lane::start(runtime::background(), peer.clone(), true);
        Self { peer, main_lane, own_lanes: ReadMostly::default() }
    }

    pub(super) fn submit(&self, job: Job) -> Result<()> {
        self.peer.breaker.check()?;
        let address = &self.peer.address;
        // A test's runtime may be paused, and a lane there would time out at once.
        if job.clock.is_none()
            && let Ok(runtime) = Handle::try_current()
            && runtime.id() != runtime::background().id()
        {
            let lanes = self.own_lanes.read();
            match lanes.iter().find(|(id, _)| *id == runtime.id()) {
                Some((_, lane)) if lane.is_connected() => return lane.submit(job, address),
                Some(_) => {}
                None => {
                    drop(lanes);
                    self.count_call_from(&runtime);
                }
            }
        }
        self.main_lane.submit(job, address)
    }

    fn count_call_from(&self, runtime: &Handle) {
        thread_local!(static CALLS: Cell<Option<(Id, u32)>> = const { Cell::new(None) });
        let calls = CALLS.get().filter(|(id, _)| *id == runtime.id()).map_or(0, |(_, calls)| calls);
        CALLS.set(Some((runtime.id(), calls.saturating_add(1))));
        if calls >= CALLS_BEFORE_OWN_LANE {
            let mut lanes = self.own_lanes.write();
            if lanes.iter().all(|(id, _)| *id != runtime.id()) {
                lanes.retain(|(_, lane)| !lane.has_ended());
                lanes.push((runtime.id(), Lane::start(runtime, self.peer.clone(), false)));
            }
        }
    }
}
