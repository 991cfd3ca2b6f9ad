//! Charges the store for what was admitted here while it was away.
//!
//! A bucket's debt goes ahead of its next call, and a task pays those of callers who stay quiet.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::last_known::{Debt, Paid};
use super::remote::{Remote, Shared};
use crate::engine::{Operation, Step};
use crate::error::Error;
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;

/// How many buckets the task pays for at once.
const BATCH: usize = 128;
/// Its pause before it starts, and after a batch of which most did not reach the store.
const PAUSE: Duration = Duration::from_millis(100);

const CLEAR: u8 = 0;
/// There may be debts that the task has not seen.
const OWING: u8 = 1;
const PAYING: u8 = 2;

#[derive(Default)]
pub(super) struct Debts {
    state: AtomicU8,
    /// How many payments have not reached the store.
    failures: AtomicUsize,
}

impl Debts {
    #[inline]
    pub(super) fn may_exist(&self) -> bool {
        self.state.load(Relaxed) != CLEAR
    }
}

impl Remote {
    pub(super) fn note_debt(&self) {
        if self.debts.state.load(SeqCst) != OWING && self.debts.state.swap(OWING, SeqCst) == CLEAR {
            runtime::background().spawn(pay_all(Arc::downgrade(&self.0)));
        }
    }

    /// Waits until the debts of the steps' buckets are paid, or have failed to be.
    pub(super) async fn repay(&self, steps: &[Step<'_>]) {
        // An earlier call's payment may have left while the store was still away.
        if self.await_payments(steps).await {
            self.await_payments(steps).await;
        }
    }

    /// Returns whether any was on its way already.
    async fn await_payments(&self, steps: &[Step<'_>]) -> bool {
        let mut was_any_begun = false;
        let begin = |step: &Step<'_>| {
            let (paid, debt) = self.known.begin_payment(step, self.clock.now())?;
            was_any_begun |= debt.is_none();
            if let Some((policy, debt)) = debt {
                let payment = self.clone().pay(policy, step.key.clone(), debt, paid.clone());
                let (mut payment, background) = (Box::pin(payment), runtime::background());
                let _entered = background.enter();
                // While the store is down it fails after one yield. Otherwise it goes on as a task of
                // its own, since a caller who hangs up must not take the debt along.
                if (0..2).all(|_| payment.as_mut().now_or_never().is_none()) {
                    background.spawn(payment);
                }
            }
            Some(paid)
        };
        for paid in Vec::from_iter(steps.iter().filter_map(begin)) {
            paid.wait().await;
        }
        was_any_begun
    }

    async fn pay(self, policy: Policy, key: Key, debt: Debt, paid: Paid) {
        let steps: Vec<_> =
            debt.iter().map(|&operation| Step { policy: &policy, key: &key, operation }).collect();
        let asks = join_all(steps.chunks(1).map(|step| self.ask(step)));
        let answers = self.deadline().wait_for(asks).await.unwrap_or_default();
        // Any other failure may have been charged, so it is not tried again.
        let failed =
            debt.iter().zip(&answers).filter(|(_, it)| it.as_ref().is_err_and(Error::is_unapplied));
        let unpaid: Debt = failed.map(|(operation, _)| *operation).collect();
        self.known.end_payment(&steps[0], &unpaid, self.clock.now());
        if !unpaid.is_empty() {
            self.debts.failures.fetch_add(1, Relaxed);
            self.note_debt();
        }
        for (step, answer) in steps.chunks(1).zip(answers) {
            if let Ok(Some((answer, trip))) = answer {
                self.remember(step, answer, trip);
            }
        }
        let _ = paid.set(());
    }
}

/// Holds the limiter only while it pays, so that dropping the limiter ends it.
async fn pay_all(remote: Weak<Shared>) {
    let upgrade = || remote.upgrade().map(Remote);
    loop {
        tokio::time::sleep(PAUSE).await;
        let Some(known) = upgrade().map(|remote| {
            remote.debts.state.store(PAYING, SeqCst);
            remote.known.clone()
        }) else {
            return;
        };
        for buckets in known.fallbacks() {
            for batch in buckets.chunks(BATCH) {
                let Some(remote) = upgrade() else { return };
                let operation = Operation::Estimate { cost: 0 };
                let steps: Vec<_> =
                    batch.iter().map(|(policy, key)| Step { policy, key, operation }).collect();
                let failures = remote.debts.failures.load(Relaxed);
                remote.repay(&steps).await;
                let failures = remote.debts.failures.load(Relaxed) - failures;
                drop(remote);
                if 2 * failures > batch.len() {
                    tokio::time::sleep(PAUSE).await;
                }
            }
            tokio::task::yield_now().await;
        }
        let is_done = |remote: Remote| {
            remote.debts.state.compare_exchange(PAYING, CLEAR, SeqCst, SeqCst).is_ok()
        };
        if upgrade().is_none_or(is_done) {
            return;
        }
    }
}
