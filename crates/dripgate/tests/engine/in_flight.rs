//! Limits on calls in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use dripgate::store::{Call, MemoryStore, RedisStore, Reply, Store};
use dripgate::{
    Algorithm, Bucket, HOUR, Limit, MINUTE, OnOutage, Permit, Policy, RateLimiter, Refusal, SECOND,
};
use futures_util::FutureExt;
use futures_util::future::join_all;
use pollster::block_on;
use testkit::{Redis, wait_until};

use crate::fixture::*;

fn slots(count: u64) -> Limit {
    Limit::in_flight("slots", count)
}

fn acquire(bucket: &Bucket<'_>) -> Permit {
    bucket.blocking().try_acquire(1).unwrap()
}

/// The permits that were granted.
fn acquire_all(bucket: &Bucket<'_>, tries: usize) -> Vec<Permit> {
    (0..tries).map(|_| acquire(bucket)).filter(Permit::allowed).collect()
}

fn remaining(bucket: &Bucket<'_>) -> Vec<u64> {
    bucket.blocking().inspect().unwrap().iter().map(|limit| limit.remaining()).collect()
}

fn with_outage(limits: impl IntoIterator<Item = Limit>, on_outage: OnOutage) -> Policy {
    Policy::builder("api", limits).on_outage(on_outage).build().unwrap()
}

#[test]
fn a_slot_and_the_rates_beside_it_are_taken_together_or_not_at_all() {
    on_every_store(|f| {
        for algorithm in BURSTY {
            let bucket = f.bucket([slots(2), limit(algorithm, "3/min")]);
            let mut permits = acquire_all(&bucket, 5);
            assert_eq!(remaining(&bucket), [0, 1]);
            let refusal = acquire(&bucket).decision();
            assert_eq!(refusal.tightest().unwrap().name(), "slots");
            refusal.waits(SECOND);

            permits.pop();
            permits.push(acquire(&bucket));
            assert!(permits[1].allowed(), "the slot of a dropped permit is free at once");
            permits.drain(..).for_each(|permit| permit.blocking().release());
            assert_eq!(acquire(&bucket).decision().tightest().unwrap().name(), "limit");
            assert_eq!(remaining(&bucket), [2, 0]);
        }
    });
}

#[test]
fn settling_corrects_the_cost_and_frees_the_slot() {
    on_every_store(|f| {
        let bucket = f.bucket([rate("1000/min"), slots(1)]);
        bucket.blocking().try_acquire(400).unwrap().blocking().settle(100).unwrap();
        assert_eq!(remaining(&bucket), [900, 1]);
        bucket.blocking().reserve(400).unwrap().blocking().cancel().unwrap();
        assert_eq!(remaining(&bucket), [900, 1]);
    });
}

#[test]
fn a_verb_that_could_never_free_its_slot_fails() {
    let f = Fixture::new(RateLimiter::in_memory());
    let bucket = f.bucket([rate("10/min"), slots(1)]);
    let (other, verbs) = (policy("other", rate("10/min")), bucket.blocking());
    let group = bucket.clone().and(&other, ());
    let results = [
        verbs.try_consume(1),
        verbs.consume(1, SECOND),
        verbs.consume_up_to(1),
        group.blocking().try_consume(1),
    ];
    assert!(results.into_iter().all(|result| result.unwrap_err().is_invalid()));
    assert!(verbs.estimate(1).unwrap().allowed());
    assert_eq!(remaining(&bucket), [10, 1]);
}

#[test]
fn a_refusal_by_another_bucket_leaves_the_slot_free() {
    on_every_store(|f| {
        let (own, shared) = (policy("own", slots(3)), policy("shared", rate("1/min")));
        let group = f.limiter.bucket(&own, "alice").and(&shared, ());
        let holds = [(); 2].map(|()| group.blocking().reserve(1).unwrap());
        assert_eq!(holds.each_ref().map(|hold| hold.allowed()), [true, false]);
        assert_eq!(remaining(&f.limiter.bucket(&own, "alice")), [2]);
    });
}

#[test]
fn calls_keep_their_slots_when_the_limit_changes_and_a_reset_frees_them() {
    on_every_store(|f| {
        let (small, large) = (policy("tiers", slots(2)), policy("tiers", slots(5).named("more")));
        let (small, large) = (f.limiter.bucket(&small, "bob"), f.limiter.bucket(&large, "bob"));
        let permits = [acquire_all(&small, 9), acquire_all(&large, 9)];
        assert_eq!(permits.each_ref().map(Vec::len), [2, 3]);
        small.blocking().reset().unwrap();
        assert_eq!(remaining(&large), [5]);
    });
}

