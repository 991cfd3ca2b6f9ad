//! Policies and operations as the script reads them.

use std::borrow::Cow;

use super::job::Task;
use crate::algorithm::{Kind, MAX_USED};
use crate::engine::Operation;
use crate::engine::codec::{put, put_header, put_shape};
use crate::policy::Policy;
use crate::time::Micros;

/// The task's cost, if it is a take that the script's plain path can apply.
pub(super) fn plain_cost(task: &Task) -> Option<u64> {
    let Operation::Take { cost } = task.operation else { return None };
    let is_plain = task.policy.specs().iter().all(|spec| {
        spec.shape.kind == Kind::Greedy
            && !spec.remembers()
            && !spec.counts_calls
            && (1..=spec.shape.capacity).contains(&cost)
    });
    is_plain.then_some(cost)
}

pub(super) fn put_operation(out: &mut Vec<u8>, operation: Operation) {
    let (verb, cost, times) = match operation {
        Operation::Estimate { cost } | Operation::Wait { cost, .. } => (1, cost, [0; 3]),
        Operation::Take { cost } => (2, cost, [0; 3]),
        Operation::TakeUpTo { most } => (3, most, [0; 3]),
        Operation::Turn { cost, turn } => (4, cost, [turn.late, turn.rank, turn.claims.into()]),
        Operation::Queue { cost } => (5, cost, [0; 3]),
        Operation::Forgo { cost, queues } => (6 + u8::from(queues), cost, [0; 3]),
        Operation::Add { tokens } => (8, tokens, [0; 3]),
        Operation::Surcharge { cost } => (9, cost, [0; 3]),
        Operation::Refund { cost, at } => (10, cost, [at, 0, 0]),
        Operation::Cancel { cost, at } => (11, cost, [at, 0, 0]),
        Operation::HoldOff { duration } => (12, 0, [duration, 0, 0]),
        Operation::Reset => (13, 0, [0; 3]),
        Operation::Repay { limit, amount } => (14, amount, [u64::from(limit) + 1, 0, 0]),
        Operation::Inspect => (16, 0, [0; 3]),
        Operation::Withdraw { rank } => (15, 0, [0, rank, 0]),
    };
    out.push(verb);
    put(out, cost.min(MAX_USED), 7);
    times.into_iter().for_each(|time| put(out, time, 7));
}

/// The policy, packed once, and then the windows of its calendar limits around the instants.
#[cfg_attr(not(feature = "calendar"), expect(unused_variables, unused_mut))]
pub(super) fn policy<I: Iterator<Item = Micros>>(
    policy: &Policy,
    instants: impl Fn() -> I,
) -> Cow<'_, [u8]> {
    let mut packed = Cow::from(&policy.prepared().packed.get_or_init(|| pack(policy))[..]);
    #[cfg(feature = "calendar")]
    for (number, spec) in (1..).zip(policy.specs()) {
        let Some(calendar) = &spec.calendar else { continue };
        let mut last = 0..0;
        for instant in instants() {
            if !last.contains(&instant) {
                last = calendar.around(instant);
                put(packed.to_mut(), number, 1);
                put(packed.to_mut(), last.start, 7);
                put(packed.to_mut(), last.end, 7);
            }
        }
    }
    packed
}

/// Starts like the value that the policy writes, with settings in place of each limit's usage.
fn pack(policy: &Policy) -> Box<[u8]> {
    let policy = policy.prepared();
    let mut out = Vec::new();
    put_header(&mut out, policy.specs.len(), 0);
    for spec in &policy.specs {
        put_shape(&mut out, spec.shape, false);
        let spare = if spec.shape.kind == Kind::Leaky { spec.queue } else { spec.initial };
        for field in [spec.shape.capacity, spec.shape.period, spec.shape.tokens, spare] {
            put(&mut out, field, 7);
        }
    }
    for field in [policy.ban, policy.linger, policy.grace, policy.largest_cost.min(MAX_USED)] {
        put(&mut out, field, 7);
    }
    let call_counters =
        policy.specs.iter().rfold(0, |bits, s| bits << 1 | u64::from(s.counts_calls));
    put(&mut out, call_counters, 4);
    out.into()
}
