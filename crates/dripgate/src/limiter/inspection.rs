//! A bucket at one instant, to be read under any policy.

use super::RateLimiter;
use crate::decision::{Decision, LimitStatus};
use crate::engine::{self, BucketState, Operation, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;
use crate::time::Micros;

/// All that the store held for one bucket at one instant.
#[derive(Clone, Debug)]
pub struct Inspection<'a> {
    limiter: &'a RateLimiter,
    policy: &'a Policy,
    key: &'a Key,
    state: BucketState,
    now: Micros,
}

impl<'a> Inspection<'a> {
    /// Reads the bucket in one call, for which no fallback answers.
    pub async fn of(limiter: &'a RateLimiter, policy: &'a Policy, key: &'a Key) -> Result<Self> {
        let (state, now) = limiter.read(policy, key).await?;
        Ok(Self { limiter, policy, key, state, now })
    }

    /// Whether it has usage or a ban, under whichever policy of its name.
    pub fn exists(&self) -> bool {
        self.state.expires() > self.now
    }

    /// What a call of this cost would be told.
    pub fn estimate(&self, cost: u64) -> Decision {
        let Self { policy, key, .. } = *self;
        let step = Step { policy, key, operation: Operation::Estimate { cost } };
        let mut outcome = engine::estimate(&self.state, policy, step.operation, self.now);
        if outcome.claimed_until > 0 {
            self.limiter.count_waiters(&step, &mut outcome);
        }
        Decision::new(policy, &outcome)
    }

    /// How each limit stands.
    pub fn limits(&self) -> Result<Vec<LimitStatus>> {
        let (mut statuses, operation) = (Vec::new(), Operation::Estimate { cost: 1 });
        for limit in self.policy.limits() {
            let alone = Policy::new(self.policy.name(), [limit.clone()])?;
            let outcome = engine::estimate(&self.state, &alone, operation, self.now);
            statuses.extend(Decision::new(&alone, &outcome).tightest().cloned());
        }
        Ok(statuses)
    }
}
