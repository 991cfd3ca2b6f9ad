//! What is kept in Redis, and that it is exact under concurrent calls.

use std::time::Duration;

use dripgate::Algorithm::{FixedWindow, SlidingCounter, SlidingLog, TokenBucket};
use dripgate::{Limit, ManualClock, Policy, SECOND};
use futures_util::future::join_all;
use redis::Commands;
use testkit::{Redis, wait_until};

use crate::access::assert_says;
use crate::harness::{Client, PATIENT, PLENTY, RUNTIME, keys, stored_name};

/// Sends 5,000 calls from 64 clients to one bucket of 1,000.
pub(crate) fn assert_a_crowd_shares_one_limit(url: &str) {
    let clients: Vec<_> = (0..64).map(|_| Client::connect(url, PATIENT, 1000)).collect();
    let calls = clients.iter().cycle().take(5000).cloned().map(|client| {
        RUNTIME.spawn(async move {
            client.limiter.bucket(&client.policy, "crowd").try_consume(1).await.unwrap()
        })
    });
    let decisions = RUNTIME.block_on(join_all(calls)).into_iter().map(Result::unwrap);
    let mut remainders: Vec<_> =
        decisions.filter(|it| it.allowed()).map(|it| it.remaining()).collect();
    remainders.sort();
    assert_eq!(remainders, Vec::from_iter(0..1000));
}

pub(crate) fn assert_a_script_flush_goes_unnoticed(url: &str, nodes: &[Redis]) {
    let flush = || nodes.iter().for_each(|node| node.run("SCRIPT FLUSH"));
    let client = Client::connect(url, PATIENT, 10);
    assert_eq!(client.take("flushed", 3).unwrap().remaining(), 7);
    flush();
    assert_eq!(client.take("flushed", 1).unwrap().remaining(), 6);

    let load = Client::connect(url, PATIENT, PLENTY).load(&keys(10));
    for _ in 0..5 {
        flush();
        load.wait_for_decisions();
    }
    load.stop().assert_exact();
}

#[test]
fn a_crowd_shares_one_limit() {
    assert_a_crowd_shares_one_limit(&Redis::start().url());
}

#[test]
fn a_script_flush_goes_unnoticed() {
    let redis = [Redis::start()];
    assert_a_script_flush_goes_unnoticed(&redis[0].url(), &redis);
}

#[test]
fn a_foreign_or_newer_value_fails_only_its_own_bucket_and_is_left_alone() {
    // A ban takes the policy from the uniform script to the short one.
    [None, Some(SECOND)].into_iter().for_each(assert_foreign_values_are_left_alone);
}

fn assert_foreign_values_are_left_alone(ban: Option<Duration>) {
    let redis = Redis::start();
    let mut client = Client::connect(&redis.url(), PATIENT, 10);
    let policy = Policy::builder("test", client.policy.limits().to_vec());
    client.policy = ban.into_iter().fold(policy, |it, ban| it.ban(ban)).build().unwrap();
    let mut connection = redis.connection();
    let _ = client.take("model", 1).unwrap();
    let ours: Vec<u8> = connection.get(stored_name("model")).unwrap();
    let mut newer = ours.clone();
    newer[2] += 1;
    let strings: [(_, &[u8]); 6] = [
        ("newer", &newer),
        ("text", b"hello"),
        ("empty", b""),
        ("nul", b"\0"),
        ("cut", &ours[..ours.len() - 1]),
        ("same-size", &vec![0xFF; ours.len()]),
    ];
    for (key, value) in strings {
        let () = connection.set(stored_name(key), value).unwrap();
    }
    let () = connection.rpush(stored_name("list"), "item").unwrap();

    for key in strings.map(|(key, _)| key).into_iter().chain(["list"]) {
        let snapshot = || {
            let name = stored_name(key);
            (
                redis.query::<Vec<u8>>(&format!("DUMP {name}")),
                redis.query::<i64>(&format!("TTL {name}")),
            )
        };
        let before = snapshot();
        let (bucket, neighbor) = (client.limiter.bucket(&client.policy, key), format!("by-{key}"));
        let neighbor = client.limiter.bucket(&client.policy, &neighbor);
        let (take, beside) = RUNTIME
            .block_on(async { tokio::join!(bucket.try_consume(1), neighbor.try_consume(1)) });
        assert_eq!(beside.unwrap().remaining(), 9);

        let groups = [
            bucket.clone().and(&client.policy, format!("by-{key}")),
            neighbor.clone().and(&client.policy, key),
        ];
        let [first, second] = groups.map(|group| group.blocking().try_consume(1));
        assert_eq!(neighbor.blocking().estimate(1).unwrap().remaining(), 9, "{key}");

        let bucket = bucket.blocking();
        let errors = [take, first, second, bucket.estimate(1)].map(Result::unwrap_err);
        let changes = [bucket.add_tokens(1), bucket.reset()].map(Result::unwrap_err);
        for error in errors.into_iter().chain(changes) {
            assert!(error.is_unreadable(), "{key}: {error}");
            assert_says(&error, &stored_name(key));
            assert_says(&error, if key == "newer" { "newer release" } else { "did not write" });
        }
        assert_eq!(snapshot(), before, "{key}");
    }
    assert_eq!(client.limiter.health().outages, 0);
}

