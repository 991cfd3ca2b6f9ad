//! What is wrong with a set of rules, where, and the way out.

use std::fmt;
use std::ops::Range;

use super::secrets::{self, mask};
use crate::error::quoted;
use crate::limit::Flaw;
use crate::rate::Misread;

/// The most of a line that a report shows on either side of the fault.
const EXCERPT_CHARS: usize = 100;
const MESSAGE_CHARS: usize = 400;

/// Why rules could not be read or built.
///
/// It displays as a report with the file, line, column and a suggestion, where those are known.
#[derive(Clone)]
pub struct RulesError(Box<Report>);

#[derive(Clone, Default)]
struct Report {
    message: String,
    help: Option<String>,
    span: Option<Range<usize>>,
    /// The part of a longer text that is at fault.
    word: Option<String>,
    /// Where the file may begin to give a secret, up to the end of that line.
    secret_from: Option<usize>,
    file: Option<String>,
    excerpt: Option<Excerpt>,
}

#[derive(Clone)]
struct Excerpt {
    line: usize,
    column: usize,
    before: String,
    fault: String,
    after: String,
}

impl RulesError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Report { message: message.into(), ..Report::default() }))
    }

    pub(crate) fn at(span: Range<usize>, message: impl Into<String>) -> Self {
        Self::new(message).spanning(span)
    }

    fn about(problem: &str, word: &str) -> Self {
        let mut error = Self::new(format!("{problem} {}", quoted(word)));
        error.0.word = Some(word.to_owned());
        error
    }

    pub(crate) fn misread(Misread { word, problem, advice }: Misread) -> Self {
        Self::about(problem, &word).with_help(advice)
    }

    /// Points at the faulty word of `text`, which stands at `span`, or else at all of it.
    pub(crate) fn within(self, text: &str, span: Range<usize>) -> Self {
        let word = self.0.word.as_ref().filter(|word| !word.is_empty() && span.len() == text.len());
        let narrowed = word.and_then(|word| {
            let start = span.start + text.rfind(word)?;
            Some(start..start + word.len())
        });
        self.spanning(narrowed.unwrap_or(span))
    }

    /// An error for a word that is none of `known`, with the likeliest one as its suggestion.
    pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> Self {
        let error = Self::about(&format!("unknown {what}"), word);
        match closest(word, known.iter().copied()) {
            Some(meant) => error.with_help(format!("did you mean {meant:?}?")),
            None if known.is_empty() => error,
            None => error.with_help(format!("expected one of: {}", known.join(", "))),
        }
    }

    pub(crate) fn of_limit(Flaw { problem, advice }: Flaw) -> Self {
        advice.into_iter().fold(Self::new(problem), Self::with_help)
    }

    /// Says which rule is at fault, for rules that have no file to point into.
    pub(crate) fn in_rule(mut self, name: &str) -> Self {
        if self.0.span.as_ref().is_none_or(|span| span.end == 0) {
            self.0.message = format!("rule {name:?}: {}", self.0.message);
        }
        self
    }

    pub(crate) fn spanning(mut self, span: Range<usize>) -> Self {
        self.0.span = Some(span);
        self
    }

    /// Moves the span from an excerpt of a file to the file itself.
    pub(super) fn moved(mut self, place: impl Fn(Range<usize>) -> Range<usize>) -> Self {
        self.0.span = self.0.span.take().map(place);
        self
    }

    /// Adds the way out, which the report shows beside the fault.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Masks the line from this offset of the file on.
    pub(super) fn secret_from(mut self, offset: usize) -> Self {
        self.0.secret_from = Some(offset);
        self
    }

    /// Places the error in the file that its span refers to, and masks the secrets there.
    pub(crate) fn in_file(mut self, name: &str, text: &str) -> Self {
        let report = &mut *self.0;
        report.file = Some(name.to_owned());
        let Some(span) = report.span.clone() else { return self };
        let (start, line) = line_at(text, span.start);
        let given = report.secret_from.map(|offset| offset.saturating_sub(start));
        let secret = given.into_iter().chain(secrets::start_in(line)).min().unwrap_or(line.len());
        let (open, secret) = line.split_at(line.floor_char_boundary(secret));
        let mut line = open.to_owned() + &mask(secret);
        for value in secrets::key_values(text) {
            let texts = [&mut line, &mut report.message].into_iter().chain(&mut report.help);
            for text in texts.filter(|text| text.contains(&value)) {
                *text = text.replace(&value, &mask(&value));
            }
        }
        report.excerpt = Some(Excerpt::new(&[&text[..start], &line].concat(), span));
        self
    }

    /// What is wrong and the way out, for a report that gives the place itself.
    pub(crate) fn line_of_text(&self) -> String {
        let help = self.help().map(|help| format!("; {help}")).unwrap_or_default();
        printable(self.message().chars().take(MESSAGE_CHARS).chain(help.chars()))
    }

    /// What is wrong, without the place or the suggestion.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The suggested way out.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The line of the fault, from 1.
    pub fn line(&self) -> Option<usize> {
        self.0.excerpt.as_ref().map(|excerpt| excerpt.line)
    }

    /// The column of the fault, in characters from 1.
    pub fn column(&self) -> Option<usize> {
        self.0.excerpt.as_ref().map(|excerpt| excerpt.column)
    }
}

