//! The outage policy, on a store that is switched off and on. Faults of Redis itself have a suite of
//! their own.

use dripgate::store::{Call, Reply, Store};
use dripgate::{
    Algorithm, Calendar, DAY, HOUR, Limit, MINUTE, OnOutage, Policy, RateLimiter, Refusal, SECOND,
};
use futures_util::FutureExt;
use pollster::block_on;
use testkit::wait_until;

use crate::fixture::*;

fn up() -> (Fixture, Switched) {
    let store = Switched::default();
    (Fixture::new(RateLimiter::new(store.clone())), store)
}

fn down() -> (Fixture, Switched) {
    let (f, store) = up();
    store.set(Mode::Down);
    (f, store)
}

fn local(limits: impl IntoIterator<Item = Limit>, instances: u32) -> Policy {
    Policy::builder("api", limits).on_outage(OnOutage::Local { instances }).build().unwrap()
}

/// Thirty a day, in every way but the leaky one.
fn quotas() -> impl Iterator<Item = Limit> {
    let others = [
        Limit::token_bucket("limit").refill_intervally(30, DAY),
        Limit::calendar_window("limit", 30, Calendar::Month, "Asia/Tokyo"),
    ];
    BURSTY.map(|algorithm| limit(algorithm, "30/day")).into_iter().chain(others)
}

fn on_outage(name: &str, choice: OnOutage) -> Policy {
    Policy::builder(name, [rate("12/min")]).on_outage(choice).build().unwrap()
}

const LOCAL: OnOutage = OnOutage::Local { instances: 1 };

#[test]
fn each_policy_chooses_its_answer() {
    let (f, _) = down();
    let call = |choice| f.limiter.bucket(&on_outage("api", choice), ()).blocking().try_consume(1);
    assert!(call(OnOutage::Error).unwrap_err().is_unavailable());
    let [local, allow, deny] = [LOCAL, OnOutage::Allow, OnOutage::Deny].map(|c| call(c).unwrap());
    assert!(local.degraded() && allow.degraded() && deny.degraded());
    local.leaves(11);
    assert!(allow.allowed() && allow.tightest().is_none());
    assert_eq!(deny.refusal(), Some(Refusal::StoreUnavailable));
    let health = f.limiter.health();
    assert_eq!((health.degraded, health.outages, health.failed_calls), (true, 1, 4));
}

#[test]
fn a_local_share_divides_the_burst_and_the_rate() {
    let (f, _) = down();
    let policy = on_outage("api", OnOutage::Local { instances: 4 });
    let bucket = f.limiter.bucket(&policy, ());
    assert_eq!(bucket.passes_of(12), 3);
    bucket.take(1).waits(20 * SECOND);
    assert_eq!(bucket.take(4).refusal(), Some(Refusal::StoreUnavailable));
    assert_eq!(bucket.take(13).refusal(), Some(Refusal::TooCostly));
}

#[test]
fn an_outage_continues_from_the_last_known_state_however_old() {
    for limit in quotas() {
        for (instances, used, left) in [(1, 18, 12), (1, 30, 0), (4, 18, 3), (4, 30, 0), (4, 0, 7)]
        {
            let (f, store) = up();
            let policy = local([limit.clone()], instances);
            let bucket = f.limiter.bucket(&policy, ());
            assert!(bucket.take(used).allowed());
            f.clock.advance(30 * MINUTE);
            store.set(Mode::Down);
            assert_eq!(bucket.passes_of(40), left, "{limit:?} on {instances}, {used} used");
        }
    }

    let (f, store) = up();
    let policy = local([limit(Algorithm::LeakyBucket, "1/min")], 1);
    f.limiter.bucket(&policy, ()).take(1).leaves(0);
    store.set(Mode::Down);
    f.limiter.bucket(&policy, ()).take(1).waits(MINUTE);
}

#[test]
fn a_ban_holds_through_an_outage_and_one_earned_in_it_reaches_every_instance() {
    let (f, store) = up();
    let policy = Policy::builder("api", [rate("1/s")]).ban(HOUR).on_outage(LOCAL).build().unwrap();
    let [before, during] = ["before", "during"].map(|key| f.limiter.bucket(&policy, key));
    assert_eq!(before.passes_of(2), 1);
    f.clock.advance(MINUTE);
    store.set(Mode::Down);
    before.take(1).waits(HOUR - MINUTE);
    assert_eq!(during.passes_of(2), 1);

    f.clock.advance(MINUTE);
    store.set(Mode::Up);
    let other = f.beside(store);
    let elsewhere = other.bucket(&policy, "during");
    wait_until("the ban is carried over", || elsewhere.left() == 0);
    elsewhere.take(1).waits(HOUR - MINUTE);
}

