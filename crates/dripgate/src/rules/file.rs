//! A rules file's text, and the places in it.

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::{fmt, fs, io};

use serde_core::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::error::line_at;
use super::spelling::is_invisible;
use super::{Result, Rules, RulesError, read};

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
        self.document().and_then(|document| self.rules(document.get_ref(), &[]))
    }

    /// Reads the rules, and the top-level `sections` as an `S`.
    ///
    /// `S` is given a table of just those sections. Its errors are reported like the rules' own.
    pub fn parse_with<S: DeserializeOwned>(&self, sections: &[&str]) -> Result<(Rules, S)> {
        let mut document = self.document()?;
        let rules = self.rules(document.get_ref(), sections)?;
        for section in read::SECTIONS {
            document.get_mut().remove(section);
        }
        let own = S::deserialize(Deserializer::from(document));
        Ok((rules, own.map_err(|error| self.toml_error(&error))?))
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

    fn document(&self) -> Result<Spanned<DeTable<'_>>> {
        self.check_size()?;
        DeTable::parse(&self.text).map_err(|error| self.toml_error(&error))
    }

    fn rules(&self, document: &DeTable<'_>, sections: &[&str]) -> Result<Rules> {
        read::document(document, sections)
            .and_then(|rules| rules.build())
            .map_err(|error| self.place(error))
    }

    fn toml_error(&self, error: &toml::de::Error) -> RulesError {
        let message = error.message();
        // Serde has only a sentence for this: "unknown field `x`, expected one of `a`, `b`".
        let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
        let span = error.span().unwrap_or_default();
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
        let Some(span) = error.span() else { return self.place(report) };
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
