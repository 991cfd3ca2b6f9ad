//! `dripgate usage`.

mod csv;

use anyhow::Result;
use clap::ArgMatches;
use clap::builder::RangedU64ValueParser;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use super::block_on;
use super::destination::{Destination, DestinationOptions};
use super::output::{Table, print, print_json, warn};
use crate::text::counted;
use crate::usage::{CallerUsage, DEFAULT_TOP, MAX_TOP, PATH, Query, Ranking, Report};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  dripgate usage --rule api
  dripgate usage --rule api --top 1000 --csv > usage.csv
  dripgate usage --rule api --rules limits.toml --redis redis://cache:6379")]
pub(crate) struct Usage {
    /// The rule whose callers to list
    #[arg(long, value_name = "NAME")]
    rule: String,

    /// How many callers to list for each limit
    #[arg(long, value_name = "N", default_value_t = DEFAULT_TOP)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_TOP as u64))]
    top: usize,

    /// Write JSON
    #[arg(long)]
    json: bool,

    /// Write CSV, with a row for each limit of each caller
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    #[command(flatten)]
    destination: DestinationOptions,
}

impl Usage {
    pub(super) fn run(self, arguments: &ArgMatches) -> Result<()> {
        let report = block_on(async { self.read(self.destination.open(arguments).await?).await })?;
        if report.skipped > 0 {
            let keys = counted(report.skipped, "key");
            warn(format!("skipped {keys} that Dripgate did not write, or that changed shards"));
        }
        match (self.json, self.csv) {
            (true, _) => print_json(&report),
            (_, true) => print(csv::of(&report)),
            _ => table(&report).print(),
        }
    }

    /// Asks for one part of the store after another. The bar is drawn only on a terminal.
    async fn read(&self, destination: Destination) -> Result<Report> {
        let style = ProgressStyle::with_template("{wide_bar} {percent}%, {msg}")?;
        let bar = ProgressBar::new(100).with_style(style).with_finish(ProgressFinish::AndClear);
        let (rule, top) = (Some(self.rule.clone()), Some(self.top));
        let (mut query, mut so_far) = (Query { rule, top, cursor: Some(String::new()) }, None);
        loop {
            let mut report = destination.ask(PATH, &query, async |it| query.run(it).await).await?;
            if let Some(earlier) = so_far {
                report.merge(earlier, self.top);
            }
            let Some(next) = report.next.take() else { return Ok(report) };
            let callers = report.limits.iter().map(|limit| limit.callers).max().unwrap_or(0);
            bar.set_message(format!("{} found", counted(callers, "caller")));
            bar.set_position(next.percent);
            (query.cursor, so_far) = (Some(next.cursor), Some(report));
        }
    }
}

fn table(report: &Report) -> Table {
    let mut table = Table::default();
    table.line(format!("Store: {}", report.store));
    for Ranking { name, callers, top, .. } in &report.limits {
        table.line("");
        table.line(format!("{}, limit {name}: {}", report.rule, counted(*callers, "caller")));
        if !top.is_empty() {
            table.row(&[&"  used", &"of", &"caller"]);
        }
        // The key comes last, where one that is wide or runs leftwards disturbs no column.
        for CallerUsage { name, used, capacity, banned, .. } in top {
            let caller = format!("{name}{}", if *banned { "  (banned)" } else { "" });
            table.row(&[&format!("  {}", HumanCount(*used)), &HumanCount(*capacity), &caller]);
        }
    }
    table
}
