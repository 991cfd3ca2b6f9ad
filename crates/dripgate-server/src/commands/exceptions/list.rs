//! `dripgate exceptions`: lists, exports and imports them.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::ArgMatches;
use indicatif::{HumanCount, ProgressBar};
use jiff::Timestamp;

use crate::commands::block_on;
use crate::commands::destination::{Destination, DestinationOptions};
use crate::commands::output::{Table, plain, print_json, warn};
use crate::exceptions::{Context, IMPORT_PATH, Import, ImportReport, Listing, Query};
use crate::reply::json_line;
use crate::text::{counted, listed};

/// A server takes a body of 256 KiB.
const PAGE_BYTES: usize = 200 * 1024;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "\
Examples:
  dripgate exceptions --search 203.0.113.7
  dripgate exceptions export > exceptions.json
  dripgate exceptions import exceptions.json"
)]
pub(crate) struct List {
    #[command(subcommand)]
    transfer: Option<Transfer>,

    /// Only those that cover this caller, or have this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,

    /// Only the newest N
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// Write JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    destination: DestinationOptions,
}

#[derive(clap::Subcommand)]
enum Transfer {
    /// Write them all as JSON, for `import`
    Export(DestinationOptions),
    /// Add those of an export, with their reasons and times; others stay as they are
    Import {
        /// The export, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        destination: DestinationOptions,
    },
}

/// Fails rather than give an empty list for a store that is out of reach.
pub(crate) async fn fetch(destination: &Destination, query: &Query) -> Result<Listing> {
    let listing: Listing = match destination {
        Destination::Server(server) => server.get(&query.to_target()).await?,
        Destination::Redis { rules, identities, store } => {
            query.run(Context { rules, identities, store }).await.map_err(plain)?
        }
    };
    listing.notes.iter().for_each(warn);
    ensure!(listing.current || listing.total > 0, "the exceptions cannot be read");
    Ok(listing)
}

impl List {
    pub(crate) fn run(self, arguments: &ArgMatches) -> Result<()> {
        let arguments = arguments.subcommand().map_or(arguments, |(_, own)| own);
        let list = |from: &DestinationOptions, query| {
            block_on(async { fetch(&from.open(arguments).await?, &query).await })
        };
        match &self.transfer {
            Some(Transfer::Import { file, destination }) => {
                let all = read_export(file)?;
                block_on(async { import(all, &destination.open(arguments).await?).await })
            }
            Some(Transfer::Export(from)) => {
                print_json(&Import { exceptions: list(from, Query::default())?.exceptions })
            }
            None => {
                let listing =
                    list(&self.destination, Query { search: self.search, top: self.top })?;
                if self.json { print_json(&listing) } else { show(&listing) }
            }
        }
    }
}

fn show(listing: &Listing) -> Result<()> {
    let mut table = Table::default();
    let time = |time: Option<Timestamp>| time.map_or("never".to_owned(), |it| format!("{it:.0}"));
    if !listing.exceptions.is_empty() {
        table.row(&[&"Exception", &"Made", &"Expires", &"Reason"]);
    }
    for record in &listing.exceptions {
        let problem = record.problem.as_ref().map(|it| format!("(does not fit the rules: {it})"));
        let remarks = listed(record.reason.iter().chain(&problem), " ");
        table.row(&[&record.summary, &time(record.made_at), &time(record.expires_at), &remarks]);
    }
    match listing.total - listing.exceptions.len() {
        _ if listing.total == 0 => table.line("No exceptions were found."),
        0 => {}
        more => table.line(format!("and {} more", HumanCount(more as u64))),
    }
    table.print()
}

/// Checks all of it, so that a bad file changes nothing.
fn read_export(file: &Path) -> Result<Import> {
    let name = file.display();
    let text = match file == Path::new("-") {
        true => io::read_to_string(io::stdin()),
        false => std::fs::read_to_string(file),
    };
    let text = text.with_context(|| format!("cannot read {name}"))?;
    let all: Import = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{name} is not from `dripgate exceptions export`"))?;
    all.read().map_err(plain).with_context(|| name.to_string())?;
    Ok(all)
}

async fn import(all: Import, destination: &Destination) -> Result<()> {
    let (total, mut sum) = (all.exceptions.len(), ImportReport::default());
    let (mut records, progress) = (all.exceptions.into_iter(), ProgressBar::new(total as u64));
    while records.len() > 0 {
        let (mut page, mut bytes) = (Import { exceptions: Vec::new() }, 0);
        while bytes < PAGE_BYTES
            && let Some(mut record) = records.next()
        {
            (record.summary, record.problem) = Default::default();
            bytes += json_line(&record).len();
            page.exceptions.push(record);
        }
        let report = destination.ask(IMPORT_PATH, &page, async |it| page.run(it).await).await;
        let stopped = || {
            let (imported, first) = (sum.imported, progress.position());
            let page = format!(", in the part that counts from exceptions[{first}]");
            let page = if first > 0 { &*page } else { "" };
            format!("stopped after importing {imported}{page}; it can be run again")
        };
        let report = report.with_context(stopped)?;
        sum.imported += report.imported;
        if report.notes.len() > sum.notes.len() {
            sum.notes = report.notes;
        }
        progress.inc(page.exceptions.len() as u64);
    }
    progress.finish_and_clear();
    sum.notes.iter().for_each(warn);
    let mut table = Table::default();
    table.line(format!("Imported {}.", counted(sum.imported as u64, "exception")));
    if let others @ 1.. = total - sum.imported {
        table.line(format!("{} had expired, or were in force already.", HumanCount(others as u64)));
    }
    table.print()
}
