//! Who waits for what in this process. Nothing here calls the store.
//!
//! Waiters for the same buckets form a line. Each line stands in the queue of the one bucket that
//! held it up last, and only the front of a queue asks the store. So a thousand callers behind one
//! shared limit make one call for each turn, and a caller that its own limit holds up is in nobody's
//! way.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::Notify;

use crate::algorithm::Spec;
use crate::engine::claim::Rank;
use crate::engine::{Demand, Operation, Outcome, Outcomes, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;
use crate::time::Micros;

/// A keyed digest of a bucket's name. A line's is the sum of its buckets'.
pub(super) type Id = u128;
/// Waiters are numbered as they arrive.
pub(super) type Number = u64;

/// One bucket's part in a waiting call.
#[derive(Clone)]
pub(super) struct Part {
    pub(super) id: Id,
    pub(super) policy: Policy,
    pub(super) key: Key,
    pub(super) cost: u64,
}

impl Part {
    pub(super) fn step(&self, operation: Operation) -> Step<'_> {
        Step { policy: &self.policy, key: &self.key, operation }
    }

    fn demand(&self) -> Demand {
        Demand { calls: 1, cost: self.cost.into() }
    }

    /// Whether a refusal is for want of a slot.
    pub(super) fn lacks_slot(&self, refusal: &Outcome) -> bool {
        self.policy.split().zip(refusal.tightest).is_some_and(|(it, by)| it.position == by.index)
    }

    /// How far apart such calls go, under the slowest of the bucket's limits.
    pub(super) fn spacing(&self) -> Micros {
        let spacing = |spec: &Spec| {
            spec.shape
                .fill_time()
                .div_ceil(spec.shape.capacity)
                .saturating_mul(spec.amount(self.cost))
        };
        let rates = self.policy.rates().map_or(&[][..], Policy::specs);
        rates.iter().map(spacing).max().unwrap_or(0)
    }
}

/// When a waiter gives up.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// At this instant, or if the store fails.
    Until(Micros),
    /// If at its turn a limit asks for a longer pause than this, or the store fails.
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    Pause(Micros),
    Never,
}

pub(super) struct Waiter {
    pub(super) parts: Arc<[Part]>,
    /// The part that was slowest on its arrival. Other lines see it in that queue while its line
    /// stands there.
    pub(super) counted_on: usize,
    pub(super) arrived: Micros,
    pub(super) patience: Patience,
    pub(super) woken: Arc<Notify>,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    /// It has a place, but nobody awaits it yet.
    Admitted,
    Waiting,
    /// Its call is on its way to the store.
    Asking,
    /// It was still waiting after its deadline, and its turn had not come.
    Overdue,
    /// It has left its line.
    Done(Result<Outcomes>),
}

pub(super) struct Line {
    /// The bucket whose queue it stands in.
    pub(super) blocker: Part,
    /// The rank of that queue and when it is due, if the line has to start it.
    pub(super) rank: Rank,
    pub(super) due: Micros,
    members: usize,
    /// What other lines see of it, and at which bucket.
    shown: (Id, Demand),
    pub(super) awaited: BTreeSet<Number>,
}

/// The lines that one bucket holds up. Its instants are on this process's clock.
pub(super) struct Queue {
    pub(super) bucket: Part,
    /// The first waiter of each line.
    pub(super) heads: BTreeSet<(Number, Id)>,
    pub(super) rank: Rank,
    /// When the bucket has room for the first waiter, as far as is known.
    pub(super) due: Micros,
    /// When to ask the store next.
    pub(super) asks_at: Micros,
    /// How many waiters to ask for at once.
    pub(super) batch: usize,
    /// The longest that the store has taken lately.
    pub(super) latency: Micros,
    pub(super) is_asking: bool,
    /// Something has changed that the last answer did not know of.
    pub(super) is_stale: bool,
    pub(super) may_have_claim: bool,
    /// Waiters whose deadline passed while the store was being asked.
    pub(super) overdue: Vec<Number>,
}

#[derive(Default)]
pub(super) struct Queues {
    arrivals: Number,
    pub(super) waiters: HashMap<Number, Waiter>,
    pub(super) lines: HashMap<Id, Line>,
    pub(super) queues: HashMap<Id, Queue>,
    demands: Demands,
    /// Claims to make or withdraw, and charges to cancel, once the lock is let go.
    pub(super) claims: Vec<(Part, Operation)>,
    pub(super) refunds: Vec<(Part, Outcome)>,
}

/// Whose demand on a bucket is meant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Whose {
    /// All the waiters of a line.
    Line(Id),
    /// Those of them that are counted on the bucket.
    Counted(Id),
    /// What the lines in its queue show.
    Queue,
}

#[derive(Default)]
struct Demands(HashMap<(Id, Whose), Demand>);

impl Demands {
    fn get(&self, place: (Id, Whose)) -> Option<Demand> {
        self.0.get(&place).copied()
    }

    fn replace(&mut self, place: (Id, Whose), old: Demand, new: Demand) {
        let Demand { calls, cost } = self.get(place).unwrap_or_default();
        match calls + new.calls - old.calls {
            0 => self.0.remove(&place),
            calls => self.0.insert(place, Demand { calls, cost: cost + new.cost - old.cost }),
        };
    }

