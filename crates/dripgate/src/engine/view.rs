//! A bucket as one policy sees it at one instant, and whether a call passes. Nothing here writes.

use smallvec::SmallVec;

use super::changed_limits::Draft;
use super::claim::{Claim, GRACE, UNRANKED};
use super::limit_view::LimitView;
use super::operation::Operation;
use super::outcome::{Judgement, Outcome, Refusal};
use super::state::{BucketState, Entry};
use crate::algorithm::{Kind, MAX_USED, Spec, Usage};
use crate::policy::Policy;
use crate::time::{HORIZON, Micros};

/// Calls that wait for a bucket, and have not been charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) calls: u64,
    pub(crate) cost: u128,
}

impl Demand {
    fn amount(self, spec: &Spec) -> u64 {
        if spec.counts_calls { self.calls } else { self.cost.min(MAX_USED.into()) as u64 }
    }
}

pub(super) struct View<'a> {
    pub(super) policy: &'a Policy,
    /// Stands in for the entries that another policy wrote, and replaces them only on a write.
    pub(super) draft: Option<Draft>,
    pub(super) now: Micros,
    /// The bucket's time.
    pub(super) at: Micros,
    /// How each of the policy's limits stands at the bucket's time.
    pub(super) states: SmallVec<[(Usage, Claim); 4]>,
    /// A limit that must be remembered has just started.
    pub(super) is_new: bool,
    /// The waiters that `states` counts as charged, in a forecast.
    ahead: Option<Demand>,
}

/// What would become of a call that goes after the waiters `ahead`. Its turn is the earliest that it
/// could have: other instances' waiters are not known here.
pub(crate) fn forecast(
    stored: &BucketState,
    policy: &Policy,
    operation: Operation,
    ahead: Demand,
    now: Micros,
) -> Outcome {
    let mut view = View::of(stored, policy, now);
    let claimed_until = view.claimed_until(operation);
    view.states.iter_mut().for_each(|(_, claim)| *claim = Claim::default());
    view.count_in(ahead);
    let mut judgement =
        view.judge(stored, operation).unwrap_or(Judgement::Refuse(Refusal::TooCostly));
    if let Judgement::Pass { cost, turn } = &mut judgement {
        *turn = claimed_until.saturating_sub(GRACE).max(*turn);
        if operation.charges() {
            view.count_in(Demand { calls: 1, cost: (*cost).into() });
        }
    }
    Outcome { claimed_until, ..view.outcome(stored, operation, judgement) }
}