#[test]
fn what_two_instances_admitted_is_charged_once_when_the_store_returns() {
    for limit in quotas() {
        let (f, store) = up();
        let (policy, other) = (local([limit.clone()], 2), f.beside(store.clone()));
        let [here, there] = [&f.limiter, &other].map(|limiter| limiter.bucket(&policy, ()));
        assert_eq!((here.passes_of(4), there.passes_of(6)), (4, 6));
        store.set(Mode::Down);
        assert_eq!((here.passes_of(5), there.passes_of(3)), (5, 3));

        store.set(Mode::Up);
        let observer = f.beside(store.clone());
        let left = || observer.bucket(&policy, ()).left();
        wait_until("both debts are paid, with no call from their callers", || left() <= 12);
        assert_eq!((here.left(), there.left(), left()), (12, 12, 12), "{limit:?}");
    }
}

#[test]
fn a_debt_is_charged_only_as_far_as_it_still_counts() {
    let (f, store) = up();
    let policy = local([rate("100/hour"), Limit::fixed_window("minute", 1000, MINUTE)], 1);
    let bucket = f.limiter.bucket(&policy, ());
    bucket.take(100).leaves(0);
    store.set(Mode::Down);
    f.clock.advance(6 * MINUTE);
    assert_eq!(bucket.passes_of(20), 10);
    f.clock.advance(3 * MINUTE);
    store.set(Mode::Up);
    // The first call after the outage already meets the debt.
    assert_eq!(bucket.left(), 5);
    let limits = bucket.blocking().inspect().unwrap();
    assert_eq!(Vec::from_iter(limits.iter().map(|it| it.remaining())), [5, 1000]);
}

#[test]
fn a_call_whose_outcome_is_unknown_counts_here_and_is_not_charged_again() {
    let (f, store) = up();
    let policy = on_outage("api", LOCAL);
    let bucket = f.limiter.bucket(&policy, ());
    store.set(Mode::Mute);
    bucket.take(5).leaves(7);
    store.set(Mode::Down);
    bucket.take(2).leaves(5);
    store.set(Mode::Up);
    bucket.take(1).leaves(4);
}

#[test]
fn flapping_hands_out_nothing_but_a_reset_does() {
    let (f, store) = down();
    let policy = on_outage("api", LOCAL);
    let bucket = f.limiter.bucket(&policy, ());
    bucket.take(12).leaves(0);
    for mode in [Mode::Up, Mode::Down, Mode::Up] {
        store.set(mode);
        assert_eq!(bucket.passes_of(2), 0);
    }
    bucket.blocking().reset().unwrap();
    store.set(Mode::Down);
    assert_eq!(bucket.passes_of(20), 12);
}

#[test]
fn at_its_cap_the_last_known_state_drops_what_pardons_least() {
    let store = Switched::default();
    let f = Fixture::new(RateLimiter::new(store.clone()).with_max_known_buckets(100));
    let policy = on_outage("api", LOCAL);
    let (spent, banned) = (f.limiter.bucket(&policy, "spent"), f.limiter.bucket(&policy, "banned"));
    spent.take(12).leaves(0);
    banned.blocking().hold_off(HOUR).unwrap();
    (0..5000).for_each(|key| f.limiter.bucket(&policy, key).take(1).leaves(11));
    assert!(f.limiter.health().evictions >= 4900);
    store.set(Mode::Down);
    assert_eq!((spent.passes_of(3), banned.passes_of(3)), (0, 0));
}

#[test]
fn a_refund_goes_only_to_the_store_that_paid() {
    let (f, store) = up();
    let policy = on_outage("api", LOCAL);
    let bucket = f.limiter.bucket(&policy, ());
    let paid_remotely = bucket.blocking().reserve(3).unwrap();
    store.set(Mode::Down);
    let paid_locally = bucket.blocking().reserve(5).unwrap();
    let ticket = block_on(paid_locally.into_ticket(MINUTE, "")).unwrap();
    assert!(paid_remotely.blocking().cancel().unwrap_err().is_unavailable());
    assert_eq!(bucket.left(), 4);

    let redeemed = block_on(f.limiter.redeem(&ticket, |_| Some(policy.clone()))).unwrap();
    redeemed.unwrap().blocking().settle(1).unwrap();
    assert_eq!(bucket.left(), 8);
    store.set(Mode::Up);
    wait_until("the settled cost is charged", || bucket.left() == 8);
}

