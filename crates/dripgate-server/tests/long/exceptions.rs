//! Two servers keep their exceptions while Redis loses them, and are held to their second.

use std::time::{Duration, Instant};

use serde_json::json;
use testkit::{Cluster, Redis, Sentinel, wait_until};

use crate::support::{Dripgate, Launch, rule};

const SECOND: Duration = Duration::from_secs(1);
const KEY: &str = "rl:{exceptions}";
const NAMES: [&str; 4] = ["early", "removed", "late", "after"];

fn start(url: &str) -> Dripgate {
    Launch::rules(&rule("1000/s")).args(&["--redis", url]).start()
}

/// Those of `NAMES` that the server refuses as blocked.
fn blocked(server: &Dripgate) -> String {
    let status = |name| server.api("consume", json!({"rule": "all", "key": name})).status;
    Vec::from_iter(NAMES.into_iter().filter(|name| status(*name) == 403)).join(" ")
}

/// Tells the first server, once Redis takes it, and gives the other a second to obey.
fn change([told, other]: &[Dripgate; 2], verb: &str, name: &str) {
    wait_until("Redis takes it", || {
        told.api(verb, json!({"caller": format!("name={name}")})).status == 200
    });
    let made = Instant::now();
    wait_until("the other obeys", || blocked(other).contains(name) == (verb == "block"));
    println!("    the other server obeyed {verb} after {:.0?}", made.elapsed());
    assert!(made.elapsed() < SECOND);
}

/// `fall_behind` keeps the later changes from whatever is left after `fail`.
fn survive(url: &str, fall_behind: impl FnOnce(), fail: impl FnOnce(&dyn Fn())) {
    let mut servers = [(); 2].map(|()| start(url));
    change(&servers, "block", "early");
    change(&servers, "block", "removed");
    fall_behind();
    change(&servers, "unblock", "removed");
    change(&servers, "block", "late");
    let assert_held = || servers.iter().for_each(|it| assert_eq!(blocked(it), "early late"));
    fail(&assert_held);
    wait_until("they are written back", || {
        assert_held();
        servers.iter().any(|it| it.output().contains("now written back"))
    });
    servers.reverse();
    change(&servers, "block", "after");
    drop(servers);
    assert_eq!(blocked(&start(url)), "early late after");
}

/// The replica stays up, but its primary lets nobody in any more.
fn cut_off(replica: &Redis, primary: &Redis) {
    replica.wait_to_catch_up_with(primary);
    primary.run("ACL SETUSER default -psync -sync");
    primary.run("CLIENT KILL TYPE replica");
}

#[test]
fn exceptions_survive_an_empty_restart() {
    let redis = Redis::start();
    survive(
        &redis.url(),
        || (),
        |assert_held| {
            redis.kill();
            assert_held();
            redis.restart();
        },
    );
}

#[test]
fn exceptions_survive_a_sentinel_failover_to_a_replica_that_lags() {
    let group = Sentinel::start();
    group.set_down_after(SECOND);
    let (old, new) = (group.primary(), group.replica());
    survive(
        &group.url(),
        || cut_off(new, old),
        |assert_held| {
            old.kill();
            assert_held();
            group.wait_for_primary(new);
        },
    );
}

#[test]
fn exceptions_survive_a_cluster_failover_to_a_replica_that_lags() {
    let cluster = Cluster::start();
    cluster.set_node_timeout(2 * SECOND);
    let old = cluster.owner_of(cluster.slot_of(KEY.as_bytes()));
    let follows = |node: &&Redis| node.info("master_port") == Some(old.port().to_string());
    let new = cluster.nodes().iter().find(follows).unwrap();
    survive(
        &cluster.url(),
        || cut_off(new, old),
        |assert_held| {
            old.kill();
            assert_held();
            wait_until("the replica takes over", || new.is_primary());
        },
    );
}

#[test]
fn a_change_among_100_000_exceptions_arrives_within_a_second() {
    let redis = Redis::start();
    let servers = [(); 2].map(|()| start(&redis.url()));
    for page in 0..25 {
        let block = |it| json!({"kind": "block", "caller": format!("name=user-{page}-{it}")});
        let all = json!({"exceptions": Vec::from_iter((0..4000).map(block))});
        assert_eq!(servers[0].api("exceptions/import", all).json()["imported"], 4000);
    }
    assert_eq!(servers[1].control("/v1/exceptions?top=0").send().json()["total"], 100_000);
    change(&servers, "block", "early");
    let (stored, began) = (redis.query::<u64>(&format!("STRLEN {KEY}")), Instant::now());
    assert_eq!(blocked(&start(&redis.url())), "early");
    println!("    they take {stored} bytes, and a server started in {:.1?}", began.elapsed());
}
