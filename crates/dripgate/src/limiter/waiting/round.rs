//! When a queue asks the store, for whom, and what it makes of the answers.

use std::sync::Arc;

use super::queues::{Id, Number, Part, Patience, Queue, Queues, Stage, Waiter, line_of};
use crate::clock::{Clock, RoundTrip};
use crate::engine::claim::{GRACE, LEASE, UNRANKED, rank_at};
use crate::engine::{Operation, Outcome, Outcomes, Refusal, Step, Turn, all_pass};
use crate::error::Result;
use crate::time::Micros;

const MAX_BATCH: usize = 64;
/// The pause while another instance takes its turn.
pub(super) const RETRY: Micros = 2_000;
/// The pause after the store has failed.
const RETRY_AFTER_FAILURE: Micros = 100_000;
/// A waiter that is not polled would hold up those behind it, so they ask for it after this long.
const TAKEOVER: Micros = 250_000;
/// A queue makes up for this much of its own lateness. More would send a burst after a pause.
const CATCH_UP: Micros = 10_000;

/// What a waiter is to do now.
pub(super) enum Next {
    Return(Result<Outcomes>),
    GiveUp,
    Ask(Round),
    /// Until it is woken, or this instant.
    Sleep(Micros),
}

/// Calls for the first waiters of one queue.
pub(super) struct Round {
    pub(super) bucket: Id,
    pub(super) calls: Vec<Call>,
    rank: u64,
    latency: Micros,
}

pub(super) struct Call {
    number: Number,
    parts: Arc<[Part]>,
    due: Micros,
}

impl Round {
    /// The steps of one of its calls.
    pub(super) fn steps(&self, index: usize, clock: &Clock) -> Vec<Step<'_>> {
        let Call { parts, due, .. } = &self.calls[index];
        let late = clock.now().saturating_sub(*due);
        // A manual clock that jumps stands for time in which the waiters ran.
        let late = if clock.manual().is_some() {
            late
        } else {
            GRACE.min(late.min(CATCH_UP) + self.latency)
        };
        // The queue's rank is good for one turn.
        let rank = if index == 0 { self.rank } else { UNRANKED };
        let turn =
            |part: &Part| Turn { rank, late, claims: part.id == self.bucket, shows_places: false };
        parts
            .iter()
            .map(|part| part.step(Operation::Turn { cost: part.cost, turn: turn(part) }))
            .collect()
    }
}

/// How long a refused waiter should pause.
fn pause(outcome: &Outcome) -> Micros {
    match outcome.claimed_until {
        until if until >= outcome.ready_at => outcome.until(until.saturating_sub(GRACE)).max(RETRY),
        _ => outcome.until(outcome.ready_at),
    }
}

/// How long until the limits themselves have room, or 0 if only a claim is known to be in the way.
fn wait_for_room(outcome: &Outcome) -> Micros {
    if outcome.ready_at == outcome.claimed_until { 0 } else { outcome.until(outcome.ready_at) }
}

/// A call that has failed has no `outcomes`.
fn gives_up(patience: Patience, outcomes: &[Outcome]) -> bool {
    let is_any = |why| outcomes.iter().any(|it| it.refusal == Some(why));
    let is_failure = outcomes.is_empty() || is_any(Refusal::StoreUnavailable);
    match patience {
        Patience::Until(_) => is_failure,
        Patience::Pause(longest) => {
            let is_far = |it: &Outcome| it.refusal.is_some() && wait_for_room(it) > longest;
            is_failure || is_any(Refusal::Banned) || outcomes.iter().any(is_far)
        }
        Patience::Never => false,
    }
}

impl Queues {
    pub(super) fn next(&mut self, number: Number, clock: &Clock) -> Next {
        let (waiter, now) = (&self.waiters[&number], clock.now());
        let deadline = match (&waiter.stage, waiter.patience) {
            (Stage::Done(result), _) => return Next::Return(result.clone()),
            (Stage::Overdue, _) => return Next::GiveUp,
            // A turn that is due just by the deadline is taken a moment after it.
            (_, Patience::Until(deadline)) if clock.manual().is_none() => deadline + CATCH_UP,
            (_, Patience::Until(deadline)) => deadline,
            _ => Micros::MAX,
        };
        let bucket = self.lines[&line_of(&waiter.parts)].blocker.id;
        let queue = self.queues.get_mut(&bucket).expect("an awaited line stands in a queue");
        let is_due = queue.is_stale || now >= queue.asks_at;
        if !queue.is_asking && !is_due {
            if now >= deadline || queue.due > deadline {
                return Next::GiveUp;
            }
            let is_first = queue.heads.first().is_some_and(|(first, _)| *first == number);
            return Next::Sleep(deadline.min(queue.asks_at + if is_first { 0 } else { TAKEOVER }));
        }
        if now >= deadline {
            queue.overdue.push(number);
        }
        match queue.is_asking {
            true if now < deadline => Next::Sleep(deadline.min(now + TAKEOVER)),
            true => Next::Sleep(now + TAKEOVER),
            false => Next::Ask(self.begin_round(bucket)),
        }
    }

