use std::collections::HashMap;
use std::time::Duration;

use crate::server::node_id;
use crate::{Certificates, Redis, Setup, free_port, wait_until};

const NAME: &str = Sentinel::NAME;

/// A primary and a replica, watched by three sentinels with a quorum of two.
///
/// The sentinels are slow to give up on a primary, so that a busy machine causes no failover. A
/// test that wants one calls [`set_down_after`](Self::set_down_after).
#[derive(Debug)]
pub struct Sentinel {
    sentinels: [Redis; 3],
    nodes: [Redis; 2],
    url: String,
}

impl Sentinel {
    /// The name under which the sentinels know the primary.
    pub const NAME: &str = "limits";

    /// Starts it with no passwords. For other settings see [`Redis::builder`].
    pub fn start() -> Self {
        Redis::builder().start_sentinel()
    }

    pub(crate) fn with(setup: &Setup) -> Self {
        let primary = Redis::data_node(setup, free_port(), "", &[]);
        let follow = format!("replicaof 127.0.0.1 {}", primary.port());
        let replica = Redis::data_node(setup, free_port(), &follow, &[]);
        replica.wait_to_catch_up_with(&primary);
        let nodes = [primary, replica];

        let ports = [(); 3].map(|()| free_port());
        let sentinels = ports.map(|port| start_sentinel(setup, port, &ports, &nodes));
        for sentinel in &sentinels {
            wait_until("the sentinel sees the replica", || {
                let replicas: Vec<HashMap<String, String>> =
                    sentinel.query(&format!("SENTINEL REPLICAS {NAME}"));
                replicas.iter().any(|it| it["flags"] == "slave" && it["master-link-status"] == "ok")
            });
        }

        let hosts = sentinels.each_ref().map(|sentinel| sentinel.address().to_string()).join(",");
        let mut url = format!("{}{hosts}/{NAME}", setup.url_start("+sentinel"));
        if let Some(password) = &setup.sentinel_password {
            url += &format!("?sentinel_password={password}");
        }
        Self { sentinels, nodes, url }
    }

    /// The URL that Dripgate connects to, with the passwords if there are any.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The certificates of a topology that speaks TLS.
    pub fn certificates(&self) -> &Certificates {
        self.nodes[0].certificates()
    }

    /// The three sentinels.
    pub fn sentinels(&self) -> &[Redis] {
        &self.sentinels
    }

    /// Both data nodes, the original primary first.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// The node that the first running sentinel has announced as the primary.
    pub fn primary(&self) -> &Redis {
        &self.nodes[self.primary_index()]
    }

    /// The other data node.
    pub fn replica(&self) -> &Redis {
        &self.nodes[1 - self.primary_index()]
    }

    /// Sets how long a primary may be silent before the sentinels replace it.
    pub fn set_down_after(&self, silence: Duration) {
        let millis = silence.as_millis();
        for sentinel in self.running_sentinels() {
            sentinel.run(&format!("SENTINEL SET {NAME} down-after-milliseconds {millis}"));
        }
    }

    /// Orders a failover and waits until the new primary is announced.
    pub fn fail_over(&self) {
        let successor = self.replica();
        // Ordered again if the sentinel refuses or abandons it; while one runs, more are refused.
        wait_until("the ordered failover ends", || {
            let done = self.primary().port() == successor.port();
            if !done && !successor.is_primary() {
                let _ = self.first_sentinel().try_query::<()>(&format!("SENTINEL FAILOVER {NAME}"));
            }
            done
        });
    }

    /// Waits until `node` is announced as the primary.
    pub fn wait_for_primary(&self, node: &Redis) {
        wait_until("the sentinels announce the primary", || self.primary().port() == node.port());
    }

    fn primary_index(&self) -> usize {
        // Unlike GET-MASTER-ADDR-BY-NAME, this changes at the moment of `+switch-master`.
        let primary: HashMap<String, String> =
            self.first_sentinel().query(&format!("SENTINEL MASTER {NAME}"));
        usize::from(primary["port"] != self.nodes[0].port().to_string())
    }

    fn first_sentinel(&self) -> &Redis {
        self.running_sentinels().next().expect("a sentinel is running")
    }

    fn running_sentinels(&self) -> impl Iterator<Item = &Redis> {
        self.sentinels.iter().filter(|sentinel| sentinel.is_running())
    }
}

/// Starts a sentinel that knows the replica and its peers, which spares it seconds of discovery.
fn start_sentinel(setup: &Setup, port: u16, all_ports: &[u16], nodes: &[Redis; 2]) -> Redis {
    let mut lines = vec![
        format!("sentinel myid {}", node_id(port)),
        format!("sentinel monitor {NAME} 127.0.0.1 {} 2", nodes[0].port()),
        format!("sentinel known-replica {NAME} 127.0.0.1 {}", nodes[1].port()),
        // A split vote is held again after twice this time.
        format!("sentinel failover-timeout {NAME} 4000"),
    ];
    for &peer in all_ports.iter().filter(|&&peer| peer != port) {
        lines.push(format!("sentinel known-sentinel {NAME} 127.0.0.1 {peer} {}", node_id(peer)));
    }
    if let Some(password) = &setup.password {
        lines.push(format!("sentinel auth-pass {NAME} {password:?}"));
    }
    if let Some(password) = &setup.sentinel_password {
        lines.push(format!("requirepass {password:?}"));
    }
    let mut setup = setup.clone();
    setup.password = setup.sentinel_password.take();
    Redis::launch(setup, port, &lines.join("\n"), &[], &["--sentinel"])
}
