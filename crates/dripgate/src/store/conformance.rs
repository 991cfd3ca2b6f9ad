//! A test suite that any [`Store`] can run.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! dripgate::store::conformance::run(dripgate::store::MemoryStore::new()).await;
//! # }
//! ```
//!
//! The suite uses keys of its own, different on each run, and they expire like any others.

use std::time::{Duration, SystemTime};

use futures_util::future::{join_all, try_join_all};

use crate::store::Store;
use crate::time::since_epoch;
use crate::{
    Algorithm, Bucket, DAY, Decision, HOUR, Key, Limit, MINUTE, ManualClock, Policy, PolicyBuilder,
    RateLimiter, Refusal, Result, SECOND,
};

const ALGORITHMS: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingLog,
    Algorithm::SlidingCounter,
];

/// Checks that the store keeps every promise of a limiter.
///
/// # Panics
///
/// At the first promise that it breaks.
pub async fn run(store: impl Store) {
    let limiter = RateLimiter::new(store);
    macro_rules! check {
        ($($promise:ident),+ $(,)?) => {$(
            let fixture = Fixture::new(&limiter);
            let result = Box::pin($promise(&fixture)).await;
            result.unwrap_or_else(|error| panic!("{}: {error}", stringify!($promise)));
        )+};
    }
    check!(
        every_algorithm_admits_its_size_and_then_recovers,
        estimates_and_refusals_change_nothing,
        tokens_can_be_added_and_a_bucket_reset,
        different_keys_and_policies_are_different_buckets,
        concurrent_callers_get_exactly_the_limit,
        several_buckets_pass_or_fail_together,
        a_changed_limit_keeps_its_usage,
        reservations_settle_and_tickets_are_spent_once,
        a_ban_outlives_the_refill,
        the_stores_own_clock_refills_a_bucket,
    );
}

struct Fixture {
    on_store_clock: RateLimiter,
    limiter: RateLimiter,
    clock: ManualClock,
    run: u64,
}

impl Fixture {
    fn new(limiter: &RateLimiter) -> Self {
        let clock = ManualClock::at(SystemTime::UNIX_EPOCH + DAY * 20_000);
        let run = getrandom::u64().unwrap_or_else(|_| since_epoch(SystemTime::now()));
        let on_manual_clock = limiter.clone().with_clock(clock.clone());
        Self { on_store_clock: limiter.clone(), limiter: on_manual_clock, clock, run }
    }

    fn builder(&self, name: &str, algorithm: Algorithm, rate: &str) -> Result<PolicyBuilder> {
        let limit = Limit::new("limit", algorithm, rate.parse()?);
        Ok(Policy::builder(format!("conformance-{:x}-{name}", self.run), [limit]))
    }

    fn policy(&self, name: &str, rate: &str) -> Result<Policy> {
        self.builder(name, Algorithm::TokenBucket, rate)?.build()
    }
}

async fn remaining(bucket: &Bucket<'_>) -> Result<u64> {
    Ok(bucket.estimate(1).await?.remaining())
}

fn count_allowed(decisions: Vec<Result<Decision>>) -> Result<usize> {
    decisions.into_iter().map(|decision| Ok(usize::from(decision?.allowed()))).sum()
}

async fn every_algorithm_admits_its_size_and_then_recovers(f: &Fixture) -> Result<()> {
    for algorithm in ALGORITHMS.into_iter().chain([Algorithm::LeakyBucket]) {
        let policy = f.builder("api", algorithm, "3/min")?.build()?;
        let bucket = f.limiter.bucket(&policy, algorithm.name());
        assert!(bucket.try_consume(3).await?.allowed(), "a new {algorithm} refuses its size");
        let wait = bucket.try_consume(1).await?.retry_after().unwrap_or_default();
        assert!(!wait.is_zero(), "a {algorithm} forgot a charge");
        f.clock.advance(wait - Duration::from_micros(1));
        assert!(!bucket.try_consume(1).await?.allowed(), "a {algorithm} recovers early");
        f.clock.advance(Duration::from_micros(1));
        assert!(bucket.try_consume(1).await?.allowed(), "a {algorithm} recovers late");
    }
    Ok(())
}

async fn estimates_and_refusals_change_nothing(f: &Fixture) -> Result<()> {
    let policy = f.policy("api", "10/min")?;
    let bucket = f.limiter.bucket(&policy, "key");
    assert_eq!(bucket.try_consume(8).await?.remaining(), 2);
    assert!(bucket.estimate(2).await?.allowed());
    assert_eq!(bucket.try_consume(5).await?.refusal(), Some(Refusal::Exhausted));
    assert_eq!(bucket.try_consume(u64::MAX).await?.refusal(), Some(Refusal::TooCostly));
    assert_eq!(remaining(&bucket).await?, 2, "a call that took nothing changed the bucket");
    Ok(())
}

