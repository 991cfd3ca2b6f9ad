//! The one way to charge a call under rules: the enforced ones together, then each shadow rule
//! alone, and then every outcome is counted. Callers only supply [targets](Target) and a [`Verb`].

mod charger;
mod target;
pub(crate) mod telemetry;

use futures_util::future::join_all;
use smallvec::SmallVec;

pub use self::charger::Owners;
pub(crate) use self::charger::{Charger, Observer};
pub(crate) use self::target::RuleCharge;
pub use self::target::Target;
use self::target::{Block, PolicySource};
pub use self::telemetry::{Outcome, RuleOutcome};
use crate::engine::{Operation, Step};
use crate::exceptions::{Exception, Lookup};
use crate::limiter::in_flight::refuse_slots;
use crate::limiter::{Patience, Slot, check_group};
use crate::rules::Rule;
use crate::runtime::boxed;
use crate::time::Micros;
use crate::{Decision, Policy, Reservation, Result};

/// What to do to the targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Says what `Consume` would. Nothing is charged or counted.
    Estimate,
    /// Takes the costs now, for good.
    Consume,
    /// Takes the costs now, and holds every charge for the caller to settle.
    Reserve,
    /// For a request that is served: it may wait in a queue, and its response may correct it.
    Serve,
    /// As `Serve`, but nobody waits, so a queue charges it at once.
    Rehearse,
    /// Gives the costs back, and then says how the buckets stand. Nothing is counted.
    Refund,
    /// Takes the costs whatever the room or any block, for what is already used. Nothing is decided
    /// or counted.
    Surcharge,
}

/// Positions among the targets that have limits.
type Group = SmallVec<[usize; 4]>;

/// One call's way from its targets to its last correction.
pub(crate) struct Charge {
    pub(crate) verb: Verb,
    pub(crate) parts: SmallVec<[RuleCharge; 1]>,
    /// If this is set, nothing is charged.
    pub(crate) block: Option<Box<Block>>,
    /// The decision over the enforced rules, where there are several.
    combined: Option<Box<Decision>>,
    /// The enforced rules' reservation, while the call waits in a queue.
    queued: Option<Box<Reservation>>,
    /// The charges that are not final: the enforced rules' first, then each shadow rule's.
    pub(crate) holds: Vec<(Group, Reservation)>,
    /// The slots that a request holds until its response has ended.
    pub(crate) slots: Vec<Slot>,
}

impl Charge {
    #[inline]
    pub(crate) fn new(verb: Verb) -> Self {
        let (parts, block, combined, queued, holds, slots) = Default::default();
        Self { verb, parts, block, combined, queued, holds, slots }
    }

    /// Adds a target under the rule at `position`, unless the caller is unlimited or blocked.
    #[inline]
    pub(crate) fn add(&mut self, position: usize, target: Target<'_>, lookup: Option<&Lookup<'_>>) {
        let Target { rule, key, mut tier, cost, is_estimate, policy } = target;
        let (mut given, mut outcome) = (policy.map(Some), Outcome::Unavailable);
        let lookup = lookup.filter(|lookup| lookup.may_affect(rule, &key));
        if let Some(ruling) = lookup.map(|lookup| lookup.ruling(rule, &key, tier)) {
            let quota = given.as_ref().and_then(Option::as_ref);
            (tier, given) = (ruling.tier, ruling.overridden(rule, &key, quota).or(given));
            if ruling.is_blocked && !matches!(self.verb, Verb::Refund | Verb::Surcharge) {
                let position = Some(position).filter(|_| !ruling.is_blocked_everywhere());
                if !rule.is_shadow() || position.is_none() {
                    // The key may be the very credential that is blocked.
                    let whom = ruling
                        .block()
                        .map_or_else(|| key.to_string(), |it| it.caller().to_string());
                    self.block = Some(Box::new(Block { rule: position, whom }));
                    return;
                }
                (given, outcome) = (Some(Some(rule.base_policy().clone())), Outcome::WouldRefuse);
            }
        }
        let tier = rule.0.variants.tier_position(tier);
        let listed = || rule.0.variants.choose_at(tier, &key).map(PolicySource::Listed);
        let Some(policy) = given.map_or_else(listed, |it| it.map(PolicySource::Given)) else {
            return;
        };
        self.parts.push(RuleCharge {
            rule: position,
            policy,
            key,
            tier: tier.map(|position| position as u8),
            cost,
            is_estimate,
            is_shadow: rule.is_shadow(),
            decision: None,
            outcome,
        });
    }

    #[cold]
    pub(crate) fn block_everywhere(&mut self, block: &Exception) {
        self.block = Some(Box::new(Block { rule: None, whom: block.caller().to_string() }));
    }

