use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use dripgate::{
    Bucket, DAY, Decision, HOUR, Limit, MINUTE, OnOutage, Policy, RateLimiter, Refusal,
    Reservation, SECOND,
};
use testkit::wait_until;

use crate::fixture::*;

pub(crate) struct Waiter<'a>(Pin<Box<dyn Future<Output = dripgate::Result<Decision>> + 'a>>);

impl<'a> Waiter<'a> {
    /// Starts a waiting call, and lets it run until it has a place and the bucket is claimed.
    pub(crate) fn start(bucket: &'a Bucket<'_>, cost: u64) -> Self {
        Self::with_patience(bucket, cost, DAY)
    }

    fn with_patience(bucket: &'a Bucket<'_>, cost: u64, max_wait: Duration) -> Self {
        let mut waiter = Self(Box::pin(bucket.consume(cost, max_wait)));
        assert!(waiter.is_waiting());
        // Calls on one bucket are answered in order.
        pollster::block_on(bucket.estimate(0)).map(drop).unwrap();
        wait_until("no other call passes", || {
            assert!(waiter.is_waiting());
            !bucket.blocking().estimate(0).unwrap().allowed()
        });
        waiter
    }

    pub(crate) fn is_waiting(&mut self) -> bool {
        self.0.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    fn answer(self) -> Decision {
        pollster::block_on(self.0).unwrap()
    }

    /// How long it had to wait.
    pub(crate) fn finish(self) -> Duration {
        let decision = self.answer();
        assert!(decision.allowed(), "{decision:?}");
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
fn a_wait_that_is_too_long_is_refused_at_once_and_takes_nothing() {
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
fn whoever_gives_up_the_next_waiter_has_the_turn() {
    on_every_store(|f| {
        for limit in [rate("1/s"), Limit::leaky_bucket("pace", 1, SECOND).queue(9)] {
            let bucket = f.bucket([limit]);
            bucket.take(1).leaves(0);
            let [first, second, third, fourth] = [(); 4].map(|()| Waiter::start(&bucket, 1));
            drop((first, third));
            assert_eq!(bucket.wait_for(1), 3 * SECOND);
            f.clock.advance(2 * SECOND);
            assert_eq!([second, fourth].map(Waiter::finish), [SECOND, 2 * SECOND]);
        }
    });
}

#[test]
fn a_hundred_aborted_waiters_leave_no_queue_behind() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/min")]);
        bucket.take(10).leaves(0);
        let waiters: Vec<_> = (0..100).map(|_| Waiter::start(&bucket, 1)).collect();
        assert_eq!(bucket.wait_for(1), 606 * SECOND);
        drop(waiters);
        assert_eq!(bucket.wait_for(1), 6 * SECOND);
        wait_until("the claim is withdrawn", || bucket.take(0).allowed());
    });
}

#[test]
fn the_queue_of_a_process_that_died_holds_nobody_up() {
    let store = connect(&STANDALONE.url());
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let (policy, survivor) = (policy("api", rate("10/min")), f.beside(store));
    let doomed = f.limiter.bucket(&policy, ());
    doomed.take(10).leaves(0);
    std::mem::forget(Vec::from_iter((0..100).map(|_| Waiter::start(&doomed, 5))));
    survivor.bucket(&policy, ()).take(1).waits(6 * SECOND);
    f.clock.advance(6 * SECOND);
    survivor.bucket(&policy, ()).take(1).leaves(0);
}

#[test]
fn small_calls_on_another_instance_do_not_starve_a_large_waiter() {
    let store = dripgate::store::MemoryStore::new();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let (policy, other) = (policy("api", rate("10/10s")), f.beside(store));
    let bucket = f.limiter.bucket(&policy, ());
    bucket.take(10).leaves(0);
    let mut large = Waiter::start(&bucket, 5);
    for _ in 0..10 {
        assert!(large.is_waiting());
        f.clock.advance(SECOND / 2);
        assert!(!other.bucket(&policy, ()).take(1).allowed());
    }
    assert_eq!(large.finish(), 5 * SECOND);
}

#[test]
fn no_waiter_passes_during_a_hold_off_that_began_while_it_waited() {
    on_every_store(|f| {
        let bucket = f.bucket([Limit::leaky_bucket("pace", 1, SECOND).queue(9)]);
        bucket.take(1).leaves(0);
        let impatient = Waiter::with_patience(&bucket, 1, 5 * SECOND);
        let waiters = [(); 2].map(|()| Waiter::start(&bucket, 1));
        bucket.blocking().hold_off(MINUTE).unwrap();
        f.clock.advance(SECOND);
        let refusal = impatient.answer();
        assert_eq!(refusal.refusal(), Some(Refusal::Banned));
        refusal.waits(MINUTE - SECOND);
        f.clock.advance(MINUTE);
        assert_eq!(waiters.map(Waiter::finish), [MINUTE, MINUTE + SECOND]);
    });
}

#[test]
fn a_waiter_that_is_not_polled_does_not_hold_up_the_next() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("1/s")]);
        bucket.take(1).leaves(0);
        let [parked, next] = [(); 2].map(|()| Waiter::start(&bucket, 1));
        f.clock.advance(3 * SECOND);
        assert_eq!([next, parked].map(Waiter::finish), [2 * SECOND, SECOND]);
    });
}

