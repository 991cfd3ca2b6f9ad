//! The heaviest callers of one limit, in memory that does not grow with the store.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub(crate) struct Ranking {
    pub(crate) name: String,
    /// How many buckets had any of the limit in use.
    pub(crate) callers: u64,
    pub(crate) top: Vec<CallerUsage>,
    /// A caller who has used no more than this cannot get into the list.
    #[serde(skip)]
    floor: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CallerUsage {
    /// As logs show it. `None` if the memory store had no room for its text.
    pub(crate) key: Option<String>,
    pub(crate) name: String,
    pub(crate) used: u64,
    pub(crate) capacity: u64,
    pub(crate) banned: bool,
}

impl Ranking {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), callers: 0, top: Vec::new(), floor: 0 }
    }

    /// Counts a caller, and says whether it is worth adding.
    pub(super) fn count(&mut self, used: u64) -> bool {
        self.callers += 1;
        used > self.floor
    }

    pub(super) fn add(&mut self, caller: CallerUsage, top: usize) {
        self.top.push(caller);
        if self.top.len() >= 2 * top {
            self.trim(top);
        }
    }

    pub(super) fn merge(&mut self, other: Self, top: usize) {
        self.callers += other.callers;
        self.top.extend(other.top);
        self.trim(top);
    }

    /// Puts the heaviest first, and keeps `top` of them. SCAN may give a key twice.
    pub(super) fn trim(&mut self, top: usize) {
        self.top.sort_unstable_by(|a, b| b.used.cmp(&a.used).then_with(|| a.name.cmp(&b.name)));
        let (mut seen, met) = (HashSet::default(), self.top.len());
        self.top.retain(|caller| caller.key.clone().is_none_or(|key| seen.insert(key)));
        self.callers -= (met - self.top.len()) as u64;
        self.top.truncate(top);
        self.floor = self.top.get(top - 1).map_or(0, |last| last.used);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_met_twice_is_listed_once_and_takes_no_other_callers_place() {
        let mut ranking = Ranking::new("day");
        for (key, used) in [("a", 9), ("a", 8), ("a", 9), ("a", 9), ("b", 1), ("c", 2), ("d", 1)] {
            let (key, name) = (Some(key.to_owned()), key.to_owned());
            if ranking.count(used) {
                ranking.add(CallerUsage { key, name, used, capacity: 9, banned: false }, 2);
            }
        }
        ranking.trim(2);
        let top = Vec::from_iter(ranking.top.iter().map(|it| (&*it.name, it.used)));
        assert_eq!((top, ranking.callers), (vec![("a", 9), ("c", 2)], 4));
    }
}
