//! The ways in which backends read a path.
//!
//! Backends disagree: nginx sends `/x/../login` to `/login`, while axum sends `/files/../x` to
//! `/files/{*rest}`. No single canonical form is safe for both, so a path has a *reading* for each
//! mix of the habits that it could meet, and a rule applies if any reading fits.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::rules::spelling::{decode_segment, fold, may_be_trimmed};

/// The most that a path's length times the number of its readings may be.
pub(super) const MAX_READING_BYTES: usize = 128 << 10;

/// A set of things that some backends do to a path and others do not.
type Habits = u16;

const ENDS_AT_HASH_OR_NUL: Habits = 1;
const SPLITS_AT_BACKSLASH: Habits = 1 << 1;
const SPLITS_AT_ENCODED_SLASH: Habits = 1 << 2;
/// `new URL("//x/login", base)` has the host `x` and the path `/login`.
const READS_A_HOST: Habits = 1 << 3;
const DROPS_PARAMETERS: Habits = 1 << 4;
const MERGES_SLASHES_BEFORE_DOTS: Habits = 1 << 5;
const RESOLVES_DOTS: Habits = 1 << 6;
const RESOLVES_ENCODED_DOTS: Habits = 1 << 7;
const MERGES_SLASHES: Habits = 1 << 8;
/// A proxy tidies the path, and the server behind it finds more dot segments in the result.
const IS_TIDIED_AGAIN: Habits = 1 << 9;
/// Python's server splits the request line at any space of Latin-1.
const TRIMS_THE_END: Habits = 1 << 10;
/// A proxy or a framework decodes the path, and so does the router behind it.
const DECODES_TWICE: Habits = 1 << 11;

const THOROUGH: Habits = !(READS_A_HOST | IS_TIDIED_AGAIN | DECODES_TWICE);

/// A request's path under every reading.
pub(super) struct Path<'a> {
    raw: &'a str,
    /// Empty when the raw path is its own only reading, as nearly all are.
    readings: Vec<String>,
    is_unambiguous: bool,
}

impl<'a> Path<'a> {
    /// `None` if reading the path would take more than [`MAX_READING_BYTES`].
    #[inline]
    pub(super) fn read(raw: &'a str) -> Option<Self> {
        match is_plain(raw) {
            true => Some(Self { raw, readings: Vec::new(), is_unambiguous: true }),
            false => Self::read_every_way(raw),
        }
    }

    #[cold]
    fn read_every_way(raw: &'a str) -> Option<Self> {
        let decoded = percent_decode_str(raw).decode_utf8_lossy();
        let mut habits = habits_that_matter(raw, &decoded);
        if let Cow::Owned(again) = without_double_escapes(raw) {
            let decoded = percent_decode_str(&again).decode_utf8_lossy();
            habits |= DECODES_TWICE | habits_that_matter(&again, &decoded);
        }
        if raw.len() > MAX_READING_BYTES >> habits.count_ones() {
            return None;
        }
        let mut readings: Vec<_> = (0..=habits)
            .filter(|mix| mix & !habits == 0)
            .map(|mix| fold(&reading(raw, mix)).into_owned())
            .collect();
        readings.sort_unstable();
        readings.dedup();
        // A backend that decodes twice, or decodes leniently, could make anything of these.
        let is_opaque = |c: char| c == '%' || c == char::REPLACEMENT_CHARACTER || c.is_control();
        Some(Self { raw, readings, is_unambiguous: habits == 0 && !decoded.contains(is_opaque) })
    }

    pub(super) fn readings(&self) -> impl Iterator<Item = &str> {
        let plain = self.readings.is_empty().then_some(self.raw);
        plain.into_iter().chain(self.readings.iter().map(String::as_str))
    }

    /// The raw path, if every backend finds the same segments in it.
    pub(super) fn unambiguous(&self) -> Option<&'a str> {
        self.is_unambiguous.then_some(self.raw)
    }
}

/// A path decoded once, without `;` parameters, empty segments or dot segments.
///
/// This is the most thorough of the readings that rules are matched against. Letter case is kept.
pub fn canonical_path(path: &str) -> Cow<'_, str> {
    match is_plain(path) {
        true => Cow::Borrowed(path),
        false => Cow::Owned(reading(path, THOROUGH)),
    }
}

/// Whether a path has no odd byte, and no slash or dot after a slash.
fn is_plain(path: &str) -> bool {
    const ODD: u8 = 1;
    const ODD_AFTER_SLASH: u8 = 2;
    // Shifted right, it makes the next byte's `ODD_AFTER_SLASH` count.
    const SLASH: u8 = ODD_AFTER_SLASH << 1;
    const CLASSES: [u8; 256] = {
        let (mut classes, mut byte) = ([ODD; 256], b'!');
        while byte <= b'~' {
            classes[byte as usize] = match byte {
                b'%' | b';' | b'\\' | b'#' => ODD,
                b'.' => ODD_AFTER_SLASH,
                b'/' => ODD_AFTER_SLASH | SLASH,
                _ => 0,
            };
            byte += 1;
        }
        classes
    };
    let (mut found, mut odd) = (0, ODD);
    for class in path.bytes().map(|byte| CLASSES[usize::from(byte)]) {
        (found, odd) = (found | class & odd, class >> 1 | ODD);
    }
    found == 0
}