impl Excerpt {
    fn new(text: &str, span: Range<usize>) -> Self {
        let start = text.floor_char_boundary(span.start);
        let (head, tail) = text.split_at(start);
        let before = head.rsplit('\n').next().unwrap_or_default().trim_start_matches('\u{feff}');
        let rest = tail.lines().next().unwrap_or_default();
        let (fault, after) = rest.split_at(rest.floor_char_boundary(span.len()));
        let column = before.chars().count() + 1;
        Self {
            line: head.matches('\n').count() + 1,
            column,
            before: printable(before.chars().skip(column.saturating_sub(EXCERPT_CHARS))),
            fault: printable(fault.chars().take(EXCERPT_CHARS)),
            after: printable(after.chars().take(EXCERPT_CHARS)),
        }
    }
}

/// The line that holds the byte at `offset`, and where it starts.
pub(super) fn line_at(text: &str, offset: usize) -> (usize, &str) {
    let start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |end| end + 1);
    (start, text[start..].lines().next().unwrap_or_default())
}

/// One character for each, so that the marks line up and no terminal obeys the file.
fn printable(text: impl Iterator<Item = char>) -> String {
    text.map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl fmt::Display for RulesError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { message, help, file, excerpt, .. } = &*self.0;
        f.write_str(&printable(message.chars().take(MESSAGE_CHARS)))?;
        if let Some(file) = file {
            write!(f, "\n  --> {file}")?;
        }
        let help = help.as_ref().map(|help| printable(help.chars().take(MESSAGE_CHARS)));
        let Some(Excerpt { line, column, before, fault, after }) = excerpt else {
            return help.map_or(Ok(()), |help| write!(f, "\n  help: {help}"));
        };
        let gutter = " ".repeat(line.to_string().len());
        let indent = " ".repeat(before.chars().count());
        let marks = "^".repeat(fault.chars().count().max(1));
        write!(f, ":{line}:{column}\n{line} | {before}{fault}{after}\n{gutter} | {indent}{marks}")?;
        help.map_or(Ok(()), |help| write!(f, " {help}"))
    }
}

// `main` and `unwrap` print errors with `Debug`, and their readers want the report too.
impl fmt::Debug for RulesError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for RulesError {}

/// The known word that `word` is likeliest a misspelling of.
pub fn closest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(EXCERPT_CHARS).flat_map(char::to_lowercase).collect();
    known
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|(slips, candidate)| *slips <= candidate.len().div_ceil(3))
        .min_by_key(|(slips, _)| *slips)
        .map(|(_, candidate)| candidate)
}
