//! The Redis store under full load while its servers fail, held to its promised times.
//! `scripts/chaos` runs these one at a time.

#[path = "../../../dripgate/tests/faults/harness.rs"]
#[expect(dead_code, reason = "the quick fault tests use the rest")]
mod harness;

use std::thread::sleep;
use std::time::{Duration, Instant};

use dripgate::{Limit, MINUTE, OnOutage, Policy, SECOND};
use testkit::{Cluster, Proxy, Redis, Sentinel, wait_until};

use crate::harness::{BRISK, Client, Load, Outcome, PLENTY, RUNTIME, keys, limit, served_by, slot};

/// By how much a call may miss its deadline when 100 callers and the servers share two cores.
const SCHEDULING_NOISE: Duration = Duration::from_millis(100);
const RECOVERY: Duration = Duration::from_secs(2);

/// A hundred callers that never pause.
fn full_load(client: &Client, keys: &[String]) -> Load {
    let load = Load::start(client, keys, 100, Duration::ZERO);
    load.wait_for_decisions();
    load
}

fn assert_deadlines_held(outcome: &Outcome) {
    let slowest = outcome.tallies.iter().map(|tally| tally.slowest).max().unwrap();
    println!("    the slowest call took {slowest:.0?}");
    assert!(slowest <= BRISK + SCHEDULING_NOISE);
}

/// Call it at the moment when Redis is healthy again. From `limit` on, no call may fail.
fn assert_recovers_within(limit: Duration, load: Load) -> Outcome {
    let healthy = Instant::now();
    sleep(limit + SECOND);
    load.wait_for_decisions();
    let outcome = load.stop();
    let failures = outcome.tallies.iter().filter_map(|tally| tally.last_failure.as_ref());
    let (failed_at, cause) = failures.max().expect("the fault was felt");
    let took = failed_at.saturating_duration_since(healthy);
    println!("    the last call failed {took:.0?} after Redis was healthy");
    assert!(took <= limit, "{cause}");
    assert_deadlines_held(&outcome);
    outcome
}

fn assert_calls_arrive_within_a_second(primary: &Redis) {
    let announced = Instant::now();
    wait_until("calls reach the new primary", || primary.info("cmdstat_evalsha").is_some());
    println!("    calls arrived {:.0?} after the announcement", announced.elapsed());
    assert!(announced.elapsed() <= SECOND);
}

#[test]
fn an_ordered_sentinel_failover_is_followed_within_a_second() {
    let group = Sentinel::start();
    let (old, new) = (group.primary(), group.replica());
    let load = full_load(&Client::connect(&group.url(), BRISK, PLENTY), &keys(50));
    group.fail_over();
    assert_calls_arrive_within_a_second(new);

    // The old primary still takes writes, and any that it takes now are lost.
    sleep(SECOND);
    let lost = old.info("cmdstat_evalsha");
    wait_until("the old primary is demoted", || !old.is_primary());
    assert_eq!(old.info("cmdstat_evalsha"), lost);
    let outcome = load.stop();
    assert!(outcome.tallies.iter().all(|tally| tally.failed == 0));
    outcome.assert_never_overcharged();
}

fn fail_under_sentinel(fault: fn(&Redis)) {
    let group = Sentinel::start();
    group.set_down_after(SECOND);
    let (old, new) = (group.primary(), group.replica());
    let load = full_load(&Client::connect(&group.url(), BRISK, PLENTY), &keys(50));
    fault(old);
    group.wait_for_primary(new);
    assert_recovers_within(SECOND, load).assert_never_overcharged();
}

#[test]
fn one_killed_sentinel_primary_is_replaced_within_a_second() {
    fail_under_sentinel(Redis::kill);
}

#[test]
fn one_frozen_sentinel_primary_is_replaced_within_a_second() {
    fail_under_sentinel(Redis::freeze);
}

fn fail_a_shard(fault: fn(&Redis)) {
    let cluster = Cluster::start();
    cluster.set_node_timeout(2 * SECOND);
    let (primary, replica) = (&cluster.nodes()[0], &cluster.nodes()[3]);
    let [sick_keys, healthy_keys] = served_by(&cluster, primary, &keys(50));
    let client = Client::connect(&cluster.url(), BRISK, PLENTY);
    let (sick, healthy) = (full_load(&client, &sick_keys), full_load(&client, &healthy_keys));
    fault(primary);
    wait_until("the replica takes over", || replica.is_primary());
    assert_recovers_within(RECOVERY, sick).assert_never_overcharged();
    healthy.stop().assert_exact();
}

#[test]
fn one_killed_cluster_primary_fails_only_its_own_keys_and_only_until_it_is_replaced() {
    fail_a_shard(Redis::kill);
}

#[test]
fn one_frozen_cluster_primary_fails_only_its_own_keys_and_only_until_it_is_replaced() {
    fail_a_shard(Redis::freeze);
}