async fn tokens_can_be_added_and_a_bucket_reset(f: &Fixture) -> Result<()> {
    for algorithm in ALGORITHMS {
        let policy = f.builder("api", algorithm, "10/min")?.build()?;
        let bucket = f.limiter.bucket(&policy, algorithm.name());
        assert!(bucket.try_consume(9).await?.allowed());
        bucket.add_tokens(3).await?;
        assert_eq!(remaining(&bucket).await?, 4, "{algorithm}: added tokens are lost");
        bucket.add_tokens(u64::MAX).await?;
        assert_eq!(bucket.try_consume(1).await?.remaining(), 9, "{algorithm}: not back to full");
        bucket.reset().await?;
        assert_eq!(remaining(&bucket).await?, 10, "{algorithm}: a reset bucket is remembered");
    }
    Ok(())
}

async fn different_keys_and_policies_are_different_buckets(f: &Fixture) -> Result<()> {
    let long = "x".repeat(100_000);
    let texts = ["a", "A", "a ", "", "{x}", "}{", "{}", "%", "*", "é\0\r\n'\"", &long, &long[1..]];
    let tuples = [Key::global(), ("a:b", "c").into(), ("a", "b:c").into(), ("a", "").into()];
    for policy in [f.policy("one", "2/min")?, f.policy("{two}:", "2/min")?] {
        for key in texts.into_iter().map(Key::from).chain(tuples.clone()) {
            let decision = f.limiter.bucket(&policy, &key).try_consume(1).await?;
            assert_eq!(decision.remaining(), 1, "the key {key} shares a bucket with another");
        }
    }
    Ok(())
}

async fn concurrent_callers_get_exactly_the_limit(f: &Fixture) -> Result<()> {
    let policy = f.policy("api", "100/day")?;
    // Threads, since calls on one task never overlap in a store that does not yield.
    let callers = (0..8).map(|_| {
        let bucket = f.limiter.bucket(&policy, "key").into_owned();
        crate::runtime::background().spawn_blocking(move || {
            count_allowed((0..25).map(|_| bucket.blocking().try_consume(1)).collect())
        })
    });
    let counts = join_all(callers).await.into_iter().map(|count| count.expect("a caller panicked"));
    assert_eq!(counts.sum::<Result<usize>>()?, 100, "calls on one bucket are not atomic");
    Ok(())
}

async fn several_buckets_pass_or_fail_together(f: &Fixture) -> Result<()> {
    let (site, user) = (f.policy("site", "100/min")?, f.policy("user", "5/min")?);
    let buckets = f.limiter.bucket(&site, ()).and(&user, "alice");
    assert_eq!(count_allowed(join_all((0..20).map(|_| buckets.try_consume(1))).await)?, 5);
    let site = f.limiter.bucket(&site, ());
    assert_eq!(remaining(&site).await?, 95, "refused calls drained a shared bucket");
    Ok(())
}

async fn a_changed_limit_keeps_its_usage(f: &Fixture) -> Result<()> {
    for algorithm in ALGORITHMS {
        for (rate, cost, left) in [("10/min", 8, 2), ("5/min", 1, 0), ("20/min", 0, 12)] {
            let policy = f.builder("api", algorithm, rate)?.build()?;
            let decision = f.limiter.bucket(&policy, algorithm.name()).try_consume(cost).await?;
            assert_eq!(decision.remaining(), left, "{algorithm} at {rate}");
        }
    }
    Ok(())
}

async fn reservations_settle_and_tickets_are_spent_once(f: &Fixture) -> Result<()> {
    let policy = f.policy("api", "10/min")?;
    let bucket = f.limiter.bucket(&policy, "key");
    bucket.reserve(8).await?.settle(3).await?;
    assert_eq!(remaining(&bucket).await?, 7);

    let ticket = bucket.reserve(5).await?.into_ticket(MINUTE, "").await?;
    let redeem = || f.limiter.redeem(&ticket, |_| Some(policy.clone()));
    let redeemed = try_join_all([redeem(), redeem()]).await?;
    let mut reservations: Vec<_> = redeemed.into_iter().flatten().collect();
    assert_eq!(reservations.len(), 1, "a ticket must be spent exactly once");
    reservations.remove(0).settle(9).await?;
    assert_eq!(bucket.estimate(1).await?.retry_after(), Some(18 * SECOND), "a debt is lost");
    Ok(())
}

async fn a_ban_outlives_the_refill(f: &Fixture) -> Result<()> {
    let policy = f.builder("api", Algorithm::TokenBucket, "1/s")?.ban(HOUR).build()?;
    let bucket = f.limiter.bucket(&policy, "key");
    assert!(bucket.try_consume(1).await?.allowed());
    assert_eq!(bucket.try_consume(1).await?.retry_after(), Some(HOUR));
    f.clock.advance(HOUR - SECOND);
    assert_eq!(bucket.try_consume(1).await?.retry_after(), Some(SECOND));
    f.clock.advance(SECOND);
    assert!(bucket.try_consume(1).await?.allowed());
    Ok(())
}

async fn the_stores_own_clock_refills_a_bucket(f: &Fixture) -> Result<()> {
    let policy = f.policy("api", "1/20ms")?;
    let bucket = f.on_store_clock.bucket(&policy, "key");
    let first = bucket.try_consume(1).await?.decided_at();
    crate::runtime::sleep(Duration::from_millis(40)).await;
    let second = bucket.try_consume(1).await?;
    assert!(second.allowed() && second.decided_at() > first, "the store's clock stands still");
    Ok(())
}
