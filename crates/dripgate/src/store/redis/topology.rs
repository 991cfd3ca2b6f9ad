//! Which node serves which key.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::sync::Notify;

use super::job::Job;
use super::node::Node;
use super::read_mostly::ReadMostly;
use super::settings::{Address, Settings};
use crate::error::{Error, Result};

pub(super) const SLOTS: usize = 16384;

/// The primaries, as a server has described them.
#[derive(Clone, PartialEq)]
pub(super) enum Layout {
    Single(Address),
    /// A proxy such as twemproxy. It hangs up on commands that have no key, and routes a script by its
    /// first key alone, so each call has one.
    Proxy(Address),
    /// The first and last slot of each range, and its primary.
    Cluster(Vec<(u16, u16, Address)>),
}

impl Layout {
    pub(super) fn primaries(&self) -> HashSet<&Address> {
        match self {
            Self::Single(primary) | Self::Proxy(primary) => [primary].into(),
            Self::Cluster(ranges) => ranges.iter().map(|(.., primary)| primary).collect(),
        }
    }

    fn serves(&self, primary: &Address, key: &str) -> bool {
        let (Self::Cluster(ranges), slot) = (self, slot_of(key)) else { return true };
        ranges
            .iter()
            .any(|(first, last, owner)| (*first..=*last).contains(&slot) && owner == primary)
    }

    /// A key that one of the layout's primaries serves, and that is no bucket's.
    pub(super) fn probe_key(&self, primary: &Address, prefix: &str) -> String {
        let mut keys = (0..).map(|number| format!("{prefix}{{probe{number}}}"));
        keys.find(|key| self.serves(primary, key)).unwrap_or_default()
    }
}

pub(super) struct Topology {
    pub(super) settings: Arc<Settings>,
    routes: ReadMostly<Routes>,
    /// Set for a Cluster, and for a proxy that has answered CROSSSLOT.
    splits_by_slot: AtomicBool,
    /// Set for a [`Layout::Proxy`].
    is_key_by_key: AtomicBool,
    /// Asks for the layout to be looked up again.
    pub(super) trouble: Arc<Notify>,
}

struct Routes {
    nodes: Vec<Arc<Node>>,
    /// For a Cluster, each slot's place in `nodes`.
    slots: Option<Box<[u16]>>,
    /// What calls get while no node is known.
    failure: Error,
}

impl Routes {
    fn place_of(&mut self, address: &Address, topology: &Topology) -> u16 {
        let place = self.nodes.iter().position(|node| node.peer.address == *address);
        place.unwrap_or_else(|| {
            let (settings, trouble) = (topology.settings.clone(), topology.trouble.clone());
            self.nodes.push(Arc::new(Node::start(settings, address.clone(), trouble)));
            self.nodes.len() - 1
        }) as u16
    }
}

/// The slot of a key from [`bucket_name`](crate::store::call::bucket_name), whose tag is never empty.
pub(super) fn slot_of(key: &str) -> u16 {
    let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS as u16
}

