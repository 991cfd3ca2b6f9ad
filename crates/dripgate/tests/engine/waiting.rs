use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use dripgate::{Algorithm, Bucket, DAY, Decision, HOUR, Limit, MINUTE, Refusal, SECOND};
use testkit::wait_until;

use crate::fixture::*;

struct Waiter<'a>(Pin<Box<dyn Future<Output = dripgate::Result<Decision>> + 'a>>);

impl<'a> Waiter<'a> {
    /// Starts a waiting call, and lets it run until the store has answered.
    fn start(bucket: &'a Bucket<'_>, cost: u64) -> Self {
        let mut waiter = Self(Box::pin(bucket.consume(cost, DAY)));
        assert!(waiter.is_waiting());
        // Calls on one bucket are answered in order.
        pollster::block_on(bucket.estimate(0)).map(drop).unwrap();
        assert!(waiter.is_waiting());
        waiter
    }

    fn is_waiting(&mut self) -> bool {
        self.0.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// How long it had to wait.
    fn finish(self) -> Duration {
        let decision = pollster::block_on(self.0).unwrap();
        assert!(decision.allowed());
        decision.delay()
    }
}

#[test]
fn waiters_are_served_in_order_and_no_one_overtakes_them() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/10s")]);
        assert_eq!(bucket.blocking().consume(10, DAY).unwrap().delay(), Duration::ZERO);
        let [mut large, mut small] = [5, 1].map(|cost| Waiter::start(&bucket, cost));
        bucket.take(1).waits(7 * SECOND);
        f.clock.advance(5 * SECOND - MICROSECOND);
        assert!(large.is_waiting());
        f.clock.advance(MICROSECOND);
        assert_eq!(large.finish(), 5 * SECOND);
        assert!(small.is_waiting());
        f.clock.advance(SECOND);
        assert_eq!(small.finish(), 6 * SECOND);
    });
}

#[test]
fn every_limit_is_charged_as_of_the_turn() {
    on_every_store(|f| {
        let hourly = Limit::token_bucket("hourly").refill_intervally(10, HOUR);
        let bucket = f.bucket([rate("2/s"), hourly]);
        for _ in 0..5 {
            bucket.take(2).leaves(0);
            f.clock.advance(SECOND);
        }
        // The refill of ten does not let them all go at once.
        let waiters = [(); 4].map(|()| Waiter::start(&bucket, 1));
        f.clock.advance(2 * HOUR);
        let turns = waiters.map(|waiter| waiter.finish() + 5 * SECOND - HOUR);
        assert_eq!(turns, [0, 0, 500, 1000].map(Duration::from_millis));
    });
}

#[test]
fn a_wait_that_is_too_long_is_refused_at_once_and_books_nothing() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([limit(algorithm, "1/min")]);
            bucket.take(1).leaves(0);
            let wait = bucket.wait_for(1);
            bucket.blocking().consume(1, wait - MICROSECOND).unwrap().waits(wait);
            assert_eq!(bucket.blocking().consume(2, Duration::MAX).unwrap().retry_after(), None);
            assert_eq!(bucket.wait_for(1), wait);
        }
    });
}

#[test]
fn a_leaky_bucket_spaces_its_queue_and_refuses_when_it_is_full() {
    on_every_store(|f| {
        let bucket = f.bucket([Limit::leaky_bucket("pace", 4, SECOND).queue(3)]);
        bucket.take(1).leaves(0);
        let waiters = [(); 3].map(|()| Waiter::start(&bucket, 1));
        assert_eq!(bucket.blocking().consume(1, DAY).unwrap().refusal(), Some(Refusal::QueueFull));
        f.clock.advance(SECOND);
        assert_eq!(waiters.map(Waiter::finish), [250, 500, 750].map(Duration::from_millis));
    });
}

#[test]
fn a_dropped_waiter_gives_its_turn_back_unless_others_booked_behind_it() {
    on_every_store(|f| {
        for limit in [rate("1/s"), Limit::leaky_bucket("pace", 1, SECOND).queue(9)] {
            let bucket = f.bucket([limit]);
            bucket.take(1).leaves(0);
            let [first, second, third] = [(); 3].map(|()| Waiter::start(&bucket, 1));
            drop(first);
            drop(third);
            wait_until("the last turn is free", || bucket.wait_for(1) < 4 * SECOND);
            assert_eq!(bucket.wait_for(1), 3 * SECOND);
            f.clock.advance(2 * SECOND);
            assert_eq!(second.finish(), 2 * SECOND);
        }
    });
}

