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

/// Whether the call has one run for each key, all under one policy with no options. Without refunds, they must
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
        && !packed(&first.policy).bare_limits.is_empty()
        && call.runs.iter().all(is_alike)
}

pub(super) fn command(call: &ScriptCall<'_>) -> redis::Cmd {
    let (mut command, first) = (call.command(), call.buckets[0].task);
    let (policy, has_refunds) = (packed(&first.policy), call.script.has_refunds());
    let work = |task: &Task| work_of(task.operation).expect("the call suits a uniform script");
    let mut plan = Vec::with_capacity(32 + policy.bare_limits.len() + call.runs.len());
    put(&mut plan, policy.size as u64, 2);
    plan.push(has_refunds.into());
    put(&mut plan, work(first).0.min(MAX_SIZE), 5);
    // Where the runs start. Lua counts from 1.
    let runs_at = plan.len() + 2 + policy.bare_limits.len() + 1;
    put(&mut plan, runs_at as u64, 2);
    plan.extend_from_slice(&policy.bare_limits);
    let has_times = has_refunds || call.members.len() > call.runs.len();
    for (bucket, run) in call.buckets.iter().zip(&call.runs) {
        command.arg(&bucket.task.key);
        plan.extend(has_times.then_some(run.times as u8));
        if has_refunds {
            let (cost, paid_at) = work(bucket.task);
            put(&mut plan, cost.min(MAX_SIZE), 5);
            put(&mut plan, paid_at.map_or(0, |at| at + 1), 7);
        }
    }
    call.finish(command, &plan)
}
