//! The plan and the reply of the short scripts, which serve the usual calls on buckets that the
//! caller's own policy wrote last. `lua/short/` is the other side.

use smallvec::SmallVec;

use super::job::{Obstacle, Task};
use super::plan::{KeyOrder, ScriptCall};
use super::replay::{Found, Reading};
use super::script::Script;
use crate::algorithm::{Kind, MAX_SIZE, Spec};
use crate::engine::Operation;
use crate::engine::codec::{self, Reader, put, put_header, put_shape, put_sizes};
use crate::policy::{Policy, ShortForm};
use crate::time::{HORIZON, Micros};

/// The script reads this much of a value that holds a log, which must cover its entries.
const LOG_HEAD: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum ScriptVerb {
    Take = 1,
    /// A take that starts no ban.
    Try,
    Forgo,
    /// Finds how many calls would pass.
    Trial,
    Surcharge,
    Refund,
    Cancel,
}

// What a visit adds to its verb.
const CONTINUES_RUN: u8 = 8;
const SHARES_KEY: u8 = 16;

// The marks that stand in a reply in place of a value, or before it.
const MISSING: u8 = 0;
const UNREAD: u8 = 1;
const FOREIGN: u8 = 2;
const ABRIDGED: u8 = 3;

pub(super) fn packed(policy: &Policy) -> &ShortForm {
    policy.prepared().short_form.get_or_init(|| pack(policy))
}

fn pack(policy: &Policy) -> ShortForm {
    let (policy, specs) = (policy.prepared(), policy.specs());
    let logs = specs.iter().filter(|spec| spec.shape.kind == Kind::Log).count();
    let (size, mut out, mut windows) =
        (codec::plain_size(specs.len(), logs), Vec::new(), Vec::new());
    put_header(&mut out, specs.len(), 0);
    for (index, spec @ Spec { shape, .. }) in specs.iter().enumerate() {
        let has_options = has_options(spec) || policy.linger + policy.ban > 0;
        put_shape(&mut out, *shape, false);
        put(&mut out, size as u64, 2);
        out.extend([shape.kind as u8, has_options.into()]);
        put_sizes(&mut out, *shape);
        if has_options {
            out.extend([u8::from(spec.counts_calls), spec.remembers().into()]);
            put(&mut out, shape.capacity - spec.initial, 5);
            windows.extend((shape.kind == Kind::Calendar).then_some((out.len(), index)));
            for field in [0, 0, policy.linger, policy.grace, policy.ban] {
                put(&mut out, field, 7);
            }
        }
    }
    if specs[0].shape.kind == Kind::Slots || logs > 1 || (logs == 1 && size > LOG_HEAD) {
        out.clear();
    }
    let script = specs.iter().fold(Script::default(), |all, it| all.and(Script::of(it.shape.kind)));
    ShortForm {
        bare_limits: pack_bare(specs, policy.ban),
        parts: script.0,
        limits: out.into(),
        windows: windows.into(),
        size,
    }
}

/// The limits for a uniform script, which takes no options, and a log only alone.
fn pack_bare(specs: &[Spec], ban: Micros) -> Box<[u8]> {
    let mut out = Vec::new();
    put_header(&mut out, specs.len(), 0);
    for spec @ Spec { shape, .. } in specs {
        if has_options(spec) || ban > 0 || (shape.kind == Kind::Log && specs.len() > 1) {
            return Box::default();
        }
        put_shape(&mut out, *shape, false);
        out.push(shape.kind as u8);
        put_sizes(&mut out, *shape);
    }
    out.into()
}

fn has_options(spec: &Spec) -> bool {
    spec.counts_calls || spec.remembers() || spec.shape.kind == Kind::Calendar
}

/// The verb, its cost, and when a refunded charge was made.
fn verb_of(operation: Operation) -> Option<(ScriptVerb, u64, Option<Micros>)> {
    Some(match operation {
        Operation::Take { cost } => (ScriptVerb::Take, cost, None),
        Operation::Turn { cost, turn } if turn.is_on_arrival() => (ScriptVerb::Try, cost, None),
        Operation::Forgo { cost, queues: false } => (ScriptVerb::Forgo, cost, None),
        Operation::Estimate { cost } => (ScriptVerb::Trial, cost, None),
        Operation::Surcharge { cost } => (ScriptVerb::Surcharge, cost, None),
        Operation::Refund { cost, at } => (ScriptVerb::Refund, cost, Some(at)),
        Operation::Cancel { cost, at } => (ScriptVerb::Cancel, cost, Some(at)),
        _ => return None,
    })
}

/// The short script that serves a call, or else the general one.
pub(super) fn script_for(tasks: &[Task]) -> Script {
    let class = |verb| match verb {
        ScriptVerb::Take | ScriptVerb::Try => ScriptVerb::Take,
        ScriptVerb::Surcharge | ScriptVerb::Refund | ScriptVerb::Cancel => ScriptVerb::Surcharge,
        other => other,
    };
    let mut first_class = None;
    let script = tasks.iter().try_fold(Script::default(), |all, Task { policy, operation, .. }| {
        let ((verb, cost, paid_at), packed) = (verb_of(*operation)?, packed(policy));
        let is_served = match class(verb) {
            ScriptVerb::Surcharge => !Script(packed.parts).has_logs(),
            _ => cost <= policy.prepared().largest_cost,
        };
        let is_alike = *first_class.get_or_insert(class(verb)) == class(verb);
        let all = if paid_at.is_some() { all.and(Script::REFUNDS) } else { all };
        (is_served && is_alike && !packed.limits.is_empty()).then(|| all.and(Script(packed.parts)))
    });
    script.unwrap_or(Script::GENERAL)
}

