//! One JSON object, with the field names of nginx's variables, of Caddy, of Traefik or of Dripgate.
//! Those of Cloudflare and Envoy are in their own files.

use std::borrow::Cow;

use jiter::{Jiter, JiterResult, Peek};

use super::fields::{FORWARDED_FOR, Fields, is_given, last_address, parse_address};
use super::json_field::{Field, WHOLE_TARGET};
use super::time::Written;
use super::{Kind, SkipReason, cloudflare, envoy};

/// Lists within lists are read this deep, and passed over beyond.
const DEEPEST_LIST: u8 = 8;

struct Reader<'f, 'a> {
    line: &'a str,
    fields: &'f mut Fields<'a>,
    time_rank: u8,
    address_rank: u8,
    target_rank: u8,
    query: Option<Cow<'a, str>>,
    aliases: Vec<(usize, Cow<'a, str>)>,
    names_a_method: bool,
    /// Whether any field has a name that only a known format would give it.
    is_known: bool,
    is_another_log: bool,
}

pub(super) fn read<'a>(line: &'a str, fields: &mut Fields<'a>) -> Result<(), SkipReason> {
    let mut reader = Reader {
        line,
        fields,
        time_rank: 0,
        address_rank: 0,
        target_rank: 0,
        query: None,
        aliases: Vec::new(),
        names_a_method: false,
        is_known: false,
        is_another_log: false,
    };
    let mut json = Jiter::new(line.as_bytes());
    let read = json.peek().and_then(|kind| reader.read_value(&mut json, kind, Field::Line, 0));
    let read = read.and_then(|()| json.finish());
    if read.is_err() || !reader.is_known {
        return Err(SkipReason::UnknownFormat);
    }
    for (position, value) in &reader.aliases {
        if !reader.fields.has(*position) {
            reader.fields.keep(*position, value);
        }
    }
    if reader.target_rank < WHOLE_TARGET
        && let (Some(path), Some(query)) = (&mut reader.fields.target, reader.query)
        && !path.contains('?')
    {
        path.to_mut().extend(["?", query.trim_start_matches('?')]);
    }
    match reader.is_another_log {
        true => Err(SkipReason::NoRequest),
        // It may well tell of a request, under names of its own.
        false if reader.target_rank > 0 && !reader.names_a_method => Err(SkipReason::UnknownFormat),
        false => Ok(()),
    }
}

