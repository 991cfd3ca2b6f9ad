//! A map whose clones share what they have in common, so that one change copies little.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::Exception;

const SHARDS: usize = 256;
/// 128 KiB, in which 100,000 keys set a tenth of the bits.
const FILTER_WORDS: usize = 1 << 14;

pub(super) type Values = SmallVec<[Arc<Exception>; 1]>;

/// Holds several exceptions for a key.
#[derive(Clone, Default)]
pub(super) struct ShardedMap<K> {
    /// Empty until the first key comes.
    shards: Vec<Arc<HashMap<K, Values>>>,
    /// A bit for the hash of each key that has been here. Most other keys then take one read, not three.
    filter: Arc<[u64]>,
    values: usize,
    hasher: RandomState,
}

impl<K: Clone + Eq + Hash> ShardedMap<K> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.values == 0
    }

    /// A key's shard, and its word and bit in the filter.
    #[inline]
    fn place_of(&self, key: impl Hash) -> (usize, usize, u64) {
        let hash = self.hasher.hash_one(key);
        ((hash >> 32) as usize % SHARDS, (hash >> 40) as usize % FILTER_WORDS, 1 << (hash >> 58))
    }

    #[inline]
    pub(super) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> &[Arc<Exception>]
    where
        K: Borrow<Q>,
    {
        let (position, word, bit) = self.place_of(key);
        if self.filter.get(word).is_none_or(|bits| bits & bit == 0) {
            return &[];
        }
        self.shards[position].get(key).map_or(&[], SmallVec::as_slice)
    }

    /// Changes the values of one key.
    pub(super) fn edit(&mut self, key: K, edit: impl FnOnce(&mut Values)) {
        if self.shards.is_empty() {
            self.shards.resize_with(SHARDS, Arc::default);
            self.filter = vec![0; FILTER_WORDS].into();
        }
        let (position, word, bit) = self.place_of(&key);
        if self.filter[word] & bit == 0 {
            Arc::make_mut(&mut self.filter)[word] |= bit;
        }
        let shard = Arc::make_mut(&mut self.shards[position]);
        let mut values = shard.remove(&key).unwrap_or_default();
        self.values -= values.len();
        edit(&mut values);
        self.values += values.len();
        if !values.is_empty() {
            shard.insert(key, values);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &Arc<Exception>)> {
        let lists = self.shards.iter().flat_map(|shard| shard.iter());
        lists.flat_map(|(key, values)| values.iter().map(move |value| (key, value)))
    }
}
