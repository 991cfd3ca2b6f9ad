//! Finds the figures in JSON that arrives in pieces: one value, or one on each line.

use actson::options::JsonParserOptionsBuilder;
use actson::{JsonEvent, JsonParser};
use smol_str::SmolStr;

use super::outline::Outline;
use super::tally::{Tally, Usage};
use crate::http::correction::parse_cost;
use crate::rules::cost_body::CostBody;

/// That of `response.usage.total_tokens`. Embeddings lie deeper, and so are never parsed.
const USAGE_DEPTH: usize = 3;
/// Bounds the outline that waits for the parser.
const PIECE_BYTES: usize = 4096;

enum Step {
    Name(SmolStr),
    Position(usize),
}

impl Step {
    fn is(&self, wanted: &str) -> bool {
        match self {
            Self::Name(name) => name == wanted,
            Self::Position(position) => wanted.parse() == Ok(*position),
        }
    }
}

pub(super) struct Document {
    parser: JsonParser<Outline>,
    /// The way to the value that comes next.
    path: Vec<Step>,
    /// The usage object that is being read.
    usage: Usage,
    pub(super) is_json: bool,
    pub(super) has_reported: bool,
    pub(super) length: u64,
}

impl Document {
    pub(super) fn new(source: &CostBody) -> Self {
        let depth = match source {
            CostBody::ModelUsage => USAGE_DEPTH,
            CostBody::Path(path) => path.split('.').count(),
        };
        let options = JsonParserOptionsBuilder::default().with_streaming(true).build();
        let parser = JsonParser::new_with_options(Outline::new(depth), options);
        Self {
            parser,
            path: Vec::new(),
            usage: Usage::default(),
            is_json: true,
            has_reported: false,
            length: 0,
        }
    }

    /// The bytes of its strings, or all its bytes if it has turned out to be no JSON.
    pub(super) fn text_bytes(&self) -> u64 {
        if self.is_json { self.parser.feeder.string_bytes } else { self.length }
    }

    pub(super) fn read(&mut self, bytes: &[u8], source: &CostBody, tally: &mut Tally) {
        self.length += bytes.len() as u64;
        for piece in bytes.chunks(PIECE_BYTES) {
            if !self.is_json {
                return;
            }
            self.parser.feeder.push(piece);
            self.is_json = loop {
                match self.parser.next_event() {
                    Ok(Some(JsonEvent::NeedMoreInput)) => break true,
                    Ok(Some(event)) => self.follow(event, source, tally),
                    Ok(None) | Err(_) => break false,
                }
            };
        }
    }

    fn follow(&mut self, event: JsonEvent, source: &CostBody, tally: &mut Tally) {
        match event {
            JsonEvent::FieldName => {
                if let Some(step) = self.path.last_mut() {
                    *step = Step::Name(self.parser.current_str().unwrap_or_default().into());
                }
                return;
            }
            JsonEvent::StartObject => return self.path.push(Step::Name(SmolStr::default())),
            JsonEvent::StartArray => return self.path.push(Step::Position(0)),
            JsonEvent::EndObject | JsonEvent::EndArray => drop(self.path.pop()),
            _ => {}
        }
        match source {
            CostBody::ModelUsage => self.note_usage(event, tally),
            CostBody::Path(path) => self.note_path(path, event, tally),
        }
        if let Some(Step::Position(position)) = self.path.last_mut() {
            *position += 1;
        }
    }

    fn number(&self, event: JsonEvent) -> Option<u64> {
        let is_number = matches!(event, JsonEvent::ValueInt | JsonEvent::ValueFloat);
        parse_cost(self.parser.current_str().ok().filter(|_| is_number)?)
    }

    /// `event` has ended the value at `self.path`.
    fn note_path(&mut self, wanted: &str, event: JsonEvent, tally: &mut Tally) {
        let mut steps = self.path.iter();
        let is_there = wanted.split('.').all(|it| steps.next().is_some_and(|step| step.is(it)));
        if is_there && steps.next().is_none() && event != JsonEvent::ValueNull {
            let cost = self.number(event);
            self.has_reported |= cost.is_some();
            match cost {
                Some(cost) => tally.report_number(cost),
                None => tally.has_seen_other_value = true,
            }
        }
    }

    /// `event` has ended the value at `self.path`.
    fn note_usage(&mut self, event: JsonEvent, tally: &mut Tally) {
        // Unless it is asked for events, Gemini streams an array of responses.
        let path = match &*self.path {
            [Step::Position(_), rest @ ..] => rest,
            whole => whole,
        };
        let (wrapper, path) = match path {
            [first, rest @ ..] if first.is("response") || first.is("message") => {
                (Some(first), rest)
            }
            whole => (None, whole),
        };
        match path {
            [object, ..] if !object.is("usage") && !object.is("usageMetadata") => {}
            [_, Step::Name(field)] => self.usage.set(field, self.number(event)),
            [object] => {
                let usage = std::mem::take(&mut self.usage);
                let is_opening = wrapper.is_some_and(|it| it.is("message"));
                self.has_reported |=
                    tally.report_usage(usage, is_opening, object.is("usageMetadata"));
            }
            _ => {}
        }
    }
}
