//! Turns a batch of jobs into as few script calls as possible.

use std::time::SystemTime;

use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;

use super::job::{Job, Task};
use super::script::Script;
use super::{short, uniform};
use crate::engine::Operation;
use crate::policy::Policy;
use crate::time::{Micros, since_epoch};

/// Keeps one script call to a few milliseconds, and within what Lua can unpack.
const MAX_KEYS: usize = 512;

/// The numbers of a call's buckets, in the order in which their keys are sent.
pub(super) type KeyOrder = SmallVec<[u16; 8]>;

/// One call of a script. It reads and writes each of its buckets once.
#[derive(Default)]
pub(super) struct ScriptCall<'a> {
    pub(super) script: Script,
    pub(super) members: SmallVec<[Member<'a>; 1]>,
    pub(super) buckets: SmallVec<[Bucket<'a>; 1]>,
    pub(super) runs: SmallVec<[Run; 1]>,
    /// Empty for the general script, whose keys are in the order of the buckets.
    pub(super) order: KeyOrder,
    /// The node's time, if its scripts may not ask for it.
    pub(super) sent_time: Option<Micros>,
}

/// A job in a script call.
pub(super) struct Member<'a> {
    pub(super) job: &'a Job,
    /// Its place in the batch.
    pub(super) number: usize,
    /// The bucket of each of its tasks.
    pub(super) buckets: SmallVec<[u16; 8]>,
    pub(super) run: usize,
}

pub(super) struct Bucket<'a> {
    /// The task that first named it.
    pub(super) task: &'a Task,
    /// How many jobs name it.
    pub(super) jobs: u64,
    pub(super) first_run: usize,
    pub(super) last_run: usize,
}

/// Equal jobs that follow each other on the same buckets.
pub(super) struct Run {
    /// The first of them.
    pub(super) member: usize,
    pub(super) times: u64,
}

/// Groups the jobs. Those on one bucket keep their order, if they are sent in the same way.
pub(super) fn group(jobs: &[Job]) -> Vec<ScriptCall<'_>> {
    let most_calls = if jobs[0].slot.is_some() { jobs.len() } else { 1 };
    let mut calls: Vec<ScriptCall<'_>> = Vec::with_capacity(most_calls);
    let mut open_calls = HashMap::with_capacity(most_calls);
    // The number of each key's bucket in each call.
    let keys = jobs.iter().map(|job| job.tasks.len()).sum();
    let mut known: HashMap<(usize, &str), u16> = HashMap::with_capacity(keys);
    let has_versions = has_versions(jobs);
    for (number, job) in jobs.iter().enumerate() {
        let alone_with = job.hints.alone.then(|| job.tasks[0].key.as_str());
        let way = (job.slot, job.hints.asking, job.script == Script::GENERAL, alone_with);
        let open = open_calls.entry(way).or_insert(usize::MAX);
        let can_join = calls.get(*open).is_some_and(|call| {
            // Two versions of a policy cannot share one reading of a bucket.
            let agrees = |task: &Task| {
                let bucket = known.get(&(*open, &task.key));
                bucket.is_none_or(|&it| call.buckets[usize::from(it)].task.policy.is(&task.policy))
            };
            call.members[0].job.clock == job.clock
                && call.buckets.len() + job.tasks.len() <= MAX_KEYS
                && (!has_versions || job.tasks.iter().all(agrees))
        });
        if !can_join {
            *open = calls.len();
            calls.push(ScriptCall::default());
            if job.slot.is_none() && number == 0 {
                calls[0].members.reserve(jobs.len());
                calls[0].runs.reserve(jobs.len());
                calls[0].buckets.reserve(keys);
            }
        }
        let (call, mut buckets) = (&mut calls[*open], SmallVec::new());
        for task in &job.tasks {
            let bucket = *known.entry((*open, &task.key)).or_insert_with(|| {
                let run = call.runs.len();
                call.buckets.push(Bucket { task, jobs: 0, first_run: run, last_run: run });
                call.buckets.len() as u16 - 1
            });
            call.buckets[usize::from(bucket)].jobs += 1;
            buckets.push(bucket);
        }
        call.add(job, number, buckets);
    }
    for call in calls.iter_mut().filter(|call| call.script != Script::GENERAL) {
        (call.script, call.order) = match uniform::key_order(call) {
            Some(order) => (call.script.uniform(), order),
            None => (call.script, short::key_order(call)),
        };
    }
    calls
}

/// Whether the jobs may have two policies of one name. Over eight policies count as a yes.
fn has_versions(jobs: &[Job]) -> bool {
    let mut seen = SmallVec::<[&Policy; 8]>::new();
    for Task { policy, .. } in jobs.iter().flat_map(|job| &job.tasks) {
        if !seen.iter().any(|it| it.is(policy)) {
            if seen.len() == seen.inline_size()
                || seen.iter().any(|it| it.shares_buckets_with(policy))
            {
                return true;
            }
            seen.push(policy);
        }
    }
    false
}

