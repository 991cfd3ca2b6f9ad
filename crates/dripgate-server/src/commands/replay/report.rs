//! What a replay found. This is also its JSON.

use std::cmp::Reverse;

use dripgate::Key;
use jiff::Timestamp;
use serde::Serialize;

use super::log_line::SkipReason;
use super::skipped::{Skipped, SkippedLines};
use super::suggest::Suggestion;
use super::tally::{ClientTally, RuleTally, Tally, Totals};
use super::timeline::{Slice, timestamp};
use crate::text::counted;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) totals: Totals,
    pub(super) skipped: u64,
    pub(super) from: Timestamp,
    pub(super) to: Timestamp,
    pub(super) slice_seconds: u64,
    pub(super) notes: Vec<String>,
    pub(super) rules: Vec<RuleReport>,
    pub(super) skipped_lines: Vec<SkippedLines>,
}

#[derive(Serialize)]
pub(super) struct RuleReport {
    pub(super) name: String,
    pub(super) shadow: bool,
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) banned: u64,
    pub(super) delayed: u64,
    pub(super) clients: u64,
    pub(super) refused_clients: u64,
    pub(super) notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) suggestions: Vec<Suggestion>,
    pub(super) most_refused: Vec<RefusedClient>,
    pub(super) timeline: Vec<Slice>,
}

#[derive(Serialize)]
pub(super) struct RefusedClient {
    pub(super) key: String,
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) first_refused: Timestamp,
    pub(super) last_refused: Timestamp,
}

impl Report {
    pub(super) fn new(tally: &Tally, skipped: Skipped, clients_shown: usize, zone: &str) -> Self {
        let mut notes = tally.caveats.notes(zone);
        notes.extend(skipped.0.get(&SkipReason::Late).map(|lines| note_on_late(lines.count)));
        let rules = tally.rules.values().map(|it| RuleReport::new(it, tally, clients_shown));
        let skipped_lines = Vec::from_iter(skipped.0.into_values());
        Self {
            totals: tally.totals,
            skipped: skipped_lines.iter().map(|lines| lines.count).sum(),
            from: timestamp(tally.span.first),
            to: timestamp(tally.span.last),
            slice_seconds: tally.span.step().as_secs(),
            notes,
            rules: rules.collect(),
            skipped_lines,
        }
    }

    pub(super) fn skipped_for(&self, is_counted: fn(SkipReason) -> bool) -> u64 {
        self.skipped_lines.iter().filter(|it| is_counted(it.reason)).map(|it| it.count).sum()
    }
}

fn note_on_late(count: u64) -> String {
    format!(
        "{} came too late to be replayed. If logs were joined, as by `zcat access.log* |`, name \
         the files instead, and they are merged by time. If one log is that far out of order, \
         widen --window.",
        counted(count, "request")
    )
}

impl RuleReport {
    fn new(own: &RuleTally, tally: &Tally, clients_shown: usize) -> Self {
        let mut refused = Vec::from_iter(own.clients.iter().filter(|(_, it)| it.refused > 0));
        refused.sort_by_key(|(_, client)| Reverse(client.refused));
        let describe = |(key, client): &(&Key, &ClientTally)| RefusedClient {
            key: key.to_string(),
            requests: client.requests,
            refused: client.refused,
            first_refused: timestamp(client.first_refused),
            last_refused: timestamp(client.last_refused),
        };
        let timeline = own.timeline.slices(&tally.span);
        let is_by_name = own.clients.is_empty() && own.rule.patterns().is_empty();
        let on_slots = (own.rule.has_in_flight()).then(|| {
            "Its `in_flight` limit is left out: each request ends at once here.".to_owned()
        });
        Self {
            name: own.rule.name().to_owned(),
            shadow: own.rule.is_shadow(),
            requests: timeline.iter().map(|slice| slice.requests).sum(),
            refused: timeline.iter().map(|slice| slice.refused).sum(),
            banned: own.banned,
            delayed: own.delayed,
            clients: own.clients.len() as u64,
            refused_clients: refused.len() as u64,
            notes: match is_by_name {
                true => vec!["It has no `match`, so no log can show its use.".to_owned()],
                false => tally.details.missed_by(&own.rule).into_iter().chain(on_slots).collect(),
            },
            suggestions: Vec::new(),
            most_refused: refused.iter().take(clients_shown).map(describe).collect(),
            timeline,
        }
    }
}