#[test]
fn a_busy_key_outlives_its_usage_though_most_writes_leave_its_ttl_alone() {
    let redis = Redis::start();
    let limiter = Client::connect(&redis.url(), PATIENT, 1).limiter;
    for algorithm in [TokenBucket, FixedWindow, SlidingLog, SlidingCounter] {
        // A ban takes the policy from the uniform script to the short one.
        for ban in [None, Some(SECOND)] {
            let limit = Limit::new("limit", algorithm, "200/day".parse().unwrap());
            let policy =
                ban.into_iter().fold(Policy::builder("test", [limit]), |it, ban| it.ban(ban));
            let (policy, key) = (policy.build().unwrap(), format!("{algorithm}-{}", ban.is_some()));
            let bucket = limiter.bucket(&policy, &key);
            for left in (0..200).rev() {
                let remaining = bucket.blocking().try_consume(1).unwrap().remaining();
                let ttl =
                    Duration::from_millis(redis.query(&format!("PTTL {}", stored_name(&key))));
                let full_in =
                    bucket.blocking().estimate(200).unwrap().retry_after().unwrap_or_default();
                assert!(remaining >= left && ttl >= full_in, "{key}: {ttl:?} of {full_in:?}");
            }
        }
    }
}

#[test]
fn groups_that_are_partly_refused_leave_exact_counts_and_lasting_keys() {
    let redis = Redis::start();
    let limiter = Client::connect(&redis.url(), PATIENT, 1).limiter;
    let policy = |rate: &str| Policy::new("test", [rate.parse().unwrap()]).unwrap();
    let (own, shared) = (policy("50/day"), policy("1000/day"));
    let group = |user| limiter.bucket(&own, user).and(&shared, "site");
    // Eve runs out in the middle of the fifth batch, when most writes already leave the TTL alone.
    let batch = Vec::from_iter(["eve"; 12].into_iter().chain(["al"]).map(group));
    let passed = [(); 6].map(|()| {
        let decisions = RUNTIME.block_on(join_all(batch.iter().map(|it| it.try_consume(1))));
        decisions.into_iter().filter(|it| it.as_ref().unwrap().allowed()).count()
    });
    assert_eq!(passed, [13, 13, 13, 13, 3, 1]);
    for (policy, key, size, left) in
        [(&own, "eve", 50, 0), (&own, "al", 50, 44), (&shared, "site", 1000, 944)]
    {
        let ttl = Duration::from_millis(redis.query(&format!("PTTL {}", stored_name(key))));
        let whole = limiter.bucket(policy, key).blocking().estimate(size).unwrap();
        assert!(whole.remaining() == left && Some(ttl) >= whole.retry_after(), "{key}: {whole}");
    }
}

#[test]
fn a_bucket_that_fills_within_a_second_outlives_its_refill() {
    let redis = Redis::start();
    let limiter = Client::connect(&redis.url(), PATIENT, 1).limiter;
    let limit = Limit::token_bucket("brief").capacity(1).refill_greedy(3, SECOND);
    let policy = Policy::new("test", [limit]).unwrap();

    let one_instant = limiter.clone().with_clock(ManualClock::new());
    let bucket = one_instant.bucket(&policy, "still");
    assert_eq!((0..10).filter(|_| bucket.blocking().try_consume(1).unwrap().allowed()).count(), 1);

    let bucket = limiter.bucket(&policy, "running");
    let calls = (0..10).map(|_| bucket.blocking().try_consume(1).unwrap());
    let passed: Vec<_> = calls.filter(|it| it.allowed()).map(|it| it.decided_at()).collect();
    assert!(!passed.is_empty() && passed.windows(2).all(|pair| pair[0] + SECOND / 3 <= pair[1]));
}

#[test]
fn every_key_has_a_ttl_and_the_database_empties() {
    const KEYS_WITHOUT_TTL: &str = "
        local found = {}
        for _, key in ipairs(redis.call('KEYS', '*')) do
          if redis.call('PTTL', key) == -1 then found[#found + 1] = key end
        end
        return found";
    let redis = Redis::start();
    let brief = Duration::from_millis(100);
    let limits = [
        Limit::token_bucket("greedy").refill_greedy(5, brief),
        Limit::token_bucket("interval").refill_intervally(5, brief),
        Limit::fixed_window("fixed", 5, brief),
        Limit::sliding_log("log", 500, brief),
        Limit::sliding_counter("counter", 5, brief),
        Limit::leaky_bucket("leaky", 5, brief),
    ];
    let policies =
        limits.map(|it| Policy::builder(it.name(), [it.clone()]).ban(brief).build().unwrap());

    let mix_operations = |seed| {
        let limiter = Client::connect(&redis.url(), PATIENT, 1).limiter;
        let (mut random, mut connection) = (fastrand::Rng::with_seed(seed), redis.connection());
        for _ in 0..60 {
            let bucket = limiter.bucket(&policies[random.usize(..policies.len())], random.u8(..4));
            let (cost, verb) = (random.u64(1..4), random.u8(..8));
            let operation = async {
                match verb {
                    0 => bucket.add_tokens(cost).await,
                    1 => bucket.reset().await,
                    2 => bucket.hold_off(brief).await,
                    3 => bucket.reserve(2).await?.settle(cost).await,
                    4 => bucket.consume_up_to(cost).await.map(drop),
                    _ => bucket.try_consume(cost).await.map(drop),
                }
            };
            RUNTIME.block_on(operation).unwrap();
            let lasting: Vec<String> =
                redis::cmd("EVAL").arg(KEYS_WITHOUT_TTL).arg(0).query(&mut connection).unwrap();
            assert_eq!(lasting, [""; 0]);
        }
    };
    std::thread::scope(|scope| {
        for seed in 0..20 {
            scope.spawn(move || mix_operations(seed));
        }
    });
    wait_until("the database is empty", || redis.query::<u64>("DBSIZE") == 0);
    assert_ne!(redis.info("expired_keys").unwrap(), "0");
}
