//! Applies an operation to a bucket: judges the call, and writes only if something changes.

use smallvec::SmallVec;

use super::changed_limits::tell_other_versions;
use super::claim::{Claim, GRACE};
use super::operation::{Operation, Turn};
use super::outcome::{Judgement, Outcome, Outcomes};
use super::state::{BucketState, linger};
use super::view::View;
use crate::algorithm::{Kind, Log, MAX_SIZE, MAX_USED, Spec, Usage, hold};
use crate::policy::Policy;
use crate::time::{HORIZON, Micros};

/// Applies one operation to each of several buckets, each at its store's time. If any refuses, none
/// is charged.
pub(crate) fn apply<'a>(
    buckets: impl IntoIterator<Item = (&'a mut BucketState, &'a Policy, Operation, Micros)>,
) -> Outcomes {
    let mut judged: SmallVec<[_; 2]> = SmallVec::new();
    for (stored, policy, operation, now) in buckets {
        let view = View::of(stored, policy, now);
        let judgement = view.judge(stored, operation);
        judged.push((Update { stored, view, wrote: false }, operation, judgement));
    }
    let all_pass =
        judged.iter().all(|(.., judgement)| !matches!(judgement, Some(Judgement::Refuse(_))));
    let judged = judged.iter_mut();
    judged
        .map(|(update, operation, judgement)| update.act(*operation, *judgement, all_pass))
        .collect()
}

pub(crate) fn apply_one(
    stored: &mut BucketState,
    policy: &Policy,
    operation: Operation,
    now: Micros,
) -> Outcome {
    let view = View::of(stored, policy, now);
    let judgement = view.judge(stored, operation);
    Update { stored, view, wrote: false }.act(operation, judgement, true)
}

struct Update<'a> {
    stored: &'a mut BucketState,
    view: View<'a>,
    wrote: bool,
}

/// One limit of a bucket that is being written.
struct Change<'a> {
    index: usize,
    spec: &'a Spec,
    usage: &'a mut Usage,
    claim: &'a mut Claim,
    log: &'a mut Log,
}

