//! Sends the verbs' steps to the store, in memory or remote.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use smallvec::SmallVec;

use super::{Backend, RateLimiter, in_flight};
use crate::decision::Decision;
use crate::engine::{self, BucketState, Demand, Operation, Outcome, Outcomes, Source, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;
use crate::time::Micros;

impl RateLimiter {
    /// Whether a call that does not wait for a turn is over by the end of its first poll.
    pub(crate) fn answers_at_once(&self) -> bool {
        matches!(self.0.backend, Backend::Memory(_))
    }

    /// How long a call may take before the store counts as unavailable.
    pub(super) fn deadline(&self) -> Duration {
        match &self.0.backend {
            Backend::Memory(_) => Duration::ZERO,
            Backend::Remote(remote) => remote.timeout,
        }
    }

    /// Applies the steps, all or nothing, and gives one outcome for each.
    pub(crate) async fn run(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        if steps.iter().any(|step| step.policy.split().is_some()) {
            return Box::pin(self.run_with_slots(steps)).await;
        }
        self.run_whole(steps).await
    }

    /// The same, for steps that each have one bucket.
    pub(super) async fn run_whole(&self, steps: &[Step<'_>]) -> Result<Outcomes> {
        let mut outcomes = match &self.0.backend {
            _ if steps.is_empty() => Outcomes::new(),
            Backend::Memory(memory) => memory.apply_all(steps, &self.0.clock),
            Backend::Remote(remote) => match remote.known.refuse(steps, self.0.clock.now()) {
                Some(refusal) => {
                    // A retry loop must leave its runtime's other tasks a turn.
                    tokio::task::coop::consume_budget().await;
                    refusal
                }
                // Boxed, so that calls in memory do not carry so large a future.
                None => runtime::boxed(|| remote.run(steps)).await?,
            },
        };
        for (step, outcome) in steps.iter().zip(&mut outcomes) {
            if outcome.claimed_until > 0 {
                self.count_waiters(step, outcome);
            } else if step.operation.frees() {
                self.wake_waiters(step);
            }
        }
        Ok(outcomes)
    }

    pub(crate) async fn run_one(&self, step: Step<'_>) -> Result<Outcome> {
        Ok(self.run(&[step]).await?[0])
    }

    /// For a call that is over once it has its answer.
    pub(crate) async fn run_final(&self, step: Step<'_>) -> Result<Outcome> {
        if step.operation.charges() {
            in_flight::refuse_slots(step.policy)?;
        }
        self.run_one(step).await
    }

    /// The outcome, if it takes just one bucket in memory.
    #[inline(always)]
    pub(crate) fn run_at_once(&self, Step { policy, key, operation }: Step<'_>) -> Option<Outcome> {
        let Backend::Memory(memory) = &self.0.backend else { return None };
        if let Operation::Take { cost } = operation
            && let Some(outcome) = memory.take_lone(policy, key, cost, &self.0.clock)
        {
            return Some(outcome);
        }
        if policy.split().is_some() {
            return None;
        }
        let step = Step { policy, key, operation };
        let mut outcome = memory.apply_one(&step, &self.0.clock);
        if outcome.claimed_until > 0 {
            self.count_waiters(&step, &mut outcome);
        }
        // Copied by fields, or the outcome above would have to go through memory as well.
        Some(Outcome { now: outcome.now, ..outcome })
    }

    #[inline(always)]
    pub(super) async fn decide(&self, step: Step<'_>) -> Result<Decision> {
        match self.run_at_once(step) {
            Some(outcome) => Ok(Decision::new(step.policy, &outcome)),
            None => Ok(Decision::new(step.policy, &self.run_final(step).await?)),
        }
    }

    /// The decision, if a take is made on one usage in memory. Otherwise nothing has changed.
    #[cfg(feature = "tower")]
    #[inline(always)]
    pub(crate) fn take_at_once(&self, policy: &Policy, key: &Key, cost: u64) -> Option<Decision> {
        let Backend::Memory(memory) = &self.0.backend else { return None };
        Some(Decision::new(policy, &memory.take_lone(policy, key, cost, &self.0.clock)?))
    }

    /// Applies a step in this process's memory, as during an outage.
    pub(crate) fn run_locally(&self, step: Step<'_>) -> Outcome {
        match &self.0.backend {
            Backend::Memory(memory) => memory.apply_all(&[step], &self.0.clock)[0],
            Backend::Remote(remote) => remote.run_locally(&[step], false)[0],
        }
    }

    /// A bucket's whole state at one instant, and that instant.
    pub(crate) async fn read(&self, policy: &Policy, key: &Key) -> Result<(BucketState, Micros)> {
        match &self.0.backend {
            Backend::Memory(memory) => {
                let step = Step { policy, key, operation: Operation::Inspect };
                Ok((memory.read(&step, BucketState::clone), self.0.clock.now()))
            }
            Backend::Remote(remote) => remote.read(policy, key).await,
        }
    }

    /// Corrects earlier charges, each where it was made.
    pub(crate) async fn correct(
        &self,
        corrections: impl IntoIterator<Item = (Step<'_>, Source)>,
    ) -> Result<()> {
        let mut steps = SmallVec::<[_; 2]>::new();
        for (step, source) in corrections {
            let Some(policy) = step.policy.rates() else { continue };
            let step = Step { policy, ..step };
            match source {
                Source::Store => steps.push(step),
                // The store has been charged for the call, or its charge no longer counts.
                Source::Local if !self.has_fallback(&step) => steps.push(step),
                Source::Local => {
                    self.run_locally(step);
                    self.wake_waiters(&step);
                }
                Source::Blanket => {}
            }
        }
        self.run(&steps).await.map(drop)
    }

    fn has_fallback(&self, step: &Step<'_>) -> bool {
        matches!(&self.0.backend, Backend::Remote(it) if it.known.has_fallback(step, self.0.clock.now()))
    }

    /// What would become of a call that goes after the waiters `ahead`, by what this process knows.
    pub(super) fn forecast(&self, step: &Step<'_>, ahead: Demand) -> Outcome {
        let now = self.0.clock.now();
        match &self.0.backend {
            _ if step.policy.split().is_some() => self.forecast_with_slots(*step, ahead),
            Backend::Memory(memory) => memory.read(step, |state| {
                engine::forecast(state, step.policy, step.operation, ahead, now)
            }),
            Backend::Remote(remote) => remote.known.forecast(step, ahead, now),
        }
    }

    /// Makes calls that go on whatever becomes of the caller and of its runtime.
    pub(crate) fn detach(&self, calls: impl Future<Output = ()> + Send + 'static) {
        if self.answers_at_once() {
            self.block_on(calls);
        } else {
            let held = (self.clock().hold(self.deadline()), self.0.detached.subscribe());
            drop(runtime::background().spawn(async move {
                calls.await;
                drop(held);
            }));
        }
    }

    /// A limiter in memory must not start the library's thread for a call that cannot wait.
    #[inline(always)]
    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = std::pin::pin!(future);
        if self.answers_at_once()
            && let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
        runtime::block_on(future)
    }
}

/// Waits for the corrections that go on in the background, for a process that is about to end.
#[cfg(feature = "http")]
pub async fn finish_detached_calls(limiter: &RateLimiter) {
    limiter.0.detached.closed().await;
}
