//! The outage policy, on a store that is switched off and on. Faults of Redis itself have a suite of
//! their own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dripgate::store::{Call, MemoryStore, Reply, Store};
use dripgate::{Error, MINUTE, OnOutage, Policy, RateLimiter, Refusal, SECOND};
use pollster::block_on;

use crate::fixture::*;

struct Switched(MemoryStore, Arc<AtomicBool>);

impl Store for Switched {
    async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
        if self.1.load(SeqCst) { Err(Error::unavailable("off")) } else { self.0.apply(call).await }
    }
}

/// A limiter whose store is down, and the switch.
fn down() -> (Fixture, Arc<AtomicBool>) {
    let is_down = Arc::new(AtomicBool::new(true));
    (Fixture::new(RateLimiter::new(Switched(MemoryStore::new(), is_down.clone()))), is_down)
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
fn local_usage_survives_flapping_but_not_a_reset() {
    let (f, is_down) = down();
    let policy = on_outage("api", LOCAL);
    let bucket = f.limiter.bucket(&policy, ());
    bucket.take(12).leaves(0);
    for (resets, passes) in [(false, 0), (true, 12)] {
        is_down.store(false, SeqCst);
        assert!(!bucket.take(1).degraded());
        if resets {
            bucket.blocking().reset().unwrap();
        }
        is_down.store(true, SeqCst);
        assert_eq!(bucket.passes_of(20), passes);
    }
}

#[test]
fn a_refund_goes_only_to_the_store_that_paid() {
    let (f, is_down) = down();
    let policy = on_outage("api", LOCAL);
    let bucket = f.limiter.bucket(&policy, ());
    let paid_locally = bucket.blocking().reserve(5).unwrap();
    let ticket = block_on(paid_locally.into_ticket(MINUTE, "")).unwrap();

    is_down.store(false, SeqCst);
    let paid_remotely = bucket.blocking().reserve(8).unwrap();
    let redeemed = block_on(f.limiter.redeem(&ticket, |_| Some(policy.clone()))).unwrap();
    redeemed.unwrap().blocking().settle(1).unwrap();
    assert_eq!(bucket.left(), 4);

    is_down.store(true, SeqCst);
    assert!(paid_remotely.blocking().cancel().unwrap_err().is_unavailable());
    assert_eq!(bucket.left(), 11);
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
