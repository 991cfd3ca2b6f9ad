//! `dripgate inspect`, `reset` and `add`.

use anyhow::Result;
use clap::ArgMatches;

use super::block_on;
use super::destination::DestinationOptions;
use super::output::{Table, print_json};
use crate::buckets::{Action, Caller};

#[derive(clap::Args)]
#[command(after_help = "\
A ban stays; `reset` lifts it. A rule with tiers needs --tier or --no-tier.

Examples:
  dripgate add alice --tokens 50 --rule api --tier premium
  dripgate add bob --tokens 50 --no-tier")]
pub(crate) struct Add {
    /// How many tokens to give
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    tokens: u64,

    #[command(flatten)]
    options: BucketOptions,
}

impl Add {
    pub(crate) fn run(mut self, arguments: &ArgMatches) -> Result<()> {
        self.options.caller.tokens = self.tokens;
        self.options.run(Action::Add, arguments)
    }
}

#[derive(clap::Args)]
pub(crate) struct BucketOptions {
    #[command(flatten)]
    caller: Caller,

    /// Write JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    destination: DestinationOptions,
}

impl BucketOptions {
    pub(super) fn run(self, action: Action, arguments: &ArgMatches) -> Result<()> {
        let report = block_on(async {
            let destination = self.destination.open(arguments).await?;
            let caller = &self.caller;
            destination.ask(action.path(), caller, async |it| caller.act(action, it).await).await
        })?;
        if self.json {
            return print_json(&report);
        }
        let mut table = Table::default();
        table.line(format!("Store: {}", report.store));
        match action {
            Action::Inspect => {}
            _ if !report.found_usage => table.line("No usage was found under this key:"),
            Action::Reset => table.line("These buckets were reset:"),
            Action::Add => table.line("Tokens were added to these buckets:"),
        }
        for bucket in &report.buckets {
            table.line("");
            table.line(format!("{}, key {}: {}", bucket.rule, bucket.key, bucket.summary));
            bucket.limits.iter().for_each(|limit| table.line(format!("  {}", limit.summary)));
            bucket.notes.iter().for_each(|note| table.line(format!("  ({note})")));
        }
        table.print()
    }
}
