//! Reads the lines of an access log. It does no I/O, and uses nothing else of this crate.

mod aws;
mod cloudflare;
mod combined;
mod envoy;
mod fields;
mod haproxy;
mod json;
mod json_field;
mod prefix;
mod time;
mod w3c;
mod words;
mod wrapper;

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use fields::Fields;
use jiff::tz::TimeZone;
use memchr::{memchr2, memmem, memrchr2};
use smol_str::SmolStr;

pub(crate) const KNOWN_FORMATS: &str = "the common and combined formats of nginx and Apache, the \
    JSON lines of Dripgate, nginx, Caddy and Traefik, and the logs of HAProxy, Envoy, Istio, \
    Cloudflare, IIS, CloudFront and AWS's load balancers, also from Docker, Kubernetes, syslog or \
    the journal";

const LONGEST_LINE: usize = 1 << 20;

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
    pub(crate) details: DetailValues,
    pub(crate) doubts: Doubts,
    /// How many such requests the line stands for.
    pub(crate) copies: u16,
}

/// What a line left open, and the report must therefore mention.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Doubts {
    pub(crate) has_local_time: bool,
    /// The address is the last of `X-Forwarded-For`, which the client may have written.
    pub(crate) lacks_peer: bool,
    /// A header with no name holds another address, which may be the true client's.
    pub(crate) has_unnamed_address: bool,
}

/// Values, each with the position of its [`Detail`] among those that the parser was asked for.
pub(crate) type DetailValues = Vec<(usize, SmolStr)>;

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

/// Why a line is not replayed. `Unfinished` and `Late` take a whole log to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SkipReason {
    UnknownFormat,
    NoRequest,
    NoTime,
    NoAddress,
    AmbiguousClient,
    /// The journal left out a long message.
    NoMessage,
    TooLong,
    Unfinished,
    Late,
}

/// What a log cannot say of itself.
#[derive(Clone, Default)]
pub(crate) struct Hints {
    pub(crate) client_field: Option<ClientField>,
    /// The request headers that HAProxy captures, in order.
    pub(crate) captures: Vec<String>,
    /// For times with no offset. UTC, if none.
    pub(crate) time_zone: Option<TimeZone>,
}

/// Which of the two fields that begin a line of the combined format is the client.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum ClientField {
    First,
    Second,
}

/// Takes a log's lines in order, as some depend on those before them.
#[derive(Clone)]
pub(crate) struct Parser {
    wanted: Arc<[Detail]>,
    hints: Hints,
    times: time::Times,
    columns: Option<Arc<w3c::Columns>>,
    parts: wrapper::Parts,
}

impl Parser {
    pub(crate) fn new(wanted: Arc<[Detail]>, hints: Hints) -> Self {
        let times = time::Times::new(hints.time_zone.clone().unwrap_or(TimeZone::UTC));
        Self { wanted, hints, times, columns: None, parts: wrapper::Parts::default() }
    }

    /// `None` for a blank line, a heading, or a part of a line that is yet to end.
    pub(crate) fn parse(&mut self, line: &[u8]) -> Result<Option<Entry>, SkipReason> {
        if line.len() > LONGEST_LINE {
            return Err(SkipReason::TooLong);
        }
        let line = text_of(line);
        if self.columns.is_none() && combined::is_plain(&line) {
            let mut fields = Fields::new(&self.wanted);
            combined::read(&line, None, &mut fields)?;
            return fields.into_entry(&mut self.times).map(Some);
        }
        match wrapper::open(&line)? {
            None => self.parse_message(&line),
            Some(record) => match self.parts.join(record)? {
                Some(message) => self.parse_message(&message),
                None => Ok(None),
            },
        }
    }

    /// The lines that a container runtime split, and whose last part has not come.
    pub(crate) fn into_unfinished(self) -> Vec<String> {
        self.parts.into_starts()
    }

    fn parse_message(&mut self, message: &str) -> Result<Option<Entry>, SkipReason> {
        let line = prefix::strip(message);
        if line.is_empty() || prefix::is_journal_heading(line) || self.take_directive(line) {
            return Ok(None);
        }
        let (copies, line) = prefix::repeated(line).unwrap_or((1, line));
        let mut fields = Fields::new(&self.wanted);
        if line.starts_with('{') {
            match json::read(line, &mut fields) {
                Err(unknown @ SkipReason::UnknownFormat) => {
                    if let Some(mended) = json::without_surrogates(line) {
                        return Ok(self.parse_message(&mended)?.map(|it| Entry { copies, ..it }));
                    }
                    fields = Fields::new(&self.wanted);
                    w3c::read_json(line, &mut fields).ok_or(unknown)?;
                }
                read => read?,
            }
        } else {
            // Each leaves the fields alone unless the line is its own.
            (self.columns.as_ref().and_then(|columns| columns.read(line, &mut fields)))
                .or_else(|| aws::read(line, &mut fields))
                .or_else(|| envoy::read(line, &mut fields))
                .or_else(|| haproxy::read(line, &self.hints.captures, &mut fields))
                .map_or_else(|| combined::read(line, self.hints.client_field, &mut fields), Ok)?;
        }
        fields.into_entry(&mut self.times).map(|entry| Some(Entry { copies, ..entry }))
    }

    fn take_directive(&mut self, line: &str) -> bool {
        if let Some(names) = line.strip_prefix(w3c::FIELDS) {
            self.columns = Some(Arc::new(w3c::Columns::new(names)));
        }
        w3c::is_directive(line)
    }

    /// Gets ready for the line after `block` without parsing it all, so that a clone can do that on
    /// another thread.
    pub(crate) fn pass_over(&mut self, block: &[u8]) {
        let mut rest = block;
        while let Some(at) = memmem::find(rest, w3c::FIELDS.as_bytes()) {
            let start = memrchr2(b'\n', b'\r', &rest[..at]).map_or(0, |ending| ending + 1);
            let end = memchr2(b'\n', b'\r', &rest[at..]).map_or(rest.len(), |length| at + length);
            let line = text_of(&rest[start..end]);
            let record = wrapper::open(&line).ok().flatten();
            self.take_directive(prefix::strip(record.as_ref().map_or(&line, |it| &it.message)));
            rest = &rest[end..];
        }
        let lines = block.rsplit(|byte| matches!(byte, b'\n' | b'\r'));
        self.parts.pass_over(lines.filter(|line| !line.is_empty()).map(text_of));
    }
}

/// Spaces at the end stay, as a line may have been split there.
fn text_of(line: &[u8]) -> Cow<'_, str> {
    // A log that was truncated while open goes on after a run of NULs.
    fn trim(line: &str) -> &str {
        line.trim_start_matches(['\u{feff}', '\0']).trim_ascii_start().trim_end_matches('\r')
    }
    match str::from_utf8(line) {
        Ok(line) => trim(line).into(),
        Err(_) => trim(&String::from_utf8_lossy(line)).to_owned().into(),
    }
}

#[cfg(test)]
mod tests;