#[test]
fn a_slot_lasts_as_long_as_its_permit() {
    on_every_store(|f| {
        let bucket = f.bucket([slots(1)]);
        let permit = acquire(&bucket);
        f.clock.advance(HOUR);
        wait_until("the slot is renewed", || remaining(&bucket) == [0]);
        permit.blocking().release();
        assert_eq!(remaining(&bucket), [1]);
    });
}

#[test]
fn the_slots_of_an_instance_that_is_gone_are_free_within_30_seconds() {
    let (store, policy) = (Switched::default(), policy("api", slots(2)));
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let (other, bucket) = (f.beside(store.another_link()), f.limiter.bucket(&policy, ()));
    let _permits = acquire_all(&bucket, 2);
    store.set(Mode::Down);
    f.clock.advance(20 * SECOND);
    assert_eq!(remaining(&other.bucket(&policy, ())), [0]);
    f.clock.advance(10 * SECOND);
    assert_eq!(remaining(&other.bucket(&policy, ())), [2]);
}

#[test]
fn a_ticket_holds_its_slot_for_its_lifetime_and_frees_it_once() {
    on_every_store(|f| {
        let policy = Policy::new("jobs", [rate("100/day"), slots(2)]).unwrap();
        let (limiter, bucket) = (&f.limiter, f.limiter.bucket(&policy, "carol"));
        let ticket = |lifetime| {
            block_on(bucket.blocking().reserve(1).unwrap().into_ticket(lifetime, "")).unwrap()
        };
        let renew = |ticket| block_on(limiter.renew(ticket, HOUR, |_| Some(policy.clone())));
        let redeem = |ticket| block_on(limiter.redeem(ticket, |_| Some(policy.clone()))).unwrap();
        let (renewed, forgotten) = (ticket(5 * MINUTE), ticket(5 * MINUTE));

        f.clock.advance(4 * MINUTE);
        assert_eq!((renew(&renewed), remaining(&bucket)[1]), (Ok(true), 0));
        f.clock.advance(MINUTE);
        assert_eq!((renew(&forgotten), remaining(&bucket)[1]), (Ok(false), 1));

        let _other = acquire(&bucket);
        redeem(&renewed).unwrap().blocking().settle(1).unwrap();
        assert!(redeem(&renewed).is_none());
        assert_eq!((renew(&renewed), remaining(&bucket)[1]), (Ok(false), 1));
    });
}

#[test]
fn an_outage_continues_from_the_slots_in_use_and_then_hands_them_back() {
    for (instances, granted) in [(1, 8), (2, 3)] {
        let store = Switched::default();
        let f = Fixture::new(RateLimiter::new(store.clone()));
        let policy = with_outage([rate("100/min"), slots(10)], OnOutage::Local { instances });
        let bucket = f.limiter.bucket(&policy, ());
        let before = acquire_all(&bucket, 2);
        store.set(Mode::Down);
        let during = acquire_all(&bucket, 20);
        assert_eq!(during.len(), granted);
        before.into_iter().for_each(|permit| permit.blocking().release());
        let in_their_place = acquire_all(&bucket, 20);
        assert_eq!(in_their_place.len(), 2);

        store.set(Mode::Up);
        let free = 10 - 2 - granted as u64;
        wait_until("the store has the slots", || remaining(&bucket)[1] == free);
        drop((during, in_their_place));
        wait_until("they are free", || remaining(&bucket)[1] == 10);
    }
}

#[test]
fn a_slot_whose_answer_was_lost_is_freed() {
    for on_outage in [OnOutage::Error, OnOutage::Deny, OnOutage::Allow] {
        let store = Switched::default();
        let (f, policy) =
            (Fixture::new(RateLimiter::new(store.clone())), with_outage([slots(1)], on_outage));
        let bucket = f.limiter.bucket(&policy, ());
        store.set(Mode::Mute);
        let answer = bucket.blocking().try_acquire(1);
        store.set(Mode::Down);
        drop(answer);
        store.set(Mode::Up);
        wait_until("the slot is free", || remaining(&bucket) == [1]);
    }
}

