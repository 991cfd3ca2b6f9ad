//! `dripgate block`, `set-tier` and `override`, and the commands that undo them.

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use dripgate::exceptions::Kind;
use jiff::Timestamp;

use crate::commands::destination::DestinationOptions;
use crate::commands::output::{Table, print_json, warn};
use crate::commands::{block_on, parse_pair};
use crate::exceptions::{Change, ChangeReport, Limits, Values, Verb};

const CALLER: &str = "An address, a range, a name, an API key or its digest, or identity.FIELD=VALUE; \
                      with --rule, also a value for each part of its key";

#[derive(clap::Args)]
struct Common {
    /// Only under this rule, which an override needs [default: every rule]
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,

    /// Write JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    destination: DestinationOptions,
}

#[derive(clap::Args)]
struct Details {
    /// End it after this long, such as 1h or 30d [default: when it is removed]
    #[arg(long = "for", value_name = "TIME")]
    #[arg(value_parser = |text: &str| dripgate::parse_period(text).map(|_| text.to_owned()))]
    length: Option<String>,

    /// End it at this time, such as 2030-01-31T18:00Z
    #[arg(long, value_name = "TIME", conflicts_with = "length")]
    until: Option<Timestamp>,

    /// Why, for the list and the log; the caller is not told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "\
A blocked caller gets 403 and is charged nothing. A lone IPv6 address stands for its /64.

Examples:
  dripgate block 203.0.113.0/24 --for 1h --reason scraper
  dripgate block identity.tenant=acme --rule export
  dripgate block \"api-key=$LEAKED_KEY\"")]
pub(crate) struct Block {
    #[arg(required = true, help = CALLER)]
    caller: Vec<String>,
    #[command(flatten)]
    details: Details,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = "\
It replaces the tier that the caller's credentials give.

Example:
  dripgate set-tier acme premium --for 14d --reason trial")]
pub(crate) struct SetTier {
    #[arg(required = true, help = CALLER)]
    caller: Vec<String>,
    /// A tier that the rules name
    tier: String,
    #[command(flatten)]
    details: Details,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = "\
It replaces any earlier override of this caller under this rule. Usage is kept.

Examples:
  dripgate override acme --rule api --limit minute=5000/min --limit day=unlimited --for 30d
  dripgate override acme --rule api --limit 'burst={ rate = \"10/s\", capacity = 50 }'
  dripgate override 198.51.100.0/24 --rule api --unlimited")]
pub(crate) struct Override {
    #[arg(required = true, requires = "rule", help = CALLER)]
    caller: Vec<String>,

    /// One of the rule's limits, and what replaces it; may be repeated
    #[arg(long = "limit", value_name = "NAME=RATE", required_unless_present = "unlimited")]
    #[arg(value_parser = |text: &str| parse_pair(text, '='))]
    limits: Vec<(String, String)>,

    /// Lift all of the rule's limits
    #[arg(long, conflicts_with = "limits")]
    unlimited: bool,

    #[command(flatten)]
    details: Details,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub(crate) struct Removal {
    /// The caller, as it was given or as `dripgate exceptions` shows it
    #[arg(required = true)]
    caller: Vec<String>,
    #[command(flatten)]
    common: Common,
}

impl Details {
    fn for_caller(self, caller: Vec<String>) -> Change {
        let (Self { length, until, reason }, typed) = (self, Some(Values::of(caller)));
        Change { typed, length, until, reason, ..Change::default() }
    }
}

impl Block {
    pub(crate) fn run(self, arguments: &ArgMatches) -> Result<()> {
        self.common.run(Verb::Set(Kind::Block), self.details.for_caller(self.caller), arguments)
    }
}

impl SetTier {
    pub(crate) fn run(self, arguments: &ArgMatches) -> Result<()> {
        let change = Change { tier: Some(self.tier), ..self.details.for_caller(self.caller) };
        self.common.run(Verb::Set(Kind::Tier), change, arguments)
    }
}

impl Override {
    pub(crate) fn run(self, arguments: &ArgMatches) -> Result<()> {
        for (position, (name, _)) in self.limits.iter().enumerate() {
            let is_new = self.limits[..position].iter().all(|(earlier, _)| earlier != name);
            ensure!(is_new, "the limit {name:?} is given twice");
        }
        let limits = match self.unlimited {
            true => Limits::All("unlimited".to_owned()),
            false => Limits::of(&self.limits),
        };
        let change = Change { limits: Some(limits), ..self.details.for_caller(self.caller) };
        self.common.run(Verb::Set(Kind::Override), change, arguments)
    }
}

impl Removal {
    pub(crate) fn run(self, kind: Kind, arguments: &ArgMatches) -> Result<()> {
        ensure!(kind != Kind::Override || self.common.rule.is_some(), "give the override's --rule");
        let change = Change { typed: Some(Values::of(self.caller)), ..Change::default() };
        self.common.run(Verb::Remove(kind), change, arguments)
    }
}

impl Common {
    fn run(self, verb: Verb, change: Change, arguments: &ArgMatches) -> Result<()> {
        let change = Change { rule: self.rule, ..change };
        let report: ChangeReport = block_on(async {
            let destination = self.destination.open(arguments).await?;
            destination.ask(verb.path(), &change, async |it| change.make(verb, it).await).await
        })?;
        report.notes.iter().for_each(warn);
        let Some(record) = &report.exception else {
            bail!("there is no such exception; `dripgate exceptions` lists those in force");
        };
        if self.json {
            return print_json(&report);
        }
        let mut table = Table::default();
        table.line(match (verb, record.expires_at) {
            (Verb::Remove(_), _) => format!("Removed: {}.", record.summary),
            (_, Some(end)) => format!("Now {}, until {end:.0}.", record.summary),
            (_, None) => format!("Now {}, until that is removed.", record.summary),
        });
        table.print()
    }
}
