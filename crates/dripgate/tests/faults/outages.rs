//! What callers see while Redis is away.

use std::net::Ipv4Addr;
use std::time::Duration;

use dripgate::store::RedisStore;
use dripgate::{HOUR, OnOutage, Policy, SECOND};
use futures_util::FutureExt;
use testkit::{Cluster, Proxy, Redis, free_port, wait_until};
use tokio::runtime::{Builder, Runtime};

use crate::harness::{BRISK, Client, Load, PATIENT, PLENTY, RUNTIME, keys, limit};
use crate::logs;

const LOCAL: OnOutage = OnOutage::Local { instances: 1 };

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
        // These give the runtime a lane of its own, which a blocking waiter must not need.
        let paced = Policy::new("paced", ["1/20ms".parse().unwrap()]).unwrap();
        for _ in 0..50 {
            let _ = bucket.estimate(1).await.unwrap();
        }
        for _ in 0..3 {
            assert!(limiter.bucket(&paced, ()).blocking().consume(1, HOUR).unwrap().allowed());
        }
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
fn what_a_flapping_server_missed_is_charged_to_it_each_time() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address());
    let observer = Client::connect(&redis.url(), PATIENT, 20);
    let strict = Client::connect(&proxy.url(), PATIENT, 20);
    let client = with_fallback(&strict, 20, LOCAL);
    for used in [3, 6, 9] {
        proxy.retarget((Ipv4Addr::LOCALHOST, free_port()).into());
        proxy.cut_all();
        wait_until("the breaker opens", || RUNTIME.block_on(strict.limiter.check()).is_err());
        // A check that lost its connection fails before the breaker has opened.
        assert!(RUNTIME.block_on(strict.limiter.check()).is_err());
        let decision = client.take("key", 3).unwrap();
        assert_eq!((decision.degraded(), decision.remaining()), (true, 20 - used));
        proxy.retarget(redis.address());
        wait_until("the debt is paid", || observer.used("key") >= used);
        assert_eq!((observer.used("key"), client.used("key")), (used, used));
    }
}

#[test]
fn a_stall_pardons_nobody_on_either_of_two_instances() {
    let redis = Redis::start();
    let instances = [(); 2].map(|()| Client::connect(&redis.url(), BRISK, 30));
    let instances = instances.map(|it| with_fallback(&it, 30, OnOutage::Local { instances: 2 }));
    // A busy machine may stall Redis by itself.
    let from_redis = |client: &Client, key, cost| {
        wait_until("Redis decides", || !client.take(key, 0).unwrap().degraded());
        let _ = client.take(key, cost).unwrap();
    };
    let banned = instances[0].limiter.bucket(&instances[0].policy, "banned");
    wait_until("the ban is stored", || banned.blocking().hold_off(HOUR).is_ok());
    for (key, cost) in [("spent", 30), ("partly", 18), ("banned", 0)] {
        from_redis(&instances[0], key, cost);
        from_redis(&instances[1], key, 0);
    }

    redis.freeze();
    for client in &instances {
        let passes = |key| (0..40).filter(|_| client.take(key, 1).unwrap().allowed()).count();
        assert_eq!(["spent", "banned", "partly"].map(passes), [0, 0, 6]);
    }
    redis.thaw();
    let observer = Client::connect(&redis.url(), PATIENT, 30);
    wait_until("both debts are paid", || observer.used("partly") == 30);
    let bucket = observer.limiter.bucket(&observer.policy, "partly");
    let wait = bucket.blocking().estimate(1).unwrap().retry_after().unwrap();
    assert!(wait <= HOUR, "a call was charged twice: {wait:?}");
}

