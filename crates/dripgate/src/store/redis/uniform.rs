//! The plan of the uniform scripts, which serve the commonest work. `lua/uniform/` is the other side.

use super::job::Task;
use super::plan::{Run, ScriptCall};
use super::script::Script;
use super::short::packed;
use crate::algorithm::MAX_SIZE;
use crate::engine::Operation;
use crate::engine::codec::put;
use crate::time::Micros;

/// The cost, and for a refund when the charge was made. The policy has no ban, and counts no calls.
fn work_of(operation: Operation) -> Option<(u64, Option<Micros>)> {
    match operation {
        Operation::Take { cost } | Operation::Turn { cost, .. } => Some((cost, None)),
        Operation::Refund { cost, at } | Operation::Cancel { cost, at } => Some((cost, Some(at))),
        _ => None,
    }
}

fn tasks<'a>(call: &ScriptCall<'a>, run: &Run) -> &'a [Task] {
    &call.members[run.member].job.tasks
}

/// Whether the call has one run for each key, all under one bare policy. Without refunds, they must
/// also have one cost.
pub(super) fn serves(call: &ScriptCall<'_>) -> bool {
    let first = call.buckets[0].task;
    let is_alike = |run: &Run| match tasks(call, run) {
        [task] if task.policy.is(&first.policy) && run.times <= u8::MAX.into() => {
            let work = work_of(task.operation);
            work.is_some() && (call.script.has_refunds() || work == work_of(first.operation))
        }
        _ => false,
    };
    call.script != Script::GENERAL
        && call.runs.len() == call.buckets.len()
        && packed(&first.policy).is_bare
        && call.runs.iter().all(is_alike)
}

pub(super) fn command(call: &ScriptCall<'_>) -> redis::Cmd {
    const TAG_SIZE: usize = 35;
    let (mut command, first) = (call.command(), call.buckets[0].task);
    let (shape, has_refunds) = (first.policy.specs()[0].shape, call.script.has_refunds());
    let work = |task: &Task| work_of(task.operation).expect("the call suits a uniform script");
    let mut plan = Vec::with_capacity(80 + call.runs.len());
    call.put_clock(&mut plan);
    plan.extend_from_slice(&packed(&first.policy).limits[..TAG_SIZE]);
    plan.push(shape.kind as u8);
    put(&mut plan, shape.capacity, 5);
    put(&mut plan, shape.tokens, 5);
    put(&mut plan, shape.period, 6);
    plan.push(has_refunds.into());
    put(&mut plan, work(first).0.min(MAX_SIZE), 5);
    for (bucket, run) in call.buckets.iter().zip(&call.runs) {
        command.arg(&bucket.task.key);
        plan.push(run.times as u8);
        if has_refunds {
            let (cost, paid_at) = work(bucket.task);
            put(&mut plan, cost.min(MAX_SIZE), 5);
            put(&mut plan, paid_at.map_or(0, |at| at + 1), 7);
        }
    }
    command.arg(plan);
    command
}
