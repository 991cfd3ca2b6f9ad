//! The plan of the uniform scripts, which serve the commonest work. `lua/uniform/` is the other side.
//!
//! Its keys come in sections, each with one policy and one kind of work. Any groups' runs follow.

use smallvec::{SmallVec, smallvec};

use super::job::Task;
use super::plan::{KeyOrder, ScriptCall};
use super::script::Script;
use super::short::packed;
use crate::algorithm::MAX_SIZE;
use crate::engine::Operation;
use crate::engine::codec::put;
use crate::time::Micros;

/// Keeps every place in the plan within two bytes.
const MAX_SECTIONS: usize = 32;
/// A section up to its limits.
const HEAD_BYTES: usize = 13;

/// What follows a section's limits, for each of its keys.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// Nothing: it has one take.
    Once,
    /// The number of its takes.
    Takes,
    /// The cost of its refund, and when that was charged.
    Refund,
}

/// The cost, and for a refund when the charge was made. The policy has no ban, and counts no calls.
fn cost_of(task: &Task) -> Option<(u64, Option<Micros>)> {
    match task.operation {
        Operation::Take { cost } | Operation::Turn { cost, .. } => Some((cost, None)),
        Operation::Refund { cost, at } | Operation::Cancel { cost, at } => Some((cost, Some(at))),
        _ => None,
    }
}

fn cost_of_take(task: &Task) -> Option<u64> {
    cost_of(task).filter(|(_, paid_at)| paid_at.is_none()).map(|(cost, _)| cost)
}

fn share_a_section(one: &Task, other: &Task) -> bool {
    one.policy.is(&other.policy) && cost_of_take(one) == cost_of_take(other)
}

/// The call's buckets, section by section. `None` unless each has takes of one cost or one refund, under a
/// policy with no options. A log must have no other algorithm beside it, and a group only takes, above 0
/// and from no log.
pub(super) fn key_order(call: &ScriptCall<'_>) -> Option<KeyOrder> {
    let has_logs = call.script.has_logs();
    if has_logs && call.script != Script::LOGS {
        return None;
    }
    for member in call.runs.iter().map(|run| &call.members[run.member]) {
        for (task, &bucket) in member.job.tasks.iter().zip(&member.buckets) {
            let (bucket, cost) = (&call.buckets[usize::from(bucket)], cost_of_take(task));
            let adds_up = bucket.jobs == 1 || (cost.is_some() && cost == cost_of_take(bucket.task));
            if !adds_up || (member.buckets.len() > 1 && (has_logs || cost.unwrap_or(0) == 0)) {
                return None;
            }
        }
    }
    let (mut firsts, mut sections) = (SmallVec::<[&Task; 2]>::new(), SmallVec::<[_; 8]>::new());
    for task in call.buckets.iter().map(|bucket| bucket.task) {
        cost_of(task)?;
        let section = firsts.iter().position(|first| share_a_section(first, task));
        sections.push(section.unwrap_or(firsts.len()) as u8);
        if section.is_none() {
            if firsts.len() == MAX_SECTIONS || packed(&task.policy).bare_limits.is_empty() {
                return None;
            }
            firsts.push(task);
        }
    }
    let mut order = KeyOrder::with_capacity(sections.len());
    for section in 0..firsts.len() as u8 {
        order.extend((0..).zip(&sections).filter(|it| *it.1 == section).map(|it| it.0));
    }
    Some(order)
}

pub(super) fn command(call: &ScriptCall<'_>) -> redis::Cmd {
    let (mut command, mut plan) = (call.command(), Vec::with_capacity(160 + 8 * call.order.len()));
    let bucket = |number: &u16| &call.buckets[usize::from(*number)];
    let has_groups = call.members.iter().any(|member| member.buckets.len() > 1);
    let mut last_key = 0;
    for section in call.order.chunk_by(|a, b| share_a_section(bucket(a).task, bucket(b).task)) {
        let first = bucket(&section[0]).task;
        let (policy, cost) = (packed(&first.policy), cost_of_take(first));
        let work = match cost {
            None => Work::Refund,
            Some(_) if section.iter().all(|it| bucket(it).jobs == 1) => Work::Once,
            Some(_) => Work::Takes,
        };
        // Where its keys' work begins. Lua counts from 1.
        let cursor = plan.len() + HEAD_BYTES + policy.bare_limits.len() + 1;
        last_key += section.len() as u64;
        plan.extend([work as u8, (has_groups && cost > Some(0)).into()]);
        put(&mut plan, last_key, 2);
        put(&mut plan, policy.size as u64, 2);
        put(&mut plan, cost.unwrap_or(0).min(MAX_SIZE), 5);
        put(&mut plan, cursor as u64, 2);
        plan.extend_from_slice(&policy.bare_limits);
        for bucket in section.iter().map(bucket) {
            command.arg(&bucket.task.key);
            if work == Work::Takes {
                put(&mut plan, bucket.jobs, 2);
            } else if let Some((cost, Some(paid_at))) = cost_of(bucket.task) {
                put(&mut plan, cost.min(MAX_SIZE), 5);
                put(&mut plan, paid_at + 1, 7);
            }
        }
    }
    if has_groups {
        put_runs(&mut plan, call);
    }
    call.finish(command, &plan)
}

fn put_runs(plan: &mut Vec<u8>, call: &ScriptCall<'_>) {
    let mut keys: SmallVec<[u16; 8]> = smallvec![0; call.order.len()];
    (1..).zip(&call.order).for_each(|(key, &bucket)| keys[usize::from(bucket)] = key);
    for run in &call.runs {
        let buckets = &call.members[run.member].buckets;
        put(plan, run.times, 2);
        put(plan, buckets.len() as u64, 2);
        buckets.iter().for_each(|&bucket| put(plan, keys[usize::from(bucket)].into(), 2));
    }
}
