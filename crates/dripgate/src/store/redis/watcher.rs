//! Joins Redis, and then follows its topology for as long as the store lives.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::cluster::Discovery;
use super::connect::{as_outage, first_answer};
use super::inspect::inspect;
use super::sentinel::Sentinels;
use super::settings::Entry;
use super::topology::{Layout, Topology};
use crate::error::Result;

const JOIN_PAUSE: Duration = Duration::from_millis(250);

type FirstAttempt = oneshot::Sender<Result<()>>;

/// Sends the result of the first attempt to join, and goes on trying if that failed.
pub(super) async fn run(topology: Arc<Topology>, first_attempt: FirstAttempt) {
    let (settings, mut first) = (&*topology.settings, Some(first_attempt));
    match &settings.entry {
        Entry::Seeds(seeds) => {
            let mut discovery = Discovery::new(seeds.clone());
            while !attempt(&topology, discovery.find(settings).await, &mut first).await {}
            discovery.watch(&topology).await;
        }
        Entry::Sentinels { sentinels, service } => {
            let mut sentinels = Sentinels::new(sentinels, service);
            while !attempt(&topology, sentinels.find(settings).await, &mut first).await {}
            sentinels.watch(&topology).await;
        }
    }
}

/// Whether the store has joined. If not, it has paused for the next attempt.
async fn attempt(
    topology: &Topology,
    found: Result<Layout>,
    first: &mut Option<FirstAttempt>,
) -> bool {
    let result = join(topology, found).await;
    if let Err(error) = &result {
        topology.set_failure(as_outage(error.clone()));
    }
    let has_joined = result.is_ok();
    if let Some(first) = first.take() {
        let _ = first.send(result);
    }
    if !has_joined {
        tokio::time::sleep(JOIN_PAUSE).await;
    }
    has_joined
}

async fn join(topology: &Topology, found: Result<Layout>) -> Result<()> {
    let (layout, settings) = (found?, &*topology.settings);
    // One healthy primary is enough to start on.
    let reports = layout.primaries().into_iter().map(|node| inspect(settings, node, &layout));
    let warning = first_answer(reports).await?;
    warning.inspect(|warning| tracing::warn!("{warning}"));
    topology.install(&layout);
    // Otherwise the first calls would spend their deadline on connecting.
    topology.wait_for_lanes().await;
    Ok(())
}
