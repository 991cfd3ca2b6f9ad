use std::time::{Duration, SystemTime};

use smallvec::SmallVec;

use super::memory::Stored;
use crate::clock::Clock;
use crate::engine::{self, BucketState, Outcomes, Step, codec};
use crate::error::{Error, Result};
use crate::time::{HOUR, Micros, SECOND, since_epoch};

/// What a [`Store`](super::Store) is asked to do: one operation on each of one or more buckets.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) steps: &'a [Step<'a>],
    pub(crate) clock: &'a Clock,
}

/// The answer to a [`Call`].
#[derive(Debug)]
pub struct Reply(pub(crate) Response);

#[derive(Debug)]
pub(crate) enum Response {
    /// Boxed, since it passes through many futures.
    Applied(Box<Answer>),
    /// Nothing was applied, since the buckets are on different shards. They must be asked apart.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Split,
}

#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) outcomes: Outcomes,
    /// Each bucket after the call. `None` if the call passed, and a later one of its batch has it.
    pub(crate) snapshots: SmallVec<[Option<Snapshot>; 2]>,
}

/// A bucket's state, as a store has reported it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) bucket: Stored,
    /// A long log has only the records that its calls needed. The others' tokens then seem to have
    /// been taken later than they were.
    pub(crate) is_abridged: bool,
}

impl Snapshot {
    pub(crate) fn whole(step: &Step<'_>, state: BucketState) -> Self {
        Self { bucket: Stored::new(step.policy, state), is_abridged: false }
    }
}

/// A change for a store to make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    /// Sets the value of a key.
    Put {
        /// One of the call's keys.
        key: String,
        /// The bucket's new state.
        value: Vec<u8>,
        /// The value may be dropped after this long. Keeping it longer changes no answer.
        ttl: Duration,
    },
    /// Removes a key, if it is there.
    Delete {
        /// One of the call's keys.
        key: String,
    },
}

impl Call<'_> {
    /// The names of the call's buckets: distinct, and printable ASCII.
    pub fn keys(&self) -> impl Iterator<Item = String> {
        self.steps.iter().map(|step| bucket_name("", step))
    }

    /// Decides the call, given the store's time and the value under each of its keys, in order.
    ///
    /// # Errors
    ///
    /// If a value is foreign or in a newer format. Nothing should be written then.
    pub fn evaluate(
        &self,
        now: SystemTime,
        stored: impl IntoIterator<Item = Option<impl AsRef<[u8]>>>,
    ) -> Result<(Reply, Vec<Write>)> {
        let now = since_epoch(self.clock.manual().map_or(now, |clock| clock.now()));
        let keys: Vec<_> = self.keys().collect();
        let read = keys.iter().zip(stored).map(|(key, value)| {
            value.map_or(Ok(BucketState::default()), |value| codec::decode(key, value.as_ref()))
        });
        let mut states = read.collect::<Result<Vec<_>>>()?;
        if states.len() < keys.len() {
            let (given, needed) = (states.len(), keys.len());
            return Err(Error::invalid(format!("the store gave {given} values for {needed} keys")));
        }

        let buckets = states.iter_mut().zip(self.steps);
        let outcomes =
            engine::apply(buckets.map(|(l, step)| (l, step.policy, step.operation, now)));
        let changed = keys.into_iter().zip(&states).zip(&outcomes).filter(|(_, o)| o.wrote);
        let writes = changed.map(|((key, state), _)| self.write(key, state, now)).collect();
        let snapshots =
            self.steps.iter().zip(states).map(|(step, it)| Some(Snapshot::whole(step, it)));
        let answer = Box::new(Answer { outcomes, snapshots: snapshots.collect() });
        Ok((Reply(Response::Applied(answer)), writes))
    }

    fn write(&self, key: String, state: &BucketState, now: Micros) -> Write {
        let life = Duration::from_micros(state.expires().saturating_sub(now));
        if life.is_zero() {
            return Write::Delete { key };
        }
        // A manual clock may stand still while the store's own runs on.
        let margin = if self.clock.manual().is_some() { HOUR } else { SECOND };
        Write::Put { key, value: codec::encode(state), ttl: life + margin }
    }
}

/// `prefix{first part}:other parts:policy`. The braces are a Redis Cluster's hash tag.
pub(super) fn bucket_name(prefix: &str, Step { policy, key, .. }: &Step<'_>) -> String {
    let mut name =
        String::with_capacity(prefix.len() + key.as_bytes().len() + policy.name().len() + 8);
    name.push_str(prefix);
    name.push('{');
    for (index, part) in key.escaped_parts().enumerate() {
        part.for_each(|piece| name.push_str(piece));
        if index == 0 {
            name.push('}');
        }
        name.push(':');
    }
    name.push_str(&policy.prepared().escaped_name);
    name
}

/// The inverse of [`bucket_name`], for a bucket of this policy's rates or of its slots.
#[cfg(all(feature = "redis", feature = "http"))]
pub(super) fn key_in_name(prefix: &str, policy: &crate::Policy, name: &str) -> Option<crate::Key> {
    let name = name.strip_prefix(prefix)?.strip_prefix('{')?;
    let name = name.strip_suffix("#slots").unwrap_or(name);
    let (first, others) = name.strip_suffix(&policy.prepared().escaped_name)?.split_once("}:")?;
    let parts = || std::iter::once(first).chain(others.split_terminator(':'));
    let key = crate::Key::from_escaped_parts(parts())?;
    let is_ours = (others.is_empty() || others.ends_with(':'))
        && key.escaped_parts().map(String::from_iter).eq(parts());
    is_ours.then_some(key)
}
