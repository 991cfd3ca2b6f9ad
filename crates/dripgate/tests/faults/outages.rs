//! What callers see while Redis is away.

use std::time::Duration;

use dripgate::store::RedisStore;
use dripgate::{OnOutage, Policy};
use futures_util::FutureExt;
use testkit::{Redis, free_port, wait_until};
use tokio::runtime::{Builder, Runtime};

use crate::harness::{BRISK, Client, Load, PATIENT, PLENTY, RUNTIME, keys, limit};
use crate::logs;

fn with_fallback(client: &Client, capacity: u64, on_outage: OnOutage) -> Client {
    let policy = Policy::builder("test", [limit(capacity)]).on_outage(on_outage).build().unwrap();
    Client { policy, ..client.clone() }
}

#[test]
fn a_silent_server_costs_one_deadline_and_then_no_wait_at_all() {
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), BRISK, PLENTY);
    let load = client.load(&keys(4));
    load.wait_for_decisions();
    redis.freeze();
    load.wait_for_failures();

    // This outlasts an attempt to reconnect, during which the breaker must stay open.
    let bucket = client.limiter.bucket(&client.policy, "key");
    for _ in 0..15 {
        // It gives other tasks one turn, and waits for nothing.
        let mut call = Box::pin(bucket.try_consume(1));
        let answer = (0..2).find_map(|_| (&mut call).now_or_never()).expect("it does not wait");
        assert!(answer.unwrap_err().is_unavailable());
        std::thread::sleep(Duration::from_millis(100));
    }

    redis.thaw();
    load.wait_for_decisions();
    load.stop().assert_charged_once();
    assert_eq!(client.used("key"), 0);
}

#[test]
fn callers_that_never_pause_do_not_starve_the_recovery() {
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), PATIENT, PLENTY);
    redis.kill();
    // More than any runtime has workers.
    let load = Load::start(&client, &keys(1), 256, Duration::ZERO);
    load.wait_for_failures();
    redis.restart();
    load.wait_for_decisions();
    load.stop().assert_charged_once();
}

#[test]
fn a_blocking_call_on_a_runtimes_only_worker_gets_its_answer_with_or_without_redis() {
    let redis = Redis::start();
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let connecting = RedisStore::builder(&redis.url()).unwrap().deadline(PATIENT).connect();
    let Client { limiter, policy } = Client::on(runtime.block_on(connecting).unwrap(), 10);
    let calls = runtime.spawn(async move {
        let bucket = limiter.bucket(&policy, "key");
        assert_eq!(bucket.blocking().try_consume(1).unwrap().remaining(), 9);
        redis.kill();
        for _ in 0..5 {
            assert!(bucket.blocking().try_consume(1).unwrap_err().is_unavailable());
        }
    });
    runtime.block_on(calls).unwrap();
}

#[test]
fn a_limiter_outlives_the_runtime_that_connected_it() {
    let redis = Redis::start();
    let connecting = RedisStore::builder(&redis.url()).unwrap().deadline(PATIENT).connect();
    let store = Runtime::new().unwrap().block_on(connecting).unwrap();
    assert_eq!(Client::on(store, 10).take("key", 1).unwrap().remaining(), 9);
}

#[test]
fn local_usage_survives_a_flapping_server() {
    let redis = Redis::start();
    let strict = Client::connect(&redis.url(), PATIENT, 10);
    let client = with_fallback(&strict, 10, OnOutage::Local { instances: 1 });
    for remaining in [7, 4, 1] {
        redis.kill();
        let decision = client.take("key", 3).unwrap();
        assert_eq!((decision.degraded(), decision.remaining()), (true, remaining));
        redis.restart();
        assert_eq!(strict.used("key"), 0);
        assert!(!client.take("key", 1).unwrap().degraded());
    }
}

#[test]
fn an_outage_is_logged_once_each_way_and_counted() {
    logs::record();
    let _span = tracing::info_span!("one_outage").entered();
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), PATIENT, PLENTY);
    let load = client.load(&keys(4));
    load.wait_for_decisions();

    redis.kill();
    load.wait_for_failures();
    assert!(client.limiter.health().degraded);
    redis.restart();
    wait_until("the outage ends", || !client.limiter.health().degraded);
    load.wait_for_decisions();

    let failed = load.stop().tallies.iter().map(|tally| tally.failed).sum();
    let health = client.limiter.health();
    assert_eq!((health.outages, health.failed_calls), (1, failed));
    let lines = logs::lines_with("one_outage");
    let [began, ended] = &lines[..] else { panic!("{lines:?}") };
    assert!(began.contains("WARN") && began.contains(&redis.address().to_string()), "{began}");
    assert!(ended.contains("available again"), "{ended}");
}

#[test]
fn a_limiter_that_starts_before_redis_joins_it_later() {
    let port = free_port();
    let builder = RedisStore::builder(&format!("redis://127.0.0.1:{port}")).unwrap();
    let store = RUNTIME.block_on(builder.deadline(PATIENT).connect_or_join_later()).unwrap();
    let client = with_fallback(&Client::on(store, PLENTY), PLENTY, OnOutage::Allow);
    let load = client.load(&keys(4));
    assert_eq!(load.wait_for_failures(), "degraded");

    let _redis = Redis::builder().port(port).start();
    load.wait_for_decisions();
    load.stop().assert_charged_once();
}

#[test]
fn cancelled_calls_disturb_nobody_in_their_batch() {
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), PATIENT, PLENTY);
    let keys = keys(1);
    let load = client.load(&keys);
    let bucket = client.limiter.bucket(&client.policy, &keys[0]);
    for _ in 0..10 {
        (0..100).for_each(|_| drop(bucket.try_consume(1).now_or_never()));
        load.wait_for_decisions();
    }

    let tally = &load.stop().tallies[0];
    assert_eq!(tally.failed, 0);
    assert!((tally.admitted..=tally.admitted + 1000).contains(&client.used(&keys[0])));
}

#[test]
fn the_queue_behind_a_silent_server_is_bounded() {
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), PATIENT, PLENTY);
    let bucket = client.limiter.bucket(&client.policy, "key");
    redis.freeze();
    let mut waiting = Vec::new();
    let turned_away = (0..100_000).find_map(|_| {
        waiting.push(Box::pin(bucket.try_consume(1)));
        (0..2).find_map(|_| waiting.last_mut().unwrap().now_or_never())
    });
    assert!(turned_away.expect("the queue fills").unwrap_err().is_unavailable());

    drop(waiting);
    redis.thaw();
    // Only the few batches that had left are charged.
    assert!(client.used("key") < 10_000);
}

#[test]
fn a_dropped_limiter_closes_its_connections() {
    let redis = Redis::start();
    let client = Client::connect(&redis.url(), PATIENT, 10);
    let _ = client.take("key", 1).unwrap();
    let _ = client.limiter.bucket(&client.policy, "key").blocking().try_consume(1).unwrap();
    drop(client);
    wait_until("only this question is connected", || {
        redis.info("connected_clients").unwrap() == "1"
    });
}
