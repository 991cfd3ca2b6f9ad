//! Runs a command in a directory of its own.

use std::fs::{self, File};
use std::process::Command;

use jiff::Timestamp;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::binary;

/// 2026-03-01T12:00:00Z
pub(crate) const NOON: i64 = 1_772_366_400;

/// A line of the combined format, `second` seconds after noon.
pub(crate) fn line(second: i64, client: &str, request: &str, status: u16) -> String {
    let time = Timestamp::from_second(NOON + second).unwrap().strftime("%d/%b/%Y:%H:%M:%S %z");
    format!("{client} - - [{time}] \"{request} HTTP/1.1\" {status} 5 \"-\" \"curl/8\"\n")
}

pub(crate) fn hit(second: i64, client: &str) -> String {
    line(second, client, "GET /", 200)
}

pub(crate) struct Folder(TempDir);

impl Folder {
    /// It holds these rules as `limits.toml`.
    pub(crate) fn new(rules: &str) -> Self {
        Self(TempDir::new().unwrap()).file("limits.toml", rules)
    }

    pub(crate) fn file(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), bytes).unwrap();
        self
    }

    /// The arguments are parted by spaces, and `<FILE` is standard input.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = binary();
        for argument in arguments.split(' ') {
            match argument.strip_prefix('<') {
                Some(name) => command.stdin(File::open(self.0.path().join(name)).unwrap()),
                None => command.arg(argument),
            };
        }
        command.current_dir(&self.0);
        command
    }

    pub(crate) fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }
}

/// The JSON report of one log under these rules.
#[track_caller]
pub(crate) fn replay(rules: &str, log: impl AsRef<[u8]>, flags: &str) -> Value {
    let folder = Folder::new(rules).file("log", log);
    folder.run(format!("replay limits.toml log --json {flags}").trim()).json()
}

pub(crate) struct Ran {
    status: Option<i32>,
    out: String,
    pub(crate) errors: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { status: output.status.code(), out, errors }
    }

    /// Asserts the exit status, and returns all that was written.
    #[track_caller]
    pub(crate) fn exits(&self, status: i32) -> String {
        assert_eq!(self.status, Some(status), "{}{}", self.out, self.errors);
        format!("{}{}", self.out, self.errors)
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        self.exits(0);
        serde_json::from_str(&self.out).unwrap()
    }
}
