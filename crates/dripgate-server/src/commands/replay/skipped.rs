//! The lines that were not replayed: how many for each reason, and the first few.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use super::log_line::ParseError;
use crate::commands::output::printable;

const SAMPLES_KEPT: usize = 3;
const SAMPLE_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SkipReason {
    Unparsed(ParseError),
    Unfinished,
    Late,
}

impl SkipReason {
    /// Whether the line told of a request, which a rule might have refused.
    pub(super) fn loses_a_request(self) -> bool {
        use ParseError::{AmbiguousClient, NoAddress, NoMessage, NoTime};
        matches!(
            self,
            Self::Late | Self::Unparsed(NoTime | NoAddress | AmbiguousClient | NoMessage)
        )
    }

    /// Its name in JSON, and the phrase that follows "the line".
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Unparsed(ParseError::UnknownFormat) => {
                ("unknown_format", "is in no known format")
            }
            Self::Unparsed(ParseError::NoRequest) => ("no_request", "holds no HTTP request"),
            Self::Unparsed(ParseError::NoTime) => {
                ("no_time", "has no readable time with its offset from UTC")
            }
            Self::Unparsed(ParseError::NoAddress) => {
                ("no_address", "has no IP address for its client")
            }
            Self::Unparsed(ParseError::AmbiguousClient) => (
                "ambiguous_client",
                "begins with two fields that could each be the client (give `--client-field \
                 first` if a proxy or a host follows the client, or `--client-field second` if \
                 the host comes first)",
            ),
            Self::Unparsed(ParseError::NoMessage) => {
                ("no_message", "lacks its message (give journalctl `--all` to keep long ones)")
            }
            Self::Unparsed(ParseError::TooLong) => ("too_long", "is longer than 1 MiB"),
            Self::Unfinished => ("unfinished", "ends the log in the middle of a split line"),
            Self::Late => ("late", "is too far out of order"),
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
    reason: &'static str,
    #[serde(skip)]
    pub(super) phrase: &'static str,
    pub(super) count: u64,
    pub(super) samples: Vec<Sample>,
}

impl SkippedLines {
    /// For a log that has no other lines.
    pub(super) fn complaint(&self, file: &str) -> String {
        let (Sample { line, text, .. }, phrase) = (&self.samples[0], self.phrase);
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
        let (name, phrase) = reason.words();
        let none = SkippedLines { reason: name, phrase, count: 0, samples: Vec::new() };
        self.0.entry(reason).or_insert(none)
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
    pub(super) fn most_telling(&self) -> Option<(&SkipReason, &SkippedLines)> {
        self.0
            .iter()
            .min_by_key(|(reason, lines)| (!reason.loses_a_request(), lines.samples[0].line))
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
