//! What a log may show of a request whose rules name credentials.

use std::borrow::Cow;

use super::path::{Path, canonical_path};
use crate::Key;
use crate::rules::key_part::is_secret_name;
use crate::rules::pattern::{Pattern, Segment};
use crate::rules::spelling::segments_of;
use crate::rules::{Rule, Rules};

/// An identity field's value, or its digest if its name is a credential's.
pub fn masked_field<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    if is_secret_name(name) { digest(value).into() } else { value.into() }
}

/// A path with a digest for each segment that a capture with a credential's name stands for.
pub fn masked_path<'a>(rules: &Rules, raw: &'a str) -> Cow<'a, str> {
    let patterns = rules.iter().flat_map(Rule::patterns);
    let secret: Vec<_> = patterns.filter(|it| secret_positions(it).next().is_some()).collect();
    if secret.is_empty() {
        return raw.into();
    }
    let (canonical, path) = (canonical_path(raw), Path::read(raw));
    let mut readings = [&*canonical].into_iter().chain(path.iter().flat_map(Path::readings));
    let Some(reading) = readings.find(|reading| secret.iter().any(|it| it.fits(reading))) else {
        return raw.into();
    };
    let fitting = secret.into_iter().filter(|it| it.fits(reading));
    let positions: Vec<_> = fitting.flat_map(secret_positions).collect();
    let segments = segments_of(reading).enumerate().map(|(at, segment)| {
        // A `#` would end the path for whoever reads it.
        let masked = positions.contains(&at).then(|| digest(segment).replace('#', "%23"));
        format!("/{}", masked.as_deref().unwrap_or(segment))
    });
    segments.collect::<String>().into()
}

fn secret_positions(pattern: &Pattern) -> impl Iterator<Item = usize> {
    let segments = pattern.segments.iter().enumerate();
    segments.filter_map(|(at, segment)| {
        matches!(segment, Segment::Any(Some(name)) if is_secret_name(name)).then_some(at)
    })
}

fn digest(secret: &str) -> String {
    let mut key = Key::global();
    key.push_secret(secret);
    key.to_string()
}
