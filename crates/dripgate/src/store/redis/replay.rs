//! Works out a script call's answers, by replaying its jobs on the buckets as the script found them.

use smallvec::SmallVec;

use super::job::{JobResult, Obstacle};
use super::plan::{Member, ScriptCall};
use super::script::Script;
use crate::engine::{self, Outcomes, PlainTake, all_pass, codec};
use crate::error::Error;
use crate::policy::Policy;
use crate::store::memory::Stored;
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
    /// It is left for the general script, or for a call that brings its window.
    Left(Obstacle),
}

impl Found {
    pub(super) fn read(key: &str, policy: &Policy, value: &[u8], is_abridged: bool) -> Self {
        match codec::decode(key, value) {
            Ok(state) => {
                let snapshot = Snapshot { bucket: Stored::new(policy, state), is_abridged };
                Self { snapshot, fault: None, is_told: false }
            }
            Err(error) => Self::unreadable(error),
        }
    }

    pub(super) fn unreadable(error: Error) -> Self {
        Self { fault: Some(Fault::Unreadable(error).into()), ..Self::default() }
    }

    pub(super) fn left(obstacle: Obstacle) -> Self {
        Self { fault: Some(Fault::Left(obstacle).into()), ..Self::default() }
    }
}

impl Reading {
    /// Puts each job's result at its place in the batch.
    pub(super) fn answer(mut self, call: &ScriptCall<'_>, results: &mut [Option<JobResult>]) {
        for member in &call.members {
            results[member.number] = Some(self.replay(member, call.script));
        }
        // Of the calls that passed, only the last one on a bucket needs its state.
        for member in call.members.iter().rev().filter(|member| !member.job.done.is_closed()) {
            let Some(JobResult::Done(answer)) = &mut results[member.number] else { continue };
            let is_refused = !all_pass(&answer.outcomes);
            for (task, &bucket) in member.job.tasks.iter().zip(&member.buckets) {
                let found = &mut self.buckets[usize::from(bucket)];
                let is_last = !std::mem::replace(&mut found.is_told, true);
                let is_needed = is_last || is_refused || !task.operation.charges();
                answer.snapshots.push(is_needed.then(
                    || match call.buckets[usize::from(bucket)].jobs {
                        1 => std::mem::take(&mut found.snapshot),
                        _ => found.snapshot.clone(),
                    },
                ));
            }
        }
    }

    fn replay(&mut self, member: &Member<'_>, script: Script) -> JobResult {
        if self.skipped.binary_search(&member.run).is_ok() {
            return JobResult::NotRun(Obstacle::NeedsGeneralScript);
        }
        let fault =
            member.buckets.iter().find_map(|&it| self.buckets[usize::from(it)].fault.as_deref());
        match fault {
            Some(Fault::Unreadable(error)) => JobResult::Failed(error.clone()),
            Some(Fault::Left(obstacle)) => JobResult::NotRun(obstacle.clone()),
            None => {
                let mut answer = Box::<Answer>::default();
                // The other scripts read only what the caller's own policy wrote last.
                if script == Script::GENERAL || self.take(member, &mut answer.outcomes).is_none() {
                    answer.outcomes = self.apply(member);
                }
                JobResult::Done(answer)
            }
        }
    }

    fn take(
        &mut self,
        Member { job, buckets, .. }: &Member<'_>,
        into: &mut Outcomes,
    ) -> Option<()> {
        let takes = job.tasks.iter().map(|it| PlainTake::of(&it.policy, it.operation, self.now));
        // Inlined, so that a group's trial works out no more than whether each take fits.
        PlainTake::all(
            takes,
            into,
            #[inline(always)]
            |index, take| self.buckets[usize::from(buckets[index])].snapshot.bucket.take(take),
        )
    }

    fn apply(&mut self, Member { job, buckets, .. }: &Member<'_>) -> Outcomes {
        let take = |&bucket: &u16| self.buckets[usize::from(bucket)].snapshot.bucket.take_state();
        let mut states: SmallVec<[_; 2]> = buckets.iter().map(take).collect();
        let outcomes = match (&job.tasks[..], &mut states[..]) {
            ([task], [state]) => {
                let outcome = engine::apply_one(state, &task.policy, task.operation, self.now);
                Outcomes::from_buf([outcome])
            }
            (tasks, states) => {
                let work = states.iter_mut().zip(tasks);
                engine::apply(work.map(|(state, it)| (state, &it.policy, it.operation, self.now)))
            }
        };
        for ((&bucket, task), state) in buckets.iter().zip(&job.tasks).zip(states) {
            self.buckets[usize::from(bucket)].snapshot.bucket.update(&task.policy, state);
        }
        outcomes
    }
}
