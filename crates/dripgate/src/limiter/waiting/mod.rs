//! Calls that wait for their turn. They queue in this process and are charged only as they go, so
//! one that gives up leaves nothing behind. Instances take turns by [claims](crate::engine::claim).

mod queues;
mod round;

use std::hash::{BuildHasher, Hasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::{join_all, select};
use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};
use smallvec::SmallVec;
use tokio::sync::Notify;

pub(crate) use self::queues::Patience;
use self::queues::{Id, Number, Part, Queues, Stage, Waiter, line_of};
use self::round::{Next, RETRY, Round};
use super::RateLimiter;
use super::leases::Slot;
use crate::clock::RoundTrip;
use crate::engine::claim::{GRACE, rank_at};
use crate::engine::{Operation, Outcome, Outcomes, Refusal, Source, Step, Turn, all_pass};
use crate::error::{Error, Result};
use crate::time::Micros;

pub(super) struct Waiting {
    queues: Mutex<Queues>,
    /// How many places there are, so that other calls need not take the lock.
    places: AtomicUsize,
    digester: SipHasher13,
}

/// A call's place in a queue. Dropping it gives the place up.
pub(crate) struct Place {
    limiter: RateLimiter,
    number: Number,
    woken: Arc<Notify>,
    /// Whether the caller has been told the result, and so answers for the charge.
    is_told: bool,
}

/// How far back in a leaky bucket's queue a call may stand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    OfItsLimit,
    Any,
}

impl Waiting {
    pub(super) fn new() -> Self {
        let secret = RandomState::new();
        let digester = SipHasher13::new_with_keys(secret.hash_one(0), secret.hash_one(1));
        Self { queues: Mutex::default(), places: 0.into(), digester }
    }

    fn is_empty(&self) -> bool {
        self.places.load(Relaxed) == 0
    }

    fn id(&self, step: &Step<'_>) -> Id {
        let mut digester = self.digester;
        digester.write_usize(step.policy.name().len());
        digester.write(step.policy.name().as_bytes());
        digester.write(step.key.as_bytes());
        digester.finish128().as_u128()
    }

    fn parts(&self, steps: &[Step<'_>]) -> Arc<[Part]> {
        let part = |step: &Step<'_>| Part {
            id: self.id(step),
            policy: step.policy.clone(),
            key: step.key.clone(),
            cost: step.operation.least_cost().unwrap_or(0),
        };
        steps.iter().map(part).collect()
    }

