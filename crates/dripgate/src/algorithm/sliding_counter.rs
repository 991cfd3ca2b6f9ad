//! This window's use, plus the last window's times the share of it that is still within a period.
//!
//! `used` is this window's count and `extra` the last one's.

use super::{Spec, Usage, mul_div};
use crate::time::Micros;

#[inline(always)]
pub(super) fn advance(spec: &Spec, usage: Usage, now: Micros) -> Usage {
    match now / spec.shape.period - usage.at / spec.shape.period {
        0 => Usage { at: now, ..usage },
        1 => Usage { at: now, used: 0, extra: usage.used },
        _ => Usage { at: now, used: 0, extra: 0 },
    }
}

#[inline(always)]
pub(super) fn room(spec: &Spec, usage: Usage) -> i64 {
    let period = spec.shape.period;
    let (carried, _) = mul_div(usage.extra, period - usage.at % period, period - 1, period);
    spec.shape.capacity as i64 - usage.used as i64 - carried as i64
}

/// The first instant at which the weighted use is at most `most_used`. It is more now.
#[inline(always)]
pub(super) fn ready_at(spec: &Spec, usage: Usage, most_used: u64) -> Micros {
    let period = spec.shape.period;
    let window_end = usage.at - usage.at % period + period;
    let (fading, slack, faded_at) = match most_used.checked_sub(usage.used) {
        Some(slack) => (usage.extra, slack, window_end),
        None => (usage.used, most_used, window_end + period),
    };
    faded_at - mul_div(slack, period, 0, fading).0
}

pub(super) fn give_back(usage: &mut Usage, amount: u64) {
    usage.extra = usage.extra.saturating_sub(amount.saturating_sub(usage.used));
    usage.used = usage.used.saturating_sub(amount);
}

pub(super) fn refund(spec: &Spec, usage: &mut Usage, amount: u64, paid_at: Micros) {
    match (usage.at / spec.shape.period).checked_sub(paid_at / spec.shape.period) {
        Some(0) => usage.used = usage.used.saturating_sub(amount),
        Some(1) => usage.extra = usage.extra.saturating_sub(amount),
        _ => {}
    }
}
