use dripgate::store::MemoryStore;
use dripgate::{Algorithm, DAY, HOUR, MINUTE, Policy, RateLimiter, SECOND};

use crate::fixture::*;

fn capped(max_buckets: usize) -> (MemoryStore, Fixture) {
    let store = MemoryStore::with_max_buckets(max_buckets);
    (store.clone(), Fixture::new(RateLimiter::new(store)))
}

#[test]
fn a_flood_of_new_keys_does_not_pardon_a_limited_caller() {
    for algorithm in BURSTY {
        let (store, f) = capped(100);
        let (hourly, brief) =
            (policy("api", limit(algorithm, "10/hour")), policy("b", rate("10/s")));
        let limited = [&hourly, &brief].map(|policy| f.limiter.bucket(policy, "limited"));
        limited.iter().for_each(|bucket| bucket.take(10).leaves(0));
        (0..10_000).for_each(|key| f.limiter.bucket(&hourly, key).take(1).leaves(9));
        assert_eq!(limited.map(|bucket| bucket.passes_of(1)), [0, 0], "{algorithm}");
        assert!(store.buckets() <= 100);
        assert_eq!(store.evictions(), 10_002 - store.buckets() as u64);
        assert_eq!(f.limiter.health().evictions, store.evictions());
    }
}

#[test]
fn a_ban_outlives_a_flood_of_exhausted_keys() {
    let (store, f) = capped(5000);
    let banning = Policy::builder("api", [rate("1/min")]).ban(DAY).build().unwrap();
    (0..4000).for_each(|key| assert_eq!(f.limiter.bucket(&banning, key).passes_of(2), 1));
    f.clock.advance(HOUR);
    (4000..20_000).for_each(|key| f.limiter.bucket(&banning, key).take(1).leaves(0));
    assert!((0..4000).all(|key| !f.limiter.bucket(&banning, key).take(1).allowed()));
    assert!(store.buckets() <= 5000);
}

#[test]
fn expired_buckets_go_without_any_further_call() {
    let (store, f) = capped(1_000_000);
    let (brief, daily) = (policy("brief", rate("10/s")), policy("daily", rate("10/day")));
    (0..5000).for_each(|key| f.limiter.bucket(&brief, key).take(1).leaves(9));
    f.limiter.bucket(&daily, "kept").take(1).leaves(9);
    f.clock.advance(SECOND);
    testkit::wait_until("the expired buckets are gone", || store.buckets() == 1);
    assert_eq!((f.limiter.bucket(&daily, "kept").left(), store.evictions()), (9, 0));
}

#[test]
fn calls_that_change_nothing_store_nothing() {
    let (store, f) = capped(100);
    let bucket = f.bucket([rate("10/min")]);
    assert!(bucket.left() == 10 && !bucket.take(11).allowed() && bucket.take(0).allowed());
    bucket.blocking().add_tokens(1).unwrap();
    assert_eq!(store.buckets(), 0);
}

#[test]
fn a_call_on_an_existing_key_allocates_nothing() {
    let (_, f) = capped(100);
    let three = [rate("10/s"), rate("100/min"), limit(Algorithm::FixedWindow, "500/day")];
    let interval = rate("10/min").refill_intervally(10, MINUTE);
    let policies =
        [policy("a", rate("10/min")), policy("b", interval), Policy::new("c", three).unwrap()];
    for policy in &policies {
        for key in ["alice", "3f2504e0-4f89-41d3-9a0c-0305e82c3301"] {
            f.limiter.bucket(policy, key).take(5).leaves(5);
            let counted = allocation_counter::measure(|| {
                let bucket = f.limiter.bucket(policy, key);
                assert_eq!(bucket.passes_of(8), 5);
                bucket.blocking().add_tokens(2).unwrap();
                assert_eq!(bucket.left(), 2);
            });
            assert_eq!(counted.count_total, 0, "{policy:?}");
        }
    }
}

#[test]
fn no_kind_of_flood_outranks_a_limited_or_banned_caller() {
    let banning = Policy::builder("login", [rate("1/s")]).ban(MINUTE).build().unwrap();
    let hourly = policy("api", rate("10/hour"));
    for flood in [limit(Algorithm::LeakyBucket, "10/hour"), rate("10/hour").initial_tokens(0)] {
        let ((_, f), flood) = (capped(100), policy("flood", flood));
        f.limiter.bucket(&hourly, ()).take(10).leaves(0);
        assert_eq!(f.limiter.bucket(&banning, ()).passes_of(2), 1);
        for key in 0..1000 {
            let hold = f.limiter.bucket(&flood, key).blocking().reserve(1).unwrap();
            let is_allowed = hold.allowed();
            assert_eq!(pollster::block_on(hold.into_ticket(HOUR, "")).is_ok(), is_allowed);
        }
        f.clock.advance(SECOND);
        assert!([&hourly, &banning].iter().all(|p| !f.limiter.bucket(p, ()).take(1).allowed()));
    }
}

#[test]
fn a_removed_limit_that_still_lives_costs_no_allocation() {
    let (_, f) = capped(100);
    let log = || limit(Algorithm::SlidingLog, "10/min");
    let (before, after) =
        (Policy::new("api", [log(), rate("10/day")]).unwrap(), policy("api", log()));
    f.limiter.bucket(&before, ()).take(1).leaves(9);
    let counted = allocation_counter::measure(|| f.limiter.bucket(&after, ()).take(1).leaves(8));
    assert_eq!(counted.count_total, 0);
}
