use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use dripgate::store::{Call, MemoryStore, Reply, Store};
use dripgate::{Error, MINUTE, RateLimiter, SECOND};
use pollster::block_on;

use crate::fixture::*;

/// Fails one call, before or after applying it.
struct FailsOnce {
    store: MemoryStore,
    calls_until_failure: Arc<AtomicI32>,
    applies_it: bool,
}

impl Store for FailsOnce {
    async fn apply(&self, call: Call<'_>) -> dripgate::Result<Reply> {
        if self.calls_until_failure.fetch_sub(1, Relaxed) != 0 {
            return self.store.apply(call).await;
        }
        if self.applies_it {
            self.store.apply(call).await?;
        }
        Err(Error::unavailable("no reply"))
    }
}

#[test]
fn a_retry_settles_a_ticket_once_whichever_call_failed() {
    let policy = policy("api", rate("100/day"));
    // The lock, the look at the marks, their trade, and a correction for each bucket.
    for (failing, applies_it) in (0..5).flat_map(|call| [(call, false), (call, true)]) {
        let (store, countdown) = (MemoryStore::new(), Arc::new(AtomicI32::new(-1)));
        let calls_until_failure = countdown.clone();
        let f =
            Fixture::new(RateLimiter::new(FailsOnce { store, calls_until_failure, applies_it }));
        let both = f.limiter.bucket(&policy, "alice").and(&policy, ());
        assert!(both.blocking().try_consume(40).unwrap().allowed());
        let hold = both.blocking().reserve(40).unwrap();
        let ticket = block_on(hold.into_ticket(MINUTE, "")).unwrap();
        let settle = || {
            let policy_for = |_: &dripgate::TicketedBucket<'_>| Some(policy.clone());
            block_on(dripgate::internal::settle_ticket(&f.limiter, &ticket, Some(15), policy_for))
        };

        countdown.store(failing, Relaxed);
        assert!(settle().unwrap_err().is_unavailable());
        f.clock.advance(SECOND);
        let was_done = failing >= 3 && applies_it;
        assert_eq!([settle(), settle()], [Ok(!was_done), Ok(false)], "{failing} {applies_it}");
        let left =
            [f.limiter.bucket(&policy, "alice").left(), f.limiter.bucket(&policy, ()).left()];
        assert_eq!(left, [45, 45], "{failing} {applies_it}");
    }
}

#[test]
fn a_retry_finds_its_correction_after_another_rule_is_removed() {
    let (gone, kept) = (policy("gone", rate("100/day")), policy("kept", rate("100/day")));
    let (store, countdown) = (MemoryStore::new(), Arc::new(AtomicI32::new(-1)));
    let calls_until_failure = countdown.clone();
    let f =
        Fixture::new(RateLimiter::new(FailsOnce { store, calls_until_failure, applies_it: false }));
    let hold = f.limiter.bucket(&gone, "alice").and(&kept, "alice").blocking().reserve(40).unwrap();
    let ticket = block_on(hold.into_ticket(MINUTE, "")).unwrap();
    let settle = |policies: &[&dripgate::Policy]| {
        let policy_for = |bucket: &dripgate::TicketedBucket<'_>| {
            policies.iter().copied().find(|it| it.name() == bucket.policy).cloned()
        };
        block_on(dripgate::internal::settle_ticket(&f.limiter, &ticket, Some(15), policy_for))
    };

    // The second bucket's correction.
    countdown.store(4, Relaxed);
    assert!(settle(&[&gone, &kept]).unwrap_err().is_unavailable());
    f.clock.advance(SECOND);
    assert_eq!([settle(&[&kept]), settle(&[&kept])], [Ok(true), Ok(false)]);
    assert_eq!(f.limiter.bucket(&kept, "alice").left(), 85);
}
