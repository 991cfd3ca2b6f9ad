//! Random traffic against each algorithm's bound, checked from the admitted calls alone.

use std::time::{Duration, SystemTime};

use dripgate::{Algorithm, Limit, Rate, RateLimiter};
use fastrand::Rng;

use crate::fixture::*;

/// The instant and cost of each call that passed.
type Admitted = [(u128, u128)];

struct Case {
    count: u128,
    period: u128,
    capacity: u128,
}

fn check(make: impl Fn(Rate, u64) -> Limit, holds: impl Fn(&Case, &Admitted) -> bool) {
    let on_redis = RateLimiter::new(connect(&STANDALONE.url()));
    for seed in 0..44 {
        let f = Fixture::new(if seed < 40 { RateLimiter::in_memory() } else { on_redis.clone() });
        let mut rng = Rng::with_seed(seed);
        let (count, period) = (rng.u64(1..40), rng.u64(1000..5_000_000));
        let limit = make(Rate { count, period: Duration::from_micros(period) }, rng.u64(1..40));
        let capacity = limit.settings().unwrap().capacity;
        let bucket = f.bucket([limit]);
        let mut admitted = Vec::new();
        for _ in 0..150 {
            let gap = rng.u64(..=period) / [1, 10, 100, 100][rng.usize(..4)];
            f.clock.advance(Duration::from_micros(gap));
            let cost = rng.u64(1..=capacity).div_ceil(rng.u64(1..8));
            let mut decision = bucket.take(cost);
            if !decision.allowed() && rng.bool() {
                f.clock.advance(decision.retry_after().unwrap() - MICROSECOND);
                bucket.take(cost).waits(MICROSECOND);
                f.clock.advance(MICROSECOND);
                decision = bucket.take(cost);
                assert!(decision.allowed(), "seed {seed}: refused at the promised time");
            }
            let now = f.clock.now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros();
            admitted.extend(decision.allowed().then_some((now, cost.into())));
        }
        let case = Case { count: count.into(), period: period.into(), capacity: capacity.into() };
        assert!(admitted.len() > 20 && holds(&case, &admitted), "seed {seed}: {admitted:?}");
    }
}

/// Whether, between any two admitted calls, the cost fits what the time between them allows.
fn every_span(admitted: &Admitted, allows: impl Fn(u128, u128, u128) -> bool) -> bool {
    (0..admitted.len()).all(|first| {
        let mut total = 0;
        admitted[first..].iter().all(|&(last, cost)| {
            total += cost;
            allows(admitted[first].0, last, total)
        })
    })
}

fn of(algorithm: Algorithm) -> impl Fn(Rate, u64) -> Limit {
    move |rate, _| Limit::new("limit", algorithm, rate)
}

#[test]
fn a_greedy_bucket_admits_at_most_its_capacity_plus_the_refill() {
    check(
        |rate, capacity| Limit::from(rate).capacity(capacity),
        |c, admitted| {
            every_span(admitted, |a, b, total| {
                total * c.period <= c.capacity * c.period + (b - a) * c.count
            })
        },
    );
}

#[test]
fn an_interval_bucket_admits_at_most_its_capacity_plus_whole_refills() {
    check(
        |rate, most| Limit::from(rate).capacity(most).refill_intervally(rate.count, rate.period),
        |c, admitted| {
            every_span(admitted, |a, b, n| n <= c.capacity + (b - a).div_ceil(c.period) * c.count)
        },
    );
}

#[test]
fn a_fixed_window_admits_at_most_its_count_in_each_window() {
    check(of(Algorithm::FixedWindow), |c, admitted| {
        every_span(admitted, |a, b, total| a / c.period != b / c.period || total <= c.count)
    });
}

#[test]
fn a_sliding_log_admits_at_most_its_count_in_any_period() {
    check(of(Algorithm::SlidingLog), |c, admitted| {
        every_span(admitted, |a, b, total| b - a >= c.period || total <= c.count)
    });
}

#[test]
fn a_sliding_counter_keeps_its_weighted_use_within_its_count() {
    check(of(Algorithm::SlidingCounter), |c, admitted| {
        (1..=admitted.len()).all(|calls| {
            let (so_far, now) = (&admitted[..calls], admitted[calls - 1].0);
            let used_in = |window| -> u128 {
                so_far.iter().filter(|(at, _)| at / c.period == window).map(|(_, n)| n).sum()
            };
            let (current, last) = (used_in(now / c.period), used_in(now / c.period - 1));
            current * c.period + last * (c.period - now % c.period) <= c.count * c.period
        })
    });
}

#[test]
fn a_leaky_bucket_spaces_calls_by_their_cost() {
    check(of(Algorithm::LeakyBucket), |c, admitted| {
        admitted.array_windows().all(|[(a, cost), (b, _)]| (b - a) * c.count >= cost * c.period)
    });
}
