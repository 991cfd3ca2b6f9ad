//! A bucket's decision, as a descriptor's status.

use std::time::{Duration, SystemTime};

use dripgate::{Algorithm, Decision, Policy};

use super::messages::{self, OK, RateLimit, Status};
use crate::envoy_config::Unit;

/// For a descriptor that has no limit, or whose bucket was not read.
pub(super) fn unknown(code: i32) -> Status {
    Status { code, ..Status::default() }
}

pub(super) fn unlimited() -> Status {
    Status { limit_remaining: u32::MAX, ..unknown(OK) }
}

/// Rounded up: a client that waits exactly this long must get through.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
}

/// How a bucket stands, in Envoy's terms.
#[derive(Clone, Copy)]
pub(super) struct Figures {
    capacity: u32,
    unit: i32,
    remaining: u32,
    reset_seconds: u64,
}

impl Figures {
    /// `None` if the decision says nothing of the bucket. `is_closed` is for a limit of 0.
    pub(super) fn of(policy: &Policy, decision: &Decision, is_closed: bool) -> Option<Self> {
        let tightest = decision.tightest()?;
        let limit = policy.limits().iter().find(|it| it.name() == tightest.name())?.settings()?;
        let period = limit.rate.period;
        // During an outage the decision has this instance's share.
        let capacity = if decision.degraded() { limit.capacity } else { tightest.capacity() };
        // Envoy can state only a count in one unit. With no unit, it leaves the window out of its header.
        let unit = Unit::lasting(period).filter(|_| capacity == limit.rate.count);

        let wait = decision.retry_after().filter(|_| !decision.allowed());
        let mut reset = wait.unwrap_or(tightest.full_after());
        if reset.is_zero() && limit.algorithm == Algorithm::FixedWindow && limit.calendar.is_none()
        {
            let now =
                decision.decided_at().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            reset = period - Duration::from_micros((now.as_micros() % period.as_micros()) as u64);
        }

        let figure = |count| if is_closed { 0 } else { u32::try_from(count).unwrap_or(u32::MAX) };
        Some(Self {
            capacity: figure(capacity),
            unit: unit.map_or(0, |unit| unit.number),
            // Envoy's headers show the status with the least left, which must be one that refuses.
            remaining: if decision.allowed() { figure(tightest.remaining()) } else { 0 },
            reset_seconds: whole_seconds(reset),
        })
    }

    pub(super) fn status(self, code: i32, name: &str) -> Status {
        let Self { capacity: requests_per_unit, unit, remaining, reset_seconds: seconds } = self;
        Status {
            code,
            current_limit: Some(RateLimit { requests_per_unit, unit, name: name.to_owned() }),
            limit_remaining: remaining,
            duration_until_reset: Some(messages::Duration { seconds }),
        }
    }
}
