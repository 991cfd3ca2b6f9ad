//! Works out a script call's answers, by replaying its jobs on the buckets as the script found them.

use smallvec::SmallVec;

use super::job::{JobResult, Obstacle};
use super::plan::{Member, ScriptCall};
use crate::engine::{self, Outcomes, all_pass};
use crate::error::Error;
use crate::store::{Answer, Snapshot};
use crate::time::Micros;

/// What a script has said.
pub(super) struct Reading {
    pub(super) now: Micros,
    pub(super) buckets: SmallVec<[Found; 1]>,
    /// The runs that a short script has left for the general one, in order.
    pub(super) skipped: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Found {
    snapshot: Snapshot,
    /// Why the bucket's calls have no answer.
    fault: Option<Box<Fault>>,
    /// Whether a call that passed has been given the snapshot.
    is_told: bool,
}

enum Fault {
    Unreadable(Error),
    NeedsWindow(Micros),
}

impl From<Snapshot> for Found {
    fn from(snapshot: Snapshot) -> Self {
        Self { snapshot, fault: None, is_told: false }
    }
}

impl Found {
    pub(super) fn unreadable(error: Error) -> Self {
        Self { fault: Some(Fault::Unreadable(error).into()), ..Self::default() }
    }

    pub(super) fn needing_window(instant: Micros) -> Self {
        Self { fault: Some(Fault::NeedsWindow(instant).into()), ..Self::default() }
    }
}

impl Reading {
    /// Puts each job's result at its place in the batch.
    pub(super) fn answer(mut self, call: &ScriptCall<'_>, results: &mut [Option<JobResult>]) {
        for member in &call.members {
            results[member.number] = Some(self.replay(member));
        }
        // Of the calls that passed, only the last one on a bucket needs its state.
        for member in call.members.iter().rev().filter(|member| !member.job.done.is_closed()) {
            let Some(JobResult::Done(answer)) = &mut results[member.number] else { continue };
            let is_refused = !all_pass(&answer.outcomes);
            for (task, &bucket) in member.job.tasks.iter().zip(&member.buckets) {
                let (found, planned) =
                    (&mut self.buckets[usize::from(bucket)], &call.buckets[usize::from(bucket)]);
                let is_last = !std::mem::replace(&mut found.is_told, true);
                let is_needed = is_last || is_refused || !task.operation.charges();
                let is_alone =
                    planned.first_run == planned.last_run && call.runs[member.run].times == 1;
                answer.snapshots.push(is_needed.then(|| match is_alone {
                    true => std::mem::take(&mut found.snapshot),
                    false => found.snapshot.clone(),
                }));
            }
        }
    }

    fn replay(&mut self, member: &Member<'_>) -> JobResult {
        if self.skipped.binary_search(&member.run).is_ok() {
            return JobResult::NotRun(Obstacle::NeedsGeneralScript);
        }
        let fault =
            member.buckets.iter().find_map(|&it| self.buckets[usize::from(it)].fault.as_deref());
        match fault {
            Some(Fault::Unreadable(error)) => JobResult::Failed(error.clone()),
            Some(Fault::NeedsWindow(instant)) => JobResult::NotRun(Obstacle::NeedsWindow(*instant)),
            None => {
                JobResult::Done(Answer { outcomes: self.apply(member), snapshots: SmallVec::new() })
            }
        }
    }

    fn apply(&mut self, Member { job, buckets, .. }: &Member<'_>) -> Outcomes {
        if let ([task], &[bucket]) = (&job.tasks[..], &buckets[..]) {
            let state = &mut self.buckets[usize::from(bucket)].snapshot.state;
            return Outcomes::from_buf([engine::apply_one(
                state,
                &task.policy,
                task.operation,
                self.now,
            )]);
        }
        let take =
            |&bucket: &u16| std::mem::take(&mut self.buckets[usize::from(bucket)].snapshot.state);
        let mut states: SmallVec<[_; 2]> = buckets.iter().map(take).collect();
        let work = states.iter_mut().zip(&job.tasks);
        let outcomes = engine::apply(
            work.map(|(state, task)| (state, &task.policy, task.operation, self.now)),
        );
        for (&bucket, state) in buckets.iter().zip(states) {
            self.buckets[usize::from(bucket)].snapshot.state = state;
        }
        outcomes
    }
}
