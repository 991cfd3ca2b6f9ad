//! Waiting on a runtime whose time is paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use dripgate::{Algorithm, DAY, HOUR, Limit, MINUTE, ManualClock, RateLimiter, Refusal, SECOND};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::fixture::*;

pub(crate) fn paused_limiter() -> RateLimiter {
    RateLimiter::in_memory().with_clock(ManualClock::following_tokio())
}

#[tokio::test(start_paused = true)]
async fn eleven_calls_take_just_their_time_under_every_algorithm() {
    for (algorithm, seconds) in [
        (Algorithm::TokenBucket, 10),
        (Algorithm::FixedWindow, 10),
        (Algorithm::SlidingLog, 10),
        (Algorithm::LeakyBucket, 10),
        // A call weighs on the next window until that ends.
        (Algorithm::SlidingCounter, 20),
    ] {
        for limiter in [RateLimiter::in_memory(), RateLimiter::new(connect(&STANDALONE.url()))] {
            let limiter = limiter.with_clock(ManualClock::following_tokio());
            let (policy, began) = (policy("api", limit(algorithm, "1/s")), Instant::now());
            for _ in 0..11 {
                limiter.bucket(&policy, ()).pay(1, Duration::MAX).await.unwrap();
            }
            assert_eq!(began.elapsed(), seconds * SECOND, "{algorithm} on {limiter:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_clock_still_moves_by_hand() {
    let clock = ManualClock::following_tokio();
    let began = clock.now();
    sleep(HOUR).await;
    clock.advance(MINUTE);
    assert_eq!(clock.now(), began + HOUR + MINUTE);
    clock.set(std::time::UNIX_EPOCH);
    sleep(SECOND).await;
    assert_eq!(clock.now(), std::time::UNIX_EPOCH + SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_slot_passes_on_when_its_holder_is_done() {
    let (limiter, began) = (paused_limiter(), Instant::now());
    let (slots, pace) = (policy("slots", Limit::in_flight("open", 2)), policy("pace", rate("9/s")));
    let group = limiter.bucket(&slots, ()).and(&pace, ());
    join_all((0..6).map(async |_| {
        let permit = group.acquire(1, HOUR).await.unwrap();
        assert!(permit.allowed());
        sleep(5 * SECOND).await;
    }))
    .await;
    assert_eq!(began.elapsed(), 15 * SECOND);
    assert!(group.pay(1, HOUR).await.unwrap_err().is_invalid());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_on_the_real_clock_does_not_spin() {
    let (limiter, policy) =
        (RateLimiter::in_memory(), policy("api", limit(Algorithm::SlidingLog, "1/200ms")));
    let (bucket, polls) = (limiter.bucket(&policy, ()), Arc::new(AtomicU32::new(0)));
    bucket.pay(1, DAY).await.unwrap();
    let mut waiter = std::pin::pin!(bucket.pay(1, DAY));
    let counted = std::future::poll_fn(|cx| {
        polls.fetch_add(1, Relaxed);
        waiter.as_mut().poll(cx)
    });
    counted.await.unwrap();
    assert!(polls.load(Relaxed) < 20, "{polls:?}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_not_paid_fails_with_its_refusal() {
    let limiter = paused_limiter();
    let pace = policy("pace", Limit::leaky_bucket("even", 2, SECOND).queue(1));
    let bucket = limiter.bucket(&pace, ());
    let results = join_all((0..3).map(|_| bucket.pay(1, Duration::MAX))).await;
    assert_eq!(results[..2], [Ok(Duration::ZERO), Ok(SECOND / 2)]);
    assert_eq!(results[2].as_ref().unwrap_err().refusal(), Some(Refusal::QueueFull));

    let too_costly = bucket.pay(3, Duration::MAX).await.unwrap_err();
    assert_eq!(
        too_costly.to_string(),
        r#"refused under "even" of "pace": the cost is above the capacity"#
    );
    let too_slow = bucket.pay(1, SECOND / 10).await.unwrap_err();
    assert_eq!(too_slow.decision().unwrap().retry_after(), Some(SECOND / 2));
    assert!(too_slow.to_string().ends_with("the limit is used up; retry in 500ms"), "{too_slow}");
    assert!(!too_slow.is_unavailable() && !too_slow.is_invalid());
}

#[tokio::test(start_paused = true)]
async fn a_group_waits_for_its_slowest_bucket_and_pays_all_or_none() {
    let limiter = paused_limiter();
    let (quick, slow) = (policy("quick", rate("10/day")), policy("slow", rate("2/4s")));
    let group = limiter.bucket(&quick, "a").and(&slow, "a").costing(2).into_owned();
    let waits = tokio::spawn(async move {
        let refused = async || group.pay(1, SECOND).await.unwrap_err().refusal();
        (group.pay(1, HOUR).await, refused().await, group.pay(1, HOUR).await)
    });
    let expected = (Ok(Duration::ZERO), Some(Refusal::Exhausted), Ok(4 * SECOND));
    assert_eq!(waits.await.unwrap(), expected);
    let left = limiter.bucket(&quick, "a").estimate(0).await.unwrap();
    assert_eq!(left.to_string(), r#"allowed, 8 left under "day" of "quick""#);
}

#[test]
fn blocking_calls_pay_or_fail() {
    let (limiter, one, two) =
        (RateLimiter::in_memory(), policy("one", rate("1/20ms")), policy("two", rate("2/day")));
    let group = limiter.bucket(&one, ()).and(&two, ());
    group.blocking().pay(1, MINUTE).unwrap();
    group.blocking().pay(1, MINUTE).unwrap();
    assert!(!group.blocking().consume(1, MINUTE).unwrap().allowed());
    let error = limiter.bucket(&two, ()).blocking().pay(1, MINUTE).unwrap_err();
    assert_eq!(error.refusal(), Some(Refusal::Exhausted));
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn the_layer_queues_requests_on_paused_time() {
    use axum::body::Body;
    use axum::extract::ConnectInfo;
    use tower::ServiceExt;

    let pace = policy("pace", Limit::leaky_bucket("even", 1, SECOND).queue(10));
    let layer = dripgate::tower::RateLimitLayer::per_address(paused_limiter(), pace);
    let app = axum::Router::new().fallback(async || "hello").layer(layer);
    let (peer, began) = (std::net::SocketAddr::from(([192, 0, 2, 1], 80)), Instant::now());
    let answers = join_all((0..12).map(async |_| {
        let request = http::Request::builder().extension(ConnectInfo(peer)).body(Body::empty());
        (app.clone().oneshot(request.unwrap()).await.unwrap().status().as_u16(), began.elapsed())
    }));
    let expected = (0..11).map(|turn| (200, turn * SECOND)).chain([(429, Duration::ZERO)]);
    assert_eq!(answers.await, expected.collect::<Vec<_>>());
}