#[test]
#[cfg(feature = "http")]
fn a_release_is_still_tried_after_an_outage_that_was_longer_than_a_lease() {
    let store = Switched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let bucket = f.bucket([slots(1)]);
    let _permit = acquire(&bucket);
    store.set(Mode::Down);
    // Ten minutes' tries. The clock stands still, as a stalled store's lease has yet to begin.
    (0..1200).for_each(|_| block_on(dripgate::internal::release_all_slots(&f.limiter)));
    store.set(Mode::Up);
    wait_until("the slot is free", || remaining(&bucket) == [1]);
}

#[tokio::test]
async fn a_caller_who_leaves_before_the_answer_holds_nothing() {
    let redis = Redis::start();
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(SECOND).connect().await;
    let (f, policy) = (Fixture::new(RateLimiter::new(store.unwrap())), policy("api", slots(1)));
    let bucket = f.limiter.bucket(&policy, "dave");
    bucket.try_acquire(1).await.unwrap().release().await;
    redis.freeze();
    let call = tokio::time::timeout(Duration::from_millis(50), bucket.try_acquire(1));
    assert!(call.await.is_err());
    redis.thaw();
    wait_until("the slot is free", || {
        redis.query::<u64>("DBSIZE") == 0 && remaining(&bucket) == [1]
    });
}

#[test]
fn slots_stay_out_of_the_value_that_holds_the_rates() {
    let redis = Redis::start();
    let f = Fixture::new(RateLimiter::connect_blocking(&redis.url()).unwrap());
    let (plain, both) =
        (policy("api", rate("9/min")), Policy::new("api", [rate("9/min"), slots(1)]));
    f.limiter.bucket(&plain, "a").take(1).leaves(8);
    let _permit = acquire(&f.limiter.bucket(&both.unwrap(), "b"));
    let value = |key| redis.query::<Vec<u8>>(&format!("GET rl:{key}"));
    assert_eq!(value("{a}:api"), value("{b}:api"));
    assert_eq!(value("{b}:api#slots").len(), 11 + 52 + 14);
}

#[test]
fn a_waiter_takes_the_slot_that_is_freed_and_one_that_leaves_takes_none() {
    let f = Fixture::new(RateLimiter::in_memory());
    let bucket = f.bucket([rate("10/min"), slots(1)]);
    let holder = acquire(&bucket);
    let [mut leaver, mut stayer] = [(); 2].map(|()| Box::pin(bucket.acquire(1, HOUR)));
    assert!((&mut leaver).now_or_never().is_none() && (&mut stayer).now_or_never().is_none());
    drop((leaver, holder));
    let permit = block_on(stayer).unwrap();
    assert!(permit.allowed());
    assert_eq!(remaining(&bucket), [8, 0]);
    let refusal = bucket.blocking().acquire(1, Duration::ZERO).unwrap().decision().refusal();
    assert_eq!(refusal, Some(Refusal::Exhausted));
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_on_two_instances_share_the_slots_exactly() {
    let pace = Limit::new("pace", Algorithm::LeakyBucket, "500/s".parse().unwrap());
    let policy = Policy::new("api", [pace, slots(4)]).unwrap();
    for url in [STANDALONE.url(), CLUSTER.url()] {
        let store = connect(&url);
        let limiters = [(); 2].map(|()| RateLimiter::new(store.clone()));
        let (running, most) = (AtomicU32::new(0), AtomicU32::new(0));
        let call = async |number: usize| {
            let permit = limiters[number % 2].bucket(&policy, ()).acquire(1, MINUTE).await.unwrap();
            assert!(permit.allowed());
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            // The first few stay until all the slots have been seen in use.
            while most.load(SeqCst) < 4 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
            running.fetch_sub(1, SeqCst);
        };
        join_all((0..40).map(call)).await;
        assert_eq!(most.into_inner(), 4);
    }
}

#[test]
fn a_limit_on_calls_in_flight_is_checked() {
    for (limits, problem) in [
        (vec![slots(0)], "in_flight is 0, but must be from 1 to 10000"),
        (vec![slots(10_001)], "in_flight is 10001"),
        (vec![slots(1).capacity(5)], "in_flight takes no rate"),
        (vec![slots(1), slots(2).named("more")], "two in_flight limits"),
    ] {
        let error = Policy::new("api", limits).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
    }
}

#[test]
fn a_refusal_that_starts_a_ban_gives_the_wait_of_the_ban() {
    on_every_store(|f| {
        let policy =
            Policy::builder("banning", [rate("9/min"), slots(1)]).ban(HOUR).build().unwrap();
        let bucket = f.limiter.bucket(&policy, ());
        let _permit = acquire(&bucket);
        acquire(&bucket).decision().waits(HOUR);
    });
}

#[test]
fn the_leases_of_one_bucket_are_renewed_a_few_at_a_time() {
    /// Counts the calls that are open, and the most that have been.
    #[derive(Clone, Default)]
    struct Watched(MemoryStore, Arc<[AtomicU32; 2]>);

    impl Store for Watched {
        async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
            let [open, most] = &*self.1;
            most.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::task::yield_now().await;
            open.fetch_sub(1, SeqCst);
            self.0.apply(call).await
        }
    }

    let store = Watched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let bucket = f.bucket([slots(200)]);
    let _permits = acquire_all(&bucket, 200);
    f.clock.advance(MINUTE);
    wait_until("all are renewed", || remaining(&bucket) == [0]);
    let most = store.1[1].load(SeqCst);
    assert!(most <= 33, "{most} calls at once, this test's own among them");
}

