//! One operation's visit to a bucket: read it, judge the call, and write it only if it changes.

use smallvec::SmallVec;

use super::changed_limits::{Draft, tell_other_versions};
use super::ledger::Ledger;
use super::operation::Operation;
use super::outcome::{Outcome, Outcomes, Refusal, Verdict};
use super::standing::{Booking, Change, Standing};
use crate::algorithm::{Kind, MAX_SIZE, MAX_USED, Spec, Usage};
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
    draft: Option<Draft>,
    policy: &'a Policy,
    now: Micros,
    /// The bucket's time.
    at: Micros,
    /// How each of the policy's limits stands at the bucket's time.
    states: SmallVec<[(Usage, Booking); 8]>,
    /// A limit that must be remembered has just started.
    is_new: bool,
    wrote: bool,
}

impl<'a> Visit<'a> {
    #[inline]
    fn open(stored: &'a mut Ledger, policy: &'a Policy, now: Micros) -> Self {
        let at = stored.time(now);
        let draft = (!stored.fits(policy)).then(|| stored.arranged_for(policy, at));
        let (mut states, mut is_new) = (SmallVec::new(), false);
        let entries = &draft.as_ref().map_or(&*stored, |draft| &draft.ledger).entries;
        for (spec, entry) in policy.specs().iter().zip(entries) {
            states.push(if entry.expires > at {
                (spec.advance(entry.usage, &entry.log, at), entry.booking.as_of(at))
            } else {
                is_new |= spec.remembers();
                (spec.fresh(at), Booking::default())
            });
        }
        Self { stored, draft, policy, now, at, states, is_new, wrote: false }
    }

    fn limits(&self) -> impl Iterator<Item = Standing<'_>> {
        let entries = &self.draft.as_ref().map_or(&*self.stored, |draft| &draft.ledger).entries;
        let limits = self.policy.specs().iter().zip(&self.states).zip(entries);
        limits.map(|((spec, &(usage, booking)), entry)| Standing {
            spec,
            usage,
            booking,
            log: &entry.log,
        })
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
        for limit in self.limits() {
            let amount = limit.spec.amount(cost);
            if limit.room() >= amount as i64 {
                continue;
            }
            if !waits(limit.spec, operation) {
                return Some(Verdict::Refuse(Refusal::Exhausted));
            }
            if limit.places() == Some(0) {
                return Some(Verdict::Refuse(Refusal::QueueFull));
            }
            turn = turn.max(limit.ready_at(amount));
        }
        if turn > self.at && turn > latest_turn {
            return Some(Verdict::Refuse(Refusal::Exhausted));
        }
        if let Operation::TakeUpTo { most } = operation {
            let costed = self.limits().filter(|limit| !limit.spec.counts_calls);
            cost = costed.map(|limit| limit.room() as u64).fold(most, u64::min);
        }
        Some(Verdict::Pass { cost, turn })
    }

    fn act(&mut self, operation: Operation, verdict: Option<Verdict>, all_pass: bool) -> Outcome {
        let Some(mut verdict) = verdict else { return self.adjust(operation) };
        let previous_turn = self.states.iter().map(|(_, booking)| booking.turn).max().unwrap_or(0);
        match verdict {
            Verdict::Pass { cost, turn } if all_pass && operation.charges() => {
                self.write(|mut limit| {
                    if turn > limit.usage.at && waits(limit.spec, operation) {
                        limit.book(limit.spec.amount(cost), turn);
                    } else {
                        limit.charge(limit.spec.amount(cost));
                    }
                });
            }
            Verdict::Pass { .. } => {
                verdict = Verdict::Pass { cost: 0, turn: self.at };
                self.turn_away(operation, false);
            }
            Verdict::Refuse(refusal) => {
                self.turn_away(
                    operation,
                    matches!(refusal, Refusal::Exhausted | Refusal::QueueFull),
                );
            }
        }
        let banned_until = self.stored.banned_until;
        let outcome = Outcome::of(self.limits(), operation, verdict, banned_until, self.now);
        Outcome { wrote: self.wrote, previous_turn, ..outcome }
    }

    /// Records what little a call leaves behind when it is not charged.
    fn turn_away(&mut self, operation: Operation, hit_a_limit: bool) {
        let ban = self.policy.prepared().ban;
        if matches!(operation, Operation::Estimate { .. }) {
            return;
        }
        if hit_a_limit && ban > 0 && !matches!(operation, Operation::Book { .. }) {
            self.hold_off(ban);
        } else if self.is_new || self.draft.as_ref().is_some_and(|draft| draft.adopts) {
            // Unwritten, the limit would start anew or expire before the wait that it has promised.
            self.write(|_| {});
        }
    }

    /// Applies an operation that cannot be refused.
    fn adjust(&mut self, operation: Operation) -> Outcome {
        let mut outcome = Outcome::blank(self.now);
        match operation {
            Operation::Add { tokens } => self.write(|limit| {
                limit.spec.give_back(limit.usage, limit.log, tokens.min(MAX_USED));
            }),
            Operation::Surcharge { cost } => self.write(|mut limit| {
                limit.charge(if limit.spec.counts_calls { 0 } else { cost.min(MAX_SIZE) });
            }),
            // The bucket that paid is gone.
            Operation::Refund { .. } | Operation::Cancel { .. } if self.is_new => {}
            Operation::Refund { cost, at, turn } => self.write(|mut limit| {
                limit.refund(if limit.spec.counts_calls { 0 } else { cost }, at, turn);
            }),
            Operation::Cancel { cost, at, turn, previous } => self.write(|mut limit| {
                limit.unbook(turn, previous);
                limit.refund(limit.spec.amount(cost), at, turn);
            }),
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

    fn hold_off(&mut self, duration: Micros) {
        let until = self.stored.banned_until.max((self.at + duration).min(HORIZON));
        self.stored.banned_until = until;
        self.write(|_| {});
    }

    /// Changes each of the policy's limits and stores the result.
    fn write(&mut self, mut change: impl FnMut(Change<'_>)) {
        self.wrote = true;
        let (policy, at) = (self.policy.prepared(), self.at);
        if let Some(draft) = self.draft.take() {
            self.stored.entries = draft.ledger.entries;
        }
        for index in (policy.specs.len()..self.stored.entries.len()).rev() {
            if self.stored.entries[index].expires <= at {
                self.stored.entries.remove(index);
            }
        }
        if self.stored.banned_until <= at {
            self.stored.banned_until = 0;
        }

        let mut life = (at + policy.linger).max(self.stored.banned_until);
        let (own, others) = self.stored.entries.split_at_mut(policy.specs.len());
        let states = policy.specs.iter().zip(&mut self.states);
        for ((spec, (usage, booking)), entry) in states.zip(&mut *own) {
            if spec.shape.kind == Kind::Log {
                entry.log.trim(spec, *usage);
            }
            let before = usage.used;
            change(Change { spec, usage, booking, log: &mut entry.log });
            (entry.shape, entry.usage, entry.booking) = (spec.shape, *usage, *booking);
            entry.expires = spec.full_at(*usage, &entry.log).max(booking.turn).min(HORIZON);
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
        _ => operation.queues() && spec.shape.kind == Kind::Leaky,
    }
}
