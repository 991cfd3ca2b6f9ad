//! Lists a policy's buckets, holding each lock only briefly.

use super::slot::Fingerprint;
use super::{MemoryStore, Shards};
use crate::key::Key;
use crate::policy::Policy;
use crate::store::listing::{KEYS_PER_STEP, Position, Progress, Visit};
use crate::time::Micros;

/// As [`MemoryStore::with_max_buckets`], but it also keeps the text of long keys, to list them by.
pub fn listable_memory(max_buckets: usize) -> MemoryStore {
    MemoryStore(Shards::with_names(max_buckets, true))
}

impl MemoryStore {
    pub(crate) fn list(
        &self,
        policy: &Policy,
        position: &mut Position,
        now: Micros,
        visit: Visit<'_>,
    ) -> Progress {
        let shards = self.0.shards();
        if let Some(shard) = shards.get(position.shard).map(|shard| shard.lock()) {
            let (slots, next) = shard.table.stretch(position.cursor as u32, KEYS_PER_STEP);
            for (slot, hash) in slots {
                if slot.stored.policy().is_some_and(|writer| writer.name() == policy.name()) {
                    let key = short_key(slot.key).or_else(|| shard.names.as_ref()?.get(hash));
                    visit(key, &slot.stored.state(), now);
                }
            }
            position.move_to(next.into());
        }
        Progress::at(*position, shards.len(), position.cursor as f64 / f64::from(u32::MAX))
    }
}

/// The inverse of [`Key::as_number`]. A digest's last byte gives a length that no short key has.
fn short_key(fingerprint: Fingerprint) -> Option<Key> {
    let [text @ .., length] = fingerprint.to_le_bytes();
    text.get(..usize::from(length).checked_sub(1)?).map(Key::from_bytes)
}