#[test]
fn waiters_keep_their_pace_through_an_outage() {
    let store = Switched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let policy = Policy::builder("api", [rate("1/s")]).on_outage(OnOutage::Local { instances: 1 });
    let policy = policy.build().unwrap();
    let bucket = f.limiter.bucket(&policy, ());
    bucket.take(1).leaves(0);
    let before = Waiter::start(&bucket, 1);
    store.set(Mode::Down);
    let during = Waiter::start(&bucket, 1);
    f.clock.advance(2 * SECOND);
    assert_eq!([before, during].map(Waiter::finish), [SECOND, 2 * SECOND]);
    bucket.take(1).waits(SECOND);
}

#[test]
fn a_late_waiter_is_not_given_time_that_others_have_used() {
    on_every_store(|f| {
        let bucket = f.bucket([Limit::leaky_bucket("pace", 1000, SECOND)]);
        bucket.take(1).leaves(0);
        let [first, mut second] = [(); 2].map(|()| Waiter::start(&bucket, 1));
        f.clock.advance(SECOND / 100);
        // The bucket is empty as of now, whoever emptied it.
        bucket.blocking().add_tokens(1).unwrap();
        first.finish();
        assert!(second.is_waiting());
        assert_eq!(bucket.wait_for(1), SECOND / 500);
    });
}

#[test]
fn a_queue_holds_its_depth_whatever_its_spacing() {
    on_every_store(|f| {
        for count in [3, 7, 10] {
            let policy = policy("api", Limit::leaky_bucket("pace", count, SECOND));
            let buckets = f.limiter.buckets().and(&policy, count);
            let calls = futures_util::future::join_all((0..20).map(|_| buckets.queue(1)));
            let calls = pollster::block_on(calls).into_iter().map(Result::unwrap);
            assert_eq!(calls.filter(Reservation::allowed).count() as u64, 1 + count);
        }
    });
}

#[test]
fn it_waits_for_a_window_or_a_hold_off() {
    on_every_store(|f| {
        let window = f.bucket([rate("5/s"), Limit::fixed_window("minute", 1, MINUTE)]);
        window.take(1).leaves(0);
        let held = f.bucket([rate("5/s")]);
        held.blocking().hold_off(MINUTE).unwrap();
        let waiters = [&window, &held].map(|bucket| Waiter::start(bucket, 1));
        f.clock.advance(MINUTE);
        assert_eq!(waiters.map(Waiter::finish), [MINUTE; 2]);
        assert_eq!((window.left(), held.left()), (0, 4));
    });
}