#[test]
fn a_runtime_that_is_held_up_past_the_deadline_reads_the_answer_that_has_come() {
    let redis = Redis::start();
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let connecting = RedisStore::builder(&redis.url()).unwrap().deadline(SECOND).connect();
    let Client { limiter, policy } = Client::on(runtime.block_on(connecting).unwrap(), 10);
    let calls = runtime.spawn(async move {
        let bucket = limiter.bucket(&policy, "key");
        // These give the runtime a lane of its own, which the pause then holds up too.
        for _ in 0..200 {
            let _ = bucket.estimate(1).await.unwrap();
        }
        // The pause begins before the call is sent, and then after.
        for turns in [0, 5] {
            let pause = async {
                for _ in 0..turns {
                    tokio::task::yield_now().await;
                }
                std::thread::sleep(SECOND * 3 / 2);
            };
            assert!(tokio::join!(bucket.try_consume(1), pause).0.unwrap().allowed());
        }
        assert_eq!(limiter.health().outages, 0);
    });
    runtime.block_on(calls).unwrap();
}

#[test]
fn a_full_server_or_shard_is_unhealthy_until_it_has_room() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    for (url, node) in [(redis.url(), &redis), (cluster.url(), cluster.primaries()[1])] {
        let Client { limiter, policy } = Client::connect(&url, PATIENT, 10);
        let check = || RUNTIME.block_on(limiter.check());
        node.run("CONFIG SET maxmemory 1");
        wait_until("the check fails, with no call to show it", || check().is_err());
        for _ in 0..4 {
            std::thread::sleep(SECOND / 2);
            let _read = limiter.bucket(&policy, "key").blocking().estimate(1);
            assert!(limiter.health().degraded);
        }
        assert!(check().unwrap_err().to_string().contains("OOM"));
        node.run("CONFIG SET maxmemory 0");
        wait_until("it is healthy", || check().is_ok() && !limiter.health().degraded);
    }
}

#[test]
fn what_a_full_server_refused_is_charged_once_it_has_room() {
    let redis = Redis::start();
    let client = with_fallback(&Client::connect(&redis.url(), PATIENT, 10), 10, LOCAL);
    assert_eq!(client.take("key", 4).unwrap().remaining(), 6);
    redis.run("CONFIG SET maxmemory 1");
    let passes =
        (0..20).filter(|_| client.used("key") == 4 && client.take("key", 1).unwrap().allowed());
    assert_eq!(passes.count(), 6);
    redis.run("CONFIG SET maxmemory 0");
    wait_until("the debt is paid", || client.used("key") == 10);
}

#[test]
fn reads_and_callers_who_hang_up_do_not_erase_what_a_full_server_is_owed() {
    let redis = Redis::start();
    let client = with_fallback(&Client::connect(&redis.url(), PATIENT, 10), 10, LOCAL);
    redis.run("CONFIG SET maxmemory 1");
    let caller = |number| {
        let bucket = client.limiter.bucket(&client.policy, "key").into_owned();
        RUNTIME.spawn(async move {
            let mut passes = 0;
            for _ in 0..200 {
                match number {
                    0 => drop(bucket.estimate(1).await),
                    1 => drop(bucket.estimate(1).now_or_never()),
                    _ => passes += u64::from(bucket.try_consume(1).await.unwrap().allowed()),
                }
                tokio::task::yield_now().await;
            }
            passes
        })
    };
    let passes = [0, 1, 2, 3].map(caller).map(|caller| RUNTIME.block_on(caller).unwrap());
    assert_eq!(passes.iter().sum::<u64>(), 10);
    redis.run("CONFIG SET maxmemory 0");
    assert!(!client.take("key", 1).unwrap().allowed());
    wait_until("the debt is paid", || client.used("key") == 10);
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
    for round in 0..10 {
        let cancel = |call| client.limiter.bucket(&client.policy, (round, call));
        (0..100).for_each(|call| drop(cancel(call).try_consume(1).now_or_never()));
        load.wait_for_decisions();
    }

    let tally = &load.stop().tallies[0];
    assert_eq!((tally.failed, client.used(&keys[0])), (0, tally.admitted));
    // A cancelled call may have left already. It is then charged, once.
    for key in (0..10).flat_map(|round| (0..100).map(move |call| (round, call))) {
        let limits = client.limiter.bucket(&client.policy, key).blocking().inspect().unwrap();
        assert!(PLENTY - limits[0].remaining() <= 1, "{key:?}");
    }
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
