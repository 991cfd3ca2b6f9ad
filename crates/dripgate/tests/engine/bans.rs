use dripgate::{Algorithm, HOUR, MINUTE, Policy, Refusal, SECOND};

use crate::fixture::*;

fn banning(algorithm: Algorithm) -> Policy {
    Policy::builder("api", [limit(algorithm, "2/s")]).ban(HOUR).build().unwrap()
}

#[test]
fn a_ban_starts_at_the_limit_and_calls_during_it_do_not_extend_it() {
    on_every_store(|f| {
        for algorithm in BURSTY.into_iter().chain([Algorithm::LeakyBucket]) {
            let policy = banning(algorithm);
            let bucket = f.limiter.bucket(&policy, algorithm.name());
            bucket.take(2).leaves(0);
            bucket.take(1).waits(HOUR);
            f.clock.advance(59 * MINUTE);
            let banned = bucket.take(1);
            assert_eq!((banned.refusal(), banned.remaining()), (Some(Refusal::Banned), 0));
            banned.waits(MINUTE);
            bucket.blocking().add_tokens(2).unwrap();
            assert_eq!(bucket.wait_for(1), MINUTE);
            f.clock.advance(MINUTE);
            bucket.take(2).leaves(0);
        }
    });
}

#[test]
fn estimates_waiters_and_impossible_costs_start_no_ban() {
    on_every_store(|f| {
        let policy = banning(Algorithm::TokenBucket);
        let bucket = f.limiter.bucket(&policy, "key");
        bucket.take(2).leaves(0);
        assert_eq!(bucket.wait_for(1), SECOND / 2);
        bucket.blocking().consume(1, MICROSECOND).unwrap().waits(SECOND / 2);
        assert_eq!(bucket.take(3).refusal(), Some(Refusal::TooCostly));
        f.clock.advance(SECOND);
        bucket.take(2).leaves(0);
    });
}

#[test]
fn a_ban_holds_under_other_limits_until_a_reset() {
    on_every_store(|f| {
        let (strict, other) = (banning(Algorithm::TokenBucket), policy("api", rate("100/min")));
        assert_eq!(f.limiter.bucket(&strict, "key").passes_of(3), 2);
        let bucket = f.limiter.bucket(&other, "key");
        bucket.blocking().hold_off(MINUTE).unwrap();
        bucket.take(1).waits(HOUR);
        bucket.blocking().reset().unwrap();
        bucket.take(1).leaves(99);
    });
}

#[test]
fn only_the_bucket_that_refused_bans() {
    on_every_store(|f| {
        let (strict, tight) = (banning(Algorithm::TokenBucket), policy("tight", rate("1/s")));
        let both = f.limiter.bucket(&strict, "key").and(&tight, "key");
        assert!(both.blocking().try_consume(1).unwrap().allowed());
        both.blocking().try_consume(1).unwrap().waits(SECOND);
        f.limiter.bucket(&strict, "key").take(1).leaves(0);
    });
}

#[test]
fn the_refusal_that_starts_a_ban_names_the_limit_that_was_hit() {
    on_every_store(|f| {
        let policy =
            Policy::builder("api", [rate("2/s"), rate("100/day")]).ban(HOUR).build().unwrap();
        let bucket = f.limiter.bucket(&policy, ());
        assert_eq!(bucket.passes_of(2), 2);
        assert_eq!(bucket.take(1).tightest().unwrap().name(), "second");
    });
}
