//! `dripgate replay`: access logs through the real gate, on the logs' own clock.

mod caveats;
mod details;
mod display;
mod limiter;
mod log_line;
mod order;
mod report;
mod skipped;
mod source;
mod spool;
mod suggest;
mod tally;
mod timeline;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use details::Details;
use dripgate::rules::Rules;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use jiff::tz::TimeZone;
use log_line::{ClientField, Hints, KNOWN_FORMATS, Parser, SkipReason};
use order::Merged;
use report::Report;
use source::Source;
use tally::Tally;

use super::output::{print_json, printable, warn};
use super::{Exit, block_on, read_rules};
use crate::config::TrustedProxies;
use crate::text::counted;

#[derive(clap::Args)]
#[command(after_help = "\
It reads the logs of nginx, Apache, Caddy, Traefik, HAProxy, Envoy, Istio, IIS, Cloudflare, CloudFront,
AWS's load balancers and Dripgate, plain or gzipped, also as Docker, Compose, Kubernetes, syslog and the
journal keep them. Logs may be given in any order, and may cover the same hours.

Examples:
  dripgate replay limits.toml /var/log/nginx/access.log*
  dripgate replay limits.toml access.log --suggest
  journalctl -u haproxy | dripgate replay limits.toml --time-zone Europe/Paris
  kubectl logs deploy/traefik | dripgate replay limits.toml --json --max-refused 0")]
pub(crate) struct Replay {
    /// The rules file
    rules: PathBuf,

    /// The access logs, where - is standard input [default: standard input]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,

    /// Also find the smallest limits that would have left 99%, 99.9% and all clients untouched
    #[arg(long)]
    suggest: bool,

    /// Write JSON
    #[arg(long)]
    json: bool,

    /// How far out of order a line may be
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = dripgate::parse_period)]
    window: Duration,

    /// How many of each rule's most-refused clients to list
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,

    /// The host of requests whose lines name none, for rules with `hosts`
    #[arg(long, value_name = "NAME")]
    host: Option<String>,

    #[command(flatten)]
    trusted_proxies: TrustedProxies,

    /// Which is the client, where a line of the combined format begins with two addresses or names
    #[arg(long, value_name = "WHICH")]
    client_field: Option<ClientField>,

    /// The request headers that HAProxy captures, in order, such as Host,X-Forwarded-For
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    captures: Vec<String>,

    /// The time zone of HAProxy's times, which have no offset
    #[arg(long, value_name = "ZONE", default_value = "UTC", value_parser = TimeZone::get)]
    time_zone: TimeZone,

    /// Exit with 3 if more requests than this are refused, shadow rules included, and with 1 if too many were skipped
    #[arg(long, value_name = "N")]
    max_refused: Option<u64>,
}

impl Replay {
    pub(crate) fn run(mut self) -> Result<Exit> {
        let rules = read_rules(&self.rules).map_err(|error| match self.rules.extension() {
            Some(extension) if extension == "toml" => error,
            _ => error.context("the rules file comes first, as in `replay limits.toml access.log`"),
        })?;
        let rules = self.trusted_proxies.add_to(rules)?;
        if self.logs.is_empty() {
            ensure!(!io::stdin().is_terminal(), "name an access log, or pipe one in");
            self.logs.push("-".into());
        }
        // Every log stays open, as does each rule's spool. If this fails, opening one will say so.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let report = block_on(self.replay(rules))?;
        if self.json { print_json(&report) } else { display::display(&report).print() }?;
        let Some(most) = self.max_refused else { return Ok(Exit::Success) };
        if report.totals.refused + report.totals.would_refuse > most {
            return Ok(Exit::CheckFailed);
        }
        let lost = report.skipped_for(SkipReason::loses_a_request);
        let unknown = report.skipped_for(|reason| reason == SkipReason::UnknownFormat);
        let all = lost + report.totals.requests;
        ensure!(unknown <= all, "--max-refused cannot pass, as most lines are in no known format");
        ensure!(
            lost * 100 <= all,
            "--max-refused cannot pass, as {} of {} were skipped: the report says why",
            HumanCount(lost),
            counted(all, "request")
        );
        Ok(Exit::Success)
    }

    async fn replay(&self, rules: Rules) -> Result<Report> {
        let details = Details::new(&rules, self.host.clone());
        let progress = self.progress_bar()?;
        let mut requests = Merged::new(self.open_logs(&details, &progress)?, self.window);
        let first = requests.next()?.with_context(|| {
            let skipped = requests.skipped.most_telling();
            let why = skipped.map_or("there is no line to replay".into(), |it| {
                it.complaint(&it.samples[0].file)
            });
            format!("{why}\nDripgate reads {KNOWN_FORMATS}.")
        })?;
        let mut tally = Tally::new(rules, details, first.time, self.suggest);
        let mut next = Some(first);
        while let Some(entry) = next {
            for _ in 0..entry.copies {
                tally.replay(&entry).await?;
            }
            next = requests.next()?;
        }

        let zone = self.time_zone.iana_name().unwrap_or("UTC");
        let mut report = Report::new(&tally, requests.skipped, self.top, zone);
        progress.set_style(ProgressStyle::with_template("{spinner} {msg}")?);
        for (own, report) in tally.rules.values_mut().zip(&mut report.rules) {
            let Some(mut spool) = own.spool.take() else { continue };
            progress.set_message(format!("trying limits for {}", report.name));
            progress.enable_steady_tick(Duration::from_millis(100));
            let has_costs = tally.details.gives_costs(&own.rule);
            let note = "Only limits that count calls have a suggestion, for want of true costs.";
            report.notes.extend((!has_costs).then(|| note.to_owned()));
            report.suggestions = suggest::suggest(own, &mut spool, has_costs).await?;
        }
        // Parsers that are winding down may still hold the bar.
        progress.finish_and_clear();
        Ok(report)
    }

    fn open_logs(&self, details: &Details, progress: &ProgressBar) -> Result<Vec<Source>> {
        let hints = Hints {
            client_field: self.client_field,
            captures: self.captures.iter().map(|name| name.trim().to_owned()).collect(),
            time_zone: Some(self.time_zone.clone()),
        };
        let parser = Parser::new(details.wanted.clone(), hints);
        let (mut sources, mut seen) = (Vec::new(), BTreeSet::new());
        for path in &self.logs {
            ensure!(
                seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())),
                "{} is given twice, which would double its requests",
                printable(path.display())
            );
            match Source::open(path, parser.clone(), progress)? {
                Some(source) => sources.push(source),
                None => progress.suspend(|| warn(format!("{} is empty", Source::name_of(path)))),
            }
        }
        Ok(sources)
    }

    /// Drawn only on a terminal. The length of a pipe is not known.
    fn progress_bar(&self) -> Result<ProgressBar> {
        let size =
            |path: &PathBuf| path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        let (bar, template) = match self.logs.iter().map(size).sum() {
            Some(bytes) => (ProgressBar::new(bytes), "{wide_bar} {percent}%, {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
        };
        Ok(bar
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear))
    }
}