impl<'a> ScriptCall<'a> {
    fn add(&mut self, job: &'a Job, number: usize, buckets: SmallVec<[u16; 8]>) {
        let last_run = |bucket: &u16| self.buckets[usize::from(*bucket)].last_run;
        let mut run = last_run(&buckets[0]);
        let repeats = self.runs.get(run).is_some_and(|earlier| {
            let earlier = &self.members[earlier.member];
            let is_same =
                |(a, b): (&Task, &Task)| a.operation == b.operation && merges(a.operation);
            earlier.buckets == buckets
                && buckets.iter().all(|bucket| last_run(bucket) == run)
                && earlier.job.tasks.iter().zip(&job.tasks).all(is_same)
        });
        if repeats {
            self.runs[run].times += 1;
        } else {
            run = self.runs.len();
            buckets.iter().for_each(|&bucket| self.buckets[usize::from(bucket)].last_run = run);
            self.runs.push(Run { member: self.members.len(), times: 1 });
        }
        self.script = self.script.and(job.script);
        self.members.push(Member { job, number, buckets, run });
    }

    pub(super) fn is_asking(&self) -> bool {
        self.members[0].job.hints.asking
    }

    pub(super) fn is_alone(&self) -> bool {
        self.members[0].job.hints.alone
    }

    /// The time that the script is given, if any. `lua/common/0-prelude.lua` reads it.
    pub(super) fn time_argument(&self) -> Option<i64> {
        let manual = self.members[0].job.clock.map(|time| time as i64);
        manual.or(self.sent_time.map(|time| -(time as i64)))
    }

    /// The best guess at the script's time.
    pub(super) fn likely_time(&self) -> Micros {
        self.time_argument().map_or_else(|| since_epoch(SystemTime::now()), i64::unsigned_abs)
    }

    /// Ends the command of a uniform or a short script.
    pub(super) fn finish(&self, mut command: redis::Cmd, plan: &[u8]) -> redis::Cmd {
        command.arg(plan).arg(self.time_argument());
        command
    }

    /// The command up to its keys.
    pub(super) fn command(&self) -> redis::Cmd {
        let keys = self.buckets.len();
        let mut command = redis::Cmd::with_capacity(keys + 5, 192 + 64 * keys);
        if self.members.iter().any(|member| member.job.hints.with_script) {
            command.arg("EVAL").arg(&self.script.source().text);
        } else {
            command.arg("EVALSHA").arg(&self.script.source().hash);
        }
        command.arg(keys);
        command
    }
}

/// Whether a script can apply several of these as one run.
fn merges(operation: Operation) -> bool {
    !matches!(operation, Operation::Refund { .. } | Operation::Cancel { .. })
}

#[cfg(test)]
mod tests {
    use super::super::job::RetryHints;
    use super::*;

    fn job(keys: &[&str], policy: &Policy, slot: Option<u16>, asking: bool) -> Job {
        let operation = Operation::Take { cost: 1 };
        let task = |key: &&str| Task { key: (*key).into(), policy: policy.clone(), operation };
        Job {
            tasks: keys.iter().map(task).collect(),
            script: Script::GENERAL,
            clock: None,
            slot,
            hints: RetryHints { asking, alone: asking, ..RetryHints::default() },
            done: tokio::sync::oneshot::channel().0,
        }
    }

    #[test]
    fn a_key_is_read_once_in_each_script_call_however_its_jobs_alternate() {
        let policy = Policy::new("api", ["1/s".parse().unwrap()]).unwrap();
        let ways = [(Some(1), false), (Some(1), true), (None, false)].repeat(2);
        let jobs = ways.into_iter().map(|(slot, asking)| job(&["key"], &policy, slot, asking));
        let jobs: Vec<_> = jobs.collect();
        let numbers =
            |call: &ScriptCall<'_>| Vec::from_iter(call.members.iter().map(|it| it.number));
        let grouped = Vec::from_iter(group(&jobs).iter().map(|it| (it.buckets.len(), numbers(it))));
        assert_eq!(grouped, [(1, vec![0, 3]), (1, vec![1, 4]), (1, vec![2, 5])]);
    }

    #[test]
    fn groups_share_one_reading_of_a_bucket_and_equal_ones_share_a_run() {
        let policy = Policy::new("api", ["1/s".parse().unwrap()]).unwrap();
        let jobs = ["a", "a", "b", "a"].map(|user| job(&[user, "site"], &policy, None, false));
        let [call] = &group(&jobs)[..] else { panic!("there is more than one call") };
        assert_eq!(call.buckets.len(), 3);
        assert_eq!(Vec::from_iter(call.runs.iter().map(|run| run.times)), [2, 1, 1]);
    }
}
