//! Turns a batch of jobs into as few script calls as possible, and their replies into answers.

use std::sync::LazyLock;
use std::time::SystemTime;

use foldhash::{HashMap, HashMapExt};
use redis::{Pipeline, Value};
use smallvec::SmallVec;

use super::job::{Job, JobResult, Obstacle, Task};
use super::wire;
use crate::engine::codec::{self, put};
use crate::engine::{self, Outcomes};
use crate::error::Error;
use crate::store::{Reply, Snapshot};
use crate::time::{Micros, since_epoch};

pub(super) const SCRIPT: &str = include_str!("script.lua");
static SCRIPT_HASH: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(SCRIPT).get_hash().into());

/// Keeps one script call to a few milliseconds, and within what Lua can unpack.
const MAX_KEYS: usize = 512;

/// One call of the script. It reads and writes each of its buckets once.
#[derive(Default)]
pub(super) struct ScriptCall {
    jobs: SmallVec<[Entry; 1]>,
    buckets: SmallVec<[Bucket; 1]>,
    runs: SmallVec<[Run; 1]>,
}

/// A job, and the number of the bucket for each of its tasks.
struct Entry {
    job: usize,
    buckets: SmallVec<[u16; 8]>,
}

struct Bucket {
    /// The job and task that first named it.
    named_by: (usize, usize),
    first_run: usize,
    last_run: usize,
    /// Its place among the script's keys, where the plain ones come first.
    position: usize,
}

/// Equal jobs that follow each other on one bucket, or a single job on several.
struct Run {
    entry: usize,
    times: u64,
}

/// Groups the jobs. Those on one bucket keep their order, unless they need different hints.
pub(super) fn group(jobs: &[Job]) -> Vec<ScriptCall> {
    let mut calls: Vec<ScriptCall> = Vec::new();
    let mut open_calls = HashMap::new();
    // The number of each key's bucket in each call.
    let mut known: HashMap<(usize, &str), u16> = HashMap::with_capacity(jobs.len());
    for (number, job) in jobs.iter().enumerate() {
        let alone_with = job.hints.alone.then(|| job.tasks[0].key.as_str());
        let open = open_calls.entry((job.slot, job.hints.asking, alone_with)).or_insert(usize::MAX);
        let can_join = calls.get(*open).is_some_and(|call| {
            // Two versions of a policy cannot share one reading of a bucket.
            let agrees = |task: &Task| {
                let bucket = known.get(&(*open, &task.key));
                bucket.is_none_or(|&bucket| call.task(jobs, bucket).policy.is(&task.policy))
            };
            jobs[call.jobs[0].job].clock == job.clock
                && call.buckets.len() + job.tasks.len() <= MAX_KEYS
                && job.tasks.iter().all(agrees)
        });
        if !can_join {
            *open = calls.len();
            calls.push(ScriptCall::default());
        }
        let call = &mut calls[*open];
        let mut buckets = SmallVec::new();
        for (index, task) in job.tasks.iter().enumerate() {
            buckets.push(*known.entry((*open, &task.key)).or_insert_with(|| {
                let (named_by, run) = ((number, index), call.runs.len());
                call.buckets.push(Bucket { named_by, first_run: run, last_run: run, position: 0 });
                call.buckets.len() as u16 - 1
            }));
        }
        call.add(jobs, Entry { job: number, buckets });
    }
    calls
}

