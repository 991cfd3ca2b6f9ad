//! What the commands write. Nothing from a log, a request or a file can steer the terminal.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::problem::Problem;

/// A reader that stops early, as `head` does, is no failure.
pub(super) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// JSON itself escapes only the controls below a space. Those above it occur only in strings.
pub(super) fn print_json(value: &impl Serialize) -> Result<()> {
    let mut safe = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character <= '~' || character.escape_debug().len() == 1 {
            safe.push(character);
        } else {
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units).iter();
            safe.extend(units.map(|unit| format!("\\u{unit:04x}")));
        }
    }
    print(safe + "\n")
}

pub(super) fn warn(message: impl Display) {
    // With standard error closed there is nobody to warn.
    let _ = writeln!(io::stderr(), "warning: {}", printable(message));
}

pub(super) fn plain(problem: Problem) -> anyhow::Error {
    anyhow!("{}", printable(problem.detail()))
}

/// Spells out control characters, and those that are invisible or turn the text around.
pub(super) fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        match character {
            '"' | '\'' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// Text in lines, where the cells of neighbouring rows line up.
#[derive(Default)]
pub(super) struct Table(String);

impl Table {
    pub(super) fn line(&mut self, text: impl Display) {
        self.row(&[&text]);
    }

    pub(super) fn row(&mut self, cells: &[&dyn Display]) {
        let cells: Vec<_> = cells.iter().map(printable).collect();
        self.0.extend([cells.join("\t").trim_end(), "\n"]);
    }

    pub(super) fn print(self) -> Result<()> {
        let mut aligned = TabWriter::new(Vec::new()).minwidth(0);
        aligned.write_all(self.0.as_bytes())?;
        print(aligned.into_inner()?)
    }
}
