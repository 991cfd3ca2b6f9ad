//! One spelling for texts that backends take to be the same.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// How a slash that does not divide segments is written inside one.
pub(crate) const INNER_SLASH: &str = "%2f";

/// Folds letter case. Going through upper case also joins `ſ` to `s` and `ı` to `i`, as Java does.
pub(crate) fn fold(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Cow::Borrowed(text);
    }
    text.chars().flat_map(char::to_uppercase).filter_map(|c| c.to_lowercase().next()).collect()
}

/// Whether a character comes along unseen when text is copied from a page.
pub(crate) fn is_invisible(c: char) -> bool {
    let has_no_width = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    has_no_width || (c.is_whitespace() && !c.is_ascii())
}

/// Whether some backends trim the character. A byte that was no UTF-8 may be a space in Latin-1.
pub(crate) fn may_be_trimmed(c: char) -> bool {
    c.is_whitespace() || c == char::REPLACEMENT_CHARACTER
}

/// The name in a `Host` header, without its port or trailing dots. Letter case is kept.
///
/// Rules match hosts by this name, so whatever routes by host should use it too.
pub fn host_name(host: &str) -> &str {
    let host = host.trim_matches(may_be_trimmed);
    let end = match host.starts_with('[') {
        true => host.find(']').map(|bracket| bracket + 1),
        false => host.find(':'),
    };
    host[..end.unwrap_or(host.len())].trim_end_matches('.')
}

/// Whether a backend may take two names for one header. CGI and its heirs turn `-` and other
/// punctuation into `_`.
#[inline]
pub fn is_same_header(one: &str, other: &str) -> bool {
    let as_cgi =
        |byte: u8| if byte.is_ascii_alphanumeric() { byte.to_ascii_uppercase() } else { b'_' };
    one.len() == other.len() && one.bytes().map(as_cgi).eq(other.bytes().map(as_cgi))
}

/// A path segment decoded once, without the padding that some backends trim.
pub(crate) fn decode_segment(raw: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c.is_control();
    let decoded = percent_decode_str(raw).decode_utf8_lossy();
    let trimmed = decoded.trim_matches(is_padding);
    (if trimmed.is_empty() { &decoded } else { trimmed }).replace('/', INNER_SLASH)
}

/// The segments of a path, without its leading and trailing slashes. The root has none.
#[inline]
pub(crate) fn segments_of(path: &str) -> impl Iterator<Item = &str> + Clone {
    let path = path.trim_end_matches('/');
    let mut rest = path.strip_prefix('/').unwrap_or(path);
    // `split` takes twice as long over parts this short.
    std::iter::from_fn(move || {
        let end = rest.bytes().position(|byte| byte == b'/');
        let (segment, after) = end.map_or((rest, ""), |end| (&rest[..end], &rest[end + 1..]));
        (!std::mem::replace(&mut rest, after).is_empty()).then_some(segment)
    })
}
