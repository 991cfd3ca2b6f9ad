//! A count that starts again with each window.
//!
//! `extra` is the end of the window that `used` counts, or 0 if it is yet to be looked up.

use std::ops::Range;

use super::{Spec, Usage};
use crate::time::Micros;

pub(super) fn window(spec: &Spec, instant: Micros) -> Range<Micros> {
    #[cfg(feature = "calendar")]
    if let Some(calendar) = &spec.calendar {
        return calendar.around(instant);
    }
    let start = instant - instant % spec.shape.period;
    start..start + spec.shape.period
}

#[inline(always)]
pub(super) fn advance(spec: &Spec, usage: Usage, now: Micros) -> Usage {
    if now < usage.extra {
        return Usage { at: now, ..usage };
    }
    let window = window(spec, now);
    let used = if usage.at >= window.start { usage.used } else { 0 };
    Usage { at: now, used, extra: window.end }
}

pub(super) fn ready_at(usage: Usage) -> Micros {
    usage.extra
}