#[test]
fn resharding_every_slot_in_use_fails_no_call_and_admits_exactly_the_capacity() {
    const CAPACITY: u64 = 20_000;
    let mut cluster = Cluster::start();
    let keys = keys(50);
    let load = full_load(&Client::connect(&cluster.url(), BRISK, CAPACITY), &keys);
    cluster.add_primary();
    let primaries = cluster.primaries();
    let mut moves = 0;
    while moves < keys.len() || load.tallies().iter().any(|tally| tally.refused == 0) {
        let slot = slot(&cluster, &keys[moves % keys.len()]);
        let owner = cluster.owner_of(slot).port();
        let place = primaries.iter().position(|node| node.port() == owner).unwrap();
        cluster.move_slot(slot, primaries[(place + 1) % primaries.len()]);
        moves += 1;
    }
    println!("    {moves} slots moved");

    let outcome = load.stop();
    outcome.assert_exact();
    assert!(outcome.tallies.iter().all(|tally| tally.admitted == CAPACITY));
    assert_deadlines_held(&outcome);
}

#[test]
fn limiting_resumes_soon_after_a_restart() {
    let redis = Redis::start();
    let load = full_load(&Client::connect(&redis.url(), BRISK, PLENTY), &keys(50));
    redis.kill();
    sleep(5 * SECOND);
    redis.restart();
    assert_recovers_within(RECOVERY, load).assert_never_overcharged();
}

#[test]
fn limiting_resumes_soon_after_connections_were_left_half_open() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address());
    let load = full_load(&Client::connect(&proxy.url(), BRISK, PLENTY), &keys(50));
    proxy.blackhole();
    sleep(3 * SECOND);
    proxy.heal();
    assert_recovers_within(RECOVERY, load).assert_charged_once();
}

#[test]
fn two_hundred_replies_cut_short_charge_nobody_twice() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address());
    let load = full_load(&Client::connect(&proxy.url(), BRISK, PLENTY), &keys(50));
    for _ in 0..200 {
        load.wait_for_decisions();
        proxy.cut_mid_reply();
    }
    assert_recovers_within(RECOVERY, load).assert_charged_once();
}

// Its name sorts first, so no earlier test has left freed memory that could hide growth.
#[test]
fn a_full_minute_of_outage_leaves_memory_flat() {
    let resident_kib = || memory_stats::memory_stats().unwrap().physical_mem as i64 / 1024;
    let redis = Redis::start();
    let policy = Policy::builder("test", [limit(PLENTY)]);
    let client = Client {
        policy: policy.on_outage(OnOutage::Local { instances: 1 }).build().unwrap(),
        ..Client::connect(&redis.url(), BRISK, PLENTY)
    };
    let load = full_load(&client, &keys(1000));
    redis.freeze();
    load.wait_for_failures();

    let before = resident_kib();
    sleep(60 * SECOND);
    let growth = resident_kib() - before;
    let calls: u64 = load.tallies().iter().map(|tally| tally.failed).sum();
    println!("    memory grew by {growth} KiB over {calls} calls");
    assert!(growth < 1024);

    redis.thaw();
    assert_recovers_within(RECOVERY, load).assert_charged_once();
}

/// Twice the rate arrives on two instances, and each caller gives up after 200 ms.
#[test]
fn waiters_who_give_up_leave_the_others_the_full_rate() {
    let redis = Redis::start();
    for (limit, rate) in [
        ("50/s".parse().unwrap(), 50),
        (Limit::leaky_bucket("pace", 50, SECOND), 50),
        (Limit::leaky_bucket("pace", 2000, SECOND), 2000),
    ] {
        redis.run("FLUSHALL");
        let policy = Policy::new("paced", [limit]).unwrap();
        let limiters = [(); 2].map(|()| Client::connect(&redis.url(), BRISK, 1).limiter);
        let passes = RUNTIME.block_on(async {
            let (start, mut calls) = (Instant::now(), tokio::task::JoinSet::new());
            for number in 0..rate * 2 * 6 {
                tokio::time::sleep_until((start + SECOND * number / (rate * 2)).into()).await;
                let instance = number as usize % 2;
                let bucket = limiters[instance].bucket(&policy, ()).into_owned();
                calls.spawn(async move {
                    let call = tokio::time::timeout(SECOND / 5, bucket.consume(1, MINUTE)).await;
                    let second = start.elapsed().as_secs();
                    (call.ok()?.unwrap().allowed() && (2..6).contains(&second)).then_some(instance)
                });
            }
            calls.join_all().await
        });
        let of = |instance| passes.iter().filter(|it| **it == Some(instance)).count() as f64 / 4.0;
        println!("    {} and {} a second passed under {rate}/s", of(0), of(1));
        assert!((0.95..=1.01).contains(&((of(0) + of(1)) / f64::from(rate))));
        assert!(of(0).min(of(1)) >= f64::from(rate) / 3.0);
    }
}
