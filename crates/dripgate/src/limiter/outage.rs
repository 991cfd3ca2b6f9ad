//! Decides calls while the store cannot, and keeps the record of outages.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::clock::Clock;
use crate::engine::{Operation, Outcome, Outcomes, Refusal, Source, Step};
use crate::error::Error;
use crate::policy::OnOutage;
use crate::store::MemoryStore;
use crate::time::{SECOND, micros};

/// An outage is over once calls succeed and none has failed for this long. A flapping store, or one
/// sick shard among healthy ones, is then one outage rather than thousands.
const QUIET: Duration = SECOND;

/// How a limiter's store has fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Whether an outage is going on. It ends with a success, a second after the last failure.
    pub degraded: bool,
    /// How many outages have begun.
    pub outages: u64,
    /// How many calls the store has failed to answer.
    pub failed_calls: u64,
    /// How many unexpired buckets were dropped from this process's memory to stay under its cap.
    pub evictions: u64,
}

#[derive(Default)]
pub(super) struct Outage {
    /// Whether `current` is set, for calls to read without the lock.
    ongoing: AtomicBool,
    current: Mutex<Option<Span>>,
    outages: AtomicU64,
    failed_calls: AtomicU64,
    /// Outlives each outage, so that a flapping store hands out no fresh allowances.
    local: OnceLock<MemoryStore>,
}

struct Span {
    began: Instant,
    last_failure: Instant,
}

impl Outage {
    pub(super) fn health(&self) -> Health {
        Health {
            degraded: self.ongoing.load(Relaxed),
            outages: self.outages.load(Relaxed),
            failed_calls: self.failed_calls.load(Relaxed),
            evictions: self.local.get().map_or(0, MemoryStore::evictions),
        }
    }

    pub(super) fn note_failure(&self, error: &Error) {
        self.failed_calls.fetch_add(1, Relaxed);
        let now = Instant::now();
        let mut current = self.current.lock();
        let span = current.get_or_insert_with(|| {
            self.ongoing.store(true, Relaxed);
            self.outages.fetch_add(1, Relaxed);
            tracing::warn!(%error, "the rate limit store is unavailable; outage policies apply");
            Span { began: now, last_failure: now }
        });
        span.last_failure = now;
    }

    pub(super) fn note_success(&self) {
        if !self.ongoing.load(Relaxed) {
            return;
        }
        let mut current = self.current.lock();
        if let Some(span) = current.take_if(|span| span.last_failure.elapsed() >= QUIET) {
            self.ongoing.store(false, Relaxed);
            let lasted = span.last_failure.saturating_duration_since(span.began);
            let lasted = format_args!("{lasted:.1?}");
            tracing::info!(%lasted, "the rate limit store is available again");
        }
    }

    /// Repeats an operator's change on the local buckets, so that it holds during outages too.
    pub(super) fn mirror(&self, steps: &[Step<'_>], clock: &Clock) {
        let [step] = steps else { return };
        let is_needed = match step.operation {
            Operation::Reset | Operation::Add { .. } => self.local.get().is_some(),
            Operation::HoldOff { .. } => true,
            _ => false,
        };
        if is_needed && is_local(step) {
            self.run_locally(steps, clock);
        }
    }

    /// Applies the steps to this process's own buckets.
    pub(super) fn run_locally(&self, steps: &[Step<'_>], clock: &Clock) -> Outcomes {
        let local = self.local.get_or_init(MemoryStore::new);
        local.follow(clock);
        let shares: SmallVec<[_; 4]> =
            steps.iter().map(|step| Step { policy: step.policy.local_share(), ..*step }).collect();
        let mut outcomes = local.apply_all(&shares, clock);
        for (step, outcome) in steps.iter().zip(&mut outcomes) {
            outcome.source = Source::Local;
            // A cost that is too much only for this instance's share can pass after the outage.
            let fits_whole =
                step.operation.least_cost() <= Some(step.policy.prepared().largest_cost);
            if outcome.refusal == Some(Refusal::TooCostly) && fits_whole {
                *outcome = blanket(Some(Refusal::StoreUnavailable), outcome.now);
            }
        }
        outcomes
    }

    /// The fallback's answer, or `None` if the caller is to get the error.
    pub(super) fn decide(&self, steps: &[Step<'_>], clock: &Clock) -> Option<Outcomes> {
        let blanket_for = |step: &Step<'_>| {
            let cost = step.operation.least_cost()?;
            let refusal = match step.policy.on_outage() {
                OnOutage::Error => return None,
                _ if cost > step.policy.prepared().largest_cost => Some(Refusal::TooCostly),
                OnOutage::Deny => Some(Refusal::StoreUnavailable),
                OnOutage::Allow | OnOutage::Local { .. } => None,
            };
            Some(blanket(refusal, clock.now()))
        };
        let mut outcomes: Outcomes = steps.iter().map(blanket_for).collect::<Option<_>>()?;
        if outcomes.iter().all(|outcome| outcome.refusal.is_none()) {
            let local: SmallVec<[_; 4]> = steps.iter().copied().filter(is_local).collect();
            let places = steps.iter().zip(&mut outcomes).filter(|(step, _)| is_local(step));
            if !local.is_empty() {
                places
                    .zip(self.run_locally(&local, clock))
                    .for_each(|((_, place), new)| *place = new);
            }
        }
        if outcomes.iter().all(|outcome| outcome.refusal.is_none()) {
            let let_through = steps.iter().zip(&mut outcomes).filter(|(step, _)| !is_local(step));
            let_through.for_each(|(step, outcome)| outcome.taken = cost_let_through(step));
        }
        Some(outcomes)
    }
}

fn is_local(step: &Step<'_>) -> bool {
    matches!(step.policy.on_outage(), OnOutage::Local { .. })
}

fn blanket(refusal: Option<Refusal>, now: u64) -> Outcome {
    let ready_at = match refusal {
        None => now,
        Some(Refusal::TooCostly) => u64::MAX,
        Some(_) => now + micros(SECOND),
    };
    Outcome { refusal, source: Source::Blanket, ready_at, ..Outcome::blank(now) }
}

fn cost_let_through(step: &Step<'_>) -> u64 {
    match step.operation {
        operation if !operation.charges() => 0,
        Operation::TakeUpTo { most } => most.min(step.policy.prepared().largest_cost),
        operation => operation.least_cost().unwrap_or(0),
    }
}