impl Topology {
    pub(super) fn new(settings: Settings) -> Self {
        let failure = Error::unavailable(format!("Redis at {} is yet to answer", settings.entry));
        Self {
            settings: Arc::new(settings),
            routes: ReadMostly::new(Routes { nodes: Vec::new(), slots: None, failure }),
            splits_by_slot: false.into(),
            is_key_by_key: false.into(),
            trouble: Arc::default(),
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.routes.read().slots.is_some()
    }

    pub(super) fn splits_by_slot(&self) -> bool {
        self.splits_by_slot.load(Relaxed)
    }

    pub(super) fn is_key_by_key(&self) -> bool {
        self.is_key_by_key.load(Relaxed)
    }

    /// Whether any node has had a call since the last time. If so, the others are to be sent a write,
    /// since only that shows a shard that is full.
    pub(super) fn probe_uncalled_nodes(&self) -> bool {
        let routes = self.routes.read();
        let (called, others): (Vec<_>, Vec<_>) =
            routes.nodes.iter().partition(|node| node.peer.was_called.swap(false, Relaxed));
        if !called.is_empty() {
            others.iter().for_each(|node| node.peer.needs_write.store(true, Relaxed));
        }
        !called.is_empty()
    }

    pub(super) fn split_by_slot(&self) {
        self.splits_by_slot.store(true, Relaxed);
    }

    /// Takes up a layout. Nodes that stay keep their connections, and the others' are closed.
    pub(super) fn install(&self, layout: &Layout) {
        let (primaries, mut routes) = (layout.primaries(), self.routes.write());
        self.is_key_by_key.store(matches!(layout, Layout::Proxy(_)), Relaxed);
        routes.nodes.retain(|node| primaries.contains(&node.peer.address));
        match layout {
            Layout::Single(primary) | Layout::Proxy(primary) => {
                routes.place_of(primary, self);
                routes.slots = None;
            }
            Layout::Cluster(ranges) => {
                self.split_by_slot();
                let mut slots = vec![u16::MAX; SLOTS];
                for (first, last, primary) in ranges {
                    let place = routes.place_of(primary, self);
                    slots[usize::from(*first)..=usize::from(*last)].fill(place);
                }
                for node in &routes.nodes {
                    let (address, mut key) = (&node.peer.address, node.peer.probe_key.lock());
                    if !layout.serves(address, &key) {
                        *key = layout.probe_key(address, &self.settings.prefix);
                    }
                }
                routes.slots = Some(slots.into());
                routes.failure = Error::unavailable("no node of the Redis Cluster serves the key");
            }
        }
    }

    /// Waits until the lane to each node has connected, or has failed to.
    pub(super) async fn wait_for_lanes(&self) {
        let nodes = self.routes.read().nodes.clone();
        let lanes = join_all(nodes.iter().map(|node| node.peer.breaker.first_attempt.wait()));
        let _ = tokio::time::timeout(self.settings.connect_timeout(), lanes).await;
    }

    /// Fails if there is no node yet, or if any is known to be down or to take no writes.
    pub(super) fn check_nodes(&self) -> Result<()> {
        let routes = self.routes.read();
        if routes.nodes.is_empty() {
            return Err(routes.failure.clone());
        }
        routes.nodes.iter().try_for_each(|node| node.peer.breaker.check_writes())
    }

    /// Fails if none is known yet.
    #[cfg(feature = "http")]
    pub(super) fn primaries(&self) -> Result<Vec<Address>> {
        let routes = self.routes.read();
        let addresses = Vec::from_iter(routes.nodes.iter().map(|node| node.peer.address.clone()));
        if addresses.is_empty() { Err(routes.failure.clone()) } else { Ok(addresses) }
    }

    /// Records why there is no layout yet.
    pub(super) fn set_failure(&self, failure: Error) {
        self.routes.write().failure = failure;
    }

    /// Queues a job for `node`, or else for the node that serves its slot.
    pub(super) fn submit(&self, job: Job, node: Option<&Node>) -> Result<()> {
        let routes = self.routes.read();
        node.map_or_else(|| self.node_of(&routes, job.slot.unwrap_or(0)), Ok)?.submit(job)
    }

    /// The primary that serves a slot, unless it is known to be down.
    #[cfg(feature = "http")]
    pub(super) fn owner_of(&self, slot: u16) -> Result<Address> {
        let peer = self.node_of(&self.routes.read(), slot)?.peer.clone();
        peer.breaker.check().map(|()| peer.address.clone())
    }

    fn node_of<'a>(&self, routes: &'a Routes, slot: u16) -> Result<&'a Node> {
        let place = routes.slots.as_ref().map_or(0, |slots| slots[usize::from(slot)]);
        routes.nodes.get(usize::from(place)).map(Arc::as_ref).ok_or_else(|| {
            self.trouble.notify_one();
            routes.failure.clone()
        })
    }

    /// The node that a redirect names. After MOVED it serves `moved_slot` from now on.
    pub(super) fn redirect(&self, address: &Address, moved_slot: Option<u16>) -> Arc<Node> {
        let mut routes = self.routes.write();
        let place = routes.place_of(address, self);
        if let Some(slot) = moved_slot {
            routes.slots.iter_mut().for_each(|slots| slots[usize::from(slot)] = place);
            self.trouble.notify_one();
        }
        routes.nodes[usize::from(place)].clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use testkit::{Proxy, Redis};

    use super::{Address, Layout};
    use crate::clock::Clock;
    use crate::engine::{Operation, Step};
    use crate::store::{Call, RedisStore, Reply, Response, Store};
    use crate::{Key, MINUTE, Policy};

    #[tokio::test]
    async fn a_call_that_waits_at_a_retired_node_goes_to_its_successor() {
        let redis = Redis::start();
        let proxy = Proxy::start(redis.address());
        let store = RedisStore::builder(&proxy.url()).unwrap().deadline(MINUTE);
        let store = store.connect().await.unwrap();
        let policy = Policy::new("api", ["100/day".parse().unwrap()]).unwrap();
        let (key, operation) = (Key::from("alice"), Operation::Take { cost: 1 });
        let steps = &[Step { policy: &policy, key: &key, operation }];
        let take = || store.apply(Call { steps, clock: &Clock::Monotonic });
        let pause = |milliseconds| tokio::time::sleep(Duration::from_millis(milliseconds));

        proxy.set_delay(Duration::from_millis(300));
        let in_flight = join_all((0..12).map(|_| take()));
        // One call is too few to follow twelve, so it gathers.
        let gathered = async {
            pause(50).await;
            take().await
        };
        let retire = async {
            pause(100).await;
            store.topology.install(&Layout::Single(Address::Tcp("127.0.0.1".into(), redis.port())));
        };
        let (_, gathered, ()) = tokio::join!(in_flight, gathered, retire);
        let Reply(Response::Applied(answer)) = gathered.unwrap() else {
            panic!("it is one bucket")
        };
        assert!(answer.outcomes[0].refusal.is_none());
    }
}
