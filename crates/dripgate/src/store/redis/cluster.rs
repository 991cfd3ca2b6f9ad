//! Finds the primaries behind seed addresses: one standalone server, or those of a Cluster.

use std::time::Duration;

use redis::Value;
use tokio::time::{Instant, sleep, timeout};

use super::connect::{
    Connection, command, describe, field, first_answer, is_forbidden, is_lasting, lacks_permission,
    unavailable, within,
};
use super::lane::HEARTBEAT;
use super::settings::{Address, Settings};
use super::topology::{Layout, SLOTS, Topology};
use crate::error::{Error, Result};

/// A Cluster is asked for its layout this often while there are calls, even if none has failed.
const ROUTINE_REFRESH: Duration = Duration::from_secs(5);
/// And never more often than this.
const REFRESH_PAUSE: Duration = Duration::from_millis(100);
/// Each question takes a new connection, so they thin out to this while trouble changes nothing.
const LONGEST_REFRESH_PAUSE: Duration = Duration::from_millis(500);
/// How long one node has before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(50);

pub(super) struct Discovery {
    seeds: Vec<Address>,
    /// Every node that the Cluster last named, replicas included.
    members: Vec<Address>,
    /// A different node goes first each time, so that one with a stale view cannot prevail.
    round: usize,
}

impl Discovery {
    pub(super) fn new(seeds: Vec<Address>) -> Self {
        Self { seeds, members: Vec::new(), round: 0 }
    }

    pub(super) async fn find(&mut self, settings: &Settings) -> Result<Layout> {
        let mut candidates = self.seeds.clone();
        candidates.extend(self.members.iter().filter(|node| !self.seeds.contains(node)).cloned());
        let first = self.round % candidates.len();
        candidates.rotate_left(first);
        self.round += 1;
        let questions = (0..).zip(&candidates).map(|(place, address)| async move {
            sleep(HEAD_START * place).await;
            within(settings.connect_timeout(), address, ask(settings, address)).await
        });
        let (layout, members) = first_answer(questions).await?;
        if !matches!(layout, Layout::Cluster(_)) && self.seeds.len() > 1 {
            return Err(Error::invalid(
                "the Redis URL names several servers, but they are not a Cluster; \
                 name one, or use redis+sentinel://",
            ));
        }
        self.members = members;
        Ok(layout)
    }

    pub(super) async fn watch(mut self, topology: &Topology) {
        let (mut known, mut pause) = (None, REFRESH_PAUSE);
        loop {
            let idle_since = Instant::now();
            if topology.is_cluster() {
                trouble_or_routine(topology).await;
            } else {
                topology.trouble.notified().await;
            }
            let is_news = idle_since.elapsed() > LONGEST_REFRESH_PAUSE;
            pause = if is_news { REFRESH_PAUSE } else { LONGEST_REFRESH_PAUSE.min(2 * pause) };
            if let Ok(layout) = self.find(&topology.settings).await {
                topology.install(&layout);
                if known.as_ref() != Some(&layout) {
                    (known, pause) = (Some(layout), REFRESH_PAUSE);
                }
            }
            sleep(pause).await;
        }
    }
}

/// Waits until a Cluster's layout should be looked up again. An idle instance leaves it alone.
async fn trouble_or_routine(topology: &Topology) {
    let began = Instant::now();
    while timeout(HEARTBEAT, topology.trouble.notified()).await.is_err() {
        if topology.probe_uncalled_nodes() && began.elapsed() >= ROUTINE_REFRESH {
            return;
        }
    }
}

async fn ask(settings: &Settings, address: &Address) -> Result<(Layout, Vec<Address>)> {
    let mut connection = Connection::to_node(settings, address).await?;
    // Every user may say HELLO. Some proxies know only the other questions, or none.
    let questions = [&["HELLO"][..], &["CLUSTER", "SLOTS"], &["CLUSTER", "INFO"]];
    let [hello, slots, info] = match connection.ask(questions.map(command)).await {
        Ok(replies) => replies,
        Err(error) if is_lasting(&error) || !hangs_up_on(settings, address, &questions).await => {
            return Err(error);
        }
        Err(_) => return Ok((Layout::Proxy(address.clone()), Vec::new())),
    };
    let info = info.ok().and_then(|reply| redis::from_redis_value::<redis::InfoDict>(reply).ok());
    // A node that is cut off, or has just restarted, may still name a primary that was replaced.
    if info.and_then(|info| info.get::<String>("cluster_state")).is_some_and(|it| it == "fail") {
        return Err(unavailable(address, "it reports that the Cluster is down"));
    }
    let mode = hello.ok().and_then(|reply| field(reply, "mode"));
    match (mode.as_deref(), slots) {
        (Some("sentinel"), _) => Err(Error::invalid(format!(
            "Redis at {address} is a Sentinel; use redis+sentinel://{address}/SERVICE"
        ))),
        (Some("cluster"), slots) if is_forbidden(&slots) => {
            Err(lacks_permission(address, "+cluster|slots"))
        }
        (Some("cluster"), Err(error)) => Err(describe(address, &error)),
        (Some("cluster") | None, Ok(slots)) => read_slots(address, &slots).ok_or_else(|| {
            Error::unavailable(format!("the Redis Cluster at {address} serves no slots"))
        }),
        _ => Ok((Layout::Single(address.clone()), Vec::new())),
    }
}

/// Whether the server answers PING and then hangs up on the questions. It must do so twice, since one
/// that is going down may look the same.
async fn hangs_up_on(settings: &Settings, address: &Address, questions: &[&[&str]; 3]) -> bool {
    for _ in 0..2 {
        let Ok(mut connection) = Connection::to_node(settings, address).await else { return false };
        let answers_ping = matches!(connection.ask([command(&["PING"])]).await, Ok([Ok(_)]));
        if !answers_ping || connection.ask(questions.map(command)).await.is_ok() {
            return false;
        }
    }
    true
}

/// Each range is its first and last slot, its primary, then its replicas.
fn read_slots(asked: &Address, reply: &Value) -> Option<(Layout, Vec<Address>)> {
    let node = |node: &Value| {
        let [host, Value::Int(port), ..] = node.as_sequence()? else { return None };
        let host = redis::from_redis_value_ref::<Option<String>>(host).ok()?.unwrap_or_default();
        Some(asked.peer(&host, u16::try_from(*port).ok()?))
    };
    let (mut ranges, mut members) = (Vec::new(), Vec::new());
    for range in reply.as_sequence()? {
        let [Value::Int(first), Value::Int(last), nodes @ ..] = range.as_sequence()? else {
            return None;
        };
        if !(0..=*last).contains(first) || *last >= SLOTS as i64 {
            return None;
        }
        ranges.extend(nodes.first().and_then(node).map(|node| (*first as u16, *last as u16, node)));
        for member in nodes.iter().filter_map(node) {
            if !members.contains(&member) {
                members.push(member);
            }
        }
    }
    (!ranges.is_empty()).then_some((Layout::Cluster(ranges), members))
}
