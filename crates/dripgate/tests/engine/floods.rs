//! Refusals from the last-known state.

use std::time::Duration;

use dripgate::{Algorithm, HOUR, Limit, MINUTE, Policy, RateLimiter, Refusal, SECOND};
use testkit::Redis;

use crate::fixture::*;

/// A limiter with the local first pass, and another instance without.
fn instances(redis: &Redis) -> (Fixture, RateLimiter) {
    let store = connect(&redis.url());
    let f = Fixture::new(RateLimiter::new(store.clone()).with_local_first_pass());
    let other = RateLimiter::new(store).with_clock(f.clock.clone());
    (f, other)
}

const RENEWAL: Duration = Duration::from_millis(100);

fn script_calls(redis: &Redis) -> u64 {
    let stats = redis.info("cmdstat_evalsha").unwrap();
    stats.split(['=', ',']).nth(1).unwrap().parse().unwrap()
}

#[test]
fn by_default_a_flood_asks_redis_every_100_ms_and_gets_the_exact_wait_for_any_cost() {
    let redis = Redis::start();
    let f = Fixture::new(RateLimiter::new(connect(&redis.url())));
    let exact = f.beside(dripgate::store::MemoryStore::new());
    for algorithm in BURSTY.into_iter().chain([Algorithm::LeakyBucket]) {
        let policy = policy(algorithm.name(), limit(algorithm, "200/h"));
        let [bucket, twin] = [&f.limiter, &exact].map(|limiter| limiter.bucket(&policy, ()));
        for cost in [1, 2, 1].repeat(55) {
            f.clock.advance(MICROSECOND * 700);
            assert_eq!(bucket.take(cost), twin.take(cost), "{algorithm}");
        }
        let before = script_calls(&redis);
        for call in 0..1000 {
            f.clock.advance(SECOND / 1000);
            assert_eq!(bucket.take(call % 210 + 1), twin.take(call % 210 + 1), "{algorithm}");
        }
        assert_eq!(script_calls(&redis) - before, 10, "{algorithm}");
    }
}

#[test]
fn a_flooded_log_gives_the_exact_wait_after_a_costly_call_has_passed() {
    let f = Fixture::new(RateLimiter::new(connect(&STANDALONE.url())));
    let bucket = f.bucket([Limit::sliding_log("log", 60, MINUTE)]);
    for _ in 0..60 {
        assert!(bucket.take(1).allowed());
        f.clock.advance(SECOND / 2);
    }
    f.clock.advance(SECOND * 32 - RENEWAL);
    (0..10).for_each(|_| bucket.take(5).waits(RENEWAL));
    f.clock.advance(RENEWAL);
    bucket.take(5).leaves(0);
    bucket.take(5).waits(SECOND * 5 / 2);
}

#[test]
fn a_log_that_is_too_long_to_remember_still_gets_exact_waits() {
    let f = Fixture::new(RateLimiter::new(connect(&STANDALONE.url())));
    let bucket = f.bucket([Limit::sliding_log("long", 3000, HOUR)]);
    for _ in 0..3000 {
        assert!(bucket.take(1).allowed());
        f.clock.advance(SECOND);
    }
    for cost in [1, 1, 1, 1, 1, 1, 700, 700, 1500, 1] {
        bucket.take(cost).waits(10 * MINUTE + SECOND * (cost as u32 - 1));
    }
}

#[test]
fn a_flooded_bucket_sees_changes_made_here_at_once_and_others_within_100_ms() {
    let store = connect(&STANDALONE.url());
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let (policy, other) = (policy("api", rate("2/h")), f.beside(store));
    let bucket = f.limiter.bucket(&policy, ());
    assert_eq!(bucket.passes_of(20), 2);
    bucket.blocking().add_tokens(1).unwrap();
    assert_eq!(bucket.passes_of(20), 1);

    other.bucket(&policy, ()).blocking().reset().unwrap();
    f.clock.advance(RENEWAL - MICROSECOND);
    assert_eq!(bucket.passes_of(20), 0);
    f.clock.advance(MICROSECOND);
    assert_eq!(bucket.passes_of(20), 2);
}

#[test]
fn a_flood_admits_nothing_that_another_instance_has_taken() {
    let store = connect(&STANDALONE.url());
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let (policy, other) = (policy("api", rate("1/50ms")), f.beside(store));
    assert_eq!(f.limiter.bucket(&policy, ()).passes_of(20), 1);
    f.clock.advance(RENEWAL / 2);
    other.bucket(&policy, ()).take(1).leaves(0);
    assert_eq!(f.limiter.bucket(&policy, ()).passes_of(20), 0);
}

