//! Which node serves which key.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::lane::Lane;
use super::settings::{Address, Settings};
use crate::error::{Error, Result};
use crate::runtime;

pub(super) const SLOTS: usize = 16384;

/// The primaries, as a server has described them.
#[derive(Clone, PartialEq)]
pub(super) enum Layout {
    Single(Address),
    /// The first and last slot of each range, and its primary.
    Cluster(Vec<(u16, u16, Address)>),
}

pub(super) struct Topology {
    pub(super) settings: Arc<Settings>,
    /// The application's runtime, if it is one that keeps running without being driven.
    home: Option<Handle>,
    routes: RwLock<Routes>,
    /// Set for a Cluster, and for a proxy that has answered CROSSSLOT.
    splits_by_slot: AtomicBool,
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

pub(super) struct Node {
    address: Address,
    /// A key that the node serves, and that never exists.
    probe_key: Arc<Mutex<String>>,
    /// Async calls stay on the application's runtime, which spares them two changes of thread.
    home_lane: OnceLock<Lane>,
    /// For blocking calls, and for all calls if there is no home or it has shut down.
    background_lane: OnceLock<Lane>,
}

impl Routes {
    fn place_of(&mut self, address: &Address, prefix: &str) -> u16 {
        let place = self.nodes.iter().position(|node| node.address == *address);
        place.unwrap_or_else(|| {
            let (home_lane, background_lane) = Default::default();
            self.nodes.push(Arc::new(Node {
                address: address.clone(),
                probe_key: Arc::new(Mutex::new(format!("{prefix}{{probe}}"))),
                home_lane,
                background_lane,
            }));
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
    pub(super) fn new(settings: Settings, home: Option<Handle>) -> Self {
        let failure = Error::unavailable(format!("Redis at {} is yet to answer", settings.entry));
        Self {
            settings: Arc::new(settings),
            home,
            routes: RwLock::new(Routes { nodes: Vec::new(), slots: None, failure }),
            splits_by_slot: false.into(),
            trouble: Arc::default(),
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.routes.read().slots.is_some()
    }

    pub(super) fn splits_by_slot(&self) -> bool {
        self.splits_by_slot.load(Relaxed)
    }

    pub(super) fn split_by_slot(&self) {
        self.splits_by_slot.store(true, Relaxed);
    }

    /// Takes up a layout. Nodes that stay keep their connections, and the others' are closed.
    pub(super) fn install(&self, layout: &Layout) {
        let mut routes = self.routes.write();
        match layout {
            Layout::Single(primary) => {
                routes.nodes.retain(|node| node.address == *primary);
                routes.place_of(primary, &self.settings.prefix);
                routes.slots = None;
            }
            Layout::Cluster(ranges) => {
                self.split_by_slot();
                routes.nodes.retain(|node| ranges.iter().any(|(.., owner)| node.address == *owner));
                let mut slots = vec![u16::MAX; SLOTS];
                for (first, last, primary) in ranges {
                    let place = routes.place_of(primary, &self.settings.prefix);
                    slots[usize::from(*first)..=usize::from(*last)].fill(place);
                }
                for (place, node) in (0..).zip(&routes.nodes) {
                    let is_served = |key: &String| slots[usize::from(slot_of(key))] == place;
                    let keys =
                        (0..).map(|number| format!("{}{{probe{number}}}", self.settings.prefix));
                    let mut key = node.probe_key.lock();
                    if !is_served(&key) && slots.contains(&place) {
                        *key = keys.into_iter().find(is_served).unwrap_or_default();
                    }
                }
                routes.slots = Some(slots.into());
                routes.failure = Error::unavailable("no node of the Redis Cluster serves the key");
            }
        }
        // Connecting now spares the first calls the wait.
        for node in &routes.nodes {
            self.usual_lane(node);
        }
    }

    /// Waits until the lane to each node has connected, or has failed to.
    pub(super) async fn wait_for_lanes(&self) {
        let nodes = self.routes.read().nodes.clone();
        let lanes =
            join_all(nodes.iter().map(|node| self.usual_lane(node).breaker.first_attempt()));
        // A lane whose runtime has shut down never reports.
        let _ = tokio::time::timeout(self.settings.connect_timeout(), lanes).await;
    }

    /// Fails if any node is down or takes no writes. Heartbeats keep that true without calls.
    pub(super) fn check_nodes(&self) -> Result<()> {
        let routes = self.routes.read();
        routes.nodes.iter().try_for_each(|node| self.usual_lane(node).breaker.check_writes())
    }

    /// Records why there is no layout yet.
    pub(super) fn set_failure(&self, failure: Error) {
        self.routes.write().failure = failure;
    }

    pub(super) fn route(&self, slot: Option<u16>) -> Result<Arc<Node>> {
        let routes = self.routes.read();
        let place = routes.slots.as_ref().map_or(0, |slots| slots[usize::from(slot.unwrap_or(0))]);
        routes.nodes.get(usize::from(place)).cloned().ok_or_else(|| {
            self.trouble.notify_one();
            routes.failure.clone()
        })
    }

    /// The node that a redirect names. After MOVED it serves `moved_slot` from now on.
    pub(super) fn redirect(&self, address: &Address, moved_slot: Option<u16>) -> Arc<Node> {
        let mut routes = self.routes.write();
        let place = routes.place_of(address, &self.settings.prefix);
        if let Some(slot) = moved_slot {
            routes.slots.iter_mut().for_each(|slots| slots[usize::from(slot)] = place);
            self.trouble.notify_one();
        }
        routes.nodes[usize::from(place)].clone()
    }

    /// The lane for a call from this thread.
    pub(super) fn lane<'a>(&self, node: &'a Node) -> &'a Lane {
        if runtime::is_blocking() { self.background_lane(node) } else { self.usual_lane(node) }
    }

    fn usual_lane<'a>(&self, node: &'a Node) -> &'a Lane {
        let at_home =
            self.home.as_ref().map(|home| node.home_lane.get_or_init(|| self.start(home, node)));
        at_home.filter(|lane| !lane.has_ended()).unwrap_or_else(|| self.background_lane(node))
    }

    fn background_lane<'a>(&self, node: &'a Node) -> &'a Lane {
        node.background_lane.get_or_init(|| self.start(runtime::background(), node))
    }

    fn start(&self, runtime: &Handle, node: &Node) -> Lane {
        let (address, probe_key) = (node.address.clone(), node.probe_key.clone());
        Lane::start(runtime, self.settings.clone(), address, probe_key, self.trouble.clone())
    }
}
