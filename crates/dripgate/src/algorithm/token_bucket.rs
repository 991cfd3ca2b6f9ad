//! Tokens arrive at a rate, up to a capacity.
//!
//! `extra` is the progress toward the next arrival, and is less than the period. Under a greedy
//! refill it is a fraction of one token, in units of 1/period. Under an interval refill it is the
//! time since the last arrival.

use super::{Kind, Spec, Usage, mul_div};
use crate::time::Micros;

/// How many tokens arrive in `elapsed`, and the progress left over.
#[inline(always)]
fn arrivals(spec: &Spec, progress: u64, elapsed: Micros) -> (u64, u64) {
    if spec.shape.kind == Kind::Interval {
        let (periods, progress) = mul_div(elapsed, 1, progress, spec.shape.period);
        (periods.saturating_mul(spec.shape.tokens), progress)
    } else {
        mul_div(elapsed, spec.shape.tokens, progress, spec.shape.period)
    }
}

#[inline(always)]
pub(super) fn advance(spec: &Spec, usage: Usage, now: Micros) -> Usage {
    let (arrived, progress) = arrivals(spec, usage.extra, now - usage.at);
    let mut usage = Usage { at: now, used: usage.used, extra: progress };
    give_back(spec, &mut usage, arrived);
    usage
}

#[inline(always)]
pub(super) fn give_back(spec: &Spec, usage: &mut Usage, amount: u64) {
    usage.used = usage.used.saturating_sub(amount);
    // A full bucket holds no fraction, but an interval keeps its phase.
    if usage.used == 0 && spec.shape.kind != Kind::Interval {
        usage.extra = 0;
    }
}

/// The first instant at which at most `most_used` tokens are in use. More are in use now.
#[inline(always)]
pub(super) fn drained_at(spec: &Spec, usage: Usage, most_used: u64) -> Micros {
    let (missing, period) = (usage.used - most_used, spec.shape.period);
    let until_next = period - usage.extra;
    let (wait, _) = if spec.shape.kind == Kind::Interval {
        mul_div((missing - 1) / spec.shape.tokens, period, until_next, 1)
    } else {
        mul_div(missing - 1, period, until_next + spec.shape.tokens - 1, spec.shape.tokens)
    };
    usage.at.saturating_add(wait)
}