fn habits_that_matter(raw: &str, decoded: &str) -> Habits {
    let slashed = decoded.replace('\\', "/");
    let has_empty = slashed.contains("//") || slashed.contains("/;");
    let has_dots = slashed
        .split(['/', ';', '#', '\0'])
        .any(|segment| matches!(&*decode_segment(segment), "." | ".."));
    [
        (ENDS_AT_HASH_OR_NUL, raw.contains('#') || decoded.contains('\0')),
        (SPLITS_AT_BACKSLASH, decoded.contains('\\')),
        (SPLITS_AT_ENCODED_SLASH, slashed.matches('/').count() > raw.matches(['/', '\\']).count()),
        (READS_A_HOST, slashed.starts_with("//")),
        (DROPS_PARAMETERS, decoded.contains(';')),
        (MERGES_SLASHES_BEFORE_DOTS, has_empty && has_dots),
        (RESOLVES_DOTS, has_dots),
        (RESOLVES_ENCODED_DOTS, has_dots && raw != decoded),
        (MERGES_SLASHES, has_empty),
        (IS_TIDIED_AGAIN, has_dots),
        (TRIMS_THE_END, raw.ends_with(may_be_trimmed)),
    ]
    .into_iter()
    .filter_map(|(habit, matters)| matters.then_some(habit))
    .sum()
}

fn reading(raw: &str, habits: Habits) -> String {
    let has = |habit| habits & habit != 0;
    let raw = if has(TRIMS_THE_END) { raw.trim_end_matches(may_be_trimmed) } else { raw };
    let mut path = if has(DECODES_TWICE) { without_double_escapes(raw) } else { raw.into() };
    let mut rewrite = |habit_is_held: bool, spellings: &[&str], meaning: &str| {
        for spelling in spellings {
            if habit_is_held && path.contains(spelling) {
                path = Cow::Owned(path.replace(spelling, meaning));
            }
        }
    };
    rewrite(has(ENDS_AT_HASH_OR_NUL), &["%00"], "#");
    rewrite(has(SPLITS_AT_ENCODED_SLASH), &["%2f", "%2F"], "/");
    rewrite(has(SPLITS_AT_ENCODED_SLASH), &["%5c", "%5C"], "\\");
    rewrite(has(SPLITS_AT_BACKSLASH), &["\\"], "/");
    rewrite(has(DROPS_PARAMETERS), &["%3b", "%3B"], ";");

    let cut = |text, habit, at| if has(habit) { before(text, at) } else { text };
    let mut path = cut(&path, ENDS_AT_HASH_OR_NUL, '#');
    if has(READS_A_HOST) && path.starts_with("//") {
        path = path.trim_start_matches('/').split_once('/').map_or("", |(_, path)| path);
    }

    let mut segments = Vec::new();
    for written in path.strip_prefix('/').unwrap_or(path).split('/') {
        let written = cut(written, DROPS_PARAMETERS, ';');
        let segment = decode_segment(written);
        let resolves = has(RESOLVES_ENCODED_DOTS) || (has(RESOLVES_DOTS) && !written.contains('%'));
        match &*segment {
            "" if has(MERGES_SLASHES_BEFORE_DOTS) => {}
            "." if resolves => {}
            ".." if resolves => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.retain(|segment| !(segment.is_empty() && has(MERGES_SLASHES)));
    let path = format!("/{}", segments.join("/"));
    if has(IS_TIDIED_AGAIN) { reading(&path, THOROUGH) } else { path }
}

/// Makes `%6C` of `%256C` and of `%25%36C`.
fn without_double_escapes(raw: &str) -> Cow<'_, str> {
    let is_a_byte = |digits: &str| hex::decode_to_slice(digits, &mut [0]).is_ok();
    let mut pieces = raw.split("%25");
    let mut path = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let digits = [2, 4, 6].into_iter().find_map(|length| {
            let digits = percent_decode_str(piece.get(..length)?).decode_utf8().ok()?;
            is_a_byte(&digits).then(|| (digits, &piece[length..]))
        });
        match &digits {
            Some((digits, rest)) => path.extend(["%", digits, rest]),
            None => path.extend(["%25", piece]),
        }
    }
    if path.len() < raw.len() { path.into() } else { raw.into() }
}

fn before(text: &str, end: char) -> &str {
    text.split_once(end).map_or(text, |(head, _)| head)
}
