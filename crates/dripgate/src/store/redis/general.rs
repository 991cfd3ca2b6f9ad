//! The plan and the reply of the general script, which serves every operation on any value.
//! `lua/general/` is the other side.

use redis::Value;
use smallvec::SmallVec;

use super::job::{Obstacle, Task};
use super::plan::ScriptCall;
use super::replay::{Found, Reading};
use crate::algorithm::{Kind, MAX_USED};
use crate::engine::Operation;
use crate::engine::codec::{self, put, put_header, put_shape};
use crate::policy::Policy;
use crate::time::{HORIZON, Micros};

pub(super) fn command(call: &ScriptCall<'_>) -> redis::Cmd {
    let mut command = call.command();
    let (mut plan, mut policies) = (Vec::new(), SmallVec::<[&Policy; 2]>::new());
    for task in call.buckets.iter().map(|bucket| bucket.task) {
        command.arg(&task.key);
        let index = policies.iter().position(|known| known.is(&task.policy)).unwrap_or_else(|| {
            policies.push(&task.policy);
            policies.len() - 1
        });
        // The plan and the clock come first, and Lua counts from 1.
        put(&mut plan, index as u64 + 3, 2);
    }
    for run in &call.runs {
        let member = &call.members[run.member];
        put(&mut plan, run.times, 2);
        put(&mut plan, member.buckets.len() as u64, 2);
        for (task, &bucket) in member.job.tasks.iter().zip(&member.buckets) {
            put(&mut plan, u64::from(bucket) + 1, 2);
            put_operation(&mut plan, task.operation);
        }
    }
    command.arg(plan).arg(call.time_argument().map(|now| now.to_string()).unwrap_or_default());

    let asked = call.members.iter().flat_map(|member| member.job.hints.instants.iter().copied());
    let instants = asked.chain([call.likely_time()]);
    for policy in policies {
        command.arg(pack(policy, instants.clone()));
    }
    command
}

/// `None` if the reply is not the script's.
pub(super) fn read(call: &ScriptCall<'_>, reply: &[Value]) -> Option<Reading> {
    let &Value::Int(now) = reply.get(call.buckets.len())? else { return None };
    let buckets = call.buckets.iter().zip(reply).map(|(bucket, value)| {
        let Task { key, policy, .. } = bucket.task;
        let (value, is_abridged) = match value {
            Value::Nil => return Found::default(),
            Value::Int(instant) => return Found::left(Obstacle::NeedsWindow(*instant as Micros)),
            Value::BulkString(value) => (value, false),
            Value::Array(wrapped) if let [Value::BulkString(value)] = &wrapped[..] => (value, true),
            _ => return Found::unreadable(codec::foreign(key)),
        };
        Found::read(key, policy, value, is_abridged)
    });
    Some(Reading {
        now: (now as Micros).min(HORIZON),
        buckets: buckets.collect(),
        skipped: Vec::new(),
    })
}

fn put_operation(out: &mut Vec<u8>, operation: Operation) {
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
        Operation::Renew { holder, lease } => (17, holder, [lease, 0, 0]),
        Operation::Extend { duration } => (18, 0, [duration, 0, 0]),
        Operation::Inspect => (16, 0, [0; 3]),
        Operation::Claim { rank, duration } => (15, 0, [duration, rank, 0]),
    };
    out.push(verb);
    put(out, cost.min(MAX_USED), 7);
    times.into_iter().for_each(|time| put(out, time, 7));
}

/// Starts like the value that the policy writes, with settings in place of each limit's usage. It ends
/// with the windows of its calendar limits around the instants.
fn pack(policy: &Policy, instants: impl Iterator<Item = Micros> + Clone) -> Vec<u8> {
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
    let calendars = (1..).zip(&policy.specs).filter(|(_, spec)| spec.shape.kind == Kind::Calendar);
    for (number, spec) in calendars {
        let mut last = 0..0;
        for instant in instants.clone() {
            if !last.contains(&instant) {
                last = spec.window(instant);
                put(&mut out, number, 1);
                put(&mut out, last.start, 7);
                put(&mut out, last.end, 7);
            }
        }
    }
    out
}
