//! `dripgate api-key`.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};

use super::parse_pair;
use crate::identity::{DIGEST_PREFIX, digest};
use crate::text::KEY_PREFIX;

const MAX_KEY_BYTES: usize = 4096;

#[derive(clap::Args)]
#[command(after_help = "\
The entry goes to standard output, and a new key to standard error.

Examples:
  dripgate api-key alice --tier premium >> keys.toml
  dripgate api-key bob --field tenant=acme --stdin < bob.key >> keys.toml")]
pub(crate) struct NewKey {
    /// The key's owner, whom rules know as identity.user
    user: String,

    /// The owner's tier
    #[arg(long)]
    tier: Option<String>,

    /// Another identity field; may be repeated
    #[arg(long = "field", value_name = "NAME=VALUE")]
    #[arg(value_parser = |text: &str| parse_pair(text, '='))]
    fields: Vec<(String, String)>,

    /// Make the entry for an existing key, read from standard input
    #[arg(long)]
    stdin: bool,
}

impl NewKey {
    pub(crate) fn run(self) -> Result<()> {
        let named = [("user", Some(self.user)), ("tier", self.tier)];
        let named = named.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        let mut owner = Table::new();
        for (name, value) in named.chain(self.fields) {
            ensure!(!name.is_empty() && !value.is_empty(), "the field {name:?} is empty");
            ensure!(owner.insert(name.clone(), value.into()).is_none(), "{name:?} is given twice");
        }
        let key = if self.stdin { read_key()? } else { random_key()? };
        let digest = hex::encode(digest(key.as_bytes()));
        writeln!(io::stdout(), "\"{DIGEST_PREFIX}{digest}\" = {}", Value::Table(owner))?;
        if !self.stdin {
            writeln!(io::stderr(), "The key, which is stored nowhere: {key}")?;
        }
        Ok(())
    }
}

fn read_key() -> Result<String> {
    let text = io::read_to_string(io::stdin().take(MAX_KEY_BYTES as u64 + 1))?;
    let key = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !key.is_empty() && !key.contains('\n') && text.len() <= MAX_KEY_BYTES,
        "expected one key of at most {MAX_KEY_BYTES} bytes on standard input"
    );
    Ok(key.to_owned())
}

fn random_key() -> Result<String> {
    let mut random = [0; 24];
    getrandom::fill(&mut random).context("no source of randomness")?;
    Ok(format!("{KEY_PREFIX}{}", hex::encode(random)))
}
