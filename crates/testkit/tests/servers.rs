//! The faults that the kit promises really happen.

use std::net::TcpStream;
use std::time::Duration;

use redis::{Client, Connection, RedisResult};
use testkit::{Cluster, Proxy, Redis};

fn connect(url: String) -> Connection {
    Client::open(url).unwrap().get_connection().unwrap()
}

fn increment(connection: &mut Connection) -> RedisResult<u64> {
    redis::cmd("INCR").arg("count").query(connection)
}

#[test]
fn a_server_restarts_empty_and_stops_when_dropped() {
    let redis = Redis::builder().password("secret").start();
    assert_eq!(increment(&mut connect(redis.url())), Ok(1));
    redis.restart();
    assert_eq!(increment(&mut connect(redis.url())), Ok(1));

    let address = redis.address();
    redis.freeze();
    drop(redis);
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn sentinels_with_tls_and_passwords_fail_over() {
    let group = Redis::builder().tls().password("data").sentinel_password("watch").start_sentinel();
    group.fail_over();
    assert_eq!(group.primary().port(), group.nodes()[1].port());
    assert!(group.primary().is_primary());
}

#[test]
fn a_slot_moves_to_a_new_shard_with_its_keys() {
    let mut cluster = Cluster::start();
    let slot = cluster.slot_of(b"count");
    cluster.owner_of(slot).run("INCR count");
    cluster.add_primary();
    cluster.move_slot(slot, &cluster.nodes()[6]);
    assert_eq!(cluster.owner_of(slot).port(), cluster.nodes()[6].port());
    assert_eq!(increment(&mut cluster.nodes()[6].connection()), Ok(2));
}

#[test]
fn a_cut_command_ran_and_a_blackholed_one_did_not() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address());

    let mut cut = connect(proxy.url());
    proxy.cut_mid_reply();
    assert!(increment(&mut cut).is_err());

    let mut half_open = connect(proxy.url());
    half_open.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    proxy.blackhole();
    proxy.heal();
    assert!(increment(&mut half_open).unwrap_err().is_timeout());

    assert_eq!(increment(&mut connect(proxy.url())), Ok(2));
}
