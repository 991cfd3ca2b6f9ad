//! Charges the store for what was admitted here while it was away.
//!
//! A bucket's debt goes ahead of its next call, and a task pays those of callers who stay quiet.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;

use super::remote::{Remote, Shared};
use crate::engine::{Operation, Step};
use crate::runtime::{self, Deadline};

/// How many buckets the task pays for at once.
const BATCH: usize = 128;
/// Its pause before it starts, and after a batch of which nothing reached the store.
const PAUSE: Duration = Duration::from_millis(100);

const CLEAR: u8 = 0;
/// There may be debts that the task has not seen.
const OWING: u8 = 1;
const PAYING: u8 = 2;

#[derive(Default)]
pub(super) struct Debts(AtomicU8);

impl Debts {
    #[inline]
    pub(super) fn may_exist(&self) -> bool {
        self.0.load(Relaxed) != CLEAR
    }
}

impl Remote {
    pub(super) fn note_debt(&self) {
        if self.debts.0.load(SeqCst) != OWING && self.debts.0.swap(OWING, SeqCst) == CLEAR {
            runtime::background().spawn(pay_all(Arc::downgrade(&self.0)));
        }
    }

    /// Pays the debts of the steps' buckets. False if there were some, and none reached the store.
    pub(super) async fn repay(&self, steps: &[Step<'_>], deadline: &mut Deadline) -> bool {
        let debt = |step| Some((step, self.known.take_debt(step, self.clock.now())?));
        let debts: Vec<_> = steps.iter().filter_map(debt).collect();
        let payments = debts.iter().flat_map(|(step, (policy, debt))| {
            debt.iter().map(|&operation| Step { policy, key: step.key, operation })
        });
        let pay = async |step: Step<'_>| {
            let result = self.ask_store(&[step]).await;
            // Any other failure may have been charged, so it is not tried again.
            if result.as_ref().is_err_and(|error| error.is_unapplied()) {
                self.known.restore_debt(&step, self.clock.now());
                self.note_debt();
            }
            result.is_ok()
        };
        debts.is_empty()
            || deadline
                .wait_for(join_all(payments.map(pay)))
                .await
                .is_some_and(|paid| paid.contains(&true))
    }
}

/// Holds the limiter only while it pays, so that dropping the limiter ends it.
async fn pay_all(remote: Weak<Shared>) {
    let upgrade = || remote.upgrade().map(Remote);
    loop {
        tokio::time::sleep(PAUSE).await;
        let Some(known) = upgrade().map(|remote| {
            remote.debts.0.store(PAYING, SeqCst);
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
                let has_paid = remote.repay(&steps, &mut remote.deadline()).await;
                drop(remote);
                if !has_paid {
                    tokio::time::sleep(PAUSE).await;
                }
            }
            tokio::task::yield_now().await;
        }
        let is_done =
            |remote: Remote| remote.debts.0.compare_exchange(PAYING, CLEAR, SeqCst, SeqCst).is_ok();
        if upgrade().is_none_or(is_done) {
            return;
        }
    }
}
