//! Reads one line of an access log. It does no I/O, and uses nothing else of this crate.

mod combined;
mod json;
mod time;

use std::borrow::Cow;
use std::net::IpAddr;

use smol_str::SmolStr;

pub(crate) const KNOWN_FORMATS: &str = "the common and combined formats of nginx and Apache, \
                                        and the JSON lines of Dripgate, nginx, Caddy and Traefik";

/// A request, as a log tells of it.
#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    /// Microseconds since the Unix epoch.
    pub(crate) time: u64,
    pub(crate) address: IpAddr,
    pub(crate) method: SmolStr,
    pub(crate) target: Box<str>,
    /// Zero if the line gives none.
    pub(crate) status: u16,
    pub(crate) details: Details,
}

/// Values, each with the position of its [`Detail`] among those that the parser was asked for.
pub(crate) type Details = Vec<(usize, SmolStr)>;

/// Something that only some logs give, and only some rules need.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Detail {
    pub(crate) kind: Kind,
    pub(crate) name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Header,
    ResponseHeader,
    /// `user` is the log's remote user. Any other is a JSON field of that name.
    Identity,
}

/// Why a line is not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ParseError {
    UnknownFormat,
    NoRequest,
    NoTime,
    NoAddress,
}

pub(crate) struct Parser<'a> {
    wanted: &'a [Detail],
    times: time::Times,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(wanted: &'a [Detail]) -> Self {
        Self { wanted, times: time::Times::default() }
    }

    pub(crate) fn parse(&mut self, line: &[u8]) -> Result<Entry, ParseError> {
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::from);
        // A log that was truncated while open goes on after a run of NULs.
        let line = line.trim_start_matches(['\u{feff}', '\0']).trim_ascii();
        let mut fields = Fields { wanted: self.wanted, ..Fields::default() };
        match line.starts_with('{') {
            true => json::read(line, &mut fields),
            false => combined::read(line, &mut fields),
        }?;
        fields.into_entry(&mut self.times)
    }
}

/// What was found in a line, whatever its format.
#[derive(Default)]
struct Fields<'a> {
    wanted: &'a [Detail],
    time: Option<time::Written<'a>>,
    address: Option<IpAddr>,
    /// `GET /path HTTP/1.1`, for logs that do not give the method and the target apart.
    request_line: Option<Cow<'a, str>>,
    method: Option<Cow<'a, str>>,
    target: Option<Cow<'a, str>>,
    status: u16,
    details: Details,
}

impl Fields<'_> {
    /// Ignores letter case, and takes `_` for `-`, as in nginx's names for headers.
    fn position(&self, kind: Kind, name: &str) -> Option<usize> {
        let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        self.wanted.iter().position(|wanted| {
            wanted.kind == kind
                && wanted.name.len() == name.len()
                && wanted.name.bytes().map(plain).eq(name.bytes().map(plain))
        })
    }

    fn keep(&mut self, position: usize, value: &str) {
        if is_given(value) {
            self.details.push((position, value.into()));
        }
    }

    fn into_entry(mut self, times: &mut time::Times) -> Result<Entry, ParseError> {
        let (method, target) = match (&self.request_line, &self.method, &self.target) {
            (Some(line), ..) => split_request_line(line).ok_or(ParseError::NoRequest)?,
            (None, Some(method), Some(target)) => (&**method, &**target),
            _ => return Err(ParseError::NoRequest),
        };
        let is_method = |byte: u8| byte.is_ascii_alphabetic() || b"-_".contains(&byte);
        let is_target = target.starts_with('/') || target == "*" || target.contains(':');
        if !(is_given(method) && method.bytes().all(is_method) && is_target) {
            return Err(ParseError::NoRequest);
        }
        // Servers log the name that a client claimed, even if its password was wrong.
        if self.status == 401 {
            self.details.retain(|(position, _)| self.wanted[*position].kind != Kind::Identity);
        }
        Ok(Entry {
            time: self.time.and_then(|time| times.read(time)).ok_or(ParseError::NoTime)?,
            address: self.address.ok_or(ParseError::NoAddress)?,
            method: method.into(),
            target: target.into(),
            status: self.status,
            details: self.details,
        })
    }
}

/// Logs write a dash for a value that they lack. Caddy and Traefik hide credentials behind a word.
fn is_given(value: &str) -> bool {
    !matches!(value, "" | "-" | "REDACTED")
}

fn split_request_line(line: &str) -> Option<(&str, &str)> {
    let (method, rest) = line.split_at(line.bytes().position(|byte| byte == b' ')?);
    let version_at = rest.bytes().rposition(|byte| byte == b' ')?;
    let (target, version) = rest.split_at(version_at);
    Some((method, if version.starts_with(" HTTP/") { target } else { rest }.trim_ascii()))
}

/// One address, and never the start of a list.
fn parse_address(text: &str) -> Option<IpAddr> {
    dripgate::internal::parse_ip(text).filter(|_| !text.contains(','))
}

#[cfg(test)]
mod tests;