#[test]
fn a_flood_under_two_rules_stays_off_the_store_and_still_earns_its_ban() {
    let store = Switched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let site = policy("site", rate("10/h"));
    let user = Policy::builder("user", [rate("12/h")]).ban(2 * HOUR).build().unwrap();
    let both = f.limiter.bucket(&site, ()).and(&user, "alice");
    let passes = (0..1000).filter(|_| both.blocking().try_consume(1).unwrap().allowed());
    assert_eq!((passes.count(), store.calls()), (10, 14));
    both.blocking().try_consume(3).unwrap().waits(2 * HOUR);
    assert_eq!(f.limiter.bucket(&user, "alice").take(1).refusal(), Some(Refusal::Banned));
}

#[test]
fn the_first_pass_starts_at_the_first_refusal() {
    let redis = Redis::start();
    let (f, _) = instances(&redis);
    let bucket = f.bucket([rate("3/min")]);
    bucket.take(2).leaves(1);
    bucket.take(2).waits(20 * SECOND);
    let before = redis.info("cmdstat_evalsha").unwrap();
    f.clock.advance(SECOND / 2);
    (0..100).for_each(|_| bucket.take(2).waits(19 * SECOND + SECOND / 2));
    bucket.take(3).waits(39 * SECOND + SECOND / 2);
    assert_eq!(redis.info("cmdstat_evalsha").unwrap(), before);

    assert_eq!(bucket.take(4).refusal(), Some(Refusal::TooCostly));
    bucket.take(1).leaves(0);
}

#[test]
fn it_refuses_no_longer_than_the_retry_time() {
    let (f, _) = instances(&STANDALONE);
    let bucket = f.bucket([rate("1/100ms")]);
    assert_eq!(bucket.passes_of(3), 1);
    f.clock.advance(SECOND / 10);
    bucket.take(1).leaves(0);
}

#[test]
fn tokens_given_here_count_at_once_and_those_given_elsewhere_within_a_second() {
    let (f, other) = instances(&STANDALONE);
    let (tight, loose) = (policy("api", rate("1/h")), policy("api", rate("2/h")));
    let bucket = f.limiter.bucket(&tight, "key");
    let hold = bucket.blocking().reserve(1).unwrap();
    assert_eq!(bucket.passes_of(2), 0);
    hold.blocking().cancel().unwrap();
    assert_eq!(bucket.passes_of(3), 1);
    bucket.blocking().add_tokens(1).unwrap();
    assert_eq!(bucket.passes_of(3), 1);
    bucket.blocking().reset().unwrap();
    assert_eq!(bucket.passes_of(3), 1);
    f.limiter.bucket(&loose, "key").take(1).leaves(0);
    assert_eq!(bucket.passes_of(1), 0);

    other.bucket(&tight, "key").blocking().reset().unwrap();
    bucket.take(1).waits(60 * MINUTE);
    f.clock.advance(SECOND);
    bucket.take(1).leaves(0);
}

#[test]
fn a_remembered_wait_is_the_one_that_redis_would_give() {
    let (f, _) = instances(&STANDALONE);
    let (quick, slow) = (policy("quick", rate("1/s")), policy("slow", rate("1/h")));
    let both = f.limiter.bucket(&quick, ()).and(&slow, ());
    both.blocking().try_consume(1).unwrap().leaves(0);
    (0..2).for_each(|_| both.blocking().try_consume(1).unwrap().waits(60 * MINUTE));

    let bucket = f.bucket([rate("10/10min")]);
    bucket.take(7).leaves(3);
    bucket.take(5).waits(2 * MINUTE);
    bucket.take(3).leaves(0);
    bucket.take(5).waits(5 * MINUTE);
}

#[test]
fn on_a_cluster_a_flooded_group_still_tells_how_its_other_bucket_stands() {
    let f = Fixture::new(RateLimiter::new(connect(&CLUSTER.url())));
    let (user, site) = (policy("user", rate("1/h")), policy("site", rate("1000/h")));
    for _ in 0..10 {
        let hold = f.limiter.bucket(&user, "alice").and(&site, ()).blocking().reserve(1).unwrap();
        assert_eq!(Vec::from_iter(hold.decisions().map(|it| it.remaining())), [0, 999]);
    }
}