#[test]
fn with_a_window_or_a_hold_off_it_sleeps_and_tries_again() {
    on_every_store(|f| {
        let window = f.bucket([rate("5/s"), Limit::fixed_window("minute", 1, MINUTE)]);
        window.take(1).leaves(0);
        let held = f.bucket([rate("5/s")]);
        held.blocking().hold_off(MINUTE).unwrap();
        let waiters = [&window, &held].map(|bucket| Waiter::start(bucket, 1));
        f.clock.advance(MINUTE);
        assert_eq!(waiters.map(Waiter::finish), [Duration::ZERO; 2]);
        assert_eq!((window.left(), held.left()), (0, 4));
    });
}

#[test]
fn queueing_delays_on_leaky_limits_and_refuses_on_the_others() {
    on_every_store(|f| {
        let limits = [Limit::leaky_bucket("pace", 10, SECOND), Limit::fixed_window("day", 3, DAY)];
        let policy = dripgate::Policy::new("api", limits).unwrap();
        let buckets = f.limiter.buckets().and(&policy, "key");
        let queue = || buckets.blocking().queue(1).unwrap().decision();
        assert_eq!([(); 3].map(|()| queue().delay().as_millis()), [0, 100, 200]);
        queue().waits(DAY);
    });
}

#[test]
fn a_blocking_waiter_sleeps_on_the_real_clock() {
    let (limiter, policy) = (dripgate::RateLimiter::in_memory(), policy("api", rate("1/20ms")));
    let turns = [(); 3].map(|()| {
        let decision = limiter.bucket(&policy, ()).blocking().consume(1, MINUTE).unwrap();
        decision.decided_at() + decision.delay()
    });
    assert!(limiter.bucket(&policy, ()).take(0).decided_at() >= turns[2]);
    assert!(turns[2] >= turns[0] + Duration::from_millis(40));
}

#[test]
fn a_dropped_waiter_does_not_hold_up_the_limits_that_had_room() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("100/s"), rate("100/day")]);
        bucket.take(95).leaves(5);
        f.clock.advance(SECOND);
        drop(Waiter::start(&bucket, 10));
        wait_until("the turn is given back", || bucket.left() > 0);
        assert_eq!(bucket.passes_of(9), 5);
    });
}

#[test]
fn a_refund_does_not_double_a_turn_that_is_booked_behind_it() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/min")]);
        let hold = bucket.blocking().reserve(10).unwrap();
        let second = Waiter::start(&bucket, 10);
        hold.blocking().cancel().unwrap();
        let third = Waiter::start(&bucket, 10);
        f.clock.advance(HOUR);
        assert_eq!([second, third].map(Waiter::finish), [MINUTE, 2 * MINUTE]);

        let limits = [Limit::leaky_bucket("pace", 1, SECOND).queue(9), rate("10/day")];
        let policy = dripgate::Policy::new("queued", limits).unwrap();
        let queue = || f.limiter.buckets().and(&policy, ()).blocking().queue(1).unwrap();
        let [first, ..] = [(); 3].map(|()| queue());
        first.blocking().cancel().unwrap();
        assert_eq!(queue().decision().delay(), 3 * SECOND);
        // The daily limit books no turns, so it did refund.
        assert_eq!(f.limiter.bucket(&policy, ()).blocking().inspect().unwrap()[1].remaining(), 7);
    });
}

#[test]
fn changed_limits_do_not_forgive_booked_turns() {
    on_every_store(|f| {
        let [slow, quick] =
            ["50/min", "5/s"].map(|rate| policy("api", limit(Algorithm::LeakyBucket, rate)));
        let queue = |policy| f.limiter.buckets().and(policy, ()).blocking().queue(1).unwrap();
        let last = (0..40).map(|_| queue(&slow).decision().delay()).max().unwrap();
        f.limiter.bucket(&quick, ()).take(1).waits(last);
    });
}

#[test]
fn a_queue_is_full_only_of_its_own_waiters_and_says_when_it_has_a_place() {
    on_every_store(|f| {
        let paced_by_another = f.bucket([Limit::leaky_bucket("pace", 50, SECOND), rate("1/min")]);
        paced_by_another.take(1).leaves(0);
        let waiters = [(); 3].map(|()| Waiter::start(&paced_by_another, 1));
        f.clock.advance(HOUR);
        assert_eq!(waiters.map(Waiter::finish), [1, 2, 3].map(|turn| MINUTE * turn));

        let policy = policy("queued", Limit::leaky_bucket("pace", 5, 5 * SECOND).queue(3));
        let queue = |key: u8, cost| {
            f.limiter.buckets().and(&policy, key).blocking().queue(cost).unwrap().decision()
        };
        assert_eq!([5, 1].map(|cost| queue(0, cost).delay()), [Duration::ZERO, 5 * SECOND]);
        assert!((0..4).all(|_| queue(1, 1).allowed()));
        queue(1, 1).waits(SECOND);
        f.clock.advance(SECOND);
        assert_eq!(queue(1, 1).delay(), 3 * SECOND);
    });
}
