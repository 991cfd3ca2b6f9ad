use dripgate::{MINUTE, RateLimiter, Refusal, SECOND};
use testkit::Redis;

use crate::fixture::*;

/// A limiter with the local first pass, and another instance without.
fn instances(redis: &Redis) -> (Fixture, RateLimiter) {
    let store = connect(&redis.url());
    let f = Fixture::new(RateLimiter::new(store.clone()).with_local_first_pass());
    let other = RateLimiter::new(store).with_clock(f.clock.clone());
    (f, other)
}

#[test]
fn a_flood_stays_off_redis_and_gets_the_right_wait() {
    let redis = Redis::start();
    let (f, _) = instances(&redis);
    let bucket = f.bucket([rate("3/min")]);
    bucket.take(2).leaves(1);
    bucket.take(2).waits(20 * SECOND);
    let before = redis.info("cmdstat_evalsha").unwrap();
    f.clock.advance(SECOND / 2);
    (0..100).for_each(|_| bucket.take(2).waits(19 * SECOND + SECOND / 2));
    assert!(!bucket.take(3).allowed());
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