fn has_log(call: &ScriptCall<'_>, bucket: u16) -> bool {
    Script(packed(&call.buckets[usize::from(bucket)].task.policy).parts).has_logs()
}

/// The buckets with a log come last.
pub(super) fn key_order(call: &ScriptCall<'_>) -> KeyOrder {
    let mut order = KeyOrder::from_iter(0..call.buckets.len() as u16);
    order.sort_by_key(|&bucket| has_log(call, bucket));
    order
}

pub(super) fn command(call: &ScriptCall<'_>) -> redis::Cmd {
    let (mut command, order) = (call.command(), &call.order);
    let plain_keys = order.partition_point(|&bucket| !has_log(call, bucket));
    let mut plan = Vec::with_capacity(160 + 16 * call.runs.len());
    put(&mut plan, plain_keys as u64, 2);
    let has_trials = plan.len();
    plan.push(0);
    let visits_start = plan.len();
    put(&mut plan, 0, 3);

    // Each bucket's number among the keys, and where its policy is in the plan. Lua counts from 1.
    let mut places: SmallVec<[_; 4]> = smallvec::smallvec![(0, 0); order.len()];
    let mut policies = SmallVec::<[(&Policy, u64); 2]>::new();
    for (key, &bucket) in (1..).zip(order) {
        let task = call.buckets[usize::from(bucket)].task;
        command.arg(&task.key);
        let known = policies.iter().find(|(known, _)| known.is(&task.policy)).map(|(_, at)| *at);
        let policy_at = known.unwrap_or_else(|| {
            policies.push((&task.policy, plan.len() as u64 + 1));
            put_policy(&mut plan, &task.policy, call);
            policies[policies.len() - 1].1
        });
        places[usize::from(bucket)] = (key, policy_at);
    }
    let cursor = (plan.len() as u32 + 1).to_le_bytes();
    plan[visits_start..][..3].copy_from_slice(&cursor[..3]);

    for run in &call.runs {
        let member = &call.members[run.member];
        let tasks = || member.job.tasks.iter().zip(&member.buckets);
        let trials =
            tasks().skip(1).filter(|(it, _)| !matches!(it.operation, Operation::Estimate { .. }));
        let visits = trials.map(|task| (task, true)).chain(tasks().map(|task| (task, false)));
        for (index, ((task, &bucket), is_trial)) in visits.enumerate() {
            let (verb, cost, paid_at) =
                verb_of(task.operation).expect("the job suits a short script");
            let (verb, paid_at) =
                if is_trial { (ScriptVerb::Trial, None) } else { (verb, paid_at) };
            plan[has_trials] |= u8::from(verb == ScriptVerb::Trial);
            let ((key, policy_at), bucket) =
                (places[usize::from(bucket)], &call.buckets[usize::from(bucket)]);
            let shares_key = if bucket.first_run == bucket.last_run { 0 } else { SHARES_KEY };
            put(&mut plan, key, 2);
            put(&mut plan, policy_at, 3);
            plan.push(verb as u8 + shares_key + if index == 0 { 0 } else { CONTINUES_RUN });
            put(&mut plan, run.times, 2);
            put(&mut plan, cost.min(MAX_SIZE), 5);
            paid_at.into_iter().for_each(|at| put(&mut plan, at, 7));
        }
    }
    call.finish(command, &plan)
}

/// A calendar's window is the one that this process is in. If Redis is not, the general script asks.
fn put_policy(plan: &mut Vec<u8>, policy: &Policy, call: &ScriptCall<'_>) {
    let (start, packed) = (plan.len(), packed(policy));
    plan.extend_from_slice(&packed.limits);
    for &(place, limit) in &packed.windows {
        let window = policy.specs()[limit].window(call.likely_time());
        for (place, instant) in [(place, window.start), (place + 7, window.end)] {
            plan[start + place..][..7].copy_from_slice(&instant.to_le_bytes()[..7]);
        }
    }
}

/// `None` if the reply is not the script's.
pub(super) fn read(call: &ScriptCall<'_>, reply: &[u8]) -> Option<Reading> {
    let mut reader = Reader(reply);
    let now = reader.number(7)?.min(HORIZON);
    let mut buckets: SmallVec<[_; 1]> = call.buckets.iter().map(|_| Found::default()).collect();
    for bucket in call.order.iter().copied().map(usize::from) {
        let Task { key, policy, .. } = call.buckets[bucket].task;
        let mark = *reader.0.first()?;
        if mark <= ABRIDGED {
            reader.bytes(1)?;
        }
        buckets[bucket] = match mark {
            MISSING => continue,
            UNREAD => Found::left(Obstacle::NeedsGeneralScript),
            FOREIGN => Found::unreadable(codec::foreign(key)),
            _ => {
                let length = packed(policy).size + codec::records_size(reader.0, policy.specs())?;
                Found::read(key, policy, reader.bytes(length)?, mark == ABRIDGED)
            }
        };
    }
    let skipped = std::iter::from_fn(|| reader.number(2)).map(|run| (run as usize).wrapping_sub(1));
    Some(Reading { now, buckets, skipped: skipped.collect() })
}