    fn begin_round(&mut self, bucket: Id) -> Round {
        let queue = self.queues.get_mut(&bucket).expect("the queue is there");
        (queue.is_asking, queue.is_stale) = (true, false);
        let lines = queue.heads.iter().take(queue.batch).map(|(_, line)| &self.lines[line]);
        let mut first: Vec<_> =
            lines.flat_map(|line| line.awaited.iter().take(queue.batch)).collect();
        first.sort_unstable();
        let calls = first.into_iter().take(queue.batch).filter_map(|&number| {
            let waiter = self.waiters.get_mut(&number)?;
            waiter.stage = Stage::Asking;
            Some(Call { number, parts: waiter.parts.clone(), due: queue.due.max(waiter.arrived) })
        });
        Round { bucket, calls: calls.collect(), rank: queue.rank, latency: queue.latency }
    }

    fn queue_of(&mut self, round: &Round) -> &mut Queue {
        self.queues.get_mut(&round.bucket).expect("a queue stays while it is asking")
    }

    pub(super) fn end_round(
        &mut self,
        round: &Round,
        results: Vec<Result<Outcomes>>,
        trip: RoundTrip,
    ) {
        let now = trip.answered;
        let was_stale = self.queue_of(round).is_stale;
        let (mut have_left, mut have_all_passed, mut held_up) = (0, true, None);
        let mut abandoned = Vec::new();
        for (call, result) in round.calls.iter().zip(results) {
            let own = call.parts.iter().position(|part| part.id == round.bucket).unwrap_or(0);
            let outcomes = result.as_deref().unwrap_or_default();
            let refusals = outcomes.iter().enumerate().filter(|(_, it)| it.refusal.is_some());
            // The pause for a slot is short, but the wait may have no end.
            let blocker = refusals.max_by_key(|&(index, it)| {
                (call.parts[index].lacks_slot(it), pause(it), index == own)
            });
            let blocker = blocker.map(|(index, outcome)| (index, *outcome));
            if let (Some(outcome), None) = (outcomes.get(own), blocker) {
                let queue = self.queue_of(round);
                queue.may_have_claim = false;
                if have_left == 0 {
                    queue.rank = rank_at(outcome.at);
                }
                match self.waiters.contains_key(&call.number) {
                    true => self.finish(call.number, result, now),
                    false => abandoned.push((call, result)),
                }
                have_left += 1;
                continue;
            }

            self.queue_of(round).may_have_claim |=
                outcomes.get(own).is_none_or(|it| it.refusal.is_some());
            let is_first = std::mem::take(&mut have_all_passed);
            let Some(waiter) = self.waiters.get_mut(&call.number) else { continue };
            waiter.stage = Stage::Waiting;
            match blocker {
                _ if gives_up(waiter.patience, outcomes) => {
                    self.finish(call.number, result, now);
                    have_left += 1;
                }
                Some((index, outcome)) if index != own => {
                    let keeps_turn = is_first && outcomes[own].refusal.is_none();
                    self.move_line(round, call, index, &outcome, keeps_turn, now);
                    have_left += 1;
                }
                _ if !is_first => {}
                Some((_, outcome)) => held_up = Some((wait_for_room(&outcome), pause(&outcome))),
                None => held_up = Some((0, RETRY_AFTER_FAILURE)),
            }
        }

        for (call, paid) in abandoned {
            self.hand_on(&call.parts, paid, now);
        }

        let queue = self.queue_of(round);
        (queue.is_asking, queue.is_stale) = (false, was_stale || held_up.is_none());
        queue.latency = now.saturating_sub(trip.sent).max(queue.latency * 15 / 16);
        let batch = if have_left == round.calls.len() { 2 * have_left } else { have_left + 1 };
        queue.batch = batch.clamp(2, MAX_BATCH);
        if let Some((wait, pause)) = held_up {
            queue.asks_at = now + pause.min(LEASE);
            if wait > 0 {
                queue.due = now + wait;
            }
        }
        for number in std::mem::take(&mut queue.overdue) {
            let Some(waiter) = self.waiters.get_mut(&number) else { continue };
            if held_up.is_some() && matches!(waiter.stage, Stage::Waiting) {
                waiter.stage = Stage::Overdue;
            }
            waiter.woken.notify_one();
        }
        self.tend(round.bucket);
    }

