//! One operation's visit to a bucket: read it, judge the call, and write it only if it changes.

use smallvec::SmallVec;

use super::changed_limits::tell_other_versions;
use super::ledger::Ledger;
use super::operation::Operation;
use super::outcome::{Outcome, Outcomes, Refusal, Verdict};
use crate::algorithm::{Kind, Log, MAX_SIZE, MAX_USED, Spec, Usage};
use crate::policy::Policy;
use crate::time::{HORIZON, Micros};

/// Applies one operation to each of several buckets. If any refuses, none is charged.
pub(crate) fn apply<'a>(
    buckets: impl IntoIterator<Item = (&'a mut Ledger, &'a Policy, Operation)>,
    now: Micros,
) -> Outcomes {
    let mut visits: SmallVec<[_; 4]> = SmallVec::new();
    for (ledger, policy, operation) in buckets {
        let visit = Visit::open(ledger, policy, now);
        let verdict = visit.judge(operation);
        visits.push((visit, operation, verdict));
    }
    let all_pass = visits.iter().all(|(.., verdict)| !matches!(verdict, Some(Verdict::Refuse(_))));
    let outcomes = visits.iter_mut();
    outcomes.map(|(visit, operation, verdict)| visit.act(*operation, *verdict, all_pass)).collect()
}

pub(crate) fn apply_one(
    ledger: &mut Ledger,
    policy: &Policy,
    operation: Operation,
    now: Micros,
) -> Outcome {
    let mut visit = Visit::open(ledger, policy, now);
    visit.act(operation, visit.judge(operation), true)
}

struct Visit<'a> {
    stored: &'a mut Ledger,
    /// Stands in for a ledger that another policy wrote, and replaces it only on a write.
    draft: Option<Ledger>,
    policy: &'a Policy,
    now: Micros,
    /// The bucket's time.
    at: Micros,
    /// The usage of each of the policy's limits at the bucket's time.
    usages: SmallVec<[Usage; 8]>,
    /// A limit that must be remembered has just started, so even a refusal is written.
    is_new: bool,
    wrote: bool,
}

impl<'a> Visit<'a> {
    #[inline]
    fn open(stored: &'a mut Ledger, policy: &'a Policy, now: Micros) -> Self {
        let at = stored.time(now);
        let draft = (!stored.fits(policy)).then(|| stored.arranged_for(policy, at));
        let mut usages = SmallVec::new();
        let mut is_new = false;
        for (spec, entry) in policy.specs().iter().zip(&draft.as_ref().unwrap_or(stored).entries) {
            usages.push(if entry.expires > at {
                spec.advance(entry.usage, &entry.log, at)
            } else {
                is_new |= spec.remembers();
                spec.fresh(at)
            });
        }
        Self { stored, draft, policy, now, at, usages, is_new, wrote: false }
    }

    fn limits(&self) -> impl Iterator<Item = (&Spec, Usage, &Log)> {
        let entries = &self.draft.as_ref().unwrap_or(self.stored).entries;
        let limits = self.policy.specs().iter().zip(&self.usages).zip(entries);
        limits.map(|((spec, usage), entry)| (spec, *usage, &entry.log))
    }

    /// `None` if the operation asks for no decision.
    fn judge(&self, operation: Operation) -> Option<Verdict> {
        let mut cost = operation.least_cost()?;
        if cost > self.policy.prepared().largest_cost {
            return Some(Verdict::Refuse(Refusal::TooCostly));
        }
        if self.stored.banned_until > self.at {
            return Some(Verdict::Refuse(Refusal::Banned));
        }
        let latest_turn = match operation {
            Operation::Book { max_wait, .. } => (self.at + max_wait).min(HORIZON - 1),
            _ => HORIZON - 1,
        };
        let mut turn = self.at;
        for (spec, usage, log) in self.limits() {
            if spec.room(usage) >= spec.amount(cost) as i64 {
                continue;
            }
            if !waits(spec, operation) {
                return Some(Verdict::Refuse(Refusal::Exhausted));
            }
            if spec.places(usage) == Some(0) {
                return Some(Verdict::Refuse(Refusal::QueueFull));
            }
            turn = turn.max(spec.ready_at(usage, log, spec.amount(cost)));
        }
        if turn > self.at && turn > latest_turn {
            return Some(Verdict::Refuse(Refusal::Exhausted));
        }
        if let Operation::TakeUpTo { most } = operation {
            let costed = self.limits().filter(|(spec, ..)| !spec.counts_calls);
            cost = costed.map(|(spec, usage, _)| spec.room(usage) as u64).fold(most, u64::min);
        }
        Some(Verdict::Pass { cost, turn })
    }

