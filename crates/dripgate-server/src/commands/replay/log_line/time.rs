//! The times that logs write, as microseconds since the Unix epoch.

use std::borrow::Cow;

use jiff::Timestamp;

/// The years 1973 to 2200. Within them, a number's size tells its unit.
const PLAUSIBLE_MICROS: std::ops::Range<f64> = 1e14..7.26e15;

pub(super) enum Written<'a> {
    Text(Cow<'a, str>),
    SinceEpoch(f64),
}

/// Remembers the last time that it read, which the next line most often repeats.
#[derive(Default)]
pub(super) struct Times {
    text: String,
    micros: Option<u64>,
}

impl Times {
    pub(super) fn read(&mut self, time: Written<'_>) -> Option<u64> {
        let text = match time {
            Written::SinceEpoch(number) => return from_number(number),
            Written::Text(text) => text,
        };
        if *text != self.text {
            self.micros = from_text(&text);
            (*text).clone_into(&mut self.text);
        }
        self.micros
    }
}

fn from_text(text: &str) -> Option<u64> {
    let text = text.trim_matches(['[', ']']);
    let time = match text.as_bytes() {
        [_, _, b'/', ..] => Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text),
        [_, _, _, _, b'-', ..] => text.parse(),
        _ => return from_number(text.parse().ok()?),
    };
    let micros = time.ok()?.as_microsecond();
    PLAUSIBLE_MICROS.contains(&(micros as f64)).then_some(micros as u64)
}

/// Seconds, milliseconds, microseconds or nanoseconds.
fn from_number(number: f64) -> Option<u64> {
    let mut readings = [number * 1e6, number * 1e3, number, number / 1e3].into_iter();
    readings.find(|micros| PLAUSIBLE_MICROS.contains(micros)).map(|micros| micros.round() as u64)
}