impl ScriptCall {
    fn task<'a>(&self, jobs: &'a [Job], bucket: u16) -> &'a Task {
        let (job, task) = self.buckets[usize::from(bucket)].named_by;
        &jobs[job].tasks[task]
    }

    fn tasks_of<'a>(&self, jobs: &'a [Job], run: &Run) -> &'a [Task] {
        &jobs[self.jobs[run.entry].job].tasks
    }

    fn add(&mut self, jobs: &[Job], entry: Entry) {
        let last_run = self.buckets[usize::from(entry.buckets[0])].last_run;
        let repeats = self.runs.get(last_run).is_some_and(|run| {
            matches!((self.tasks_of(jobs, run), &jobs[entry.job].tasks[..]),
                ([earlier], [task]) if earlier.operation == task.operation)
        });
        if repeats {
            self.runs[last_run].times += 1;
        } else {
            for &bucket in &entry.buckets {
                self.buckets[usize::from(bucket)].last_run = self.runs.len();
            }
            self.runs.push(Run { entry: self.jobs.len(), times: 1 });
        }
        self.jobs.push(entry);
    }

    pub(super) fn key_count(&self) -> usize {
        self.buckets.len()
    }

    pub(super) fn job_numbers(&self) -> impl Iterator<Item = usize> {
        self.jobs.iter().map(|entry| entry.job)
    }

    pub(super) fn is_asking(&self, jobs: &[Job]) -> bool {
        jobs[self.jobs[0].job].hints.asking
    }

    /// The cost of the one run of takes that is all a bucket gets, if the script's plain path fits.
    fn plain_cost(&self, jobs: &[Job], bucket: &Bucket) -> Option<u64> {
        match self.tasks_of(jobs, &self.runs[bucket.last_run]) {
            [task] if bucket.first_run == bucket.last_run => wire::plain_cost(task),
            _ => None,
        }
    }

    /// Appends the script call to a pipeline.
    pub(super) fn write(&mut self, jobs: &[Job], pipeline: &mut Pipeline) {
        let numbers = 0..self.buckets.len() as u16;
        let costs: SmallVec<[_; 4]> =
            self.buckets.iter().map(|b| self.plain_cost(jobs, b)).collect();
        let is_plain = |bucket: &u16| costs[usize::from(*bucket)].is_some();
        let mut order: SmallVec<[_; 8]> = numbers.clone().filter(is_plain).collect();
        let plain_keys = order.len();
        order.extend(numbers.filter(|bucket| !is_plain(bucket)));

        let clock = jobs[self.jobs[0].job].clock;
        let mut plan = Vec::with_capacity(9 + 14 * order.len());
        put(&mut plan, clock.map_or(0, |now| now + 1), 7);
        put(&mut plan, plain_keys as u64, 2);
        let mut policies = SmallVec::<[&crate::policy::Policy; 2]>::new();
        for (position, &number) in order.iter().enumerate() {
            let policy = &self.task(jobs, number).policy;
            let index = policies.iter().position(|known| known.is(policy)).unwrap_or_else(|| {
                policies.push(policy);
                policies.len() - 1
            });
            // The plan is ARGV[1].
            put(&mut plan, index as u64 + 2, 2);
            let bucket = &mut self.buckets[usize::from(number)];
            bucket.position = position;
            if let Some(cost) = costs[usize::from(number)] {
                put(&mut plan, codec::plain_size(policy.specs().len()) as u64, 2);
                put(&mut plan, cost, 7);
                put(&mut plan, self.runs[bucket.last_run].times, 2);
                plan.push((policy.prepared().ban > 0).into());
            }
        }
        for run in self.runs.iter().filter(|run| !is_plain(&self.jobs[run.entry].buckets[0])) {
            let tasks = self.tasks_of(jobs, run);
            put(&mut plan, run.times, 2);
            put(&mut plan, tasks.len() as u64, 2);
            for (task, &bucket) in tasks.iter().zip(&self.jobs[run.entry].buckets) {
                put(&mut plan, self.buckets[usize::from(bucket)].position as u64 + 1, 2);
                wire::put_operation(&mut plan, task.operation);
            }
        }

        let mut command = redis::Cmd::with_capacity(order.len() + 5, 192 + 64 * order.len());
        if self.job_numbers().any(|job| jobs[job].hints.with_script) {
            command.arg("EVAL").arg(SCRIPT);
        } else {
            command.arg("EVALSHA").arg(&*SCRIPT_HASH);
        }
        command.arg(order.len());
        for &number in &order {
            command.arg(&self.task(jobs, number).key);
        }
        command.arg(&plan[..]);
        let instants = || {
            let asked = self.job_numbers().flat_map(|job| jobs[job].hints.instants.iter().copied());
            asked.chain([clock.unwrap_or_else(|| since_epoch(SystemTime::now()))])
        };
        for policy in policies {
            command.arg(&*wire::policy(policy, instants));
        }
        if self.is_asking(jobs) {
            pipeline.cmd("ASKING");
        }
        pipeline.add_command(command);
    }

    /// Replays the jobs on the buckets as the script found them, and gives each its result.
    pub(super) fn answer(
        &self,
        jobs: &[Job],
        reply: &[Value],
        mut give: impl FnMut(usize, JobResult),
    ) {
        let Some(&Value::Int(now)) = reply.get(self.buckets.len()) else {
            let garbled = || Error::unavailable("Redis gave a reply that is not the script's");
            return self.job_numbers().for_each(|job| give(job, JobResult::Failed(garbled())));
        };
        let now = (now as Micros).min(crate::time::HORIZON);
        let found = (0..).zip(&self.buckets).map(|(number, bucket)| {
            let key = &self.task(jobs, number).key;
            match &reply[bucket.position] {
                Value::Nil => Ok(Snapshot::default()),
                Value::BulkString(value) => read(key, value, false),
                Value::Array(wrapped) if let [Value::BulkString(value)] = &wrapped[..] => {
                    read(key, value, true)
                }
                Value::Int(instant) => Err(Skipped::NeedsWindow(*instant as Micros)),
                _ => Err(Skipped::Unreadable(codec::foreign(key))),
            }
        });
        let mut states: SmallVec<[_; 1]> = found.collect();
        let replay =
            |entry: &Entry| replay(&jobs[entry.job].tasks, &entry.buckets, &mut states, now);
        let results: SmallVec<[_; 1]> = self.jobs.iter().map(replay).collect();
        // Of the calls that passed, only the last one on a bucket needs its state.
        let mut is_told: SmallVec<[_; 8]> = smallvec::smallvec![false; states.len()];
        for (Entry { job, buckets }, mut result) in self.jobs.iter().zip(results).rev() {
            if let JobResult::Done(Reply { outcomes, snapshots }) = &mut result
                && !jobs[*job].done.is_closed()
            {
                let is_refused = outcomes.iter().any(|outcome| outcome.refusal.is_some());
                for (task, &bucket) in jobs[*job].tasks.iter().zip(buckets) {
                    let was_told = std::mem::replace(&mut is_told[usize::from(bucket)], true);
                    let is_needed = is_refused || !was_told || !task.operation.charges();
                    let state = states[usize::from(bucket)].as_ref().ok();
                    snapshots.push(state.filter(|_| is_needed).cloned());
                }
            }
            give(*job, result);
        }
    }
}

