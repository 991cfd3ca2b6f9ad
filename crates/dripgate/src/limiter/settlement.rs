//! Settles a ticket so that a failure of the store can be retried, on any instance.
//!
//! The store cannot correct a bucket on condition that a mark exists. So one caller at a time, under
//! a lock, trades the ticket's mark for a pending mark beside each bucket. Each correction removes
//! its pending mark in the same atomic call, and a retry makes those whose marks are left.
//!
//! Where a call's steps cannot be atomic they go in order, and stop at a failure. So the ticket's mark
//! goes only after the pending marks are set, and a pending mark before its correction is made. A slot's
//! release can be repeated, so that one goes before its mark.

use std::time::Duration;

use futures_util::future::join_all;

use super::ticket::{Ticket, TicketedBucket, on_mark};
use super::{Backend, RateLimiter};
use crate::engine::{Operation, Step};
use crate::error::{Error, Result};
use crate::limit::Limit;
use crate::policy::{HOUSEKEEPING_NAME, Policy};
use crate::time::{HOUR, Micros, SECOND, micros};

/// How long a settlement that has begun can be retried.
const RETRY_WITHIN: Duration = HOUR;
const LOCK_POLL: Micros = 20_000;

/// Corrects a ticket's charges to `actual`, or with none takes them back. `false` if the ticket is
/// unknown, expired or spent.
pub async fn settle_ticket(
    limiter: &RateLimiter,
    text: &str,
    actual: Option<u64>,
    policy_for: impl Fn(&TicketedBucket<'_>) -> Option<Policy>,
) -> Result<bool> {
    let Some(ticket) = Ticket::parse(text) else { return Ok(false) };
    let reservation = ticket.reservation(limiter, policy_for);
    // A release is a correction too, or a retry could find the ticket spent and its slot still held.
    let mut corrections = reservation.on_slots(|holder| Operation::Cancel { cost: holder, at: 0 });
    corrections.extend(reservation.corrections(actual).map(|(step, _)| step));
    let deadline = match &limiter.0.backend {
        Backend::Remote(remote) if !ticket.is_local && !corrections.is_empty() => remote.timeout,
        // Nothing can fail between the two steps.
        _ if ticket.spend(limiter).await? => {
            return reservation.holding_slots().correct(actual).await.map(|()| true);
        }
        _ => return Ok(false),
    };
    // Named for the bucket rather than its position, which shifts if a reload removes a rule.
    let pending_key = |step: &Step<'_>| match step.policy.is_of_slots() {
        true => step.key.beside((&ticket.mark, step.policy.name(), "slots")),
        false => step.key.beside((&ticket.mark, step.policy.name())),
    };
    let mut marks: Vec<_> = corrections.iter().map(pending_key).collect();
    marks.push(ticket.mark.clone());
    let on_all = |operation| Vec::from_iter(marks.iter().map(|key| on_mark(key, operation)));
    let ticket_mark = corrections.len();

    // The lock lapses by itself, once its holder's four calls have had their time.
    let lease = Duration::from_micros(micros((4 * deadline).max(SECOND)));
    let lock =
        Policy::new(HOUSEKEEPING_NAME, [Limit::token_bucket("lock").refill_greedy(1, lease)])?;
    let (lock, clock) = (limiter.bucket(&lock, (&ticket.mark, "lock")), limiter.clock());
    let (found, locked_at) = loop {
        let asked_at = clock.now();
        let has_lock = lock.try_consume(1).await?.allowed();
        let found = limiter.run(&on_all(Operation::Inspect)).await?;
        if !found.iter().any(|mark| mark.existed) {
            return Ok(false);
        } else if has_lock {
            break (found, asked_at);
        }
        clock.sleep_until(clock.now() + LOCK_POLL).await;
    };

    if found[ticket_mark].existed {
        let mut trade = on_all(Operation::HoldOff { duration: micros(RETRY_WITHIN) });
        trade[ticket_mark].operation = Operation::Reset;
        // `redeem` takes no lock, and may have come first.
        if !limiter.run(&trade).await?[ticket_mark].existed {
            return limiter.run(&on_all(Operation::Reset)).await.map(|_| false);
        }
    }
    if clock.now() + micros(deadline) > locked_at + micros(lease) {
        return Err(Error::unavailable("the settlement took too long; try again"));
    }
    let pending =
        (0..ticket_mark).filter(|&index| found[ticket_mark].existed || found[index].existed);
    let correct = async |index: usize| {
        let (mark, step) = (on_mark(&marks[index], Operation::Reset), corrections[index]);
        limiter.run(&if step.policy.is_of_slots() { [step, mark] } else { [mark, step] }).await
    };
    join_all(pending.map(correct)).await.into_iter().try_fold(true, |_, it| it.map(|_| true))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

    use pollster::block_on;

    use super::*;
    use crate::store::{Call, MemoryStore, Reply, Response, Store};
    use crate::{MINUTE, ManualClock, OnOutage};

    /// Takes one key at a time, as twemproxy does, and fails for a while from some call on.
    /// With the flag, the first call to fail is applied all the same.
    struct KeyByKey(MemoryStore, Arc<AtomicI32>, bool);

    impl Store for KeyByKey {
        async fn apply(&self, call: Call<'_>) -> Result<Reply> {
            if call.steps.len() > 1 {
                return Ok(Reply(Response::Split));
            }
            match self.1.fetch_sub(1, Relaxed) {
                1.. => self.0.apply(call).await,
                0 if self.2 => self.0.apply(call).await.and(Err(Error::unavailable("it is late"))),
                _ => Err(Error::unavailable("it is down").unapplied()),
            }
        }
    }

    #[test]
    fn a_higher_cost_is_charged_once_wherever_an_outage_begins() {
        let policy = Policy::builder("api", ["100/365d".parse().unwrap()]);
        let policy = policy.on_outage(OnOutage::Local { instances: 1 }).build().unwrap();
        // The lock, two looks, two steps of the trade, the pending mark and the correction.
        for answered in 0..=7 {
            let (calls_left, clock) = (Arc::new(AtomicI32::new(i32::MAX)), ManualClock::new());
            let store = KeyByKey(MemoryStore::new(), calls_left.clone(), false);
            let limiter = RateLimiter::new(store).with_clock(clock.clone());
            let bucket = limiter.bucket(&policy, "alice");
            let hold = bucket.blocking().reserve(10).unwrap();
            let ticket = block_on(hold.into_ticket(MINUTE, "")).unwrap();
            let settle =
                || block_on(settle_ticket(&limiter, &ticket, Some(30), |_| Some(policy.clone())));

            calls_left.store(answered, Relaxed);
            let has_failed = settle().is_err();
            calls_left.store(i32::MAX, Relaxed);
            clock.advance(MINUTE / 2);
            assert_eq!([has_failed, settle().unwrap()], [answered < 6; 2], "{answered}");
            assert_eq!(bucket.blocking().try_consume(1).unwrap().remaining(), 69, "{answered}");
        }
    }

    #[test]
    fn a_retry_leaves_the_slot_free_whichever_answer_was_lost() {
        let policy = Policy::new("api", [Limit::in_flight("open", 1)]).unwrap();
        for (answered, is_applied) in (0..=7).flat_map(|it| [(it, false), (it, true)]) {
            let (calls_left, clock) = (Arc::new(AtomicI32::new(i32::MAX)), ManualClock::new());
            let store = KeyByKey(MemoryStore::new(), calls_left.clone(), is_applied);
            let limiter = RateLimiter::new(store).with_clock(clock.clone());
            let bucket = limiter.bucket(&policy, "alice");
            let hold = bucket.blocking().reserve(1).unwrap();
            let ticket = block_on(hold.into_ticket(MINUTE, "")).unwrap();
            let cancel =
                || block_on(settle_ticket(&limiter, &ticket, None, |_| Some(policy.clone())));

            calls_left.store(answered, Relaxed);
            let _ = cancel();
            calls_left.store(i32::MAX, Relaxed);
            clock.advance(MINUTE / 6);
            cancel().unwrap();
            assert!(bucket.blocking().reserve(1).unwrap().allowed(), "{answered} {is_applied}");
        }
    }
}
