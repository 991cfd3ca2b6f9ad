//! Reads server-sent events, and parses only those that may hold a cost.

use memchr::{memchr, memchr2, memmem};

use super::document::Document;
use super::outline::BYTE_ORDER_MARK;
use super::tally::Tally;
use crate::rules::cost_body::CostBody;

/// A longer event is parsed as it arrives, and none of it is kept.
const MAX_KEPT_BYTES: usize = 8 * 1024;
/// Enough for a line that names an event.
const MAX_OTHER_LINE_BYTES: usize = 128;
const DATA: &[u8] = b"data:";

/// The fields in which the known APIs stream what the model writes.
const TEXT_FIELDS: [&[u8]; 9] = [
    b"\"content\"",
    b"\"text\"",
    b"\"delta\"",
    b"\"arguments\"",
    b"\"partial_json\"",
    b"\"thinking\"",
    b"\"reasoning\"",
    b"\"reasoning_content\"",
    b"\"refusal\"",
];

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Unbegun,
    /// Just after a carriage return, whose line feed ends no further line.
    AfterReturn,
    /// With how many bytes of `data:` have come.
    Field(usize),
    Data,
    Other,
}

#[derive(Default)]
pub(super) struct Events {
    line: Line,
    /// The current event's data, while it is short.
    data: Vec<u8>,
    long_data: Option<Box<Document>>,
    /// The start of the current line, if that holds no data.
    other_line: Vec<u8>,
    /// Whether the current event only repeats the prompt, or output that has been counted.
    is_repeat: bool,
    has_had_delta: bool,
    was_json: bool,
    /// Whether `[DONE]` has come, after which OpenAI's clients read nothing.
    pub(super) is_done: bool,
}

impl Events {
    pub(super) fn read(&mut self, mut bytes: &[u8], source: &CostBody, tally: &mut Tally) {
        while let Some(&first) = bytes.first() {
            let after = |end: u8| if end == b'\r' { Line::AfterReturn } else { Line::Unbegun };
            let (taken, line) = match (self.line, first) {
                (Line::AfterReturn, _) => (usize::from(first == b'\n'), Line::Unbegun),
                (Line::Unbegun, b'\r' | b'\n') => {
                    self.end_event(source, tally);
                    (1, after(first))
                }
                (Line::Unbegun, _) if bytes.starts_with(DATA) => (DATA.len(), Line::Data),
                (Line::Unbegun, _) if BYTE_ORDER_MARK.contains(&first) => (1, Line::Unbegun),
                (Line::Unbegun, _) => (0, Line::Field(0)),
                (Line::Field(count), _) if count == DATA.len() => (0, Line::Data),
                (Line::Field(count), _) if first == DATA[count] => (1, Line::Field(count + 1)),
                (Line::Field(_), _) => (0, Line::Other),
                (line @ (Line::Data | Line::Other), _) => {
                    let end = memchr2(b'\n', b'\r', bytes);
                    // The line's end stays with its data, where it keeps it from the next line's.
                    let taken = end.map_or(bytes.len(), |end| end + 1);
                    if let Line::Data = line {
                        self.add_data(&bytes[..taken], source, tally);
                    } else {
                        self.add_other(&bytes[..taken], end.is_some());
                    }
                    (taken, end.map_or(line, |end| after(bytes[end])))
                }
            };
            (bytes, self.line) = (&bytes[taken..], line);
        }
    }

    fn add_data(&mut self, bytes: &[u8], source: &CostBody, tally: &mut Tally) {
        if self.long_data.is_none() && self.data.len() + bytes.len() <= MAX_KEPT_BYTES {
            return self.data.extend_from_slice(bytes);
        }
        let document = self.long_data.get_or_insert_with(|| Box::new(Document::new(source)));
        document.read(&self.data, source, tally);
        self.data.clear();
        document.read(bytes, source, tally);
    }

    fn add_other(&mut self, bytes: &[u8], ends_line: bool) {
        let room = MAX_OTHER_LINE_BYTES - self.other_line.len();
        self.other_line.extend_from_slice(&bytes[..bytes.len().min(room)]);
        if !ends_line {
            return;
        }
        // OpenAI's Responses API echoes the prompt twice, and each piece of output three times.
        let name = self.other_line.strip_prefix(b"event:").map(<[u8]>::trim_ascii);
        if let Some(name) = name.filter(|it| it.starts_with(b"response.")) {
            let is_delta = name.ends_with(b".delta");
            self.has_had_delta |= is_delta;
            self.is_repeat = if name.ends_with(b".done") { self.has_had_delta } else { !is_delta };
        }
        self.other_line.clear();
    }

    pub(super) fn end_event(&mut self, source: &CostBody, tally: &mut Tally) {
        let is_repeat = std::mem::take(&mut self.is_repeat);
        let data = self.data.trim_ascii();
        if let Some(document) = self.long_data.take() {
            self.was_json = document.is_json;
            if !document.has_reported {
                tally.add_event(if is_repeat { 0 } else { document.text_bytes() });
            }
        } else if data.is_empty() {
            return self.data.clear();
        } else if data == b"[DONE]" && self.was_json {
            self.is_done = true;
        } else {
            self.was_json = matches!(data[0], b'{' | b'[');
            let (text_bytes, has_usage) =
                if self.was_json { skim(data) } else { (data.len(), false) };
            tally.add_event(if is_repeat { 0 } else { text_bytes as u64 });
            let may_hold_cost = match source {
                CostBody::ModelUsage => has_usage,
                CostBody::Path(path) => {
                    let name = path.rsplit('.').find(|step| step.parse::<usize>().is_err());
                    memmem::find(data, name.unwrap_or_default().as_bytes()).is_some()
                }
            };
            if may_hold_cost {
                Document::new(source).read(data, source, tally);
            }
        }
        self.data.clear();
        tally.end_event();
    }
}

/// The bytes of a model's output in some JSON, and whether it has an object that is named as usage.
///
/// It looks only around colons, which is many times as quick as parsing. Text cannot pass for a
/// name, because a string has a backslash before each of its quotes.
fn skim(json: &[u8]) -> (usize, bool) {
    let (mut rest, mut text_bytes, mut has_usage) = (json, 0, false);
    while let Some(colon) = memchr(b':', rest) {
        let before = rest[..colon].trim_ascii_end();
        rest = rest[colon + 1..].trim_ascii_start();
        match rest {
            [b'{', ..] => {
                has_usage |=
                    before.ends_with(b"\"usage\"") || before.ends_with(b"\"usageMetadata\"");
            }
            [b'"', text @ ..] if TEXT_FIELDS.iter().any(|name| before.ends_with(name)) => {
                rest = text;
                while let Some(length) = memchr2(b'"', b'\\', rest) {
                    let is_escape = rest[length] == b'\\';
                    text_bytes += length + usize::from(is_escape);
                    rest = rest.get(length + 1 + usize::from(is_escape)..).unwrap_or_default();
                    if !is_escape {
                        break;
                    }
                }
            }
            _ => {}
        }
    }
    (text_bytes, has_usage)
}