    #[inline]
    pub(crate) async fn run(&mut self, charger: &Charger) -> Result<()> {
        let verb = self.verb;
        if let Some(block) = &self.block {
            self.parts.clear();
            if verb != Verb::Estimate {
                let rule = block.rule.map(|position| charger.rules.at(position).name());
                telemetry::report_blocked(rule, &block.whom, &charger.mask);
            }
            return Ok(());
        }
        if self.parts.is_empty() && verb != Verb::Reserve {
            return Ok(());
        }
        if matches!(verb, Verb::Refund | Verb::Surcharge) {
            return Box::pin(self.adjust(charger)).await;
        }
        let started = telemetry::start_timing(charger.limiter.answers_at_once());
        let is_final = self.is_final(charger);
        // What may wait is boxed, so that a call in memory does not carry its state.
        let asked = if is_final
            && let [only] = &mut *self.parts
            && let step = only.step_to_take(&charger.rules)
            && let Some(outcome) = charger.limiter.run_at_once(step)
        {
            only.decision = Some(Decision::new(step.policy, &outcome));
            Ok(())
        } else if is_final {
            boxed(|| self.take_all(charger)).await
        } else {
            Box::pin(self.ask_all(charger, verb)).await
        };
        if verb == Verb::Estimate || asked.as_ref().is_err_and(|error| error.is_invalid()) {
            return asked;
        }
        let elapsed = started.map(|started| started.elapsed());
        let is_refused = self.decision().is_some_and(|decision| !decision.allowed());
        for part in &mut self.parts {
            part.outcome = match &part.decision {
                None if part.outcome == Outcome::WouldRefuse => Outcome::WouldRefuse,
                Some(decision) if !(is_refused && decision.allowed()) => {
                    Outcome::of(decision, part.is_shadow)
                }
                _ if is_refused => Outcome::Spared,
                _ => Outcome::Unavailable,
            };
            charger.count(part.rule, charger.outcome(part));
            if let Some(elapsed) = elapsed {
                let name = charger.rules.at(part.rule).name();
                charger.states[part.rule].instruments.time(name, elapsed);
            }
        }
        asked
    }

    /// Whether every rule is enforced, and nothing can follow the decision.
    #[inline]
    fn is_final(&self, charger: &Charger) -> bool {
        let needs_reservation = |part: &RuleCharge| match &part.policy {
            PolicySource::Given(it) if it.has_queue() || it.split().is_some() => true,
            _ => charger.states[part.rule].needs_reservation,
        };
        match self.verb {
            Verb::Consume => self.parts.iter().all(|it| !it.is_shadow),
            Verb::Serve | Verb::Rehearse => {
                self.parts.iter().all(|it| !it.is_shadow && !needs_reservation(it))
            }
            _ => false,
        }
    }

    /// Makes a final charge, which needs no reservation.
    async fn take_all(&mut self, charger: &Charger) -> Result<()> {
        let mut steps = SmallVec::<[_; 4]>::new();
        for step in self.parts.iter().map(|part| part.step_to_take(&charger.rules)) {
            refuse_slots(step.policy)?;
            steps.push(step);
        }
        check_group(&steps)?;
        let outcomes = charger.limiter.run(&steps).await?;
        drop(steps);
        for (part, outcome) in self.parts.iter_mut().zip(&outcomes) {
            part.decision = Some(Decision::new(part.policy(&charger.rules), outcome));
        }
        if self.parts.len() > 1 {
            let decisions = self.parts.iter().filter_map(|part| part.decision.clone());
            self.combined = Some(Box::new(Decision::combine(decisions, charger.limiter.clock())));
        }
        Ok(())
    }

    /// Changes each bucket alone. Neither verb can be refused, so a failure is only reported.
    async fn adjust(&mut self, charger: &Charger) -> Result<()> {
        let verb = self.verb;
        let changes = self.parts.iter().map(|part| async move {
            let (policy, key) = (part.policy(&charger.rules), &part.key);
            let operation = match verb {
                Verb::Surcharge => Operation::Surcharge { cost: part.cost },
                _ => Operation::Add { tokens: part.cost },
            };
            charger.limiter.run_one(Step { policy, key, operation }).await.map(drop)
        });
        for error in join_all(changes).await.into_iter().filter_map(Result::err) {
            telemetry::report_lost(&error);
        }
        if verb == Verb::Surcharge {
            return Ok(());
        }
        self.parts.iter_mut().for_each(|part| part.cost = 0);
        self.ask_all(charger, Verb::Estimate).await
    }

    async fn ask_all(&mut self, charger: &Charger, verb: Verb) -> Result<()> {
        let enforced = self.group(false);
        for &index in enforced.iter().filter(|_| verb == Verb::Consume) {
            refuse_slots(self.parts[index].policy(&charger.rules))?;
        }
        let reservation = self.ask(charger, &enforced, verb).await?;
        let is_charged = reservation.allowed() && verb != Verb::Estimate;
        self.record(charger, enforced, reservation, verb);
        // Each is asked alone, so that it can keep no other from being charged, and never waits.
        let verb = if verb == Verb::Serve { Verb::Rehearse } else { verb };
        for shadow in self.group(true).into_iter().filter(|_| is_charged) {
            match self.ask(charger, &[shadow], verb).await {
                Ok(reservation) => self.record(charger, [shadow][..].into(), reservation, verb),
                Err(error) => telemetry::report_lost(&error),
            }
        }
        Ok(())
    }

