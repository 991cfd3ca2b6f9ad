//! The clients that were refused most of late, in bounded memory.
//!
//! This is the summary of Misra and Gries. When a table is full, a newcomer takes one off every
//! count instead of joining. A count is thus never too high, and a flood of one-off keys cannot
//! hide a client that is refused much. Each thread has a table, and their sum keeps both promises.

use std::cmp::Reverse;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use dripgate::Key;
use dripgate::http::RuleOutcome;
use foldhash::fast::RandomState;
use indexmap::{Equivalent, IndexMap};
use smol_str::SmolStr;

use super::per_thread::PerThread;

const CLIENTS_PER_THREAD: usize = 1024;
/// Counts cover this span so far, and the whole of the one before.
const SPAN: Duration = Duration::from_secs(5 * 60);

/// One for the process, as the metrics are, so that it outlives a reload.
pub(crate) static MOST_REFUSED: LazyLock<MostRefused> =
    LazyLock::new(|| MostRefused::new(Instant::now()));

/// Counts a violation against its client.
pub(super) fn observe(RuleOutcome { rule, key, outcome, .. }: RuleOutcome<'_>) {
    if outcome.is_violation() {
        MOST_REFUSED.count(rule.name(), rule.is_shadow(), key, Instant::now());
    }
}

pub(crate) struct MostRefused {
    tables: PerThread<Table>,
    started: Instant,
}

/// By whether the rule was a shadow rule, its name, and the key.
type Client = (bool, SmolStr, Key);
type Counts = IndexMap<Client, u64, RandomState>;

/// Finds a [`Client`] with nothing copied.
#[derive(Hash)]
struct ClientRef<'a>(bool, &'a str, &'a Key);

impl Equivalent<Client> for ClientRef<'_> {
    fn equivalent(&self, (is_shadow, rule, key): &Client) -> bool {
        (self.0, self.1, self.2) == (*is_shadow, rule, key)
    }
}

#[derive(Default)]
struct Table {
    span: u64,
    current: Counts,
    previous: Counts,
}

impl Table {
    fn move_to(&mut self, span: u64) {
        if span > self.span {
            let ended = std::mem::take(&mut self.current);
            self.previous = if span == self.span + 1 { ended } else { Counts::default() };
            self.span = span;
        }
    }
}

#[derive(Debug)]
pub(crate) struct RefusedKey {
    pub(crate) rule: SmolStr,
    pub(crate) key: String,
    pub(crate) is_shadow: bool,
    pub(crate) refused: u64,
}

impl MostRefused {
    fn new(started: Instant) -> Self {
        Self { tables: PerThread::default(), started }
    }

    fn count(&self, rule: &str, is_shadow: bool, key: &Key, now: Instant) {
        let mut table = self.tables.own();
        table.move_to(self.span_at(now));
        let counts = &mut table.current;
        if let Some(count) = counts.get_mut(&ClientRef(is_shadow, rule, key)) {
            *count += 1;
        } else if counts.len() < CLIENTS_PER_THREAD {
            counts.insert((is_shadow, rule.into(), key.into()), 1);
        } else {
            counts.retain(|_, count| {
                *count -= 1;
                *count > 0
            });
        }
    }

    pub(crate) fn top(&self, most: usize, now: Instant) -> Vec<RefusedKey> {
        let mut totals = Counts::default();
        for mut table in self.tables.each() {
            table.move_to(self.span_at(now));
            for (client, count) in table.current.iter().chain(&table.previous) {
                *totals.entry(client.clone()).or_default() += count;
            }
        }
        let mut ranked: Vec<_> =
            totals.into_iter().map(|(who, n)| (who.0, Reverse(n), who)).collect();
        // Those who were really refused come first.
        ranked.sort_unstable();
        let top = ranked.into_iter().take(most);
        top.map(|(is_shadow, Reverse(refused), (_, rule, key))| RefusedKey {
            is_shadow,
            rule,
            key: key.to_string(),
            refused,
        })
        .collect()
    }

    fn span_at(&self, now: Instant) -> u64 {
        now.duration_since(self.started).as_secs() / SPAN.as_secs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_keys_neither_grows_the_tables_nor_hides_a_heavy_client() {
        let now = Instant::now();
        let table = MostRefused::new(now);
        for stranger in 0..100_000u32 {
            table.count("api", false, &stranger.into(), now);
            if stranger % 100 == 0 {
                table.count("api", false, &"mallory".into(), now);
            }
        }
        let all = table.top(usize::MAX, now);
        assert!(all.len() <= CLIENTS_PER_THREAD);
        assert_eq!(all[0].key, "mallory");
        assert!((800..=1000).contains(&all[0].refused), "{:?}", all[0]);
    }

    #[test]
    fn the_refusals_on_every_thread_add_up() {
        let now = Instant::now();
        let table = MostRefused::new(now);
        let refuse = || table.count("api", false, &"alice".into(), now);
        refuse();
        std::thread::scope(|scope| drop(scope.spawn(refuse)));
        assert_eq!(Vec::from_iter(table.top(9, now).iter().map(|it| it.refused)), [2]);
    }

    #[test]
    fn refusals_are_forgotten_after_two_spans() {
        let start = Instant::now();
        let table = MostRefused::new(start);
        table.count("api", false, &"alice".into(), start);
        table.count("api", false, &"alice".into(), start + SPAN);
        let refused = |spans| table.top(1, start + SPAN * spans).first().map(|it| it.refused);
        assert_eq!([1, 2, 3].map(refused), [Some(2), Some(1), None]);
    }
}
