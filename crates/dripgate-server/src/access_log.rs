//! One JSON line for each request that the gateway or forward auth judges.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result};
use dripgate::http::{Identity, Verdict};
use dripgate::internal::{masked_field, masked_path, parse_cost};
use dripgate::rules::Rules;
use http::{HeaderMap, Response};
use jiff::Timestamp;
use serde::Serialize;
use smol_str::{SmolStr, ToSmolStr};

use crate::line_writer::LineWriter;
use crate::reply::json_line;

/// The most that is kept of a text that the client chose.
const MAX_TEXT_BYTES: usize = 2048;
/// What nginx logs for a client that left before its response.
const CLIENT_LEFT: u16 = 499;

static LOG: OnceLock<LineWriter> = OnceLock::new();

pub(crate) fn is_standard_output(path: &Path) -> bool {
    path == "-"
}

pub(crate) fn open(path: &Path) -> Result<()> {
    let writer = if is_standard_output(path) {
        LineWriter::to_stream("access", io::stdout())
    } else {
        File::options().create(true).append(true).open(path).map(|it| LineWriter::new("access", it))
    };
    let writer =
        writer.with_context(|| format!("cannot open {} (--access-log)", path.display()))?;
    LOG.get_or_init(|| writer);
    Ok(())
}

/// What a request asked for.
pub(crate) struct Asked<'a> {
    pub(crate) client: Option<IpAddr>,
    pub(crate) method: &'a str,
    pub(crate) host: Option<&'a [u8]>,
    pub(crate) target: &'a str,
}

/// The names are among those that `replay` reads.
#[derive(Serialize)]
struct Line {
    time: Timestamp,
    client_ip: Option<IpAddr>,
    method: SmolStr,
    host: Option<SmolStr>,
    path: SmolStr,
    status: Option<u16>,
    duration_ms: f64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    identity: BTreeMap<SmolStr, SmolStr>,
    rules: Vec<RuleLine>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    resp_headers: BTreeMap<SmolStr, u64>,
    #[serde(skip)]
    cost_headers: Vec<SmolStr>,
    #[serde(skip)]
    began: Instant,
}

#[derive(Serialize)]
struct RuleLine {
    rule: SmolStr,
    key: SmolStr,
    outcome: &'static str,
}

/// Written when it is dropped, so that an abandoned request is logged too. Empty with no log.
pub(crate) struct Entry(Option<Box<Line>>);

impl Entry {
    pub(crate) fn begin<'a>(rules: &Rules, asked: impl FnOnce() -> Asked<'a>) -> Self {
        let clipped = |text: &str| SmolStr::new(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)]);
        Self(LOG.get().map(|_| {
            let Asked { client, method, host, target } = asked();
            Box::new(Line {
                time: Timestamp::now(),
                client_ip: client,
                method: clipped(method),
                host: host.map(|host| clipped(&String::from_utf8_lossy(host))),
                // A query often holds a credential.
                path: clipped(&masked_path(
                    rules,
                    target.split(['?', '#']).next().unwrap_or_default(),
                )),
                status: Some(CLIENT_LEFT),
                duration_ms: 0.0,
                identity: BTreeMap::new(),
                rules: Vec::new(),
                resp_headers: BTreeMap::new(),
                cost_headers: Vec::new(),
                began: Instant::now(),
            })
        }))
    }

    pub(crate) fn judged(&mut self, caller: Option<&Identity>, verdict: &Verdict) {
        let Some(line) = &mut self.0 else { return };
        let fields = caller.into_iter().flat_map(Identity::fields);
        let tier = caller.and_then(Identity::tier).map(|tier| ("tier", tier));
        line.identity = fields
            .chain(tier)
            .map(|(name, value)| (name.into(), masked_field(name, value).into()))
            .collect();
        let rules = verdict.outcomes().map(|it| RuleLine {
            rule: it.rule.name().into(),
            key: it.key.to_smolstr(),
            outcome: it.outcome.as_str(),
        });
        line.rules = rules.collect();
        let cost_headers = verdict.outcomes().filter_map(|it| it.rule.cost_header());
        line.cost_headers = cost_headers.map(SmolStr::new).collect();
    }

    pub(crate) fn answered<B>(mut self, response: Response<B>) -> Response<B> {
        let Some(line) = &mut self.0 else { return response };
        line.status = Some(response.status().as_u16());
        let cost = |name: &SmolStr| Some((name.clone(), last_number(response.headers(), name)?));
        line.resp_headers = line.cost_headers.iter().filter_map(cost).collect();
        response
    }

    /// For a request whose response only another proxy sees.
    pub(crate) fn passed_on(mut self) {
        self.0.iter_mut().for_each(|line| line.status = None);
    }
}

fn last_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    parse_cost(headers.get_all(name).iter().next_back()?.to_str().ok()?)
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let (Some(line), Some(log)) = (&mut self.0, LOG.get()) {
            line.duration_ms = line.began.elapsed().as_micros() as f64 / 1000.0;
            log.write_line(&json_line(line));
        }
    }
}
