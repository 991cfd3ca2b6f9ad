//! Seeded crowds of waiters on several instances, of whom many give up.
//!
//! The instances share one store in memory, which answers at once, so each run is the same.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use dripgate::store::MemoryStore;
use dripgate::{Algorithm, Buckets, DAY, Limit, Policy, RateLimiter, SECOND};
use fastrand::Rng;

use crate::fixture::*;

const TICK: Duration = Duration::from_millis(1);

/// Gives whether the call passed.
type Call<'a> = Pin<Box<dyn Future<Output = bool> + 'a>>;

struct Caller<'a> {
    call: Call<'a>,
    /// Its instance, or its user.
    group: usize,
    arrived: u32,
    gives_up: u32,
}

/// A call that passed, with its times in ticks.
#[derive(Clone, Copy, Debug)]
struct Release {
    group: usize,
    arrived: u32,
    at: u32,
}

/// Runs callers as `arrive` brings them, polling them in random order.
fn run<'a>(
    f: &Fixture,
    rng: &mut Rng,
    ticks: u32,
    mut arrive: impl FnMut(u32, &mut Rng) -> Option<(usize, u32, Call<'a>)>,
) -> Vec<Release> {
    let (mut callers, mut releases) = (Vec::<Caller<'_>>::new(), Vec::new());
    for now in 0..ticks {
        callers.retain(|caller| caller.gives_up > now);
        rng.shuffle(&mut callers);
        let new = |(group, patience, call)| Caller {
            call,
            group,
            arrived: now,
            gives_up: now + patience,
        };
        callers.extend(arrive(now, rng).map(new));
        // A waiter may be released by one that is polled after it.
        for _ in 0..2 {
            callers.retain_mut(|Caller { call, group, arrived, .. }| {
                let poll = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                if poll == std::task::Poll::Ready(true) {
                    releases.push(Release { group: *group, arrived: *arrived, at: now });
                }
                poll.is_pending()
            });
        }
        f.clock.advance(TICK);
    }
    releases
}

fn instances(count: usize) -> (Fixture, Vec<RateLimiter>) {
    let store = MemoryStore::new();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let limiters = (0..count).map(|_| f.beside(store.clone())).collect();
    (f, limiters)
}

fn queued(buckets: Buckets<'_>) -> Call<'_> {
    Box::pin(async move {
        let mut reservation = buckets.queue(1).await.unwrap();
        reservation.wait_for_turn().await;
        reservation.allowed()
    })
}

/// Holds the releases to a bucket of their own. A turn is taken up to `late` ticks after it is due.
fn assert_none_is_early(policy: &Policy, releases: impl Iterator<Item = Release>, late: u32) {
    let f = Fixture::new(RateLimiter::in_memory());
    let (start, bucket) = (f.clock.now(), f.limiter.bucket(policy, ()));
    for release in releases {
        f.clock.set(f.clock.now().max(start + TICK * release.at.saturating_sub(late)));
        f.clock.advance(bucket.wait_for(1));
        assert!(f.clock.now() <= start + TICK * release.at, "{release:?} under {policy:?}");
        assert!(bucket.take(1).allowed());
    }
}

#[test]
fn those_who_remain_get_the_full_rate_and_none_goes_early() {
    let algorithms = BURSTY.into_iter().chain([Algorithm::LeakyBucket]);
    for (seed, algorithm) in (0..30).zip(algorithms.cycle()) {
        let mut rng = Rng::with_seed(seed);
        let count = [7, 30, 50][rng.usize(..3)];
        let policy = policy("api", limit(algorithm, &format!("{count}/s")));
        let (f, limiters) = instances(rng.usize(1..=3));
        let releases = run(&f, &mut rng, 4000, |_, rng| {
            let (instance, patience) = (rng.usize(..limiters.len()), rng.u32(1..400));
            let bucket = limiters[instance].bucket(&policy, ());
            let call = async move { bucket.consume(1, DAY).await.unwrap().allowed() };
            (rng.u8(..4) == 0).then(|| (instance, patience, Box::pin(call) as Call<'_>))
        });
        let is_steady = matches!(algorithm, Algorithm::LeakyBucket | Algorithm::TokenBucket);
        assert_none_is_early(&policy, releases.iter().copied(), if is_steady { 4 } else { 0 });

        // The most that a caller who never pauses would get.
        let f = Fixture::new(RateLimiter::in_memory());
        let bucket = f.limiter.bucket(&policy, ());
        let most =
            (0..4000).map(|_| (bucket.passes_of(60), f.clock.advance(TICK)).0).sum::<usize>();
        assert!(releases.len() + 2 >= most, "seed {seed}: {} of {most}", releases.len());
        for instance in 0..limiters.len() {
            let own: Vec<_> = releases.iter().filter(|it| it.group == instance).collect();
            assert!(own.is_sorted_by(|a, b| a.at == b.at || a.arrived < b.arrived || !is_steady));
            let is_fair = own.len() * limiters.len() * 3 >= releases.len() * 2;
            assert!(is_fair || !is_steady, "seed {seed}: {} of {}", own.len(), releases.len());
        }
    }
}

#[test]
fn a_group_goes_only_when_all_of_its_buckets_allow_it() {
    let user = policy("user", Limit::leaky_bucket("pace", 1, SECOND).queue(5));
    let shared = [Limit::leaky_bucket("pace", 10, SECOND).queue(100), rate("10/s").capacity(6)];
    for (seed, shared) in (0..8).zip(shared.into_iter().cycle()) {
        let (shared, mut rng) = (policy("shared", shared), Rng::with_seed(seed));
        let (f, limiters) = instances(2);
        let releases = run(&f, &mut rng, 8000, |_, rng| {
            let (name, patience) = (rng.usize(..20), rng.u32(1..4000));
            let buckets = limiters[rng.usize(..2)].bucket(&user, name).and(&shared, ());
            (rng.u8(..25) == 0).then(|| (name, patience, queued(buckets)))
        });
        assert_none_is_early(&shared, releases.iter().copied(), 4);
        for name in 0..20 {
            assert_none_is_early(&user, releases.iter().copied().filter(|it| it.group == name), 4);
        }
        assert!(releases.len() >= 77, "seed {seed}: {}", releases.len());
    }
}

#[test]
fn one_callers_long_queue_holds_up_nobody_else() {
    let user = policy("user", Limit::leaky_bucket("pace", 1, SECOND).queue(50));
    let shared = policy("shared", Limit::leaky_bucket("pace", 10, SECOND).queue(50));
    let (f, limiters) = instances(1);
    let releases = run(&f, &mut Rng::with_seed(0), 10_000, |now, _| {
        let name = if now < 100 { 0 } else { now as usize };
        let buckets = limiters[0].bucket(&user, name).and(&shared, ());
        (now < 100 || now % 330 == 0).then(|| (name, 60_000, queued(buckets)))
    });
    let (greedy, others): (Vec<Release>, Vec<_>) =
        releases.into_iter().partition(|it| it.group == 0);
    assert_eq!((greedy.len(), others.len()), (10, 30));
    assert!(others.iter().all(|it| it.at - it.arrived <= 200), "{others:?}");
}

#[test]
fn a_call_on_two_busy_queues_is_not_starved_by_calls_on_either() {
    let paces =
        ["a", "b"].map(|name| policy(name, Limit::leaky_bucket("pace", 10, SECOND).queue(50)));
    for (seed, count) in (0..6).zip([1, 2].into_iter().cycle()) {
        let (f, limiters) = instances(count);
        let releases = run(&f, &mut Rng::with_seed(seed), 10_000, |now, rng| {
            let (buckets, one) = (limiters[rng.usize(..count)].buckets(), rng.usize(..2));
            let buckets = buckets.and(&paces[one], ());
            match now % 2000 {
                500 => Some((2, 60_000, queued(buckets.and(&paces[1 - one], ())))),
                _ => (rng.u8(..20) == 0).then(|| (one, 400, queued(buckets))),
            }
        });
        let both: Vec<_> = releases.iter().filter(|it| it.group == 2).collect();
        assert_eq!(both.len(), 5, "seed {seed}: {both:?}");
        for (one, pace) in paces.iter().enumerate() {
            let own = || releases.iter().copied().filter(|it| it.group != 1 - one);
            assert_none_is_early(pace, own(), 4);
            assert!(own().count() >= 90, "seed {seed}: {}", own().count());
        }
    }
}
