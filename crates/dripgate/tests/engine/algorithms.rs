use std::time::{Duration, SystemTime};

use dripgate::{Algorithm, Calendar, DAY, HOUR, Limit, MINUTE, RateLimiter, Refusal, SECOND};

use crate::fixture::*;

#[test]
fn a_long_rest_fills_a_bucket_and_no_more() {
    on_every_store(|f| {
        for rest in [HOUR * 12, DAY * 36_525] {
            let bucket = f.bucket([rate("1,000,000/s")]);
            bucket.take(1_000_000).leaves(0);
            f.clock.advance(rest);
            bucket.take(1).leaves(999_999);
        }
        let bucket = f.bucket([rate("5/s")]);
        bucket.take(5).leaves(0);
        f.clock.advance(2 * SECOND);
        (0..5).rev().for_each(|left| bucket.take(1).leaves(left));
        assert_eq!(bucket.passes_of(2), 0);
    });
}

#[test]
fn fractions_of_a_token_carry_over() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/30s")]);
        for left in [9, 8, 7, 7, 6, 5, 5] {
            bucket.take(1).leaves(left);
            f.clock.advance(SECOND);
        }
        let bucket = f.bucket([rate("2000/s").capacity(20)]);
        bucket.take(20).leaves(0);
        f.clock.advance(SECOND / 1000);
        assert_eq!(bucket.passes_of(5), 2);
    });
}

#[test]
fn a_cost_above_the_capacity_never_passes_and_takes_nothing() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "10/min")]);
            bucket.take(5).leaves(5);
            for cost in [11, 100, u64::MAX] {
                let decision = bucket.take(cost);
                assert_eq!(decision.refusal(), Some(Refusal::TooCostly));
                assert_eq!((decision.retry_after(), decision.remaining()), (None, 5));
            }
        }
    });
}

#[test]
fn added_tokens_never_go_above_the_capacity() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "2/min")]);
            bucket.blocking().add_tokens(1).unwrap();
            assert_eq!(bucket.passes_of(3), 2);
            bucket.blocking().add_tokens(5).unwrap();
            assert_eq!(bucket.passes_of(3), 2);
        }
    });
}

#[test]
fn a_clock_that_steps_back_grants_nothing_and_takes_nothing() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "10/min")]);
            bucket.take(4).leaves(6);
            f.clock.set(f.clock.now() - HOUR);
            assert_eq!(bucket.passes_of(10), 6);
            assert!(bucket.wait_for(1) > HOUR);
            f.clock.advance(HOUR);
            assert_eq!(bucket.passes_of(1), 0);
        }
    });
}

#[test]
fn a_sliding_log_remembers_each_call_for_a_whole_period() {
    on_every_store(|f| {
        let bucket = f.bucket([Limit::sliding_log("year", 5, DAY * 365)]);
        bucket.take(5).leaves(0);
        for (days, passes) in [(25, 0), (25, 0), (314, 0), (2, 1)] {
            f.clock.advance(DAY * days);
            assert_eq!(bucket.passes_of(1), passes);
        }

        let bucket = f.bucket([Limit::sliding_log("minute", 2, MINUTE)]);
        for left in [1, 0] {
            bucket.take(1).leaves(left);
            f.clock.advance(10 * SECOND);
        }
        bucket.take(1).waits(40 * SECOND);
        bucket.take(2).waits(50 * SECOND);
    });
}

#[test]
fn a_leaky_bucket_passes_a_call_only_if_there_is_no_wait() {
    on_every_store(|f| {
        let bucket = f.bucket([Limit::leaky_bucket("pace", 10, SECOND)]);
        bucket.take(3).leaves(0);
        bucket.take(1).waits(SECOND * 3 / 10);
        f.clock.advance(SECOND * 3 / 10);
        assert_eq!(bucket.passes_of(5), 1);
        bucket.take(10).waits(SECOND / 10);
    });
}