    fn group(&self, is_shadow: bool) -> Group {
        // A caller whom a shadow rule would block is not charged to it.
        let is_in =
            |it: &RuleCharge| it.is_shadow == is_shadow && it.outcome != Outcome::WouldRefuse;
        (0..self.parts.len()).filter(|&index| is_in(&self.parts[index])).collect()
    }

    async fn ask(&self, charger: &Charger, group: &[usize], verb: Verb) -> Result<Reservation> {
        // Each bucket has a cost of its own, so the call has none.
        let buckets = group.iter().fold(charger.limiter.buckets(), |buckets, &index| {
            let part = &self.parts[index];
            buckets.and(part.policy(&charger.rules), &part.key).at_cost(part.cost, part.is_estimate)
        });
        match verb {
            Verb::Estimate | Verb::Refund | Verb::Surcharge => {
                buckets.hold(0, |_, cost| Operation::Estimate { cost }).await
            }
            Verb::Consume | Verb::Reserve => buckets.reserve(0).await,
            Verb::Serve => buckets.queue(0).await,
            Verb::Rehearse => buckets.hold(0, Operation::queue_or_take).await,
        }
    }

    /// Gives each part its decision, and keeps the reservation if there is more to do with it.
    fn record(
        &mut self,
        charger: &Charger,
        group: Group,
        mut reservation: Reservation,
        verb: Verb,
    ) {
        for (&index, decision) in group.iter().zip(reservation.decisions()) {
            self.parts[index].decision = Some(decision);
        }
        if group.len() > 1 {
            self.combined = Some(Box::new(reservation.decision()));
        }
        let is_open = |&index: &usize| charger.rules.at(self.parts[index].rule).needs_response();
        let is_held = match verb {
            Verb::Serve | Verb::Rehearse => group.iter().any(is_open),
            _ => verb == Verb::Reserve,
        };
        if verb != Verb::Reserve {
            self.slots.append(&mut reservation.take_slots());
        }
        if reservation.place.is_some() {
            self.queued = Some(Box::new(reservation));
        } else if is_held && reservation.allowed() {
            self.holds.push((group, reservation));
        }
    }

    pub(crate) fn enforced(&self) -> impl Iterator<Item = (&RuleCharge, &Decision)> {
        let enforced = self.parts.iter().filter(|part| !part.is_shadow);
        enforced.filter_map(|part| Some((part, part.decision.as_ref()?)))
    }

    /// The decision over all the rules that were enforced. `None` if none was.
    #[inline]
    pub(crate) fn decision(&self) -> Option<&Decision> {
        self.combined.as_deref().or_else(|| self.enforced().next().map(|(_, decision)| decision))
    }

    /// Whether the call has a place in a queue, until [`take_turn`](Self::take_turn).
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    /// How long a queue may stand still before the call gives up.
    fn patience(&self, charger: &Charger) -> Patience {
        let policies = self.enforced().map(|(part, _)| part.policy(&charger.rules));
        Patience::Pause(policies.map(Policy::longest_queue_time).max().unwrap_or(0))
    }

    /// Waits for the call's turn, at most `until` then. A rule that refuses it then counts it again.
    pub(crate) async fn take_turn(
        &mut self,
        charger: &Charger,
        until: Option<Micros>,
    ) -> Result<()> {
        let Some(mut reservation) = self.queued.take() else { return Ok(()) };
        reservation.wait(until.map_or_else(|| self.patience(charger), Patience::Until)).await?;
        self.record(charger, self.group(false), *reservation, Verb::Serve);
        for part in self.parts.iter_mut().filter(|part| !part.is_shadow) {
            if let Some(refusal) = part.decision.as_ref().filter(|it| !it.allowed()) {
                part.outcome = Outcome::of(refusal, false);
                charger.count(part.rule, charger.outcome(part));
            }
        }
        Ok(())
    }

    /// Whether a response could still correct the charge.
    #[inline]
    pub(crate) fn is_open(&self, charger: &Charger) -> bool {
        let is_open = |part: &RuleCharge| charger.rules.at(part.rule).needs_response();
        !self.holds.is_empty() || (self.is_queued() && self.parts.iter().any(is_open))
    }

    /// Hands over each charge that is not final, with its rule.
    pub(crate) fn take_holds<'a>(
        &'a mut self,
        charger: &'a Charger,
    ) -> impl Iterator<Item = (&'a Rule, Reservation)> {
        let each = self.holds.drain(..).flat_map(|(group, it)| group.into_iter().zip(it.split()));
        each.map(|(index, hold)| (charger.rules.at(self.parts[index].rule), hold))
    }
}
