//! Continues the last-known state while the store is away, and works out what is then owed to it.
//!
//! A bucket keeps two states meanwhile: one that local calls are charged to, and one that goes on
//! as the store's does without them. The debt is their difference. With 100 an hour spent and 10
//! more admitted over six minutes, they show 100 and 90 used, so 10 are owed. An hour later both
//! show none, and nothing is owed.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::SetOnce;

use super::{Bucket, LastKnown};
use crate::engine::{self, BucketState, Operation, Outcomes, Source, Step, all_pass};
use crate::key::Key;
use crate::policy::Policy;
use crate::store::memory::Note as _;
use crate::time::Micros;

pub(super) struct Fallback {
    policy: Policy,
    key: Key,
    /// The bucket with only the charges that the store has, or may have.
    settled: BucketState,
    /// A payment is on its way. `settled` has it already, though it may yet fail.
    payment: Option<Paid>,
}

/// Is set when a payment has ended, one way or another.
pub(crate) type Paid = Arc<SetOnce<()>>;

/// Operations that bring a bucket in the store up to date.
pub(crate) type Debt = SmallVec<[Operation; 2]>;

impl Fallback {
    fn debt(&self, current: &BucketState, now: Micros) -> Debt {
        if !self.policy.falls_back_locally() {
            return Debt::new();
        }
        let share = self.policy.local_share();
        let loads = current.loads(share, now).zip(self.settled.loads(share, now));
        // Slots are not owed: their holders renew them.
        let is_owed = |(current, settled): (u64, u64)| current > settled && !share.is_of_slots();
        let owed = (0..).zip(loads).filter(|(_, loads)| is_owed(*loads));
        let charges = owed.map(|(limit, (current, settled))| Operation::Repay {
            limit,
            amount: current - settled,
        });
        let is_banned = current.banned_until > self.settled.banned_until.max(now);
        let ban = is_banned.then(|| Operation::HoldOff { duration: current.banned_until - now });
        charges.chain(ban).collect()
    }

    fn settle(&mut self, operation: Operation, now: Micros) {
        engine::apply_one(&mut self.settled, self.policy.local_share(), operation, now);
    }
}

pub(super) fn is_in_debt(bucket: &Bucket<'_>, now: Micros) -> bool {
    let now = bucket.note.time(now);
    bucket
        .note
        .fallback()
        .is_some_and(|it| it.payment.is_some() || !it.debt(&bucket.state, now).is_empty())
}

/// The bucket's fallback, which starts from the known state if there is none yet.
fn fall_back<'a, 'b>(bucket: &'b mut Bucket<'a>, step: &Step<'a>, now: Micros) -> &'b mut Fallback {
    let fallback = bucket.note.trouble.get_or_insert_default().fallback.get_or_insert_with(|| {
        bucket.state = std::mem::take(&mut bucket.state).into_share(step.policy, now);
        bucket.writer = Some(step.policy.local_share());
        let (policy, key) = (step.policy.clone(), step.key.clone());
        Box::new(Fallback { policy, key, settled: bucket.state.clone(), payment: None })
    });
    if !fallback.policy.is(step.policy) {
        fallback.policy = step.policy.clone();
    }
    fallback
}

impl LastKnown {
    /// Applies the steps to this instance's share of their buckets. `may_have_landed` says that the
    /// store may have applied them too, in which case they are never charged to it again.
    pub(crate) fn apply(&self, steps: &[Step<'_>], may_have_landed: bool, now: Micros) -> Outcomes {
        self.buckets.lock_all(steps).with(steps, now, |buckets| {
            let work = buckets.iter_mut().zip(steps).map(|(bucket, step)| {
                let now = bucket.note.time(now);
                fall_back(bucket, step, now);
                (&mut bucket.state, step.policy.local_share(), step.operation, now)
            });
            let mut outcomes = engine::apply(work);
            let has_passed = all_pass(&outcomes);
            for ((bucket, step), outcome) in buckets.iter_mut().zip(steps).zip(&mut outcomes) {
                outcome.source = Source::Local;
                if outcome.wrote {
                    bucket.writer = Some(step.policy.local_share());
                }
                let fallback = fall_back(bucket, step, outcome.now);
                if may_have_landed && has_passed && step.operation.charges() {
                    for (limit, spec) in (0..).zip(step.policy.specs()) {
                        let amount = spec.amount(outcome.taken);
                        fallback.settle(Operation::Repay { limit, amount }, outcome.now);
                    }
                } else if matches!(step.operation, Operation::Reset | Operation::Add { .. })
                    || may_have_landed && matches!(step.operation, Operation::Surcharge { .. })
                {
                    fallback.settle(step.operation, outcome.now);
                }
            }
            outcomes
        })
    }

    /// Owes the store a `cost` that was applied here as one that may have landed, and has not.
    pub(crate) fn owe(&self, step: &Step<'_>, cost: u64, now: Micros) {
        self.buckets.with(step, now, |bucket| {
            let Some(fallback) = bucket.note.fallback_mut() else { return };
            for (limit, spec) in (0..).zip(step.policy.specs()) {
                if step.operation.charges() || !spec.counts_calls {
                    fallback.settled.give_back(step.policy.local_share(), limit, spec.amount(cost));
                }
            }
        });
    }

    /// The payment that a call on the bucket should wait for, and its debt if the caller is to make it.
    pub(crate) fn begin_payment(
        &self,
        step: &Step<'_>,
        now: Micros,
    ) -> Option<(Paid, Option<(Policy, Debt)>)> {
        self.buckets.with(step, now, |bucket| {
            let now = bucket.note.time(now);
            let fallback = bucket.note.fallback_mut()?;
            if let Some(paid) = &fallback.payment {
                return Some((paid.clone(), None));
            }
            let debt = Some(fallback.debt(&bucket.state, now)).filter(|debt| !debt.is_empty())?;
            debt.iter().for_each(|operation| fallback.settle(*operation, now));
            let paid = fallback.payment.insert(Paid::default()).clone();
            Some((paid, Some((fallback.policy.clone(), debt))))
        })
    }

    /// Ends a payment. What is `unpaid` did not reach the store, and is owed again.
    pub(crate) fn end_payment(&self, step: &Step<'_>, unpaid: &[Operation], now: Micros) {
        self.buckets.with(step, now, |bucket| {
            let fallback = bucket.note.fallback_mut();
            let Some(fallback) = fallback.filter(|it| it.payment.is_some()) else { return };
            fallback.payment = None;
            for operation in unpaid {
                match *operation {
                    Operation::Repay { limit, amount } => {
                        fallback.settled.give_back(step.policy.local_share(), limit, amount);
                    }
                    _ => fallback.settled.banned_until = 0,
                }
            }
        });
    }

    /// Whether the bucket holds calls that were decided here.
    pub(crate) fn has_fallback(&self, step: &Step<'_>, now: Micros) -> bool {
        self.buckets.with(step, now, |bucket| bucket.note.fallback().is_some())
    }

    /// The buckets that were decided here, some at a time.
    pub(crate) fn fallbacks(&self) -> impl Iterator<Item = Vec<(Policy, Key)>> {
        self.buckets.notes(|note| note.fallback().map(|it| (it.policy.clone(), it.key.clone())))
    }
}
