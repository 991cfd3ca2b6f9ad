use dripgate::{Algorithm, HOUR, Limit, MINUTE, Policy, SECOND};

use crate::fixture::*;

#[test]
fn a_lowered_or_raised_limit_applies_at_once_and_keeps_history() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let [ten, five, twenty] =
                ["10/min", "5/min", "20/min"].map(|rate| policy("api", limit(algorithm, rate)));
            let under = |policy| f.limiter.bucket(policy, algorithm.name());
            under(&ten).take(8).leaves(2);
            let refused = under(&five).take(1);
            assert_eq!((refused.allowed(), refused.remaining()), (false, 0));
            assert_eq!(under(&twenty).left(), 12);
            under(&twenty).take(1).leaves(11);
            under(&ten).take(1).leaves(0);
        }
    });
}

#[test]
fn a_lowered_limit_locks_out_for_its_own_refill_at_most_plus_any_debt() {
    on_every_store(|f| {
        let [large, small] = ["1000/min", "10/min"].map(|text| policy("api", rate(text)));
        f.limiter.bucket(&large, "spent").take(1000).leaves(0);
        assert_eq!(f.limiter.bucket(&small, "spent").wait_for(10), MINUTE);

        let hold = f.limiter.bucket(&large, "owes").blocking().reserve(1).unwrap();
        hold.blocking().settle(1005).unwrap();
        assert_eq!(f.limiter.bucket(&small, "owes").wait_for(10), MINUTE + 30 * SECOND);
    });
}

#[test]
fn no_alternation_of_two_policies_restarts_a_limit() {
    let hourly = |algorithm| Limit::new("limit", algorithm, "100/hour".parse().unwrap());
    on_every_store(|f| {
        for (number, algorithm) in BURSTY.into_iter().enumerate() {
            let others = [
                limit(algorithm, "5/hour"),
                limit(algorithm, "50/s"),
                limit(algorithm, "100/s"),
                hourly(BURSTY[(number + 1) % 4]),
                hourly(algorithm).named("renamed"),
            ];
            for (variant, other) in others.into_iter().enumerate() {
                let (old, new) = (policy("api", hourly(algorithm)), policy("api", other));
                let under = |policy| f.limiter.bucket(policy, (number, variant));
                under(&old).take(100).leaves(0);
                let mut admitted = 0;
                for _ in 0..5 {
                    f.clock.advance(3 * MINUTE);
                    under(&new).passes_of(2);
                    admitted += under(&old).passes_of(8);
                }
                let refilled = if algorithm == Algorithm::TokenBucket { 25 } else { 0 };
                assert!(admitted <= refilled, "{algorithm}, variant {variant}: {admitted}");
                f.clock.advance(HOUR - 15 * MINUTE);
            }
        }
    });
}

#[test]
fn each_version_of_a_limit_counts_what_the_other_charges() {
    on_every_store(|f| {
        let [large, small] = ["100/min", "5/min"].map(|text| policy("api", rate(text)));
        let under = |policy| f.limiter.bucket(policy, "key");
        under(&large).take(100).leaves(0);
        f.clock.advance(12 * SECOND);
        under(&small).take(1).leaves(0);
        assert_eq!(under(&large).left(), 19);
        under(&small).blocking().add_tokens(5).unwrap();
        assert_eq!((under(&small).left(), under(&large).left()), (5, 24));
    });
}

#[test]
fn a_short_lived_policy_does_not_shorten_the_life_of_anothers_state() {
    let redis = testkit::Redis::start();
    let limiter = dripgate::RateLimiter::new(connect(&redis.url()));
    for text in ["10/day", "10/s"] {
        limiter.bucket(&Policy::new("api", [rate(text)]).unwrap(), "key").take(10).leaves(0);
    }
    let key: String = redis.query("RANDOMKEY");
    assert!(redis.query::<u64>(&format!("TTL {key}")) > 23 * 60 * 60);
}

#[test]
fn a_quicker_refill_or_a_full_start_does_not_erase_the_other_version() {
    on_every_store(|f| {
        let version = |text, start| policy("api", rate(text).capacity(10).initial_tokens(start));
        f.limiter.bucket(&version("1/min", 10), "rate").take(10).leaves(0);
        assert!(!f.limiter.bucket(&version("600/min", 0), "start").take(1).allowed());
        f.clock.advance(SECOND);
        for key in ["rate", "start"] {
            f.limiter.bucket(&version("600/min", 10), key).take(1).leaves(9);
        }
        f.clock.advance(SECOND);
        assert_eq!(f.limiter.bucket(&version("1/min", 10), "rate").left(), 0);
        assert!(f.limiter.bucket(&version("600/min", 0), "start").left() >= 9);
    });
}

#[test]
fn a_version_lasts_long_enough_to_see_what_the_other_charged() {
    on_every_store(|f| {
        let [long, short] =
            ["100/hour", "10/s"].map(|r| policy("api", limit(Algorithm::TokenBucket, r)));
        f.limiter.bucket(&long, ()).take(1).leaves(99);
        for _ in 0..15 {
            f.clock.advance(3 * SECOND);
            f.limiter.bucket(&short, ()).take(10).leaves(0);
        }
        assert_eq!(f.limiter.bucket(&long, ()).left(), 0);
    });
}

#[test]
fn a_refusal_under_a_longer_period_holds_until_its_retry_time() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            // The limit that stays the same refuses too.
            let [short, long] = ["10/s", "10/hour"]
                .map(|text| Policy::new("api", [rate("10/s"), limit(algorithm, text)]).unwrap());
            f.limiter.bucket(&short, algorithm.name()).take(10).leaves(0);
            let bucket = f.limiter.bucket(&long, algorithm.name());
            f.clock.advance(bucket.take(1).retry_after().unwrap() - MICROSECOND);
            bucket.take(1).waits(MICROSECOND);
            f.clock.advance(MICROSECOND);
        }
    });
}

#[test]
fn a_short_window_reads_a_long_ones_count_only_once() {
    on_every_store(|f| {
        let [day, minute] =
            ["1000/day", "10/min"].map(|r| policy("api", limit(Algorithm::FixedWindow, r)));
        f.limiter.bucket(&day, ()).take(20).leaves(980);
        assert!(!f.limiter.bucket(&minute, ()).take(1).allowed());
        f.clock.advance(5 * MINUTE);
        f.limiter.bucket(&day, ()).take(1).leaves(979);
        f.limiter.bucket(&minute, ()).take(1).leaves(8);
    });
}

#[test]
fn a_log_can_join_a_policy_of_many_limits() {
    on_every_store(|f| {
        let mut limits: Vec<_> = (0..12).map(|n| rate("10/min").named(n.to_string())).collect();
        f.limiter.bucket(&Policy::new("api", limits.clone()).unwrap(), ()).take(1).leaves(9);
        limits.push(Limit::sliding_log("log", 10, MINUTE));
        f.limiter.bucket(&Policy::new("api", limits).unwrap(), ()).take(1).leaves(8);
    });
}