/// The line with U+FFFD for each lone half of a surrogate pair, if it has any. Some collectors write
/// a byte that is not UTF-8 that way, which is not valid JSON.
pub(super) fn without_surrogates(line: &str) -> Option<String> {
    let unit = |at: usize| u16::from_str_radix(line.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut at) = (line.to_owned(), 0);
    while let Some(distance) = line.get(at..).and_then(|rest| rest.find('\\')) {
        at += distance;
        match (unit(at), unit(at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 6,
            (Some(0xd800..=0xdfff), _) => mended.replace_range(at + 2..at + 6, "fffd"),
            _ => {}
        }
        at += 2;
    }
    (mended != line).then_some(mended)
}

impl<'a> Reader<'_, 'a> {
    /// A value of a type that its place has no use for is passed over.
    fn read_value(
        &mut self,
        json: &mut Jiter<'a>,
        kind: Peek,
        field: Field,
        depth: u8,
    ) -> JiterResult<()> {
        match kind {
            Peek::String => {
                let start = json.current_index() + 1;
                let text = json.known_str()?;
                // With no escapes, it is a part of the line.
                let part = self.line.get(start..start + text.len());
                let part = part.filter(|part| std::ptr::eq(*part, text));
                self.take_text(field, part.map_or_else(|| text.to_owned().into(), Cow::from));
            }
            Peek::Object if matches!(field, Field::Line | Field::Request | Field::Headers(_)) => {
                let mut name = json.known_object()?;
                while let Some(member) = name.map(|name| self.field_of(name, field)) {
                    let kind = json.peek()?;
                    // Of two names for one detail, such as `origin` and `http_origin`, the first counts.
                    let is_repeat = |it: &Field| {
                        matches!(it, Field::Detail(position) if self.fields.has(*position))
                            && !matches!(field, Field::Headers(_))
                    };
                    match member.filter(|it| !is_repeat(it)) {
                        Some(member) => self.read_value(json, kind, member, depth)?,
                        None => json.known_skip(kind)?,
                    }
                    name = json.next_key()?;
                }
            }
            Peek::Array if depth < DEEPEST_LIST => {
                let mut item = json.known_array()?;
                while let Some(kind) = item {
                    self.read_value(json, kind, field, depth + 1)?;
                    item = json.array_step()?;
                }
            }
            _ if kind.is_num() => {
                let start = json.current_index();
                let number = json.known_float(kind)?;
                self.take_number(field, number, &self.line[start..json.current_index()]);
            }
            _ => json.known_skip(kind)?,
        }
        Ok(())
    }

    fn field_of(&self, name: &str, parent: Field) -> Option<Field> {
        let detail = |kind, name| self.fields.position(kind, name).map(Field::Detail);
        let alias = |kind, name| self.fields.position(kind, name).map(Field::Alias);
        Some(match (parent, name) {
            (Field::Headers(kind), _) => return detail(kind, name),
            (_, "msec" | "ts" | "StartUTC" | "StartLocal") => Field::Time(2),
            (_, "time" | "time_local" | "time_iso8601" | "timestamp" | "@timestamp") => {
                Field::Time(1)
            }
            (_, "client_ip" | "ClientHost") => Field::Address(2),
            (_, "remote_addr" | "remote_ip" | "ClientAddr") => Field::Address(1),
            (_, "method" | "request_method" | "RequestMethod") => Field::Method,
            (_, "request_uri" | "RequestPath") => Field::Uri(WHOLE_TARGET),
            (_, "uri") => Field::Uri(2),
            (_, "path" | "url") => Field::Uri(1),
            (_, "args" | "query_string" | "request_query") => Field::Query,
            (_, "status" | "DownstreamStatus") => Field::Status,
            (_, "host" | "vhost" | "RequestHost") => return alias(Kind::Header, "host"),
            (_, "remote_user" | "user_id" | "ClientUsername") => {
                return detail(Kind::Identity, name).or_else(|| alias(Kind::Identity, "user"));
            }
            (_, "xff" | "forwarded_for" | "x_forward_for" | "proxy_add_x_forwarded_for") => {
                return alias(Kind::Header, FORWARDED_FOR);
            }
            (Field::Line, "request") => Field::Request,
            (Field::Line, "logger") => Field::Logger,
            (Field::Line, "identity") => Field::Headers(Kind::Identity),
            (Field::Line, "resp_headers") => Field::Headers(Kind::ResponseHeader),
            (Field::Request, "headers") => Field::Headers(Kind::Header),
            _ => {
                let header = |kind, prefixes: &[&str]| {
                    detail(kind, prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))?)
                };
                return header(Kind::Header, &["http_", "request_"])
                    .or_else(|| {
                        header(
                            Kind::ResponseHeader,
                            &["sent_http_", "upstream_http_", "downstream_"],
                        )
                    })
                    .or_else(|| detail(Kind::Identity, name))
                    .or_else(|| cloudflare::field_of(name, self.fields))
                    .or_else(|| envoy::field_of(name, self.fields))
                    .or_else(|| detail(Kind::Header, name));
            }
        })
    }

    fn take_text(&mut self, field: Field, text: Cow<'a, str>) {
        let fields = &mut *self.fields;
        self.is_known |= matches!(field, Field::Request | Field::Uri(_) | Field::Logger);
        self.names_a_method |= matches!(field, Field::Request | Field::Method);
        match field {
            _ if !is_given(&text) => {}
            Field::Request => fields.request_line = Some(text),
            Field::Detail(position) => fields.keep(position, &text),
            Field::Alias(position) => self.aliases.push((position, text)),
            // Caddy's error log tells again of requests that its access log has.
            Field::Logger => {
                self.is_another_log =
                    text.starts_with("http.") && !text.starts_with("http.log.access");
            }
            Field::Source => self.is_another_log = text != cloudflare::VISITOR,
            Field::Method => fields.method = Some(text),
            Field::Status => fields.status = text.parse().unwrap_or_default(),
            Field::Query => self.query = Some(text),
            Field::Time(rank) => self.take_time(rank, Written::Text(text)),
            Field::Uri(rank) if rank > self.target_rank => {
                (self.target_rank, fields.target) = (rank, Some(text));
            }
            Field::Address(rank) if rank > self.address_rank => match parse_address(&text) {
                Some(address) => (self.address_rank, fields.address) = (rank, Some(address)),
                // Traefik puts the whole of a trusted proxy's list here.
                None if text.contains(',') => {
                    fields.keep_header(FORWARDED_FOR, &text);
                    fields.address = fields.address.or(last_address(&text));
                }
                None => {}
            },
            _ => {}
        }
    }

    fn take_time(&mut self, rank: u8, time: Written<'a>) {
        if rank > self.time_rank {
            (self.time_rank, self.fields.time) = (rank, Some(time));
        }
    }

    fn take_number(&mut self, field: Field, number: f64, written: &'a str) {
        match field {
            Field::Time(rank) => self.take_time(rank, Written::SinceEpoch(number)),
            Field::Status => self.fields.status = number as u16,
            // A long id has more digits than a float keeps.
            Field::Detail(_) | Field::Alias(_) if !written.contains(['.', 'e', 'E']) => {
                self.take_text(field, written.into());
            }
            Field::Detail(_) | Field::Alias(_) => self.take_text(field, number.to_string().into()),
            _ => {}
        }
    }
}