    /// Shows a line only in the queue where it stands, as its first waiter at least.
    fn show(&mut self, id: Id, line: &mut Line) {
        let (bucket, none) = (line.blocker.id, Demand::default());
        let first = if line.members > 0 { line.blocker.demand() } else { none };
        let new = self.get((bucket, Whose::Counted(id))).unwrap_or(first);
        let (before, old) = std::mem::replace(&mut line.shown, (bucket, new));
        self.replace((before, Whose::Queue), old, none);
        self.replace((bucket, Whose::Queue), none, new);
    }
}

pub(super) fn line_of(parts: &[Part]) -> Id {
    parts.iter().fold(0, |line, part| part.id.wrapping_add(line))
}

impl Waiter {
    fn demands(&self) -> impl Iterator<Item = ((Id, Whose), Demand)> {
        let (line, counted_on) = (line_of(&self.parts), &self.parts[self.counted_on]);
        let own = self.parts.iter().map(move |part| ((part.id, Whose::Line(line)), part.demand()));
        own.chain([((counted_on.id, Whose::Counted(line)), counted_on.demand())])
    }
}

impl Queues {
    /// The waiters that a new call of this line has before it, at one of its buckets.
    pub(super) fn ahead(&self, bucket: Id, line: Id) -> Demand {
        let of = |whose| self.demands.get((bucket, whose)).unwrap_or_default();
        std::cmp::max_by_key(of(Whose::Queue), of(Whose::Line(line)), |it| (it.cost, it.calls))
    }

    pub(super) fn admit(&mut self, waiter: Waiter, rank: Rank, due: Micros) -> Number {
        for (place, demand) in waiter.demands() {
            self.demands.replace(place, Demand::default(), demand);
        }
        let id = line_of(&waiter.parts);
        self.lines.entry(id).or_insert_with(|| {
            let blocker = waiter.parts[waiter.counted_on].clone();
            let (shown, awaited) = Default::default();
            Line { blocker, rank, due, members: 0, shown, awaited }
        });
        self.change_line(id, waiter.arrived, |line| line.members += 1);
        self.arrivals += 1;
        self.waiters.insert(self.arrivals, waiter);
        self.arrivals
    }

    pub(super) fn begin_waiting(&mut self, number: Number, patience: Patience, now: Micros) {
        let Some(waiter) = self.waiters.get_mut(&number) else { return };
        waiter.patience = patience;
        if matches!(waiter.stage, Stage::Admitted) {
            waiter.stage = Stage::Waiting;
            let line = line_of(&waiter.parts);
            self.change_line(line, now, |line| _ = line.awaited.insert(number));
        }
    }

    /// Takes a waiter out of its line, and keeps the result for it.
    pub(super) fn finish(&mut self, number: Number, result: Result<Outcomes>, now: Micros) {
        let Some(waiter) = self.waiters.get_mut(&number) else { return };
        if matches!(std::mem::replace(&mut waiter.stage, Stage::Done(result)), Stage::Done(_)) {
            return;
        }
        waiter.woken.notify_one();
        for (place, demand) in waiter.demands() {
            self.demands.replace(place, demand, Demand::default());
        }
        let line = line_of(&waiter.parts);
        self.change_line(line, now, |line| {
            line.members -= 1;
            line.awaited.remove(&number);
        });
    }

    /// Changes a line, and keeps the queues in step with it.
    pub(super) fn change_line(&mut self, id: Id, now: Micros, change: impl FnOnce(&mut Line)) {
        let Some(line) = self.lines.get_mut(&id) else { return };
        let head = |line: &Line| line.awaited.first().map(|&first| (line.blocker.id, first));
        let before = head(line);
        change(line);
        self.demands.show(id, line);
        let after = head(line);
        if let Some((bucket, first)) = after.filter(|_| after != before) {
            let queue = self.queues.entry(bucket).or_insert_with(|| Queue::new(line, now));
            queue.heads.insert((first, id));
        }
        if line.members == 0 {
            self.lines.remove(&id);
        }
        if after == before {
            return;
        }
        if let Some((bucket, first)) = before
            && let Some(queue) = self.queues.get_mut(&bucket)
        {
            queue.is_stale |= queue.heads.first() == Some(&(first, id));
            queue.heads.remove(&(first, id));
        }
        for (bucket, first) in [before, after].into_iter().flatten() {
            if let Some(queue) = self.queues.get_mut(&bucket) {
                queue.is_stale |= queue.heads.first() == Some(&(first, id));
            }
            self.tend(bucket);
        }
    }

    /// Has a bucket's queue ask the store again.
    pub(super) fn refresh(&mut self, bucket: Id) {
        if let Some(queue) = self.queues.get_mut(&bucket) {
            queue.is_stale = true;
            self.tend(bucket);
        }
    }

    /// Wakes the first of a queue, or closes a queue that is empty.
    pub(super) fn tend(&mut self, bucket: Id) {
        let Some(queue) = self.queues.get(&bucket).filter(|queue| !queue.is_asking) else { return };
        if let Some((first, _)) = queue.heads.first() {
            self.waiters[first].woken.notify_one();
        } else if let Some(queue) = self.queues.remove(&bucket).filter(|it| it.may_have_claim) {
            self.claims.push((queue.bucket, Operation::Claim { rank: queue.rank, duration: 0 }));
        }
    }
}

impl Queue {
    fn new(line: &Line, now: Micros) -> Self {
        Self {
            bucket: line.blocker.clone(),
            heads: BTreeSet::new(),
            rank: line.rank,
            due: line.due.min(now),
            asks_at: now,
            batch: 2,
            latency: 0,
            is_asking: false,
            is_stale: false,
            may_have_claim: false,
            overdue: Vec::new(),
        }
    }
}
