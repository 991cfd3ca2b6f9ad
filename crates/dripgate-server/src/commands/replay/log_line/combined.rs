//! `[host] address ident user [time] "request" status size ["referer" "agent" ["forwarded for"]]`

use std::borrow::Cow;

use memchr::{memchr, memchr_iter, memchr2, memrchr};

use super::time::Written;
use super::{Fields, Kind, ParseError, parse_address};

const FORWARDED_FOR: &str = "x-forwarded-for";
const QUOTED_HEADERS: [&str; 3] = ["referer", "user-agent", FORWARDED_FOR];

pub(super) fn read<'a>(line: &'a str, fields: &mut Fields<'a>) -> Result<(), ParseError> {
    find(line, fields).ok_or(ParseError::UnknownFormat)
}

fn find<'a>(line: &'a str, fields: &mut Fields<'a>) -> Option<()> {
    // The client chooses the user, which may hold spaces and brackets, but no bare quote.
    let bytes = line.as_bytes();
    let opening = memchr_iter(b'"', bytes).find(|&at| bytes[..at].ends_with(b"] "))?;
    let time_at = memrchr(b'[', &bytes[..opening])?;
    fields.time = Some(Written::Text(line[time_at + 1..opening - 2].into()));
    let (request, rest) = quoted(&line[opening..])?;
    fields.request_line = Some(unescape(request));
    let (status, rest) = word(rest);
    fields.status = if status == "-" { 0 } else { status.parse().ok()? };

    let mut keep = |kind, name, value| {
        if let Some(position) = fields.position(kind, name) {
            fields.keep(position, &unescape(value));
        }
    };
    let (first, mut names) = word(&line[..time_at]);
    let mut address = parse_address(first);
    // A virtual host has a port or a name. It can be an address only with the former.
    if address.is_none() || first.contains(':') {
        let (second, after) = word(names);
        if let Some(client) = parse_address(second).filter(|_| !first.ends_with(',')) {
            keep(Kind::Header, "host", first);
            (address, names) = (Some(client), after);
        }
    }
    keep(Kind::Identity, "user", word(names).1.trim_ascii().trim_start_matches("\"\""));

    let (_size, mut rest) = word(rest);
    for name in QUOTED_HEADERS {
        let Some((value, after)) = quoted(rest) else { break };
        // Other formats have a time or an id in the third place.
        let ends_in_address = || value.rsplit(',').next().and_then(|it| parse_address(it.trim()));
        if let Some(position) = fields.position(Kind::Header, name)
            && (name != FORWARDED_FOR || ends_in_address().is_some())
        {
            fields.keep(position, &unescape(value));
        }
        rest = after;
    }
    fields.address = address;
    Some(())
}

fn word(text: &str) -> (&str, &str) {
    let text = text.trim_ascii_start();
    text.split_at(text.bytes().position(|byte| byte == b' ').unwrap_or(text.len()))
}

/// What stands within the quotes that `text` begins with, and what follows them.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_ascii_start().strip_prefix('"')?;
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', text.as_bytes().get(at..)?)?;
        if text.as_bytes()[at] == b'"' {
            return Some((&text[..at], &text[at + 1..]));
        }
        at += 2;
    }
}

/// nginx writes `\xHH`. Apache also has the escapes of C.
fn unescape(text: &str) -> Cow<'_, str> {
    let mut rest = text.as_bytes();
    if memchr(b'\\', rest).is_none() {
        return text.into();
    }
    let mut bytes = Vec::with_capacity(rest.len());
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'\\', b'x', high, low, rest @ ..]
                if let (Some(high), Some(low)) = (digit(high), digit(low)) =>
            {
                ((high * 16 + low) as u8, rest)
            }
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return String::from_utf8_lossy(&bytes).into_owned().into(),
        };
        bytes.push(byte);
    }
}
