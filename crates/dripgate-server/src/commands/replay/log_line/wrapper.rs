//! Records that hold a line, or a part of a long one: the files of Docker and of Kubernetes'
//! runtimes (CRI), and `journalctl -o json`.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::Value;
use smol_str::{SmolStr, format_smolstr};

use super::time::after_timestamp;
use super::words::words;
use super::{LONGEST_LINE, SkipReason};

/// Docker splits a line only at this size. Shippers that copy its format drop the line's ending.
const DOCKER_PART_BYTES: usize = 16 * 1024;
const MOST_SPLIT_STREAMS: usize = 16;
/// How many lines of other streams may stand between two parts, where a block ends between them.
const MOST_LINES_BETWEEN_PARTS: usize = 16;

static JOURNAL_FIELD: LazyLock<Finder<'static>> =
    LazyLock::new(|| Finder::new("\"__REALTIME_TIMESTAMP\""));

pub(super) struct Record<'a> {
    pub(super) message: Cow<'a, str>,
    stream: SmolStr,
    is_partial: bool,
}

#[derive(Deserialize)]
struct Docker {
    log: String,
    stream: SmolStr,
}

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
struct Journal {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    _time: serde::de::IgnoredAny,
    message: Value,
    container_id: Option<SmolStr>,
    /// Tells standard output from standard error.
    priority: Option<SmolStr>,
    container_partial_message: Option<SmolStr>,
}

/// `None` if the line is no such record.
pub(super) fn open(line: &str) -> Result<Option<Record<'_>>, SkipReason> {
    if !line.starts_with('{') {
        Ok(from_cri(line))
    } else if line.starts_with("{\"log\"") {
        Ok(serde_json::from_str(line).ok().map(from_docker))
    } else if JOURNAL_FIELD.find(line.as_bytes()).is_some() {
        serde_json::from_str(line).ok().map(from_journal).transpose()
    } else {
        Ok(None)
    }
}

/// `time stream tags message`, where the first tag is `P` for a part and `F` for a line's end.
fn from_cri(line: &str) -> Option<Record<'_>> {
    let ([stream @ ("stdout" | "stderr"), tags], rest) = words(after_timestamp(line)?) else {
        return None;
    };
    let tag = tags.split(':').next().filter(|tag| matches!(*tag, "P" | "F"))?;
    let message = rest.strip_prefix(' ').unwrap_or(rest).into();
    Some(Record { message, stream: stream.into(), is_partial: tag == "P" })
}

fn from_docker(Docker { log, stream }: Docker) -> Record<'static> {
    let is_partial = !log.ends_with('\n') && log.len() >= DOCKER_PART_BYTES;
    Record { message: log.into(), stream, is_partial }
}

fn from_journal(entry: Journal) -> Result<Record<'static>, SkipReason> {
    let message = match entry.message {
        Value::String(text) => text,
        Value::Null => return Err(SkipReason::NoMessage),
        // A message that is not printable UTF-8 is a list of bytes.
        other => {
            let bytes = Vec::<u8>::deserialize(other).map_err(|_| SkipReason::UnknownFormat)?;
            String::from_utf8_lossy(&bytes).into_owned()
        }
    };
    let [container, priority] = [entry.container_id, entry.priority].map(Option::unwrap_or_default);
    Ok(Record {
        message: message.into(),
        stream: format_smolstr!("{container} {priority}"),
        is_partial: entry.container_partial_message.is_some_and(|it| it == "true"),
    })
}

/// For each stream, the start of a line that is yet to end.
#[derive(Clone, Default)]
pub(super) struct Parts(Vec<(SmolStr, String)>);

impl Parts {
    /// The whole line, if this record ends it.
    pub(super) fn join<'a>(
        &mut self,
        record: Record<'a>,
    ) -> Result<Option<Cow<'a, str>>, SkipReason> {
        let mut line = record.message;
        if let Some(at) = self.0.iter().position(|(stream, _)| *stream == record.stream) {
            let (_, mut start) = self.0.swap_remove(at);
            if start.len() <= LONGEST_LINE {
                start.push_str(&line);
            }
            line = start.into();
        }
        match record.is_partial {
            true if self.0.len() < MOST_SPLIT_STREAMS => {
                self.0.push((record.stream, line.into_owned()));
                Ok(None)
            }
            false if line.len() <= LONGEST_LINE => Ok(Some(line)),
            true => Err(SkipReason::UnknownFormat),
            false => Err(SkipReason::TooLong),
        }
    }

    pub(super) fn into_starts(self) -> Vec<String> {
        self.0.into_iter().map(|(_, start)| start).collect()
    }

    /// Takes in the parts with which a block ends, given its lines from the last to the first.
    pub(super) fn pass_over<'a>(&mut self, backwards: impl Iterator<Item = Cow<'a, str>>) {
        let (mut tail, mut whole_lines) = (Vec::new(), 0);
        for line in backwards {
            let is_partial = matches!(open(&line), Ok(Some(Record { is_partial: true, .. })));
            whole_lines = if is_partial { 0 } else { whole_lines + 1 };
            if whole_lines > MOST_LINES_BETWEEN_PARTS {
                self.0.clear();
                tail.truncate(tail.len() - MOST_LINES_BETWEEN_PARTS);
                break;
            }
            tail.push(line);
        }
        for record in tail.iter().rev().filter_map(|line| open(line).ok()?) {
            // Whoever parses the block reports its faults.
            let _ = self.join(record);
        }
    }
}
