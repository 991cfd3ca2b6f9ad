//! Shortens JSON before it is parsed, since a parser keeps each string and number whole.
//!
//! To a depth of 2, `{"a":{"b":[1,2]},"c":"one\ntwo"}` becomes `{"a":{"b":[]},"c":"one?"}`.

use std::collections::VecDeque;

use actson::feeder::JsonFeeder;
use memchr::memchr2;

use crate::rules::cost_body::MAX_NAME_BYTES;

pub(super) const BYTE_ORDER_MARK: [u8; 3] = [0xEF, 0xBB, 0xBF];
/// Stands for the rest of a string. No path has it, so a clipped name matches none.
const CLIPPED: u8 = b'?';
/// The field in which OpenAI's API sends a picture, whose size says nothing of tokens.
const IMAGE_FIELD: &[u8] = b"b64_json";

#[derive(Default)]
pub(super) struct Outline {
    output: VecDeque<u8>,
    max_depth: usize,
    depth: usize,
    place: Place,
    /// How many more bytes of the current string or number may go out.
    room: usize,
    /// What the latest string that is shown lacks of `IMAGE_FIELD`. `None` if it is another.
    image_field_rest: Option<&'static [u8]>,
    is_image: bool,
    /// The bytes of all the strings so far, at any depth, but for pictures.
    pub(super) string_bytes: u64,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

impl Outline {
    pub(super) fn new(max_depth: usize) -> Self {
        Self { max_depth, room: MAX_NAME_BYTES, ..Self::default() }
    }

    pub(super) fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let taken = match self.place {
                Place::Outside => self.push_outside(bytes),
                Place::InString => self.push_string(bytes),
                Place::AfterBackslash => {
                    self.place = Place::InString;
                    self.string_bytes += u64::from(!self.is_image);
                    1
                }
            };
            bytes = &bytes[taken..];
        }
    }

    fn is_shown(&self) -> bool {
        self.depth <= self.max_depth
    }

    fn push_outside(&mut self, bytes: &[u8]) -> usize {
        let is_mark = |byte: &u8| matches!(byte, b'"' | b'{' | b'}' | b'[' | b']');
        let skipped = if self.is_shown() { Some(0) } else { bytes.iter().position(is_mark) };
        let Some(skipped) = skipped else { return bytes.len() };
        let (byte, was_shown) = (bytes[skipped], self.is_shown());
        match byte {
            b'"' => {
                self.place = Place::InString;
                self.is_image = self.image_field_rest.is_some_and(<[u8]>::is_empty);
                self.image_field_rest = was_shown.then_some(IMAGE_FIELD);
            }
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            b',' | b':' | b' ' | b'\t' | b'\r' | b'\n' => {}
            _ if self.depth == 0 && BYTE_ORDER_MARK.contains(&byte) => return skipped + 1,
            // Python writes `NaN` and `Infinity`, which are no JSON. They become a number that is no cost.
            b'N' | b'I' if self.depth > 0 && self.room > 0 => {
                self.output.extend(if self.room > MAX_NAME_BYTES { &b"-1"[..] } else { b"1" });
                self.room = 0;
                return skipped + 1;
            }
            _ => {
                self.output.extend((self.room > 0).then_some(byte));
                self.room = self.room.saturating_sub(1);
                return skipped + 1;
            }
        }
        self.room = MAX_NAME_BYTES + 1;
        self.output.extend((was_shown || self.is_shown()).then_some(byte));
        skipped + 1
    }

    fn push_string(&mut self, bytes: &[u8]) -> usize {
        let length = memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
        let (text, end) = (&bytes[..length], bytes.get(length));
        self.string_bytes += if self.is_image { 0 } else { length as u64 };
        if self.is_shown() {
            self.image_field_rest = self.image_field_rest.and_then(|it| it.strip_prefix(text));
            // One byte more than a name may have, so that a longer string equals none.
            let shown = &text[..length.min(self.room)];
            self.output.extend(shown.iter().map(|&byte| if byte < b' ' { CLIPPED } else { byte }));
            self.room -= shown.len();
            match end {
                Some(b'"') => self.output.push_back(b'"'),
                Some(_) if std::mem::take(&mut self.room) > 0 => self.output.push_back(CLIPPED),
                _ => {}
            }
        }
        let Some(&end) = end else { return length };
        self.place = if end == b'"' { Place::Outside } else { Place::AfterBackslash };
        length + 1
    }
}

impl JsonFeeder for Outline {
    fn has_input(&self) -> bool {
        !self.output.is_empty()
    }

    /// Never, so that a number which was cut short is not taken for whole.
    fn is_done(&self) -> bool {
        false
    }

    fn next_input(&mut self) -> Option<u8> {
        self.output.pop_front()
    }
}
