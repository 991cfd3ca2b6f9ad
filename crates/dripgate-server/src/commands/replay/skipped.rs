//! The lines that were not replayed: how many for each reason, and the first few.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use super::log_line::SkipReason;
use crate::commands::output::printable;

const SAMPLES_KEPT: usize = 3;
const SAMPLE_BYTES: usize = 200;

impl SkipReason {
    /// Whether the line told of a request, which a rule might have refused.
    pub(super) fn loses_a_request(self) -> bool {
        use SkipReason::{AmbiguousClient, Late, NoAddress, NoMessage, NoTime};
        matches!(self, Late | NoTime | NoAddress | AmbiguousClient | NoMessage)
    }

    /// What follows "the line".
    pub(super) fn phrase(self) -> &'static str {
        match self {
            Self::UnknownFormat => "is in no known format",
            Self::NoRequest => "holds no HTTP request",
            Self::NoTime => "has no readable time with its offset from UTC",
            Self::NoAddress => "has no IP address for its client",
            Self::AmbiguousClient => {
                "begins with two fields that could each be the client (give `--client-field \
                 first` if a proxy or a host follows the client, or `--client-field second` if \
                 the host comes first)"
            }
            Self::NoMessage => "lacks its message (give journalctl `--all` to keep long ones)",
            Self::TooLong => "is longer than 1 MiB",
            Self::Unfinished => "ends the log in the middle of a split line",
            Self::Late => "is too far out of order",
        }
    }
}

#[derive(Serialize)]
pub(super) struct Sample {
    pub(super) file: String,
    pub(super) line: u64,
    pub(super) text: String,
}

#[derive(Serialize)]
pub(super) struct SkippedLines {
    pub(super) reason: SkipReason,
    pub(super) count: u64,
    pub(super) samples: Vec<Sample>,
}

impl SkippedLines {
    /// For a log that has no other lines.
    pub(super) fn complaint(&self, file: &str) -> String {
        let (Sample { line, text, .. }, phrase) = (&self.samples[0], self.reason.phrase());
        format!(
            "{file} has no line that can be replayed. Line {line} {phrase}:\n  {}",
            printable(text)
        )
    }
}

#[derive(Default)]
pub(super) struct Skipped(pub(super) BTreeMap<SkipReason, SkippedLines>);

impl Skipped {
    fn lines(&mut self, reason: SkipReason) -> &mut SkippedLines {
        self.0.entry(reason).or_insert(SkippedLines { reason, count: 0, samples: Vec::new() })
    }

    pub(super) fn add<'a>(
        &mut self,
        reason: SkipReason,
        line: u64,
        text: impl FnOnce() -> Cow<'a, str>,
    ) {
        let lines = self.lines(reason);
        lines.count += 1;
        if lines.samples.len() < SAMPLES_KEPT {
            let text = text();
            let kept = &text[..text.floor_char_boundary(SAMPLE_BYTES)];
            let shown = without_queries(kept);
            let lacks_mark = kept.len() < text.len() && !shown.ends_with('…');
            let text = shown + if lacks_mark { "…" } else { "" };
            lines.samples.push(Sample { file: String::new(), line, text });
        }
    }

    /// Takes in the lines of a part, once `place` has said where each sample stands in the whole.
    pub(super) fn absorb(&mut self, part: Self, place: impl Fn(&mut Sample)) {
        for (reason, mut theirs) in part.0 {
            let lines = self.lines(reason);
            theirs.samples.iter_mut().for_each(&place);
            lines.count += theirs.count;
            lines.samples.append(&mut theirs.samples);
            lines.samples.truncate(SAMPLES_KEPT);
        }
    }

    /// The lines that best tell why none was replayed. A container's log begins with other talk, so
    /// those that told of a request come before the earliest.
    pub(super) fn most_telling(&self) -> Option<&SkippedLines> {
        self.0.values().min_by_key(|it| (!it.reason.loses_a_request(), it.samples[0].line))
    }
}

/// A query may hold a credential. Some logs give it a field of its own, with no `?` before it.
fn without_queries(line: &str) -> String {
    let (mut kept, mut rest) = (String::new(), line);
    while let Some(mark) = rest.find(['?', '=']) {
        kept += &rest[..=mark];
        kept += "…";
        let is_end =
            |&(at, it): &(usize, &str)| at > mark && (it != "\"" || !rest[..at].ends_with('\\'));
        rest = rest.match_indices([' ', '\t', '"']).find(is_end).map_or("", |(at, _)| &rest[at..]);
    }
    kept + rest
}
