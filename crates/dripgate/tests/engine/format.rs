//! What one release stores, every later one must read. Never change a sample here; add one.

use std::time::SystemTime;

use dripgate::store::{Call, RedisStore, Reply, Store, Write};
use dripgate::{Algorithm, Calendar, DAY, HOUR, Limit, MINUTE, Policy, RateLimiter, SECOND};
use testkit::Redis;

use crate::fixture::*;
use crate::waiting::Waiter;

const KEY: &str = "rl:{acme}:al%3Aice:api";

/// Format 1, after 3 tokens were taken, 2 more a second later, and a hold-off of a minute began.
const VERSION_1: &str = include_str!("format-1.hex");

/// Format 1 with notes: a leaky 10/min took 2, and then a leaky 20/min queued a call.
const VERSION_1_WITH_NOTES: &str = include_str!("format-1-notes.hex");

fn every_algorithm() -> Policy {
    let limits = [
        Limit::token_bucket("greedy").refill_greedy(10, DAY),
        Limit::token_bucket("interval").refill_intervally(20, DAY).initial_tokens(15),
        Limit::leaky_bucket("leaky", 30, SECOND),
        Limit::fixed_window("fixed", 40, DAY),
        Limit::calendar_window("calendar", 50, Calendar::Month, "UTC"),
        Limit::sliding_counter("counter", 60, DAY),
        Limit::sliding_log("log", 70, HOUR),
    ];
    Policy::new("api", limits).unwrap()
}

fn on(redis: &Redis) -> Fixture {
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect_blocking();
    Fixture::new(RateLimiter::new(store.unwrap()))
}

fn unhex(text: &str) -> Vec<u8> {
    hex::decode(text.split_whitespace().collect::<String>()).unwrap()
}

fn sample() -> Vec<u8> {
    unhex(VERSION_1)
}

fn set(redis: &Redis, value: &[u8]) {
    redis::cmd("SET").arg(KEY).arg(value).exec(&mut redis.connection()).unwrap();
}

#[test]
fn format_1_is_read_whole() {
    let redis = Redis::start();
    set(&redis, &sample());
    let (f, policy) = (on(&redis), every_algorithm());
    let bucket = f.limiter.bucket(&policy, ("acme", "al:ice"));
    f.clock.advance(SECOND);
    bucket.take(1).waits(MINUTE);
    f.clock.advance(MINUTE);
    bucket.take(1).leaves(0);
    let left =
        || bucket.blocking().inspect().unwrap().iter().map(|l| l.remaining()).collect::<Vec<_>>();
    assert_eq!(left(), [4, 9, 0, 34, 44, 54, 64]);
    f.clock.advance(HOUR - MINUTE - SECOND);
    assert_eq!(left()[6], 67);
}

#[test]
fn format_1_keeps_booked_turns_and_other_versions() {
    let redis = Redis::start();
    set(&redis, &unhex(VERSION_1_WITH_NOTES));
    let f = on(&redis);
    for (rate, wait) in [("20/min", 9), ("10/min", 18)] {
        let policy = policy("api", limit(Algorithm::LeakyBucket, rate));
        assert_eq!(f.limiter.bucket(&policy, ("acme", "al:ice")).wait_for(1), wait * SECOND);
    }

    // A waiter goes after the turn that is stored, and a write keeps it.
    let policy = policy("api", limit(Algorithm::LeakyBucket, "20/min"));
    let bucket = f.limiter.bucket(&policy, ("acme", "al:ice"));
    bucket.blocking().add_tokens(20).unwrap();
    let turn = bucket.wait_for(1);
    assert_eq!(turn, 6 * SECOND);
    let mut waiter = Waiter::start(&bucket, 1);
    f.clock.advance(turn - MICROSECOND);
    assert!(waiter.is_waiting());
    f.clock.advance(SECOND);
    waiter.finish();
}

#[test]
fn this_release_writes_format_1() {
    let redis = Redis::start();
    let (f, policy) = (on(&redis), every_algorithm());
    let bucket = f.limiter.bucket(&policy, ("acme", "al:ice"));
    assert!(bucket.take(3).allowed());
    f.clock.advance(SECOND);
    assert!(bucket.take(2).allowed());
    bucket.blocking().hold_off(MINUTE).unwrap();
    assert_eq!(hex::encode(redis.query::<Vec<u8>>(&format!("GET {KEY}"))), hex::encode(sample()));
}

