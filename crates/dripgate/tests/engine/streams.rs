//! Throttled streams, readers and writers.

use std::time::Duration;

use dripgate::store::RedisStore;
use dripgate::{
    Algorithm, Bucket, DAY, Error, Limit, ManualClock, OnOutage, Policy, RateLimiter, SECOND,
};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use testkit::{Proxy, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use crate::fixture::*;
use crate::paused::paused_limiter;

fn data(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

fn quota(tokens: u64) -> Policy {
    policy("bytes", Limit::sliding_log("quota", tokens, DAY))
}

async fn download(bucket: Bucket<'_>, length: usize) {
    let (sent, mut received) = (data(length), Vec::new());
    bucket.throttle_bytes(&sent[..]).read_to_end(&mut received).await.unwrap();
    assert!(received == sent);
}

async fn upload(bucket: Bucket<'_>, length: usize) {
    let mut writer = bucket.throttle_bytes(Vec::new());
    writer.write_all(&data(length)).await.unwrap();
    assert!(*writer.get_ref() == data(length));
}

#[tokio::test(start_paused = true)]
async fn items_leave_at_the_rate_and_the_end_costs_nothing() {
    let (limiter, policy, began) = (paused_limiter(), policy("jobs", rate("1/s")), Instant::now());
    let jobs = limiter.bucket(&policy, ()).throttle(stream::iter(0..11));
    let left: Vec<_> = jobs.map(|job| (job.unwrap(), began.elapsed())).collect().await;
    assert_eq!(left, (0..11).map(|job| (job, job * SECOND)).collect::<Vec<_>>());
    assert_eq!(began.elapsed(), 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_chunk_above_the_capacity_passes_at_the_rate_of_every_algorithm() {
    for (algorithm, millis) in [
        (Algorithm::TokenBucket, 2000..=2000),
        (Algorithm::FixedWindow, 2000..=2000),
        (Algorithm::SlidingLog, 2000..=2000),
        // The last piece goes before its time is paid off.
        (Algorithm::LeakyBucket, 2950..=3000),
        (Algorithm::SlidingCounter, 3000..=3200),
    ] {
        // More than one piece fits in the capacity, and two do not.
        let policy = policy("bytes", limit(algorithm, "100000/s"));
        let (limiter, began) = (paused_limiter(), Instant::now());
        download(limiter.bucket(&policy, ()), 300_000).await;
        assert!(
            millis.contains(&began.elapsed().as_millis()),
            "{algorithm}: {:?}",
            began.elapsed()
        );
        let (limiter, began) = (paused_limiter(), Instant::now());
        upload(limiter.bucket(&policy, ()), 300_000).await;
        assert!(
            millis.contains(&began.elapsed().as_millis()),
            "{algorithm}: {:?}",
            began.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn two_instances_share_one_rate() {
    let (store, clock) = (connect(&STANDALONE.url()), ManualClock::following_tokio());
    let [one, other] =
        [store.clone(), store].map(|it| RateLimiter::new(it).with_clock(clock.clone()));
    for algorithm in BURSTY.into_iter().chain([Algorithm::LeakyBucket]) {
        let (policy, began) = (policy("bytes", limit(algorithm, "1000/s")), Instant::now());
        let key = algorithm.name();
        tokio::join!(
            download(one.bucket(&policy, key), 1500),
            upload(other.bucket(&policy, key), 1500)
        );
        let took = began.elapsed();
        let least = if algorithm == Algorithm::FixedWindow { SECOND } else { 2 * SECOND };
        assert!((least..4 * SECOND).contains(&took), "{algorithm}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn streams_share_a_leaky_bucket_evenly_though_its_queue_is_full() {
    let policy = policy("bytes", Limit::leaky_bucket("pace", 1000, SECOND).queue(0));
    let (limiter, began) = (paused_limiter(), Instant::now());
    limiter.bucket(&policy, ()).pay(1000, DAY).await.unwrap();
    let ends = join_all((0..4).map(async |_| {
        download(limiter.bucket(&policy, ()), 500).await;
        began.elapsed().as_millis()
    }));
    assert_eq!(ends.await, [2800, 2850, 2900, 2950]);
}

#[tokio::test(start_paused = true)]
async fn small_reads_share_a_call_and_what_is_not_read_is_refunded() {
    let (store, policy, sent) = (Switched::default(), quota(10_000), data(5000));
    let limiter = RateLimiter::new(store.clone()).with_clock(ManualClock::following_tokio());
    let bucket = limiter.bucket(&policy, ());
    // Its source has few bytes at a time too.
    let source = tokio::io::BufReader::with_capacity(1, (&sent[..1]).chain(&sent[1..]));
    let mut reader = bucket.clone().throttle_bytes(source);
    for byte in &sent[..1234] {
        assert_eq!(reader.read_u8().await.unwrap(), *byte);
    }
    assert_eq!(store.calls(), 1);
    drop(reader);
    wait_until("the rest is refunded", || bucket.left() == 10_000 - 1234);
}

#[tokio::test(start_paused = true)]
async fn a_second_limit_that_has_room_does_not_shrink_the_pieces() {
    let calls = |count| Limit::fixed_window("calls", count, DAY).counts_calls();
    for second in [calls(1000), calls(200), Limit::fixed_window("day", 1_000_000_000, DAY)] {
        let (store, began) = (Switched::default(), Instant::now());
        let limiter = RateLimiter::new(store.clone()).with_clock(ManualClock::following_tokio());
        let policy = Policy::new("bytes", [rate("1,000,000/s"), second.clone()]).unwrap();
        download(limiter.bucket(&policy, ()), 3_000_000).await;
        assert_eq!(began.elapsed().as_secs(), 2, "{second}");
        assert!(store.calls() < 250, "{} calls beside {second}", store.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_pays_for_what_its_peer_took() {
    let (limiter, policy) = (paused_limiter(), quota(10_000));
    let (near, _far) = tokio::io::duplex(300);
    let mut writer = limiter.bucket(&policy, ()).throttle_bytes(near);
    assert!(timeout(SECOND, writer.write_all(&data(5000))).await.is_err());
    writer.shutdown().await.unwrap();
    assert_eq!(limiter.bucket(&policy, ()).left(), 9700);
}

#[tokio::test(start_paused = true)]
async fn reads_that_are_cancelled_lose_nothing_and_pay_once() {
    let limits = [rate("100/s"), Limit::fixed_window("total", 10_000, DAY)];
    let (limiter, policy) = (paused_limiter(), Policy::new("bytes", limits).unwrap());
    let (sent, mut received) = (data(600), Vec::new());
    let mut reader = limiter.bucket(&policy, ()).throttle_bytes(&sent[..]);
    while !matches!(timeout(SECOND / 300, reader.read_buf(&mut received)).await, Ok(Ok(0))) {}
    assert_eq!(received, sent);
    assert_eq!(limiter.bucket(&policy, ()).inspect().await.unwrap()[1].remaining(), 9400);
}

#[tokio::test]
async fn a_reader_that_is_dropped_before_the_answer_is_refunded() {
    let (store, policy) = (Switched::default(), quota(10_000));
    let limiter = RateLimiter::new(store.clone());
    let sent = data(5000);
    assert!(
        limiter.bucket(&policy, ()).throttle_bytes(&sent[..]).read_u8().now_or_never().is_none()
    );
    tokio::task::yield_now().await;
    wait_until("it is charged and refunded", || store.calls() == 2);
    wait_until("all is back", || limiter.bucket(&policy, ()).left() == 10_000);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_an_error_that_loses_nothing() {
    let (store, policy, sent) = (Switched::default(), quota(10_000), data(500));
    let limiter = RateLimiter::new(store.clone()).with_clock(ManualClock::following_tokio());
    let mut reader = limiter.bucket(&policy, ()).throttle_bytes(&sent[..]);
    let mut items = limiter.bucket(&policy, ()).throttle(stream::iter(["job"]));
    store.set(Mode::Down);
    let error = reader.read_u8().await.unwrap_err().downcast::<Error>().unwrap();
    assert!(error.is_unavailable() && items.next().await.unwrap().is_err());

    store.set(Mode::Up);
    let mut received = Vec::new();
    reader.read_to_end(&mut received).await.unwrap();
    assert_eq!((received, items.next().await), (sent, Some(Ok("job"))));
    assert_eq!(limiter.bucket(&policy, ()).left(), 10_000 - 501);
}

#[tokio::test]
async fn a_download_goes_on_under_its_share_while_redis_stalls() {
    let proxy = Proxy::start(STANDALONE.address());
    let store = RedisStore::builder(&proxy.url()).unwrap().prefix("stalled-download:");
    let limiter = RateLimiter::new(
        store.deadline(Duration::from_millis(200)).connect_or_join_later().await.unwrap(),
    );
    let policy = Policy::builder("bytes", [rate("4000/100ms")]);
    let policy = policy.on_outage(OnOutage::Local { instances: 4 }).build().unwrap();
    download(limiter.bucket(&policy, ()), 100).await;
    proxy.blackhole();
    download(limiter.bucket(&policy, ()), 2500).await;
    assert!(limiter.health().outages > 0);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_can_never_pay_ends_with_the_reason() {
    let (limiter, slots) = (paused_limiter(), policy("jobs", Limit::in_flight("open", 1)));
    let results: Vec<_> = limiter.bucket(&slots, ()).throttle(stream::iter(0..3)).collect().await;
    assert!(matches!(&results[..], [Err(error)] if error.is_invalid()), "{results:?}");
}

#[tokio::test(start_paused = true)]
async fn a_throttled_reader_is_a_body_under_the_tighter_of_two_buckets() {
    let (user, all) = (policy("user", rate("5000/s")), policy("all", rate("1000/s")));
    let (limiter, began) = (paused_limiter(), Instant::now());
    let file = std::io::Cursor::new(data(4000));
    let reader = limiter.bucket(&user, "alice").and(&all, ()).throttle_bytes(file);
    let body = axum::body::Body::from_stream(tokio_util::io::ReaderStream::new(reader));
    assert_eq!(axum::body::to_bytes(body, usize::MAX).await.unwrap(), data(4000));
    assert_eq!(began.elapsed(), 3 * SECOND);
}
