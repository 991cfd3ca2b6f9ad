//! A rules file's text, and the places in it.

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::{fmt, fs, io};

use serde_core::de::{DeserializeOwned, IgnoredAny};
use toml::de::{DeTable, Deserializer};

use super::error::line_at;
use super::override_batches::{Batch, Split};
use super::read::OverrideReader;
use super::spelling::is_invisible;
use super::{Result, Rules, RulesBuilder, RulesError, read};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The text of a rules file, for programs that keep sections of their own in it.
///
/// Others need only [`Rules::load`].
#[derive(Clone)]
pub struct RulesFile {
    name: String,
    text: String,
}

impl RulesFile {
    /// Wraps text that is already in memory. Errors call it `name`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into() }
    }

    /// Reads a UTF-8 file of at most 16 MiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let text = fs::File::open(path)
            .and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES + 1)))
            .map_err(|error| RulesError::new(format!("cannot read {name}: {error}")))?;
        let file = Self { name, text };
        file.check_size().map(|()| file)
    }

    /// The file's text, which spans index.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Reads the rules. Any other section is an error.
    pub fn parse(&self) -> Result<Rules> {
        self.parse_with(&[]).map(|(rules, IgnoredAny)| rules)
    }

    /// Reads the rules, and the top-level `sections` as an `S`.
    ///
    /// `S` is given a table of just those sections. Its errors are reported like the rules' own.
    pub fn parse_with<S: DeserializeOwned>(&self, sections: &[&str]) -> Result<(Rules, S)> {
        self.check_size()?;
        let split = Split::of(&self.text);
        let text = split.as_ref().map_or(&self.text, |split| &split.rest);
        let mut document =
            DeTable::parse(text).map_err(|error| self.toml_error(&error, error.span()))?;
        let (mut rules, readers) =
            read::document(document.get_ref(), sections).map_err(|error| self.place(error))?;
        for section in read::SECTIONS {
            document.get_mut().remove(section);
        }
        let own = S::deserialize(Deserializer::from(document));
        if let Some(split) = split {
            self.read_overrides(split, readers, &mut rules)?;
        }
        let rules = rules.build().map_err(|error| self.place(error))?;
        Ok((rules, own.map_err(|error| self.toml_error(&error, error.span()))?))
    }

    /// An error about the bytes `span` of the text.
    pub fn error(&self, span: Range<usize>, message: impl Into<String>) -> RulesError {
        self.place(RulesError::at(span, message))
    }

    fn check_size(&self) -> Result<()> {
        match self.text.len() as u64 {
            ..=MAX_FILE_BYTES => Ok(()),
            _ => Err(RulesError::new(format!("{} is over 16 MiB, the most for rules", self.name))),
        }
    }

    fn read_overrides(
        &self,
        split: Split,
        readers: Vec<OverrideReader>,
        rules: &mut RulesBuilder,
    ) -> Result<()> {
        let key_parts: Vec<_> = readers.iter().map(|reader| reader.key_parts).collect();
        let batches = split.into_batches(&self.text, &key_parts);
        for ((rule, mut reader), batches) in rules.rules.iter_mut().zip(readers).zip(batches) {
            rule.overrides.reserve_exact(batches.iter().map(Batch::statements).sum());
            for batch in batches {
                let (text, place) = batch.document(&self.text);
                let document = DeTable::parse(&text)
                    .map_err(|error| self.toml_error(&error, error.span().map(&place)))?;
                let overrides = reader.read_batch(document.get_ref(), place);
                rule.overrides.extend(overrides.map_err(|error| self.place(error))?);
            }
        }
        Ok(())
    }

    fn toml_error(&self, error: &toml::de::Error, at: Option<Range<usize>>) -> RulesError {
        let message = error.message();
        // Serde has only a sentence for this: "unknown field `x`, expected one of `a`, `b`".
        let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
        let span = at.clone().unwrap_or_default();
        // A value that was not expected could be anything, a secret included.
        let report = match (quoted.split_first(), message.rsplit_once(", expected ")) {
            (Some((field, known)), _) if message.starts_with("unknown field") => {
                RulesError::unknown("field", field, known).secret_from(span.end)
            }
            (_, Some((_, expected))) if message.starts_with("invalid type: string") => {
                RulesError::new(format!("expected {expected}, not text")).secret_from(span.start)
            }
            _ => RulesError::new(message),
        };
        let Some(span) = at else { return self.place(report) };
        let report = match lookalike(line_at(&self.text, span.start).1) {
            Some(cause) if report.help().is_none() => report.with_help(cause),
            _ => report,
        };
        self.place(report.spanning(span))
    }

    fn place(&self, error: RulesError) -> RulesError {
        error.in_file(&self.name, &self.text)
    }
}

/// What word processors and web pages put in a line that looks right and is not TOML.
fn lookalike(line: &str) -> Option<&'static str> {
    let line = line.trim_start_matches('\u{feff}');
    if line.contains(['“', '”', '‘', '’']) {
        Some("use straight quotes (\"), not curly ones")
    } else if line.contains(is_invisible) {
        Some("the line has a no-break space or an invisible character; type it again")
    } else {
        line.starts_with("```").then_some("leave out the Markdown fence")
    }
}

// The text is left out: other programs' sections may hold secrets.
impl fmt::Debug for RulesFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RulesFile").field("name", &self.name).finish_non_exhaustive()
    }
}
