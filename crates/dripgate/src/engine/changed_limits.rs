//! Carries usage over when a bucket meets a policy other than the one that wrote it last.
//!
//! Each version of a limit keeps an entry of its own, and is told what the others charge. So when
//! two versions alternate, the smaller or shorter one cannot erase what the other still counts.

use super::ledger::{Entry, Ledger};
use crate::algorithm::{Kind, Log, MAX_USED, Shape, Spec, Usage};
use crate::policy::Policy;
use crate::time::Micros;

/// The count of entries is stored in one byte.
const MAX_ENTRIES: usize = 255;

impl Shape {
    /// A window counts use the same way whatever its capacity, so that is no part of its version.
    fn is_same_version(&self, other: &Self) -> bool {
        (self.id, self.kind, self.period) == (other.id, other.kind, other.period)
            && (self.capacity == other.capacity || !self.kind.refills())
    }
}

impl Ledger {
    /// Whether the entries are the policy's limits and nothing else.
    #[inline]
    pub(super) fn fits(&self, policy: &Policy) -> bool {
        let specs = policy.specs();
        self.entries.len() == specs.len()
            && std::iter::zip(&self.entries, specs)
                .all(|(entry, spec)| entry.shape.is_same_version(&spec.shape) && entry.unseen == 0)
    }

    /// A copy with an entry for each of the policy's limits, followed by the other live entries.
    pub(super) fn arranged_for(&self, policy: &Policy, now: Micros) -> Self {
        let live = || self.entries.iter().filter(move |entry| entry.expires > now);
        let specs = policy.specs();
        let own = specs.iter().map(|spec| {
            let newest = live().find(|entry| entry.shape.id == spec.shape.id);
            let same = live().find(|entry| entry.shape.is_same_version(&spec.shape));
            let (usage, log, expires) = match newest {
                Some(newest) => {
                    let (usage, log) = carry_over(spec, same, newest);
                    (usage, log, Micros::MAX)
                }
                None => (Usage::default(), Log::default(), 0),
            };
            Entry { shape: spec.shape, unseen: 0, expires, usage, log }
        });
        let others = live()
            .filter(|entry| !specs.iter().any(|spec| entry.shape.is_same_version(&spec.shape)));
        let entries = own.chain(others.cloned()).take(MAX_ENTRIES).collect();
        Self { banned_until: self.banned_until, entries }
    }
}

/// The usage of a limit as of the last write to any version of it.
fn carry_over(spec: &Spec, same: Option<&Entry>, newest: &Entry) -> (Usage, Log) {
    // Once its window is over, an entry knows less than the newest one.
    let is_window = matches!(spec.shape.kind, Kind::Fixed | Kind::Calendar);
    let same = same.filter(|same| !is_window || newest.usage.at < same.usage.extra);
    let source = same.unwrap_or(newest);
    let mut log = source.log.clone();
    let mut usage = match same {
        Some(same) => spec.advance(same.usage, &log, newest.usage.at.max(same.usage.at)),
        None => spec.adopt(newest.shape, newest.usage),
    };
    if same.is_some() {
        log.trim(spec, usage);
    }
    let debt = (usage.used.saturating_sub(source.shape.capacity))
        .max(newest.usage.used.saturating_sub(newest.shape.capacity));
    match u64::try_from(source.unseen) {
        Ok(charged) => spec.charge(&mut usage, &mut log, charged),
        Err(_) => spec.give_back(&mut usage, &mut log, source.unseen.unsigned_abs()),
    }
    // A lowered limit locks a caller out for its own refill at most, plus what the caller owes.
    if spec.shape.kind.refills() {
        usage.used = usage.used.min(spec.shape.capacity + debt);
    }
    (usage, log)
}

/// Passes a charge on to the other versions of a limit. The entry that made it lasts as long as they
/// do, or their usage would be carried over to it a second time.
pub(super) fn tell_other_versions(entry: &mut Entry, others: &mut [Entry], charged: i64) {
    for other in others.iter_mut().filter(|other| other.shape.id == entry.shape.id) {
        other.unseen = (other.unseen + charged).clamp(-(MAX_USED as i64), MAX_USED as i64);
        entry.expires = entry.expires.max(other.expires);
    }
}
