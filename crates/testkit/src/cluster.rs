use std::time::Duration;

use redis::Value;

use crate::ports::BUS_OFFSET;
use crate::server::node_id;
use crate::{Certificates, Redis, Setup, free_port, wait_until};

const SHARDS: usize = 3;
const SLOTS: usize = 16_384;

// Without the last two, a shard that is down takes the others with it, and replicas wander.
const NODE_CONFIG: &str =
    "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-allow-replica-migration no";

/// A Redis Cluster of three primaries and three replicas.
///
/// Its nodes are slow to give up on each other, so that a busy machine causes no failover. A test
/// that wants one calls [`set_node_timeout`](Self::set_node_timeout).
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Redis>,
    setup: Setup,
}

impl Cluster {
    /// Starts it with no password. For other settings see [`Redis::builder`].
    pub fn start() -> Self {
        Redis::builder().start_cluster()
    }

    pub(crate) fn with(setup: Setup) -> Self {
        let ports: Vec<_> = (0..2 * SHARDS).map(|_| free_port()).collect();
        let start = |&port: &u16| {
            let table = node_table(&ports, port);
            Redis::data_node(&setup, port, NODE_CONFIG, &[("nodes.conf", &table)])
        };
        let cluster = Self { nodes: ports.iter().map(start).collect(), setup };
        for (primary, replica) in cluster.nodes.iter().zip(&cluster.nodes[SHARDS..]) {
            replica.wait_to_catch_up_with(primary);
        }
        cluster.wait_until_healthy();
        cluster
    }

    /// The URL that Dripgate connects to. It names the first node only.
    pub fn url(&self) -> String {
        self.nodes[0].url()
    }

    /// The certificates of a Cluster that speaks TLS.
    pub fn certificates(&self) -> &Certificates {
        self.nodes[0].certificates()
    }

    /// Every node: the three original primaries, then their replicas in the same order, then any
    /// that were added.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// The running nodes that call themselves primaries.
    pub fn primaries(&self) -> Vec<&Redis> {
        self.nodes.iter().filter(|node| node.is_primary()).collect()
    }

    /// The slot of a Redis key.
    pub fn slot_of(&self, key: &[u8]) -> u16 {
        let mut connection = self.first_running().connection();
        redis::cmd("CLUSTER").arg("KEYSLOT").arg(key).query(&mut connection).unwrap()
    }

    /// The primary of a slot, as the first running node sees it.
    pub fn owner_of(&self, slot: u16) -> &Redis {
        let ranges: Vec<Vec<Value>> = self.first_running().query("CLUSTER SLOTS");
        let port = ranges.iter().find_map(|range| match &range[..] {
            [Value::Int(first), Value::Int(last), Value::Array(primary), ..] => {
                (*first..=*last).contains(&slot.into()).then(|| &primary[1])
            }
            _ => None,
        });
        let owner = self.nodes.iter().find(|node| port == Some(&Value::Int(node.port().into())));
        owner.expect("the slot has an owner")
    }

    /// Sets how long a node may be silent before the others replace it.
    pub fn set_node_timeout(&self, silence: Duration) {
        for node in self.running() {
            node.run(&format!("CONFIG SET cluster-node-timeout {}", silence.as_millis()));
        }
    }

    /// Waits until every running node reports `cluster_state:ok`.
    pub fn wait_until_healthy(&self) {
        for node in self.running() {
            wait_until("the Cluster is up", || {
                node.query::<String>("CLUSTER INFO").contains("cluster_state:ok")
            });
        }
    }

    /// Adds a primary that has no slots. It is the last of [`nodes`](Self::nodes).
    pub fn add_primary(&mut self) {
        let newcomer = Redis::data_node(&self.setup, free_port(), NODE_CONFIG, &[]);
        let id: String = newcomer.query("CLUSTER MYID");
        for node in self.running() {
            newcomer.run(&format!("CLUSTER MEET 127.0.0.1 {}", node.port()));
        }
        for node in self.running() {
            wait_until("the nodes have met", || {
                node.query::<String>("CLUSTER NODES").contains(&id)
                    && newcomer.query::<String>("CLUSTER NODES").contains(&id_of(node))
            });
        }
        self.nodes.push(newcomer);
        self.wait_until_healthy();
    }

    /// Moves a slot and its keys, as `redis-cli --cluster reshard` does.
    pub fn move_slot(&self, slot: u16, to: &Redis) {
        let from = self.owner_of(slot);
        self.begin_move(slot, from, to);
        self.move_keys(slot, from, to);
        self.finish_move(slot, from, to);
    }

    /// The first step of a move: from here on, keys that `from` lacks are answered with ASK.
    pub fn begin_move(&self, slot: u16, from: &Redis, to: &Redis) {
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id_of(from)));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id_of(to)));
    }

    /// The second step of a move: hands over the slot's keys, one at a time.
    pub fn move_keys(&self, slot: u16, from: &Redis, to: &Redis) {
        let next_key = || from.query::<Vec<Vec<u8>>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"));
        while let Some(key) = next_key().pop() {
            let mut migrate = redis::cmd("MIGRATE");
            migrate.arg("127.0.0.1").arg(to.port()).arg(key).arg(0).arg(30_000);
            if let Some(password) = &self.setup.password {
                migrate.arg("AUTH").arg(password);
            }
            migrate.exec(&mut from.connection()).expect("the key moves");
        }
    }

    /// The last step of a move: from here on, `from` answers with MOVED.
    pub fn finish_move(&self, slot: u16, from: &Redis, to: &Redis) {
        let assign = format!("CLUSTER SETSLOT {slot} NODE {}", id_of(to));
        for node in [to, from].into_iter().chain(self.primaries()) {
            node.run(&assign);
        }
    }

    fn running(&self) -> impl Iterator<Item = &Redis> {
        self.nodes.iter().filter(|node| node.is_running())
    }

    fn first_running(&self) -> &Redis {
        self.running().next().expect("a node is running")
    }
}

fn id_of(node: &Redis) -> String {
    node.query("CLUSTER MYID")
}

/// The `nodes.conf` of a Cluster that has formed already, which spares it seconds of gossip.
fn node_table(ports: &[u16], own_port: u16) -> String {
    let mut table = String::new();
    for (index, &port) in ports.iter().enumerate() {
        let shard = index % SHARDS;
        let (id, bus, epoch) = (node_id(port), port + BUS_OFFSET, shard + 1);
        let myself = if port == own_port { "myself," } else { "" };
        let role = if index < SHARDS {
            let (first, last) = (shard * SLOTS / SHARDS, (shard + 1) * SLOTS / SHARDS - 1);
            format!("master - 0 0 {epoch} connected {first}-{last}")
        } else {
            format!("slave {} 0 0 {epoch} connected", node_id(ports[shard]))
        };
        table += &format!("{id} 127.0.0.1:{port}@{bus} {myself}{role}\n");
    }
    table + &format!("vars currentEpoch {SHARDS} lastVoteEpoch 0\n")
}