    fn has_line_for(&self, steps: &[Step<'_>]) -> bool {
        !self.is_empty() && self.queues.lock().lines.contains_key(&line_of(&self.parts(steps)))
    }
}

fn may_wait(step: &Step<'_>) -> bool {
    matches!(step.operation, Operation::Wait { .. } | Operation::Queue { .. })
}

impl RateLimiter {
    /// Waits until a call has paid or is refused. Its steps are `Wait`s of `max_wait`.
    pub(super) async fn wait_and_pay(
        &self,
        steps: &[Step<'_>],
        max_wait: Micros,
    ) -> Result<Outcomes> {
        let (clock, arrived) = (self.clock(), self.clock().now());
        let (outcomes, place) = self.join(steps, Depth::OfItsLimit).await?;
        let Some(place) = place else { return Ok(outcomes) };
        let mut outcomes = place.wait(Patience::Until(arrived + max_wait)).await?;
        if all_pass(&outcomes) {
            // So that the decision's delay is the time from the call to its turn.
            let waited = clock.now().saturating_sub(arrived);
            for outcome in &mut outcomes {
                let began = outcome.now.saturating_sub(waited);
                outcome.now = if clock.manual().is_some() { arrived } else { began };
            }
        }
        Ok(outcomes)
    }

    /// Charges a call now, refuses it, or gives it a place to wait in and a forecast. Its steps are
    /// `Wait`s, or else `Queue`s and `Take`s.
    pub(super) async fn join(
        &self,
        steps: &[Step<'_>],
        depth: Depth,
    ) -> Result<(Outcomes, Option<Place>)> {
        let mut answers = Outcomes::new();
        if !steps.iter().any(may_wait) || !self.0.waiting.has_line_for(steps) {
            let at_once = |step: &Step<'_>| {
                let turn = Turn { shows_places: step.operation.queues(), ..Turn::ON_ARRIVAL };
                let cost = step.operation.least_cost().filter(|_| may_wait(step));
                cost.map_or(step.operation, |cost| Operation::Turn { cost, turn })
            };
            let tries: SmallVec<[_; 2]> =
                steps.iter().map(|step| Step { operation: at_once(step), ..*step }).collect();
            answers = self.run(&tries).await?;
            if all_pass(&answers) || !steps.iter().any(may_wait) {
                return Ok((answers, None));
            }
        }
        let (mut outcomes, place) = self.admit(steps, &answers, depth);
        if place.is_none() {
            Box::pin(self.turn_away(steps, &answers, &mut outcomes)).await;
        }
        Ok((outcomes, place))
    }

    /// Judges a call by the known state and the waiters before it. `answers` are the store's, if it
    /// was asked.
    fn admit(
        &self,
        steps: &[Step<'_>],
        answers: &[Outcome],
        depth: Depth,
    ) -> (Outcomes, Option<Place>) {
        let (waiting, parts) = (&self.0.waiting, self.0.waiting.parts(steps));
        let mut queues = waiting.queues.lock();
        let judge = |(index, step): (usize, &Step<'_>)| match answers.get(index) {
            Some(answer) if is_final(step, answer) => *answer,
            _ => self.forecast(step, queues.ahead(parts[index].id, line_of(&parts))),
        };
        let mut outcomes: Outcomes = steps.iter().enumerate().map(judge).collect();
        if depth == Depth::Any {
            outcomes
                .iter_mut()
                .for_each(|it| _ = it.refusal.take_if(|why| *why == Refusal::QueueFull));
        }
        if !all_pass(&outcomes) {
            return (outcomes, None);
        }
        let waits = outcomes.iter_mut().enumerate().filter(|(index, _)| may_wait(&steps[*index]));
        let slowest = waits.max_by_key(|(_, outcome)| outcome.until(outcome.ready_at));
        let Some((counted_on, slowest)) = slowest else { return (outcomes, None) };
        // A delay, however short, is how a caller knows that it has to wait.
        slowest.ready_at = slowest.ready_at.max(slowest.now + 1);

        let (woken, arrived) = (Arc::new(Notify::new()), self.clock().now());
        let (patience, stage) = (Patience::Never, Stage::Admitted);
        let waiter = Waiter { parts, counted_on, arrived, patience, woken: woken.clone(), stage };
        let number =
            queues.admit(waiter, rank_at(slowest.at), arrived + slowest.until(slowest.ready_at));
        waiting.places.fetch_add(1, Relaxed);
        (outcomes, Some(Place { limiter: self.clone(), number, woken, is_told: false }))
    }

    /// Starts the bans that a refusal from a forecast has earned.
    async fn turn_away(&self, steps: &[Step<'_>], answers: &[Outcome], outcomes: &mut [Outcome]) {
        for (index, (step, outcome)) in steps.iter().zip(outcomes).enumerate() {
            let duration = step.policy.prepared().ban;
            match outcome.refusal {
                _ if answers.get(index).is_some_and(|answer| is_final(step, answer)) => {}
                None => outcome.uncharge(step.policy),
                Some(why) if why.is_over_limit() && step.operation.bans() && duration > 0 => {
                    // The call is refused whether or not the store hears of the ban.
                    let _ = self
                        .run(&[Step { operation: Operation::HoldOff { duration }, ..*step }])
                        .await;
                    outcome.ready_at = outcome.ready_at.max(outcome.now + duration);
                }
                Some(_) => {}
            }
        }
    }

    /// Makes the wait of a call that a claim has refused count the waiters of this process.
    #[cold]
    pub(super) fn count_waiters(&self, step: &Step<'_>, outcome: &mut Outcome) {
        let waiting = &self.0.waiting;
        let is_plain =
            matches!(step.operation, Operation::Take { .. } | Operation::Estimate { .. });
        if is_plain && outcome.refusal == Some(Refusal::Exhausted) && !waiting.is_empty() {
            let id = waiting.id(step);
            let ahead = waiting.queues.lock().ahead(id, id);
            if ahead.calls > 0 {
                let behind = self.forecast(step, ahead);
                let wait = behind.until(behind.ready_at).max(RETRY);
                outcome.ready_at =
                    (outcome.now + wait).max(outcome.claimed_until.saturating_sub(GRACE));
            }
        }
    }

    /// Tells the waiters for a bucket that it may have more room.
    pub(super) fn wake_waiters(&self, step: &Step<'_>) {
        if !self.0.waiting.is_empty() {
            self.with_queues(|queues| queues.refresh(self.0.waiting.id(step)));
        }
    }

    /// Changes the queues, and then makes the calls that the change has left to do.
    fn with_queues<T>(&self, change: impl FnOnce(&mut Queues) -> T) -> T {
        let mut queues = self.0.waiting.queues.lock();
        let result = change(&mut queues);
        let (claims, refunds) =
            (std::mem::take(&mut queues.claims), std::mem::take(&mut queues.refunds));
        drop(queues);
        if !claims.is_empty() || !refunds.is_empty() {
            let limiter = self.clone();
            // If the store fails now, a claim lapses and a charge stays, which never admits too much.
            self.detach(async move {
                for (part, paid) in refunds {
                    drop(Slot::of(&limiter, &part.policy, &part.key, &paid));
                    let _ = limiter.correct([(part.step(paid.cancellation()), paid.source)]).await;
                }
                for (part, claim) in claims {
                    let _ = limiter.run(&[part.step(claim)]).await;
                }
            });
        }
        result
    }

    async fn ask(self, round: Round) {
        let sent = self.clock().now();
        let call = async |index| self.run(&round.steps(index, self.clock())).await;
        // A custom store that panics must not leave the queue asking forever.
        let calls = std::panic::AssertUnwindSafe(join_all((0..round.calls.len()).map(call)));
        let failed = || vec![Err(Error::unavailable("the store panicked")); round.calls.len()];
        let results = calls.catch_unwind().await.unwrap_or_else(|_| failed());
        let trip = RoundTrip::since(sent, self.clock());
        self.with_queues(|queues| queues.end_round(&round, results, trip));
    }
}

/// Whether the store's answer to a call's first try stands, whoever waits.
fn is_final(step: &Step<'_>, answer: &Outcome) -> bool {
    answer.source == Source::Blanket || (answer.refusal.is_some() && !may_wait(step))
}

impl Place {
    /// Waits until the call has paid or has given up, and gives the store's last answer.
    pub(crate) async fn wait(mut self, patience: Patience) -> Result<Outcomes> {
        let (limiter, clock) = (&self.limiter, self.limiter.clock());
        limiter.with_queues(|queues| queues.begin_waiting(self.number, patience, clock.now()));
        loop {
            match limiter.with_queues(|queues| queues.next(self.number, clock)) {
                Next::Return(result) => {
                    self.is_told = true;
                    return result;
                }
                Next::GiveUp => self.give_up(),
                // Others depend on the round, so it must not stop if this waiter does.
                Next::Ask(round) => limiter.detach(limiter.clone().ask(round)),
                Next::Sleep(until) => {
                    select(pin!(self.woken.notified()), pin!(clock.sleep_until(until))).await;
                }
            }
        }
    }

    fn give_up(&self) {
        let limiter = &self.limiter;
        limiter.with_queues(|queues| {
            let waiter = &queues.waiters[&self.number];
            // Another waiter may have started a round for this one meanwhile.
            if !matches!(waiter.stage, Stage::Waiting | Stage::Overdue) {
                return;
            }
            let refuse = |part: &Part| {
                let ahead = queues.ahead(part.id, line_of(&waiter.parts));
                let step = part.step(Operation::Estimate { cost: part.cost });
                let (calls, cost) = (ahead.calls - 1, ahead.cost - u128::from(part.cost));
                let mut outcome = limiter.forecast(&step, crate::engine::Demand { calls, cost });
                outcome.refusal.get_or_insert(Refusal::Exhausted);
                Outcome { taken: 0, ready_at: outcome.ready_at.max(outcome.now + 1), ..outcome }
            };
            let refusals = waiter.parts.iter().map(refuse).collect();
            queues.finish(self.number, Ok(refusals), limiter.clock().now());
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let limiter = &self.limiter;
        limiter.with_queues(|queues| {
            if !matches!(queues.waiters[&self.number].stage, Stage::Done(_)) {
                let gone = Err(Error::invalid("the waiter is gone"));
                queues.finish(self.number, gone, limiter.clock().now());
            }
            if let Some(Waiter { parts, stage: Stage::Done(result), .. }) =
                queues.waiters.remove(&self.number)
                && !self.is_told
            {
                queues.give_back(&parts, &result);
            }
        });
        limiter.0.waiting.places.fetch_sub(1, Relaxed);
    }
}

impl std::fmt::Debug for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Place").field(&self.number).finish()
    }
}
