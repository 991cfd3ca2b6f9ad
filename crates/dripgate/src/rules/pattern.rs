//! Patterns over a request's method, path and host.

use std::fmt;

use super::key_part::is_secret_name;
use super::segment::Segment;
use super::spelling::{host_name, segments_of};
use super::{Result, RulesError, is_name};

const MAX_SEGMENTS: usize = 64;

/// A list rather than any token, because a misspelt method would leave its route unlimited.
const METHODS: [&str; 20] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "CONNECT",
    "TRACE",
    "QUERY",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
];

/// A set of methods: a bit for each of [`METHODS`], and one for all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Methods(u32);

impl Methods {
    pub(crate) const ANY: Self = Self(u32::MAX);
    const OTHER: Self = Self(1 << METHODS.len());

    pub(crate) fn named(method: &[u8]) -> Self {
        let known = METHODS.iter().position(|name| name.as_bytes().eq_ignore_ascii_case(method));
        known.map_or(Self::OTHER, |bit| Self(1 << bit))
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn has_any_of(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn has_all_of(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    fn parse(list: &str) -> Result<Self> {
        let mut methods = Self(0);
        for word in list
            .split(|c: char| c == ',' || c == '|' || c.is_whitespace())
            .filter(|word| !word.is_empty())
        {
            methods = match Self::named(word.as_bytes()) {
                _ if word == "*" => Self::ANY,
                Self::OTHER if word.contains('.') || word.ends_with(':') => {
                    return Err(RulesError::new("a pattern holds a path, not a host or a URL")
                        .with_help("name the host in `hosts`"));
                }
                Self::OTHER => {
                    let error = RulesError::unknown("method", word, &METHODS);
                    return Err(match list.ends_with(word) {
                        true => error.with_help("a path starts with \"/\""),
                        false => error,
                    });
                }
                method => methods.with(method),
            };
        }
        // Routers hand HEAD to the GET handler.
        if methods.has_any_of(Self::named(b"GET")) {
            methods = methods.with(Self::named(b"HEAD"));
        }
        Ok(if methods.0 == 0 { Self::ANY } else { methods })
    }
}

/// Methods and a path, such as `POST /login` or `/users/{id}/**`. It displays as it was written.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    pub(crate) methods: Methods,
    pub(crate) segments: Vec<Segment>,
    /// Whether it ends in `**`.
    pub(crate) is_open: bool,
}

impl Pattern {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let Some(slash) = text.find('/') else {
            return Err(RulesError::new(format!("the pattern {text:?} has no path"))
                .with_help("a path starts with \"/\", and \"/**\" is every path"));
        };
        let (methods, path) = text.split_at(slash);
        let methods = Methods::parse(methods)?;
        let mut segments: Vec<_> = segments_of(path).collect();
        let is_open = segments.pop_if(|last| *last == "**").is_some();
        if segments.len() > MAX_SEGMENTS {
            return Err(RulesError::new(format!("a pattern has at most {MAX_SEGMENTS} segments")));
        }
        let segments = segments.into_iter().map(Segment::parse).collect::<Result<_>>()?;
        Ok(Self { text: text.to_owned(), methods, segments, is_open })
    }

    /// Whether a decoded path fits, in any letter case and with or without a trailing slash.
    pub(crate) fn fits(&self, reading: &str) -> bool {
        // Most paths are in lower case, and an exact comparison is the quicker one.
        self.fits_by(reading, |it, folded, _| it == folded || it.eq_ignore_ascii_case(folded))
    }

    /// Whether a raw path fits just as the pattern was written, which an exemption demands.
    pub(crate) fn fits_exactly(&self, raw: &str) -> bool {
        (self.is_open || raw.ends_with('/') == self.text.ends_with('/'))
            && self.fits_by(raw, |segment, _, exact| segment == exact)
    }

    fn fits_by(&self, path: &str, is_same: impl Fn(&str, &str, &str) -> bool) -> bool {
        let mut segments = segments_of(path);
        self.segments
            .iter()
            .all(|expected| segments.next().is_some_and(|it| expected.fits(it, &is_same)))
            && (self.is_open || segments.next().is_none())
    }

    /// Whether it is written as nginx writes a prefix. With a method, `/` is plainly the root.
    pub(super) fn looks_like_a_prefix(&self) -> bool {
        !self.is_open && self.text.ends_with('/') && (self.text == "/" || !self.segments.is_empty())
    }

    /// Which segment `{name}` stands for.
    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.segments.iter().position(|segment| segment.capture_name() == Some(name))
    }

    /// The segments that captures with a credential's name stand for.
    pub(crate) fn secret_positions(&self) -> impl Iterator<Item = usize> {
        let is_secret = |at: &usize| self.segments[*at].capture_name().is_some_and(is_secret_name);
        (0..self.segments.len()).filter(is_secret)
    }

    /// What `{name}` stands for in a path that fits. Before `{.*}` it ends at the first dot, so that
    /// no extension makes a new key.
    pub(crate) fn capture<'a>(&self, name: &str, reading: &'a str) -> Option<&'a str> {
        let position = self.position_of(name)?;
        let segment = segments_of(reading).nth(position)?;
        match self.segments[position] {
            Segment::Stem(_) => segment.split('.').next(),
            _ => Some(segment),
        }
    }

    /// Whether every request that fits `other` as written also fits this pattern.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let (own, others) = (self.segments.len(), other.segments.len());
        self.methods.has_all_of(other.methods)
            && if self.is_open { own <= others } else { own == others && !other.is_open }
            && self.segments.iter().zip(&other.segments).all(|(own, other)| own.covers(other))
    }

    /// Whether some request fits both patterns.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.segments.len(), other.segments.len());
        self.methods.has_any_of(other.methods)
            && (own == others || if own < others { self.is_open } else { other.is_open })
            && self.segments.iter().zip(&other.segments).all(|(own, other)| own.overlaps(other))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// Checks a host pattern, and gives it in lower case.
pub(super) fn parse_host(text: &str) -> Result<String> {
    let host = text.trim_end_matches('.').to_ascii_lowercase();
    let is_ipv6 = host.starts_with('[') && host.ends_with(']');
    if is_ipv6 || host.strip_prefix("*.").unwrap_or(&host).split('.').all(is_name) {
        return Ok(host);
    }
    Err(RulesError::new(format!("{text:?} is not a host name")).with_help(
        "write \"api.example.com\" or \"*.example.com\": ASCII, no scheme, port or path",
    ))
}

/// Whether a `Host` value fits a host pattern, whatever its port, letter case or trailing dots.
pub(crate) fn host_fits(pattern: &str, host: &str) -> bool {
    let name = host_name(host).as_bytes();
    match pattern.strip_prefix('*') {
        Some(suffix) => {
            name[name.len().saturating_sub(suffix.len())..].eq_ignore_ascii_case(suffix.as_bytes())
        }
        None => name.eq_ignore_ascii_case(pattern.as_bytes()),
    }
}
