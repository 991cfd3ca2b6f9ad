//! What a log may show of a request whose rules name credentials.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::path::{Path, canonical_path};
use super::request::{Client, Request};
use crate::Key;
use crate::rules::Rules;
use crate::rules::key_part::{captured, is_secret_name};
use crate::rules::pattern::Pattern;
use crate::rules::spelling::segments_of;

/// What a decoded segment must have encoded again, to be read as the same one.
const ENCODED: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b'#').add(b';').add(b' ');

/// An identity field's value, or its digest if its name is a credential's.
pub fn masked_field<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    if is_secret_name(name) { digest(value).into() } else { value.into() }
}

/// A target's path, with a digest for each segment that a capture with a credential's name stands for.
pub fn masked_path<'a>(rules: &Rules, target: &'a str) -> Cow<'a, str> {
    let raw = Request::new("", target, Client::Unknown).path;
    let secret = &rules.0.secret_patterns;
    if secret.is_empty() {
        return raw.into();
    }
    let (canonical, path) = (canonical_path(raw), Path::read(raw));
    let mut readings = [&*canonical].into_iter().chain(path.iter().flat_map(Path::readings));
    let Some(reading) = readings.find(|reading| secret.iter().any(|it| it.fits(reading))) else {
        return raw.into();
    };
    let fitting = secret.iter().filter(|it| it.fits(reading));
    let positions: Vec<_> = fitting.flat_map(Pattern::secret_positions).collect();
    let segments =
        segments_of(reading).enumerate().map(|(at, segment)| match positions.contains(&at) {
            true => digest(&captured(segment)).replace('#', "/"),
            false => format!("/{}", utf8_percent_encode(segment, ENCODED)),
        });
    segments.chain(raw.ends_with('/').then(|| "/".to_owned())).collect::<String>().into()
}

fn digest(secret: &str) -> String {
    Key::digest(secret.as_bytes()).to_string()
}