#[test]
#[cfg(feature = "http")]
fn a_settlement_that_lost_its_answer_frees_the_slot_when_it_is_tried_again() {
    let (store, policy) =
        (Switched::default(), Policy::new("api", [rate("9/day"), slots(1)]).unwrap());
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let bucket = f.limiter.bucket(&policy, ());
    let ticket = block_on(bucket.blocking().reserve(1).unwrap().into_ticket(HOUR, "")).unwrap();
    let settle = || {
        block_on(dripgate::internal::settle_ticket(&f.limiter, &ticket, Some(1), |_| {
            Some(policy.clone())
        }))
    };
    store.set(Mode::Mute);
    assert!(settle().is_err());
    store.set(Mode::Up);
    f.clock.advance(MINUTE);
    assert_eq!((settle(), remaining(&bucket)), (Ok(true), vec![8, 1]));
}

#[test]
fn a_ticket_from_an_outage_keeps_its_slot_when_the_store_returns() {
    let store = Switched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let policy = with_outage([slots(3)], OnOutage::Local { instances: 1 });
    let bucket = f.limiter.bucket(&policy, ());
    store.set(Mode::Down);
    let [spent, _open] = [(); 2]
        .map(|()| block_on(bucket.blocking().reserve(1).unwrap().into_ticket(HOUR, "")).unwrap());
    let hold = block_on(f.limiter.redeem(&spent, |_| Some(policy.clone()))).unwrap().unwrap();
    hold.blocking().cancel().unwrap();
    store.set(Mode::Up);
    wait_until("the store has the open ticket's slot", || remaining(&bucket) == [2]);
    f.clock.advance(59 * MINUTE);
    assert_eq!(remaining(&bucket), [2]);
    f.clock.advance(MINUTE);
    assert_eq!(remaining(&bucket), [3]);
}

#[test]
fn a_burst_joins_a_queue_without_filling_the_slots_beside_it() {
    on_every_store(|f| {
        let pace = Limit::new("pace", Algorithm::LeakyBucket, "50/s".parse().unwrap());
        let own = Policy::new("own", [rate("1000/day"), pace, slots(2)]).unwrap();
        let shared = policy("shared", rate("1000/day"));
        let group = f.limiter.bucket(&own, "erin").and(&shared, ());
        let holds = block_on(join_all((0..20).map(|_| group.queue(1))));
        assert_eq!(holds.iter().filter(|hold| hold.as_ref().unwrap().allowed()).count(), 20);
    });
}

#[test]
fn those_who_wait_for_their_own_slot_take_no_place_in_a_shared_queue() {
    let f = Fixture::new(RateLimiter::in_memory());
    let shared = policy("shared", limit(Algorithm::LeakyBucket, "1/s").queue(4));
    let own = policy("own", slots(1));
    let queue = |key| block_on(f.limiter.bucket(&shared, ()).and(&own, key).queue(1)).unwrap();
    let _first = queue("bob");
    let [mut running, rest @ ..] = [(); 4].map(|()| queue("alice"));
    f.clock.advance(SECOND);
    block_on(running.wait_for_turn());
    let mut waiters = rest.map(|mut it| Box::pin(async move { it.wait_for_turn().await }));
    assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));

    let others = ["carol", "dan", "erin", "fay", "gus"].map(queue);
    assert_eq!(others.map(|it| it.allowed()), [true, true, true, true, false]);
}
