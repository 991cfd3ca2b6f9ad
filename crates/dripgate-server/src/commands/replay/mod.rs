//! `dripgate replay`: access logs through the real gate, on the logs' own clock.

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
use log_line::KNOWN_FORMATS;
use order::Merged;
use report::Report;
use source::Source;
use tally::Tally;

use super::output::{print_json, printable, warn};
use super::{Exit, block_on, read_rules};
use crate::text::counted;

#[derive(clap::Args)]
#[command(after_help = "\
It reads the common and combined formats of nginx and Apache, and the JSON lines of Dripgate, nginx,
Caddy and Traefik, plain or gzipped. Logs may be given in any order, and may cover the same hours.

Examples:
  dripgate replay limits.toml /var/log/nginx/access.log*
  dripgate replay limits.toml access.log --suggest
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

    /// Exit with 3 if more requests than this are refused, shadow rules included, and with 1 if over 1% were skipped
    #[arg(long, value_name = "N")]
    max_refused: Option<u64>,
}

impl Replay {
    pub(crate) fn run(mut self) -> Result<Exit> {
        let rules = read_rules(&self.rules).map_err(|error| match self.rules.extension() {
            Some(extension) if extension == "toml" => error,
            _ => error.context("the rules file comes first, as in `replay limits.toml access.log`"),
        })?;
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
        let (lost, all) = (report.lost_requests, report.lost_requests + report.totals.requests);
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
            format!("there is no line to replay. Dripgate reads {KNOWN_FORMATS}.")
        })?;
        let mut tally = Tally::new(rules, details, first.time, self.suggest);
        tally.replay(&first).await?;
        while let Some(entry) = requests.next()? {
            tally.replay(&entry).await?;
        }

        let mut report = Report::new(&tally, requests.skipped, self.top);
        progress.set_style(ProgressStyle::with_template("{spinner} {msg}")?);
        for (tally, report) in tally.rules.iter_mut().zip(&mut report.rules) {
            let Some(mut spool) = tally.spool.take() else { continue };
            progress.set_message(format!("trying limits for {}", report.name));
            progress.enable_steady_tick(Duration::from_millis(100));
            report.suggestions = suggest::suggest(tally, &mut spool).await?;
        }
        // Parsers that are winding down may still hold the bar.
        progress.finish_and_clear();
        Ok(report)
    }

    fn open_logs(&self, details: &Details, progress: &ProgressBar) -> Result<Vec<Source>> {
        let (mut sources, mut seen) = (Vec::new(), BTreeSet::new());
        for path in &self.logs {
            ensure!(
                seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())),
                "{} is given twice, which would double its requests",
                printable(path.display())
            );
            match Source::open(path, details.wanted.clone(), progress)? {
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
