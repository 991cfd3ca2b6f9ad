//! `[host] address ident user [time] "request" status size ["referer" "agent" ["forwarded for"]]`

use std::net::SocketAddr;

use memchr::{memchr_iter, memrchr};

use super::fields::{FORWARDED_FOR, Fields, last_address, parse_address};
use super::time::Written;
use super::words::{is_digits, quoted, unescape, word, words};
use super::{ClientField, Kind, SkipReason};

const QUOTED_HEADERS: [&str; 3] = ["referer", "user-agent", FORWARDED_FOR];
/// Where the ports that systems give to outgoing connections begin.
const FIRST_CLIENT_PORT: u16 = 32768;

/// Whether the line begins as most do, like `192.0.2.1 - `, and so has no prefix or other format.
pub(super) fn is_plain(line: &str) -> bool {
    let is_other = |byte: &u8| !matches!(byte, b'0'..=b':' | b'a'..=b'f' | b'.');
    let line = line.as_bytes();
    line.iter().position(is_other).is_some_and(|at| line[at..].starts_with(b" - "))
}

pub(super) fn read<'a>(
    line: &'a str,
    client_field: Option<ClientField>,
    fields: &mut Fields<'a>,
) -> Result<(), SkipReason> {
    let names = read_from_time(line, fields).ok_or(SkipReason::UnknownFormat)?;
    let names = read_client(names, client_field, fields)?;
    if let Some(position) = fields.position(Kind::Identity, "user") {
        fields.keep(position, &unescape(user(names).trim_start_matches("\"\"")));
    }
    Ok(())
}

/// What follows the ident. A forwarded address may stand before that, or a dash for none: the user
/// of `10.0.0.1 - alice` and of `- - alice` is `alice`.
fn user(names: &str) -> &str {
    let mut user = list(names).1.trim_ascii();
    loop {
        match list(user) {
            ("-", rest) if !rest.is_empty() => user = rest.trim_ascii_start(),
            (field, rest) if rest.starts_with(" - ") && last_address(field).is_some() => {
                user = rest.trim_ascii_start();
            }
            _ => return user,
        }
    }
}

/// Returns what stands before the time.
fn read_from_time<'a>(line: &'a str, fields: &mut Fields<'a>) -> Option<&'a str> {
    // The client chooses the user, which may hold spaces and brackets, but no bare quote.
    let bytes = line.as_bytes();
    let opening = memchr_iter(b'"', bytes).find(|&at| bytes[..at].ends_with(b"] "))?;
    let time_at = memrchr(b'[', &bytes[..opening])?;
    fields.time = Some(Written::Text(line[time_at + 1..opening - 2].into()));
    let (request, rest) = quoted(&line[opening..])?;
    fields.request_line = Some(unescape(request));
    let (status, rest) = word(rest.trim_ascii_end());
    fields.status = if status == "-" { 0 } else { status.parse().ok()? };

    let (_size, mut rest) = word(rest);
    for name in QUOTED_HEADERS {
        let Some((value, after)) = quoted(rest) else { break };
        // Other formats have a time or an id in the third place.
        if let Some(position) = fields.position(Kind::Header, name)
            && (name != FORWARDED_FOR || last_address(value).is_some())
        {
            fields.keep(position, &unescape(value));
        }
        rest = after;
    }
    Some(&line[..time_at])
}

/// Finds the client among the names that begin a line, and returns the ident and the user.
fn read_client<'a>(
    names: &'a str,
    client_field: Option<ClientField>,
    fields: &mut Fields<'_>,
) -> Result<&'a str, SkipReason> {
    let (first, after_first) = word(names);
    if after_first.starts_with(" - ")
        && let Some(address) = parse_address(first)
    {
        fields.address = Some(address);
        return Ok(after_first);
    }
    let (first, after_first) = list(names);
    let (second, after_second) = list(after_first);
    let ([third, fourth], _) = words(after_second);
    // `a b - user` has two fields before the ident. In `a b user`, `b` is in the ident's place.
    let has_two = second != "-" && !fourth.is_empty();
    // The client could be the third field too, so only a flag settles it.
    if has_two && client_field.is_none() && last_address(third).is_some() {
        let error = last_address(second).map(|_| SkipReason::AmbiguousClient);
        return Err(error.unwrap_or(SkipReason::UnknownFormat));
    }
    let is_host = first.parse().is_ok_and(|it: SocketAddr| it.port() < FIRST_CLIENT_PORT);

    let mut take = |client: &str| {
        fields.address = last_address(client);
        if client.contains(',') {
            fields.keep_header(FORWARDED_FOR, client);
        }
    };
    match (last_address(first), last_address(second), client_field) {
        (None, None, _) if second == "-" || (has_two && third == "-") => {
            return Err(SkipReason::NoAddress);
        }
        (None, None, _) => return Err(SkipReason::UnknownFormat),
        (Some(_), None, _) if matches!(second, "" | "-") || !(has_two || is_host) => {
            take(first);
            return Ok(after_first);
        }
        (Some(_), _, Some(ClientField::First)) => take(first),
        // A list is never a host, so the proxy that sent it follows.
        (_, Some(_), _) if first.contains(',') => {
            take(second);
            fields.keep_header(FORWARDED_FOR, first);
        }
        (Some(_), _, None) if !is_host && !is_no_client(first) && is_no_client(second) => {
            take(first)
        }
        (Some(one), other, None) if !is_host && other != Some(one) => {
            return Err(SkipReason::AmbiguousClient);
        }
        _ => {
            take(second);
            fields.keep_header("host", first);
        }
    }
    Ok(after_second)
}

/// A header in quotes or parentheses, a port or a duration, or a virtual host's `name:port`.
fn is_no_client(field: &str) -> bool {
    field.starts_with(['"', '('])
        || field.parse::<f64>().is_ok()
        || field
            .split_once(':')
            .is_some_and(|(name, port)| is_digits(port) && parse_address(name).is_none())
}

/// The first word, or the words that commas join, and what follows.
fn list(text: &str) -> (&str, &str) {
    let text = text.trim_ascii_start();
    let (mut last, mut rest) = word(text);
    while last.ends_with(',') || rest.starts_with(" ,") {
        (last, rest) = word(rest);
    }
    text.split_at(text.len() - rest.len())
}
