//! What was found in a line, whatever its format.

use std::borrow::Cow;
use std::net::IpAddr;

use super::time::{Times, Written};
use super::{Detail, DetailValues, Doubts, Entry, Kind, SkipReason};

pub(super) const FORWARDED_FOR: &str = "x-forwarded-for";

#[derive(Default)]
pub(super) struct Fields<'a> {
    wanted: &'a [Detail],
    pub(super) time: Option<Written<'a>>,
    pub(super) address: Option<IpAddr>,
    /// `GET /path HTTP/1.1`, for logs that do not give the method and the target apart.
    pub(super) request_line: Option<Cow<'a, str>>,
    pub(super) method: Option<Cow<'a, str>>,
    pub(super) target: Option<Cow<'a, str>>,
    pub(super) status: u16,
    pub(super) doubts: Doubts,
    details: DetailValues,
}

impl<'a> Fields<'a> {
    pub(super) fn new(wanted: &'a [Detail]) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Ignores letter case, and takes `_` for `-`, as in nginx's names for headers.
    pub(super) fn position(&self, kind: Kind, name: &str) -> Option<usize> {
        let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        self.wanted.iter().position(|wanted| {
            wanted.kind == kind
                && wanted.name.len() == name.len()
                && wanted.name.bytes().map(plain).eq(name.bytes().map(plain))
        })
    }

    pub(super) fn has(&self, position: usize) -> bool {
        self.details.iter().any(|(kept, _)| *kept == position)
    }

    pub(super) fn keep(&mut self, position: usize, value: &str) {
        if is_given(value) {
            self.details.push((position, value.into()));
        }
    }

    pub(super) fn keep_header(&mut self, name: &str, value: &str) {
        if let Some(position) = self.position(Kind::Header, name) {
            self.keep(position, value);
        }
    }

    /// For a request line that may hold a whole URL, whose host counts unless one is kept already.
    pub(super) fn take_request_with_url(&mut self, line: Cow<'a, str>) {
        if let Some(position) = self.position(Kind::Header, "host")
            && !self.has(position)
            && let Some((_, url)) = split_request_line(&line).filter(|it| !it.1.starts_with('/'))
            && let Some((_, rest)) = url.split_once("://")
        {
            self.keep(position, rest.split(['/', '?']).next().unwrap_or(rest));
        }
        self.request_line = Some(line);
    }

    pub(super) fn into_entry(mut self, times: &mut Times) -> Result<Entry, SkipReason> {
        let (method, target) = match (&self.request_line, &self.method, &self.target) {
            (Some(line), ..) => split_request_line(line).ok_or(SkipReason::NoRequest)?,
            (None, Some(method), Some(target)) => (&**method, &**target),
            _ => return Err(SkipReason::NoRequest),
        };
        let is_method = |byte: u8| byte.is_ascii_alphabetic() || b"-_".contains(&byte);
        let is_target = target.starts_with('/') || target == "*" || target.contains(':');
        if !(is_given(method) && method.bytes().all(is_method) && is_target) {
            return Err(SkipReason::NoRequest);
        }
        // Servers log the name that a client claimed, even if its password was wrong.
        if self.status == 401 {
            self.details.retain(|(position, _)| self.wanted[*position].kind != Kind::Identity);
        }
        self.doubts.has_local_time = matches!(self.time, Some(Written::Local(_)));
        Ok(Entry {
            time: self.time.and_then(|time| times.read(time)).ok_or(SkipReason::NoTime)?,
            address: self.address.ok_or(SkipReason::NoAddress)?,
            method: method.into(),
            target: target.into(),
            status: self.status,
            details: self.details,
            doubts: self.doubts,
            copies: 1,
        })
    }
}

/// Logs write a dash for a value that they lack. Caddy and Traefik hide credentials behind a word.
pub(super) fn is_given(value: &str) -> bool {
    !matches!(value, "" | "-" | "REDACTED")
}

fn split_request_line(line: &str) -> Option<(&str, &str)> {
    let (method, rest) = line.split_at(line.bytes().position(|byte| byte == b' ')?);
    let version_at = rest.bytes().rposition(|byte| byte == b' ')?;
    let (target, version) = rest.split_at(version_at);
    Some((method, if version.starts_with(" HTTP/") { target } else { rest }.trim_ascii()))
}

/// One address, and never the start of a list.
pub(super) fn parse_address(text: &str) -> Option<IpAddr> {
    let bare = text.parse().ok();
    bare.or_else(|| dripgate::internal::parse_ip(text).filter(|_| !text.contains(',')))
}

/// The end of a list of addresses, where the nearest proxy wrote.
pub(super) fn last_address(list: &str) -> Option<IpAddr> {
    parse_address(list.rsplit(',').next()?.trim_ascii())
}

/// For formats that always write a port, and no brackets: `2001:db8::1:443` is `2001:db8::1`.
pub(super) fn address_before_port(text: &str) -> Option<IpAddr> {
    parse_address(text.rsplit_once(':')?.0)
}
