//! HAProxy's `option httplog` and `option httpslog`:
//!
//! `client:port [time] front back/server t/t/t/t/t status size ... [{captures} [{captures}]] "request"`

use super::fields::{Fields, address_before_port, last_address};
use super::time::Written;
use super::words::{after_shape, decode_hex, words};

pub(super) fn read<'a>(line: &'a str, captures: &[String], fields: &mut Fields<'a>) -> Option<()> {
    let ([client, time, frontend, _server, timers, status], rest) = words(line);
    let time = time.strip_prefix('[')?.strip_suffix(']')?;
    if after_shape(time, "00/").is_none() || !client.contains(':') || frontend.starts_with('"') {
        return None;
    }
    // A line on a TCP connection or a failed handshake is HAProxy's too, but has no request.
    if timers.split('/').count() != 5 {
        return (!line.contains('"')).then_some(());
    }
    // Quotes, braces and bars in a header or a URL are written as `#22` and the like.
    let (before, request) = rest.split_once(" \"")?;
    fields.address = address_before_port(client);
    fields.time = Some(Written::Local(time));
    fields.status = status.parse().unwrap_or_default();

    let captured = before.split_once(" {").and_then(|(_, rest)| rest.split('}').next());
    for (at, value) in captured.into_iter().flat_map(|it| it.split('|')).enumerate() {
        match captures.get(at) {
            Some(name) => fields.keep_header(name, &decode_hex(value, b'#')),
            None if captures.is_empty() => {
                let is_another = last_address(value).is_some_and(|it| Some(it) != fields.address);
                fields.doubts.has_unnamed_address |= is_another;
            }
            None => {}
        }
    }
    // A long line is cut short, closing quote and all.
    fields.take_request_with_url(decode_hex(request.split('"').next()?, b'#'));
    Some(())
}