#[test]
fn a_reservation_from_an_outage_is_settled_with_the_store_once_that_has_been_charged() {
    let (f, store) = down();
    let policy = local([rate("10,000/day")], 1);
    let bucket = f.limiter.bucket(&policy, ());
    let hold = bucket.blocking().reserve(4000).unwrap();
    store.set(Mode::Up);
    assert_eq!(bucket.left(), 6000);
    hold.blocking().settle(100).unwrap();
    assert_eq!(f.beside(store).bucket(&policy, ()).left(), 9900);
}

#[test]
fn a_higher_cost_counts_in_an_outage_and_after_it_whenever_its_call_began() {
    let (f, store) = up();
    let policy = local([rate("100/min")], 1);
    let buckets = ["before", "during"].map(|key| f.limiter.bucket(&policy, key));
    let before = buckets[0].blocking().reserve(2).unwrap();
    store.set(Mode::Down);
    let during = buckets[1].blocking().reserve(2).unwrap();
    f.clock.advance(MINUTE);
    for (bucket, hold) in buckets.iter().zip([before, during]) {
        hold.blocking().settle(72).unwrap();
        assert_eq!(bucket.left(), 30);
    }
    store.set(Mode::Up);
    let other = f.beside(store);
    for key in ["before", "during"] {
        wait_until("the store is charged", || other.bucket(&policy, key).left() == 30);
    }
}

#[test]
fn in_a_group_one_denial_refuses_and_charges_no_one() {
    let (f, _) = down();
    let (local, allow) = (on_outage("local", LOCAL), on_outage("allow", OnOutage::Allow));
    let deny = on_outage("deny", OnOutage::Deny);
    let lenient = f.limiter.bucket(&allow, ()).and(&local, ());
    lenient.blocking().try_consume(2).unwrap().leaves(10);
    assert!(!lenient.and(&deny, ()).blocking().try_consume(2).unwrap().allowed());
    assert_eq!(f.limiter.bucket(&local, ()).left(), 10);
}

#[test]
fn a_store_that_never_answers_meets_the_deadline() {
    struct Silent;
    impl Store for Silent {
        async fn apply(&self, _: Call<'_>) -> dripgate::Result<Reply> {
            std::future::pending().await
        }
    }
    let error = block_on(RateLimiter::new(Silent).check()).unwrap_err();
    assert!(error.is_unavailable() && error.to_string().contains("250ms"), "{error}");
}

#[test]
fn a_failed_connection_has_the_systems_error_as_its_source_and_does_not_repeat_it() {
    let url = format!("redis://127.0.0.1:{}", testkit::free_port());
    let error = RateLimiter::connect_blocking(&url).unwrap_err();
    let cause: &std::io::Error = std::error::Error::source(&error).unwrap().downcast_ref().unwrap();
    assert!(!error.to_string().contains(&cause.to_string()), "{error}");
    assert_eq!(format!("{error:?}"), format!("{error}: {cause}"));
    assert_eq!(error.clone(), error);
}

/// Answers as its store would have when a call came, but only while the lock is free.
#[derive(Clone, Default)]
struct Late(Switched, std::sync::Arc<tokio::sync::Mutex<()>>);

impl Store for Late {
    async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
        let reply = self.0.apply(call).await;
        drop(self.1.lock().await);
        reply
    }

    fn deadline(&self) -> std::time::Duration {
        MINUTE
    }
}

#[test]
fn a_call_after_the_outage_does_not_pass_a_payment_that_failed_during_it() {
    let (store, policy) = (Late::default(), on_outage("api", LOCAL));
    let f = Fixture::new(RateLimiter::new(store.clone()));
    let bucket = f.limiter.bucket(&policy, ());
    store.0.set(Mode::Down);
    bucket.blocking().try_consume(12).unwrap().leaves(0);

    let held = store.1.blocking_lock();
    // This starts a payment, unless one is on its way already.
    assert!(bucket.estimate(1).now_or_never().is_none());
    store.0.set(Mode::Up);
    let mut call = Box::pin(bucket.try_consume(1));
    assert!(call.as_mut().now_or_never().is_none());
    drop(held);
    assert!(!block_on(call).unwrap().allowed());
}