fn read(key: &str, value: &[u8], is_abridged: bool) -> Result<Snapshot, Skipped> {
    Ok(Snapshot { state: codec::decode(key, value).map_err(Skipped::Unreadable)?, is_abridged })
}

/// Why the script left a bucket alone.
enum Skipped {
    Unreadable(Error),
    NeedsWindow(Micros),
}

fn replay(
    tasks: &[Task],
    buckets: &[u16],
    states: &mut [Result<Snapshot, Skipped>],
    now: Micros,
) -> JobResult {
    match buckets.iter().find_map(|&bucket| states[usize::from(bucket)].as_ref().err()) {
        Some(Skipped::Unreadable(error)) => return JobResult::Failed(error.clone()),
        Some(Skipped::NeedsWindow(instant)) => {
            return JobResult::NotRun(Obstacle::NeedsWindow(*instant));
        }
        None => {}
    }
    let done = |outcomes| JobResult::Done(Reply { outcomes, snapshots: SmallVec::new() });
    if let ([task], Ok(Snapshot { state, .. })) = (tasks, &mut states[usize::from(buckets[0])]) {
        let outcome = engine::apply_one(state, &task.policy, task.operation, now);
        return done(Outcomes::from_buf([outcome]));
    }
    let take = |&bucket: &u16| states[usize::from(bucket)].as_mut().map(std::mem::take).ok();
    let mut taken: Vec<_> = buckets.iter().filter_map(take).collect();
    let work = taken
        .iter_mut()
        .zip(tasks)
        .map(|(l, task)| (&mut l.state, &task.policy, task.operation, now));
    let outcomes = engine::apply(work);
    for (&bucket, state) in buckets.iter().zip(taken) {
        states[usize::from(bucket)] = Ok(state);
    }
    done(outcomes)
}

#[cfg(test)]
mod tests {
    use super::super::job::RetryHints;
    use super::*;
    use crate::Policy;
    use crate::engine::Operation;

    #[test]
    fn a_key_is_read_once_in_each_script_call_however_its_jobs_alternate() {
        let policy = Policy::new("api", ["1/s".parse().unwrap()]).unwrap();
        let job = |(slot, asking)| {
            let operation = Operation::Take { cost: 1 };
            Job {
                tasks: [Task { key: "key".into(), policy: policy.clone(), operation }].into(),
                clock: None,
                slot,
                hints: RetryHints { asking, alone: asking, ..RetryHints::default() },
                done: tokio::sync::oneshot::channel().0,
            }
        };
        let ways = [(Some(1), false), (Some(1), true), (None, false)];
        let jobs: Vec<_> = ways.into_iter().chain(ways).map(job).collect();
        let calls = group(&jobs);
        let grouped: Vec<_> = calls
            .iter()
            .map(|call| (call.key_count(), Vec::from_iter(call.job_numbers())))
            .collect();
        assert_eq!(grouped, [(1, vec![0, 3]), (1, vec![1, 4]), (1, vec![2, 5])]);
    }
}