    fn act(&mut self, operation: Operation, verdict: Option<Verdict>, all_pass: bool) -> Outcome {
        let Some(verdict) = verdict else { return self.adjust(operation) };
        let ban = self.policy.prepared().ban;
        let uncharged = Verdict::Pass { cost: 0, turn: self.at };
        let verdict = match (operation, verdict) {
            (Operation::Estimate { .. }, Verdict::Pass { .. }) => uncharged,
            (Operation::Estimate { .. }, refusal) => refusal,
            (_, Verdict::Pass { cost, turn }) if all_pass => {
                self.write(|spec, usage, log| {
                    if turn > usage.at && waits(spec, operation) {
                        spec.hold_until(usage, turn);
                    }
                    spec.charge(usage, log, spec.amount(cost));
                });
                verdict
            }
            (_, Verdict::Refuse(Refusal::Exhausted | Refusal::QueueFull))
                if ban > 0 && !matches!(operation, Operation::Book { .. }) =>
            {
                self.hold_off(ban);
                verdict
            }
            (_, verdict) => {
                if self.is_new {
                    self.write(|_, _, _| {});
                }
                if let Verdict::Pass { .. } = verdict { uncharged } else { verdict }
            }
        };
        let banned_until = self.stored.banned_until;
        let outcome = Outcome::of(self.limits(), operation, verdict, banned_until, self.now);
        Outcome { wrote: self.wrote, ..outcome }
    }

    /// Applies an operation that cannot be refused.
    fn adjust(&mut self, operation: Operation) -> Outcome {
        let mut outcome = Outcome::blank(self.now);
        match operation {
            Operation::Add { tokens } => {
                self.write(|spec, usage, log| spec.give_back(usage, log, tokens.min(MAX_USED)));
            }
            Operation::Surcharge { cost } => self.write(|spec, usage, log| {
                spec.charge(usage, log, if spec.counts_calls { 0 } else { cost.min(MAX_SIZE) });
            }),
            Operation::Refund { cost, at, turn } => self.refund(cost, 0, at, turn),
            Operation::Cancel { cost, at, turn } if !self.is_booked_after(turn, cost) => {
                self.refund(cost, 1, at, turn);
            }
            Operation::HoldOff { duration } => self.hold_off(duration),
            Operation::Reset => {
                outcome.taken = (self.stored.banned_until > self.at).into();
                *self.stored = Ledger::default();
                self.wrote = true;
            }
            _ => {}
        }
        Outcome { wrote: self.wrote, ..outcome }
    }

    fn is_booked_after(&self, turn: Micros, cost: u64) -> bool {
        let mut refilling = self.limits().filter(|(spec, ..)| spec.shape.kind.refills());
        turn > self.at
            && refilling
                .any(|(spec, usage, _)| spec.is_booked_after(usage, turn, spec.amount(cost)))
    }

    fn refund(&mut self, cost: u64, calls: u64, at: Micros, turn: Micros) {
        // The bucket that paid is gone.
        if self.is_new {
            return;
        }
        self.write(|spec, usage, log| {
            let amount = if spec.counts_calls { calls } else { cost };
            spec.refund(usage, log, amount, if spec.shape.kind.refills() { turn } else { at });
        });
    }

    fn hold_off(&mut self, duration: Micros) {
        let until = self.stored.banned_until.max((self.at + duration).min(HORIZON));
        self.stored.banned_until = until;
        self.write(|_, _, _| {});
    }

    /// Changes each of the policy's limits and stores the result.
    fn write(&mut self, mut change: impl FnMut(&Spec, &mut Usage, &mut Log)) {
        self.wrote = true;
        if let Some(draft) = self.draft.take() {
            self.stored.entries = draft.entries;
        }
        if self.stored.banned_until <= self.at {
            self.stored.banned_until = 0;
        }
        let policy = self.policy.prepared();
        let mut life = (self.at + policy.linger).max(self.stored.banned_until);
        let (own, others) = self.stored.entries.split_at_mut(policy.specs.len());
        for ((spec, usage), entry) in policy.specs.iter().zip(&mut self.usages).zip(&mut *own) {
            if spec.shape.kind == Kind::Log {
                entry.log.trim(spec, *usage);
            }
            let before = usage.used;
            change(spec, usage, &mut entry.log);
            (entry.shape, entry.usage) = (spec.shape, *usage);
            entry.expires = spec.full_at(*usage, &entry.log).min(HORIZON);
            tell_other_versions(entry, others, usage.used as i64 - before as i64);
            life = life.max(entry.expires);
        }
        if policy.linger > 0 {
            for (_, entry) in policy.specs.iter().zip(own).filter(|(spec, _)| spec.remembers()) {
                entry.expires = (life + policy.grace).min(HORIZON);
            }
        }
    }
}

/// Whether this limit gives the operation a later turn rather than refusing it.
fn waits(spec: &Spec, operation: Operation) -> bool {
    match operation {
        Operation::Book { max_wait, .. } => max_wait > 0 && spec.shape.kind.refills(),
        Operation::Queue { .. } => spec.shape.kind == Kind::Leaky,
        _ => false,
    }
}