#[test]
fn a_foreign_or_newer_value_fails_its_own_calls_and_is_left_untouched() {
    let redis = Redis::start();
    let f = on(&redis);
    let newer = [b"\xD7g\x02", &sample()[3..]].concat();
    let values = [&b""[..], b"42", &[7; 64], &[7; 5000], &sample()[..100], &newer];
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingLog] {
        let policy = policy("api", limit(algorithm, "10/min"));
        let (bad, good) =
            (f.limiter.bucket(&policy, ("acme", "al:ice")), f.limiter.bucket(&policy, 1));
        for value in values.map(Some).into_iter().chain([None]) {
            redis.run("FLUSHALL");
            value.map_or_else(|| redis.run(&format!("HSET {KEY} a b")), |value| set(&redis, value));
            let before: Vec<u8> = redis.query(&format!("DUMP {KEY}"));
            let together =
                async { tokio::join!(bad.try_consume(1), good.try_consume(1), bad.reset()) };
            let (consumed, neighbour, reset) = pollster::block_on(together);
            neighbour.unwrap().leaves(9);
            for error in [
                consumed.unwrap_err(),
                reset.unwrap_err(),
                bad.blocking().try_consume(1).unwrap_err(),
            ] {
                let cause = if value == Some(&newer) { "newer release" } else { "did not write" };
                let text = error.to_string();
                assert!(
                    error.is_unreadable() && text.contains(KEY) && text.contains(cause),
                    "{text}"
                );
            }
            assert_eq!(redis.query::<Vec<u8>>(&format!("DUMP {KEY}")), before);
            assert_eq!(redis.query::<i64>(&format!("TTL {KEY}")), -1);
        }
    }
}

#[test]
fn no_damage_to_a_value_causes_a_panic_or_harms_other_buckets() {
    struct Fixed(Vec<u8>);
    impl Store for Fixed {
        async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
            Ok(call.evaluate(SystemTime::now(), [Some(&self.0)])?.0)
        }
    }
    let redis = Redis::start();
    let (on_redis, policy) = (on(&redis), every_algorithm());
    let mut rng = fastrand::Rng::with_seed(1);
    let plain = Policy::new("plain", [rate("1500/day")]).unwrap();
    let neighbour = on_redis.limiter.bucket(&plain, ("acme", "bob"));
    for left in (0..1500).rev() {
        let mut value = sample();
        for _ in 0..rng.usize(1..4) {
            let place = rng.usize(3..value.len());
            value[place] = [0, 1, 0xFF, rng.u8(..)][rng.usize(..4)];
        }
        set(&redis, &value);
        let custom = Fixture::new(RateLimiter::new(Fixed(value)));
        let [damaged, on_custom] = [&on_redis, &custom].map(|f| {
            f.clock.set(SystemTime::UNIX_EPOCH + DAY * 20_000 + 2 * MINUTE);
            f.limiter.bucket(&policy, ("acme", "al:ice"))
        });
        // Sent together, so that the neighbour shares the damaged bucket's script call.
        let together = async { tokio::join!(damaged.try_consume(1), neighbour.try_consume(1)) };
        let (result, beside) = pollster::block_on(together);
        beside.unwrap().leaves(left);
        for result in [result, on_custom.blocking().try_consume(1)] {
            assert!(result.as_ref().err().is_none_or(|e| e.is_unreadable()), "{result:?}");
        }
    }
}

#[test]
fn a_log_that_expired_ahead_of_its_records_starts_anew() {
    struct Damaged;
    impl Store for Damaged {
        async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
            let mut value = sample();
            // Its ban, and when the last of its seven entries expires.
            value[4..11].fill(0);
            value[11 + 6 * 52 + 24..][..7].fill(0);
            let (reply, writes) = call.evaluate(SystemTime::now(), [Some(value)])?;
            let [Write::Put { value, .. }] = &writes[..] else { panic!("{writes:?}") };
            call.evaluate(SystemTime::now(), [Some(value)]).map(|_| reply)
        }
    }
    let (f, policy) = (Fixture::new(RateLimiter::new(Damaged)), every_algorithm());
    f.limiter.bucket(&policy, "alice").blocking().hold_off(HOUR).expect("what it wrote reads");
    let log = Policy::new("api", [Limit::sliding_log("log", 70, HOUR)]).unwrap();
    assert_eq!(f.limiter.bucket(&log, "alice").blocking().try_consume(1).unwrap().remaining(), 69);
}

#[test]
fn a_ttl_always_covers_the_buckets_life_with_little_to_spare() {
    let redis = Redis::start();
    let limiter = RateLimiter::new(connect(&redis.url()));
    let greedy = Policy::new("greedy", [rate("1000/s"), rate("1000/h")]).unwrap();
    for policy in [greedy, policy("log", limit(Algorithm::SlidingLog, "1000/h"))] {
        let bucket = limiter.bucket(&policy, "key");
        for _ in 0..300 {
            let decision = bucket.take(1);
            let life = decision.full_after();
            let key: String = redis.query("RANDOMKEY");
            let ttl = std::time::Duration::from_millis(redis.query(&format!("PTTL {key}")));
            assert!(SystemTime::now() + ttl >= decision.decided_at() + life, "{ttl:?} < {life:?}");
            assert!(ttl <= life * 3 / 2 + 3 * SECOND, "{ttl:?} for {life:?}");
        }
        bucket.blocking().reset().unwrap();
    }
}