/// The answer to a call that is not charged. `wrote` says whether a store would have to write.
pub(crate) fn estimate(
    stored: &BucketState,
    policy: &Policy,
    of: Operation,
    now: Micros,
) -> Outcome {
    let view = View::of(stored, policy, now);
    let judgement = match view.judge(stored, of) {
        Some(refusal @ Judgement::Refuse(_)) => refusal,
        _ => Judgement::Pass { cost: 0, turn: view.at },
    };
    let hit_a_limit = matches!(judgement, Judgement::Refuse(why) if why.is_over_limit());
    let wrote = (hit_a_limit && view.bans(stored, of)) || view.is_unstored();
    Outcome { wrote, ..view.outcome(stored, of, judgement) }
}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn of(stored: &BucketState, policy: &'a Policy, now: Micros) -> Self {
        let at = stored.time(now);
        let draft = (!stored.fits(policy)).then(|| stored.arranged_for(policy, at));
        let (mut states, mut is_new) = (SmallVec::new(), false);
        let entries = &draft.as_ref().map_or(stored, |draft| &draft.state).entries;
        for (spec, entry) in policy.specs().iter().zip(entries) {
            let is_live = entry.expires > at;
            is_new |= !is_live && spec.remembers();
            let claim = if is_live { entry.claim.as_of(at) } else { Claim::default() };
            states.push((entry.usage_at(spec, at), claim));
        }
        Self { policy, draft, now, at, states, is_new, ahead: None }
    }

    /// The entries of the policy's limits, and then others.
    #[inline]
    pub(super) fn entries<'b>(&'b self, stored: &'b BucketState) -> &'b [Entry] {
        &self.draft.as_ref().map_or(stored, |draft| &draft.state).entries
    }

    /// Whether a refused operation starts a ban. Another's claim alone is no offence.
    pub(super) fn bans(&self, stored: &BucketState, operation: Operation) -> bool {
        let cost = operation.least_cost().unwrap_or(0);
        let lacks_room = |it: LimitView<'_>| it.spec.room(it.usage) < it.spec.amount(cost) as i64;
        self.policy.prepared().ban > 0
            && operation.bans()
            && self.limits(stored, operation).any(lacks_room)
    }

    /// Whether a limit has just started, from nothing or from another version. The wait that a
    /// refused call is told holds only once that starting point is stored.
    pub(super) fn is_unstored(&self) -> bool {
        self.is_new || self.draft.as_ref().is_some_and(|draft| draft.adopts)
    }

    fn count_in(&mut self, demand: Demand) {
        for (spec, (usage, _)) in self.policy.specs().iter().zip(&mut self.states) {
            usage.used += demand.amount(spec);
        }
        let ahead = self.ahead.get_or_insert_default();
        *ahead = Demand { calls: ahead.calls + demand.calls, cost: ahead.cost + demand.cost };
    }

    /// Each limit as the operation sees it. A waiter is told of claims apart from its limits.
    #[inline]
    pub(super) fn limits<'b>(
        &'b self,
        stored: &'b BucketState,
        operation: Operation,
    ) -> impl Iterator<Item = LimitView<'b>> {
        let limits = self.policy.specs().iter().zip(&self.states).zip(self.entries(stored));
        limits.map(move |((spec, &(usage, claim)), entry)| {
            let queued = || match self.ahead {
                Some(ahead) => ahead.amount(spec),
                // All of the debt waits, but for the call that left last.
                None => usage.used.saturating_sub(spec.amount(operation.least_cost().unwrap_or(0))),
            };
            let is_turn = matches!(operation, Operation::Turn { .. });
            LimitView {
                spec,
                usage,
                claim: if is_turn { Claim::default() } else { claim },
                log: &entry.log,
                queued: (spec.shape.kind == Kind::Leaky && waits(spec, operation)).then(queued),
            }
        })
    }

    /// The end of the claims that keep the operation from passing, or 0.
    #[inline]
    pub(super) fn claimed_until(&self, operation: Operation) -> Micros {
        let rank = match operation {
            Operation::Turn { turn, .. } => turn.rank,
            _ => UNRANKED,
        };
        self.states.iter().map(|(_, claim)| claim.against(rank).until).max().unwrap_or(0)
    }

    /// `None` if the operation asks for no decision.
    #[inline]
    pub(super) fn judge(&self, stored: &BucketState, operation: Operation) -> Option<Judgement> {
        let mut cost = operation.least_cost()?;
        if cost > self.policy.prepared().largest_cost {
            return Some(Judgement::Refuse(Refusal::TooCostly));
        }
        let latest_turn = match operation {
            Operation::Wait { max_wait, .. } => Some((self.at + max_wait).min(HORIZON - 1)),
            _ => None,
        };
        if stored.banned_until > latest_turn.unwrap_or(self.at) {
            return Some(Judgement::Refuse(Refusal::Banned));
        }
        if matches!(operation, Operation::Turn { .. }) && self.claimed_until(operation) > 0 {
            return Some(Judgement::Refuse(Refusal::Exhausted));
        }
        let mut turn = self.at.max(stored.banned_until);
        for limit in self.limits(stored, operation) {
            let amount = limit.spec.amount(cost);
            if limit.room() >= amount as i64 {
                continue;
            }
            if !waits(limit.spec, operation) {
                return Some(Judgement::Refuse(Refusal::Exhausted));
            }
            if limit.places() == Some(0) {
                return Some(Judgement::Refuse(Refusal::QueueFull));
            }
            turn = turn.max(limit.ready_at(amount));
        }
        if latest_turn.is_some_and(|latest| turn > latest.max(self.at)) {
            return Some(Judgement::Refuse(Refusal::Exhausted));
        }
        if let Operation::TakeUpTo { most } = operation {
            let costed = self.limits(stored, operation).filter(|limit| !limit.spec.counts_calls);
            cost = costed.map(|limit| limit.room() as u64).fold(most, u64::min);
        }
        Some(Judgement::Pass { cost, turn })
    }

    #[inline]
    pub(super) fn outcome(
        &self,
        stored: &BucketState,
        operation: Operation,
        judgement: Judgement,
    ) -> Outcome {
        let shown = match (operation, judgement) {
            (Operation::Turn { cost, turn }, Judgement::Pass { .. }) if turn.shows_places => {
                Operation::Queue { cost }
            }
            _ => operation,
        };
        let limits = self.limits(stored, shown);
        let outcome = Outcome::of(limits, shown, judgement, stored.banned_until, self.now);
        Outcome { claimed_until: self.claimed_until(operation), ..outcome }
    }
}

/// Whether this limit gives the operation a later turn rather than refusing it.
#[inline]
fn waits(spec: &Spec, operation: Operation) -> bool {
    match operation {
        Operation::Wait { max_wait, .. } => max_wait > 0,
        _ => operation.queues() && spec.shape.kind == Kind::Leaky,
    }
}
