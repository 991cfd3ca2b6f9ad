//! Continues the last-known state while the store is away, and works out what is then owed to it.
//!
//! A bucket keeps two states meanwhile: one that local calls are charged to, and one that goes on
//! as the store's does without them. The debt is their difference. With 100 an hour spent and 10
//! more admitted over six minutes, they show 100 and 90 used, so 10 are owed. An hour later both
//! show none, and nothing is owed.

use smallvec::SmallVec;

use super::{Bucket, LastKnown};
use crate::engine::{self, BucketState, Operation, Outcomes, Source, Step};
use crate::key::Key;
use crate::policy::Policy;
use crate::store::memory::Note as _;
use crate::time::Micros;

pub(super) struct Fallback {
    policy: Policy,
    key: Key,
    /// The bucket with only the charges that the store has, or may have.
    settled: BucketState,
}

/// Operations that bring a bucket in the store up to date.
pub(crate) type Debt = SmallVec<[Operation; 2]>;

impl Fallback {
    fn debt(&self, current: &BucketState, now: Micros) -> Debt {
        if !self.policy.falls_back_locally() {
            return Debt::new();
        }
        let share = self.policy.local_share();
        let loads = current.loads(share, now).zip(self.settled.loads(share, now));
        let owed = (0..).zip(loads).filter(|(_, (current, settled))| current > settled);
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
    bucket.note.fallback().is_some_and(|fallback| !fallback.debt(&bucket.state, now).is_empty())
}

/// The bucket's fallback, which starts from the known state if there is none yet.
fn fall_back<'a, 'b>(bucket: &'b mut Bucket<'a>, step: &Step<'a>, now: Micros) -> &'b mut Fallback {
    let fallback = bucket.note.trouble.get_or_insert_default().fallback.get_or_insert_with(|| {
        bucket.state = std::mem::take(&mut bucket.state).into_share(step.policy, now);
        bucket.writer = Some(step.policy.local_share());
        let (policy, key) = (step.policy.clone(), step.key.clone());
        Box::new(Fallback { policy, key, settled: bucket.state.clone() })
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
        self.buckets.with_all(steps, now, |buckets| {
            let work = buckets.iter_mut().zip(steps).map(|(bucket, step)| {
                let now = bucket.note.time(now);
                fall_back(bucket, step, now);
                (&mut bucket.state, step.policy.local_share(), step.operation, now)
            });
            let mut outcomes = engine::apply(work);
            let all_pass = outcomes.iter().all(|outcome| outcome.refusal.is_none());
            for ((bucket, step), outcome) in buckets.iter_mut().zip(steps).zip(&mut outcomes) {
                outcome.source = Source::Local;
                if outcome.wrote {
                    bucket.writer = Some(step.policy.local_share());
                }
                let fallback = fall_back(bucket, step, outcome.now);
                if may_have_landed && all_pass && step.operation.charges() {
                    for (limit, spec) in (0..).zip(step.policy.specs()) {
                        let amount = spec.amount(outcome.taken);
                        fallback.settle(Operation::Repay { limit, amount }, outcome.now);
                    }
                } else if matches!(step.operation, Operation::Reset | Operation::Add { .. }) {
                    fallback.settle(step.operation, outcome.now);
                }
            }
            outcomes
        })
    }

    /// Hands over a bucket's debt, which counts as paid from now on.
    pub(crate) fn take_debt(&self, step: &Step<'_>, now: Micros) -> Option<(Policy, Debt)> {
        self.buckets.with(step, now, |bucket| {
            let now = bucket.note.time(now);
            let fallback = bucket.note.trouble.as_mut()?.fallback.as_mut()?;
            let debt = fallback.debt(&bucket.state, now);
            debt.iter().for_each(|operation| fallback.settle(*operation, now));
            (!debt.is_empty()).then(|| (fallback.policy.clone(), debt))
        })
    }

    /// Takes back a part of a debt that did not reach the store.
    pub(crate) fn restore_debt(&self, step: &Step<'_>, now: Micros) {
        self.buckets.with(step, now, |bucket| {
            let Some(fallback) = bucket.note.trouble.as_mut().and_then(|it| it.fallback.as_mut())
            else {
                return;
            };
            match step.operation {
                Operation::Repay { limit, amount } => {
                    fallback.settled.give_back(step.policy.local_share(), limit, amount);
                }
                _ => fallback.settled.banned_until = 0,
            }
        });
    }

    /// The buckets that were decided here, some at a time.
    pub(crate) fn fallbacks(&self) -> impl Iterator<Item = Vec<(Policy, Key)>> {
        self.buckets.notes(|note| note.fallback().map(|it| (it.policy.clone(), it.key.clone())))
    }
}