#[test]
fn queueing_delays_on_leaky_limits_and_refuses_on_the_others() {
    on_every_store(|f| {
        let limits = [Limit::leaky_bucket("pace", 10, SECOND), Limit::fixed_window("day", 3, DAY)];
        let policy = dripgate::Policy::new("api", limits).unwrap();
        let buckets = f.limiter.buckets().and(&policy, "key");
        let queue = || buckets.blocking().queue(1).unwrap();
        let calls = [(); 3].map(|()| queue());
        assert_eq!(calls.each_ref().map(|it| it.decision().delay().as_millis()), [0, 100, 200]);
        queue().decision().waits(DAY);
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

#[tokio::test]
async fn a_blocking_waiter_needs_nothing_of_the_runtime_that_it_blocks() {
    let (limiter, policy) = (RateLimiter::in_memory(), policy("api", rate("1/20ms")));
    let bucket = limiter.bucket(&policy, ());
    assert!((0..3).all(|_| bucket.blocking().consume(1, MINUTE).unwrap().allowed()));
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
fn a_refund_or_added_tokens_go_to_the_waiters_at_once() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("10/min")]);
        let hold = bucket.blocking().reserve(10).unwrap();
        let [first, second, mut third] = [(); 3].map(|()| Waiter::start(&bucket, 10));
        hold.blocking().cancel().unwrap();
        assert_eq!(first.finish(), Duration::ZERO);
        bucket.blocking().add_tokens(10).unwrap();
        assert_eq!(second.finish(), Duration::ZERO);
        assert!(third.is_waiting());
    });
}

#[test]
fn a_queue_is_full_only_of_waiters_and_says_when_it_has_a_place() {
    on_every_store(|f| {
        let paced_by_another = f.bucket([Limit::leaky_bucket("pace", 50, SECOND), rate("1/min")]);
        paced_by_another.take(1).leaves(0);
        let waiters = [(); 3].map(|()| Waiter::start(&paced_by_another, 1));
        f.clock.advance(HOUR);
        assert_eq!(waiters.map(Waiter::finish), [1, 2, 3].map(|turn| MINUTE * turn));

        let policy = policy("queued", Limit::leaky_bucket("pace", 5, 5 * SECOND).queue(3));
        let queue =
            |key: u8, cost| f.limiter.buckets().and(&policy, key).blocking().queue(cost).unwrap();
        let delays = [5, 1].map(|cost| queue(0, cost).decision().delay());
        assert_eq!(delays, [Duration::ZERO, 5 * SECOND]);
        let [_, first, _second, _third] = [(); 4].map(|()| queue(1, 1));
        queue(1, 1).decision().waits(SECOND);
        f.clock.advance(SECOND);
        assert!(first.blocking().wait_for_turn().allowed());
        assert_eq!(queue(1, 1).decision().delay(), 3 * SECOND);
    });
}

#[test]
fn a_queued_call_pays_once_at_its_turn_and_can_then_be_settled() {
    on_every_store(|f| {
        let pace = Limit::leaky_bucket("pace", 1, SECOND).counts_calls();
        let policy = Policy::new("model", [pace, Limit::fixed_window("day", 100, DAY)]).unwrap();
        let queue = || f.limiter.buckets().and(&policy, ()).blocking().queue(10).unwrap();
        let left = || f.limiter.bucket(&policy, ()).blocking().inspect().unwrap()[1].remaining();
        assert!(queue().allowed());
        queue().blocking().cancel().unwrap();
        let delayed = queue();
        assert_eq!(left(), 90);
        f.clock.advance(SECOND);
        delayed.blocking().wait_for_turn().blocking().settle(4).unwrap();
        assert_eq!(left(), 86);
    });
}

#[test]
fn a_waiters_claim_starts_no_ban_for_a_caller_who_has_room() {
    on_every_store(|f| {
        let policy = Policy::builder("api", [Limit::sliding_log("hour", 100, HOUR)]).ban(DAY);
        let policy = policy.build().unwrap();
        let bucket = f.limiter.bucket(&policy, ());
        bucket.take(50).leaves(50);
        let large = Waiter::start(&bucket, 60);
        bucket.take(1).waits(HOUR);
        drop(large);
        wait_until("the claim is withdrawn", || bucket.take(1).allowed());
    });
}

#[test]
fn a_log_that_is_too_long_to_remember_refuses_no_waiter_who_would_be_in_time() {
    let f = Fixture::new(RateLimiter::new(connect(&STANDALONE.url())));
    let bucket = f.bucket([Limit::sliding_log("long", 3000, HOUR)]);
    for _ in 0..3000 {
        assert!(bucket.take(1).allowed());
        f.clock.advance(SECOND);
    }
    let waiters = [(); 20].map(|()| Waiter::with_patience(&bucket, 1, 11 * MINUTE));
    f.clock.advance(10 * MINUTE + 20 * SECOND);
    assert!(waiters.map(Waiter::answer).iter().all(Decision::allowed));
}