impl Update<'_> {
    fn act(
        &mut self,
        operation: Operation,
        judgement: Option<Judgement>,
        all_pass: bool,
    ) -> Outcome {
        let Some(mut judgement) = judgement else { return self.adjust(operation) };
        match (judgement, operation) {
            (Judgement::Pass { cost, .. }, Operation::Turn { turn, .. }) if all_pass => {
                let due = self.take_turn(cost, turn.late);
                let outcome = self.view.outcome(self.stored, operation, judgement);
                return Outcome { wrote: true, ready_at: due.min(outcome.now), ..outcome };
            }
            (Judgement::Pass { cost, .. }, _) if all_pass && operation.charges() => {
                self.write(|limit| limit.spec.take(limit.usage, limit.log, cost));
            }
            (Judgement::Pass { .. }, _) => {
                judgement = Judgement::Pass { cost: 0, turn: self.view.at };
                self.turn_away(operation, false);
            }
            (Judgement::Refuse(refusal), _) => self.turn_away(operation, refusal.is_over_limit()),
        }
        Outcome { wrote: self.wrote, ..self.view.outcome(self.stored, operation, judgement) }
    }

    /// Charges a waiter that is `late`, and gives the instant at which it could have gone.
    ///
    /// At 50 a second, a waiter that was due at 20 ms and comes at 21 is charged as of 20. The next
    /// is then due at 40, and not at 41.
    fn take_turn(&mut self, cost: u64, late: Micros) -> Micros {
        let (at, specs) = (self.view.at, self.view.policy.specs());
        let mut due = at.saturating_sub(late);
        let since = due;
        for (spec, (usage, _)) in specs.iter().zip(&mut self.view.states) {
            if let Some(earlier) = self.stored.usage_since(spec, since, at) {
                *usage = earlier;
                due = due.max(spec.ready_at(earlier, Log::EMPTY, spec.amount(cost)));
            }
        }
        self.write(|limit| {
            *limit.claim = Claim::default();
            limit.spec.take(limit.usage, limit.log, cost);
        });
        for (spec, (usage, _)) in specs.iter().zip(&mut self.view.states) {
            if usage.at < at {
                *usage = spec.advance(*usage, Log::EMPTY, at);
            }
        }
        due
    }

    /// Records what little a call leaves behind when it is not charged.
    fn turn_away(&mut self, operation: Operation, hit_a_limit: bool) {
        let view = &self.view;
        match operation {
            Operation::Estimate { .. } | Operation::Wait { .. } => {}
            Operation::Turn { cost, turn: Turn { rank, claims: true, .. } }
                if hit_a_limit && view.claimed_until(operation) == 0 =>
            {
                let limits = view.limits(self.stored, operation);
                let ready_at = limits.map(|limit| limit.ready_at(limit.spec.amount(cost))).max();
                let claim = Claim::new(rank, ready_at.unwrap_or(view.at), view.at);
                self.write(|limit| *limit.claim = claim);
            }
            _ if hit_a_limit && view.bans(self.stored, operation) => {
                self.hold_off(view.policy.prepared().ban)
            }
            _ if view.is_unstored() => self.write(|_| {}),
            _ => {}
        }
    }

    /// Applies an operation that cannot be refused.
    fn adjust(&mut self, operation: Operation) -> Outcome {
        let existed = self.stored.expires() > self.view.at;
        let costed = |spec: &Spec, cost: u64| if spec.counts_calls { 0 } else { cost };
        match operation {
            Operation::Add { tokens } => self.write(|limit| {
                limit.spec.give_back(limit.usage, limit.log, tokens.min(MAX_USED));
            }),
            Operation::Surcharge { cost } => self.write(|limit| {
                let amount = costed(limit.spec, cost.min(MAX_SIZE));
                limit.spec.charge(limit.usage, limit.log, amount);
            }),
            Operation::Repay { limit: index, amount } => self.write(|limit| {
                if limit.index == usize::from(index) {
                    limit.spec.charge(limit.usage, limit.log, amount.min(MAX_SIZE));
                }
            }),
            // The bucket that paid is gone.
            Operation::Refund { .. } | Operation::Cancel { .. } if self.view.is_new => {}
            Operation::Refund { cost, at } => self.write(|limit| {
                limit.spec.refund(limit.usage, limit.log, costed(limit.spec, cost), at);
            }),
            Operation::Cancel { cost, at } => {
                self.write(|limit| limit.spec.cancel(limit.usage, limit.log, cost, at));
            }
            Operation::Renew { holder, lease } => self.write(|limit| {
                if limit.spec.shape.kind == Kind::Slots {
                    hold(limit.usage, limit.log, holder, lease);
                }
            }),
            Operation::Claim { rank, duration } => {
                let claim = (duration > 0).then(|| Claim { until: self.view.at + duration, rank });
                let replace = |old: Claim| match old.against(rank) {
                    Claim { until: 0, .. } => claim.unwrap_or_default(),
                    older => older,
                };
                if self.view.states.iter().any(|(_, claim)| replace(*claim) != *claim) {
                    self.write(|limit| *limit.claim = replace(*limit.claim));
                }
            }
            Operation::HoldOff { duration } => self.hold_off(duration),
            Operation::Extend { duration } if self.stored.banned_until > self.view.at => {
                self.stored.banned_until = 0;
                self.hold_off(duration);
            }
            Operation::Reset => {
                *self.stored = BucketState::default();
                self.wrote = true;
            }
            _ => {}
        }
        Outcome { wrote: self.wrote, existed, ..Outcome::blank(self.view.now) }
    }

    fn hold_off(&mut self, duration: Micros) {
        let until = self.stored.banned_until.max((self.view.at + duration).min(HORIZON));
        self.stored.banned_until = until;
        self.write(|_| {});
    }

    /// Changes each of the policy's limits and stores the result.
    fn write(&mut self, mut change: impl FnMut(Change<'_>)) {
        self.wrote = true;
        let (policy, at) = (self.view.policy.prepared(), self.view.at);
        if let Some(draft) = self.view.draft.take() {
            self.stored.entries = draft.state.entries;
        }
        for index in (policy.specs.len()..self.stored.entries.len()).rev() {
            if self.stored.entries[index].expires <= at {
                self.stored.entries.remove(index);
            }
        }
        if self.stored.banned_until <= at {
            self.stored.banned_until = 0;
        }

        let (own, others) = self.stored.entries.split_at_mut(policy.specs.len());
        let states = policy.specs.iter().zip(&mut self.view.states).zip(&mut *own);
        for (index, ((spec, (usage, claim)), entry)) in states.enumerate() {
            spec.trim(*usage, &mut entry.log);
            let before = usage.used;
            change(Change { index, spec, usage, claim, log: &mut entry.log });
            claim.until = claim.until.min(HORIZON);
            (entry.shape, entry.usage, entry.claim) = (spec.shape, *usage, *claim);
            // The next late waiter must find a charge that was made as of the past.
            let at_least = if usage.at < at { at + GRACE } else { claim.until };
            entry.expires = spec.full_at(*usage, &entry.log).max(at_least).min(HORIZON);
            tell_other_versions(entry, others, usage.used as i64 - before as i64);
        }
        linger(own, self.view.policy, at, self.stored.banned_until);
    }
}
