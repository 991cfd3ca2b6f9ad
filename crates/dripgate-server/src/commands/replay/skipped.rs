//! The lines that were not replayed: how many for each reason, and the first few.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use super::log_line::ParseError;

const SAMPLES_KEPT: usize = 3;
const SAMPLE_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    Flawed(ParseError),
    TooLong,
    Late,
}

impl Reason {
    /// Its name in JSON.
    pub(super) fn name(self) -> &'static str {
        self.words().0
    }

    /// What follows "the line".
    pub(super) fn phrase(self) -> &'static str {
        self.words().1
    }

    /// Whether the line told of a request, which a rule might have refused.
    pub(super) fn loses_a_request(self) -> bool {
        matches!(self, Self::Late | Self::Flawed(ParseError::NoTime | ParseError::NoAddress))
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Flawed(ParseError::UnknownFormat) => ("unknown_format", "is in no known format"),
            Self::Flawed(ParseError::NoRequest) => ("no_request", "holds no HTTP request"),
            Self::Flawed(ParseError::NoTime) => {
                ("no_time", "has no readable time with its offset from UTC")
            }
            Self::Flawed(ParseError::NoAddress) => {
                ("no_address", "has no IP address for its client")
            }
            Self::TooLong => ("too_long", "is longer than 1 MiB"),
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

#[derive(Default)]
pub(super) struct Lines {
    pub(super) count: u64,
    pub(super) samples: Vec<Sample>,
}

#[derive(Default)]
pub(super) struct Skipped(pub(super) BTreeMap<Reason, Lines>);

impl Skipped {
    pub(super) fn add<'a>(
        &mut self,
        reason: Reason,
        line: u64,
        text: impl FnOnce() -> Cow<'a, str>,
    ) {
        let lines = self.0.entry(reason).or_default();
        lines.count += 1;
        if lines.samples.len() < SAMPLES_KEPT {
            let text = text();
            let kept = &text[..text.floor_char_boundary(SAMPLE_BYTES)];
            let text = format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" });
            lines.samples.push(Sample { file: String::new(), line, text });
        }
    }

    /// Takes in the lines of a part, once `place` has said where each sample stands in the whole.
    pub(super) fn absorb(&mut self, part: Self, place: impl Fn(&mut Sample)) {
        for (reason, mut theirs) in part.0 {
            let lines = self.0.entry(reason).or_default();
            theirs.samples.iter_mut().for_each(&place);
            lines.count += theirs.count;
            lines.samples.append(&mut theirs.samples);
            lines.samples.truncate(SAMPLES_KEPT);
        }
    }

    pub(super) fn first(&self) -> Option<(Reason, &Sample)> {
        let firsts =
            self.0.iter().filter_map(|(reason, lines)| Some((*reason, lines.samples.first()?)));
        firsts.min_by_key(|(_, sample)| sample.line)
    }
}
