//! The commonest call, made in place: a take from a bucket that the same policy wrote last, and that
//! holds no claim and no other version of a limit. `None` leaves a call to the general path.

use super::claim::Claim;
use super::limit_view::LimitView;
use super::operation::Operation;
use super::outcome::{Judgement, Outcome, Outcomes, Refusal};
use super::state::{BucketState, linger};
use crate::algorithm::{Kind, Log, Spec, Usage};
use crate::policy::{MAX_LIMITS, Policy};
use crate::time::{HORIZON, Micros};

#[derive(Clone, Copy)]
pub(crate) struct PlainTake<'a> {
    policy: &'a Policy,
    cost: u64,
    charges: bool,
    now: Micros,
}

/// A take that has been made on one usage. Its outcome can be worked out after the lock is let go.
pub(crate) struct Judged<'a> {
    take: PlainTake<'a>,
    spec: &'a Spec,
    usage: Usage,
    judgement: Judgement,
}

impl Judged<'_> {
    #[inline(always)]
    pub(crate) fn outcome(self) -> Outcome {
        self.take.outcome(std::iter::once((self.spec, self.usage, Log::EMPTY)), self.judgement, 0)
    }
}

impl<'a> PlainTake<'a> {
    #[inline(always)]
    pub(crate) fn of(policy: &'a Policy, operation: Operation, now: Micros) -> Option<Self> {
        let (Operation::Take { cost } | Operation::Estimate { cost }) = operation else {
            return None;
        };
        let is_usual = (1..=policy.prepared().largest_cost).contains(&cost);
        is_usual.then_some(Self { policy, cost, charges: operation.charges(), now })
    }

    /// Makes the takes of one call, all or none, and adds their outcomes to `outcomes`. `make` makes one
    /// on the bucket at an index. Nothing is charged until every take is known to be plain.
    #[inline(always)]
    pub(crate) fn all(
        takes: impl ExactSizeIterator<Item = Option<Self>> + Clone,
        outcomes: &mut Outcomes,
        mut make: impl FnMut(usize, Self) -> Option<Outcome>,
    ) -> Option<()> {
        let (count, mut all_pass) = (takes.len(), true);
        for (index, take) in takes.clone().enumerate().filter(|_| count > 1) {
            all_pass &= make(index, Self { charges: false, ..take? })?.refusal.is_none();
        }
        outcomes.reserve_exact(count);
        for (index, take) in takes.enumerate() {
            let take = take?;
            outcomes.push(make(index, Self { charges: take.charges && all_pass, ..take })?);
        }
        Some(())
    }

    /// On a bucket that is nothing but [one usage](BucketState::to_lone_usage) of `spec`.
    #[inline(always)]
    pub(crate) fn on_usage(self, spec: &'a Spec, stored: &mut Usage) -> Option<Judged<'a>> {
        let mut usage = spec.advance(*stored, Log::EMPTY, self.now.max(stored.at));
        let judgement = self.judge(self.fits(spec, usage), usage.at)?;
        if self.writes(judgement) {
            usage.used += spec.amount(self.cost);
            *stored = usage;
        }
        Some(Judged { take: self, spec, usage, judgement })
    }

    #[inline(always)]
    pub(crate) fn on_state(self, stored: &mut BucketState) -> Option<Outcome> {
        // Where the number of limits is a constant, their usage stays in registers.
        match self.policy.specs() {
            specs @ [_] => self.on_limits::<1>(specs, stored),
            specs @ [_, _] => self.on_limits::<2>(specs, stored),
            specs => self.on_limits::<MAX_LIMITS>(specs, stored),
        }
    }

    #[inline(always)]
    fn on_limits<const MOST: usize>(
        self,
        specs: &[Spec],
        stored: &mut BucketState,
    ) -> Option<Outcome> {
        let (at, banned_until) = (stored.time(self.now), stored.banned_until);
        let entries = &mut stored.entries[..];
        if entries.len() != specs.len() || (1..=at).contains(&banned_until) {
            return None;
        }
        let (usages, mut fits) = (&mut [Usage::default(); MOST][..specs.len()], true);
        for index in 0..specs.len() {
            let (spec, entry) = (&specs[index], &entries[index]);
            let starts_anew = entry.expires <= at && spec.remembers();
            if starts_anew || entry.claim.until > 0 || spec.shape.kind == Kind::Slots {
                return None;
            }
            usages[index] = entry.usage_at(spec, at);
            fits &= self.fits(spec, usages[index]);
        }
        let judgement = match banned_until {
            0 => self.judge(fits, at)?,
            _ => Judgement::Refuse(Refusal::Banned),
        };
        if self.writes(judgement) {
            for index in 0..specs.len() {
                let (spec, usage, entry) = (&specs[index], &mut usages[index], &mut entries[index]);
                spec.trim(*usage, &mut entry.log);
                spec.charge(usage, &mut entry.log, spec.amount(self.cost));
                entry.usage = *usage;
                entry.expires = spec.full_at(*usage, &entry.log).min(HORIZON);
            }
            linger(entries, self.policy, at, 0);
        }
        let limits =
            (0..specs.len()).map(|index| (&specs[index], usages[index], &entries[index].log));
        Some(self.outcome(limits, judgement, banned_until))
    }

    #[inline(always)]
    fn fits(self, spec: &Spec, usage: Usage) -> bool {
        spec.room(usage) >= spec.amount(self.cost) as i64
    }

    /// `None` if a ban may have to start.
    #[inline(always)]
    fn judge(self, fits: bool, at: Micros) -> Option<Judgement> {
        if fits {
            return Some(Judgement::Pass {
                cost: if self.charges { self.cost } else { 0 },
                turn: at,
            });
        }
        (self.policy.prepared().ban == 0).then_some(Judgement::Refuse(Refusal::Exhausted))
    }

    #[inline(always)]
    fn writes(self, judgement: Judgement) -> bool {
        self.charges && matches!(judgement, Judgement::Pass { .. })
    }

    #[inline(always)]
    fn outcome<'b>(
        self,
        limits: impl Iterator<Item = (&'b Spec, Usage, &'b Log)>,
        judgement: Judgement,
        banned_until: Micros,
    ) -> Outcome {
        let (claim, operation) = (Claim::default(), Operation::Take { cost: self.cost });
        let limits =
            limits.map(|(spec, usage, log)| LimitView { spec, usage, claim, log, queued: None });
        let outcome = Outcome::of(limits, operation, judgement, banned_until, self.now);
        Outcome { wrote: self.writes(judgement), ..outcome }
    }
}