#[test]
fn calendar_windows_follow_the_time_zone() {
    let at = |text: &str| {
        SystemTime::UNIX_EPOCH
            + SECOND * text.parse::<jiff::Timestamp>().unwrap().as_second() as u32
    };
    on_every_store(|f| {
        for (unit, start, length) in [
            (Calendar::Month, "2027-01-01T00:00+01:00", DAY * 31),
            (Calendar::Day, "2027-03-28T00:00+01:00", HOUR * 23),
            (Calendar::Week, "2027-06-07T00:00+02:00", DAY * 7),
            (Calendar::Day, "2027-10-31T00:00+02:00", HOUR * 25),
            (Calendar::Month, "2028-02-01T00:00+01:00", DAY * 29),
        ] {
            let bucket = f.bucket([Limit::calendar_window("plan", 100, unit, "Europe/Paris")]);
            f.clock.set(at(start));
            bucket.take(100).leaves(0);
            f.clock.advance(length - SECOND);
            bucket.take(1).waits(SECOND);
            f.clock.advance(SECOND);
            bucket.take(1).leaves(99);
            // Back in the last window, the call still counts in the new one.
            f.clock.set(f.clock.now() - MINUTE);
            bucket.take(1).leaves(98);
        }
    });
}

#[test]
fn a_calendar_window_runs_on_the_clock_of_redis() {
    let limiter = RateLimiter::new(connect(&STANDALONE.url()));
    let policy = policy("api", Limit::calendar_window("day", 1, Calendar::Day, "UTC"));
    let decision = limiter.bucket(&policy, "key").take(1);
    let ends =
        (decision.decided_at() + decision.full_after()).duration_since(SystemTime::UNIX_EPOCH);
    assert_eq!(ends.unwrap().as_micros() % DAY.as_micros(), 0);
}

#[test]
fn a_bucket_that_starts_empty_is_created_by_a_refusal() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/s").initial_tokens(0)]);
        bucket.take(1).waits(SECOND / 10);
        for _ in 0..3 {
            f.clock.advance(2 * SECOND);
            bucket.take(1).leaves(9);
        }
        f.clock.advance(HOUR + SECOND - MICROSECOND);
        assert_eq!(bucket.left(), 10);
        f.clock.advance(MICROSECOND);
        assert_eq!(bucket.left(), 0, "the bucket has expired, and starts again");
    });
}

#[test]
fn a_decision_names_the_tightest_limit_and_its_times() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/s"), Limit::fixed_window("daily", 12, DAY)]);
        let decision = bucket.take(9);
        let tightest = decision.tightest().unwrap();
        assert_eq!(
            (tightest.policy(), tightest.name(), tightest.capacity()),
            ("api", "second", 10)
        );
        assert_eq!((decision.refill_after(), decision.full_after()), (SECOND / 10, DAY));
        assert_eq!((decision.consumed(), decision.decided_at()), (9, f.clock.now()));

        let refused = bucket.take(4);
        assert_eq!((refused.tightest().unwrap().name(), refused.remaining()), ("daily", 1));
        refused.waits(DAY);
        let limits = bucket.blocking().inspect().unwrap();
        let left: Vec<_> = limits.iter().map(|limit| (limit.name(), limit.remaining())).collect();
        assert_eq!(left, [("second", 1), ("daily", 3)]);
    });
}

#[test]
fn a_batch_takes_as_many_as_there_are() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "10/min"), rate("3/h").counts_calls()]);
            let batch = |most| bucket.blocking().consume_up_to(most).unwrap();
            assert_eq!([4, u64::MAX, 1].map(|most| batch(most).consumed()), [4, 6, 0]);
            assert!(batch(5).retry_after() > Some(Duration::ZERO));
        }
        let paced = f.bucket([limit(Algorithm::LeakyBucket, "10/min")]);
        assert_eq!(paced.blocking().consume_up_to(50).unwrap().consumed(), 10);
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_blocking_call_cannot_stall_the_runtime_that_connected() {
    let store = dripgate::store::RedisStore::builder(&STANDALONE.url()).unwrap().deadline(MINUTE);
    let limiter = RateLimiter::new(store.connect().await.unwrap());
    let bucket = limiter.bucket(&policy("stall", rate("1000/day")), ()).into_owned();
    assert_eq!(tokio::spawn(async move { bucket.passes_of(300) }).await.unwrap(), 300);
}

#[test]
fn a_limiter_outlives_the_runtime_that_connected() {
    let store = dripgate::store::RedisStore::builder(&STANDALONE.url()).unwrap().deadline(MINUTE);
    let store = tokio::runtime::Runtime::new().unwrap().block_on(store.connect()).unwrap();
    let (limiter, policy) = (RateLimiter::new(store), policy("outlives", rate("5/day")));
    pollster::block_on(limiter.bucket(&policy, ()).try_consume(1)).unwrap().leaves(4);
}