    /// Sends a call's line to the queue of the bucket that has refused it.
    ///
    /// Between two busy queues it would miss each one's turn while it waited for the other's. So it
    /// keeps the turn that it has, and its rank, if that costs the others one turn at most.
    fn move_line(
        &mut self,
        round: &Round,
        call: &Call,
        to: usize,
        refusal: &Outcome,
        has_turn: bool,
        now: Micros,
    ) {
        let (mut rank, target) = (rank_at(refusal.at), &call.parts[to]);
        let own = call.parts.iter().find(|part| part.id == round.bucket);
        if let Some(own) = own.filter(|own| has_turn && pause(refusal) <= own.spacing().min(LEASE))
        {
            let queue = self.queue_of(round);
            let younger = rank.max(queue.rank + 1);
            (rank, queue.may_have_claim) = (std::mem::replace(&mut queue.rank, younger), false);
            self.claims
                .push((own.clone(), Operation::Claim { rank, duration: pause(refusal) + GRACE }));
            self.queues.entry(target.id).and_modify(|queue| queue.rank = queue.rank.min(rank));
        }
        self.change_line(line_of(&call.parts), now, |line| {
            (line.blocker, line.rank, line.due) = (target.clone(), rank, now);
        });
    }

    /// Gives the turn of a waiter that left while it was being paid for to the next in its line. Under
    /// overload that is the usual case, since the first in line is also the first to time out.
    fn hand_on(&mut self, parts: &[Part], paid: Result<Outcomes>, now: Micros) {
        let is_alike =
            |(a, b): (&Part, &Part)| a.id == b.id && a.cost == b.cost && a.policy.is(&b.policy);
        let next = self.lines.get(&line_of(parts)).and_then(|line| line.awaited.first());
        // One that another bucket's round is paying for gets its answer from there.
        let takes_it = |next: &Waiter| {
            !matches!(next.stage, Stage::Asking) && next.parts.iter().zip(parts).all(is_alike)
        };
        match next.filter(|next| takes_it(&self.waiters[next])) {
            Some(&next) => self.finish(next, paid, now),
            None => self.give_back(parts, &paid),
        }
    }

    /// Cancels the charges of a call, if it has passed.
    pub(super) fn give_back(&mut self, parts: &[Part], result: &Result<Outcomes>) {
        let Ok(outcomes) = result else { return };
        if all_pass(outcomes) {
            self.refunds.extend(parts.iter().cloned().zip(outcomes.iter().copied()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Key, Policy};

    #[test]
    fn a_turn_is_not_handed_to_a_waiter_that_another_round_is_paying_for() {
        let policy = Policy::new("api", ["1/s".parse().unwrap()]).unwrap();
        let part = |id| Part { id, policy: policy.clone(), key: Key::from("alice"), cost: 1 };
        let (parts, clock) = (Arc::<[Part]>::from([part(1), part(2)]), Clock::Monotonic);
        let (mut queues, now) = (Queues::default(), clock.now());
        let ask = |queues: &mut Queues, counted_on| {
            let (parts, woken) = (parts.clone(), Arc::default());
            let (patience, stage) = (Patience::Never, Stage::Admitted);
            let waiter = Waiter { parts, counted_on, arrived: now, patience, woken, stage };
            let number = queues.admit(waiter, 0, now);
            queues.begin_waiting(number, Patience::Never, now);
            let Next::Ask(round) = queues.next(number, &clock) else { panic!("it is first") };
            (number, round)
        };
        let (leaver, first_round) = ask(&mut queues, 0);
        queues.finish(leaver, Ok(Outcomes::new()), now);
        queues.waiters.remove(&leaver);
        let (stayer, second_round) = ask(&mut queues, 1);

        let pass = Outcome::blank(now);
        let refusal =
            Outcome { refusal: Some(Refusal::Exhausted), ready_at: now + 60_000_000, ..pass };
        for (round, outcomes) in [(first_round, [pass, pass]), (second_round, [pass, refusal])] {
            let trip = RoundTrip::since(now, &clock);
            queues.end_round(&round, vec![Ok(outcomes.into_iter().collect())], trip);
        }
        assert_eq!(queues.refunds.len(), 2);
        assert!(matches!(queues.next(stayer, &clock), Next::Sleep(_) | Next::Ask(_)));
    }
}
