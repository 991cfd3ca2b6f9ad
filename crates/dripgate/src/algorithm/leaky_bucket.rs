//! Calls leave evenly. The bucket drains as a greedy token bucket refills, and a call's turn comes
//! when everything before it has drained.

use super::{Spec, Usage, token_bucket};
use crate::time::Micros;

#[inline]
pub(super) fn room(spec: &Spec, usage: Usage) -> i64 {
    if usage.used == 0 { spec.shape.capacity as i64 } else { -1 }
}

#[inline(always)]
pub(super) fn ready_at(spec: &Spec, usage: Usage) -> Micros {
    token_bucket::drained_at(spec, usage, 0)
}
