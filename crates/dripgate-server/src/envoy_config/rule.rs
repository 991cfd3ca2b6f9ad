//! The rule that a limited descriptor is counted under.

use std::fmt::Write;

use anyhow::Result;
use dripgate::internal::{is_secret_name, needs_secret_suffix};
use dripgate::rules::{Rule, RuleBuilder, Rules};
use dripgate::{Key, Limit, OnOutage};
use sha2::{Digest, Sha256};

use super::{ADDRESS_KEY, Unit};
use crate::text::KEY_PREFIX;

const LONGEST_NAME: usize = 64;
/// Only these keep the limits of API keys apart, of which there may be many thousands.
const DIGEST_DIGITS: usize = 16;
/// The most that a rule may declare. A rule that is used by name takes further values as they are.
const MAX_KEY_PARTS: usize = 8;

/// One descriptor on the way from a domain to a limit.
pub(super) struct Level {
    pub(super) key: String,
    /// Empty for any value.
    pub(super) value: String,
    pub(super) counts_each_value: bool,
    pub(super) value_to_metric: bool,
}

impl Level {
    pub(super) fn has_secret(&self) -> bool {
        let mut words = self.value.split_whitespace();
        !self.value.is_empty() && holds_secret(&self.key)
            || words.any(|it| it.starts_with(KEY_PREFIX))
    }
}

/// The value as logs show it: escaped, or as a digest if it is long or a secret.
pub(super) fn logged(value: &str, is_secret: bool) -> String {
    let mut shown = Key::global();
    if is_secret {
        shown.push_secret(value);
    } else {
        shown.push(value);
    }
    shown.to_string()
}

/// Whether an entry's value is a credential, which no log or Redis key may show.
pub(crate) fn holds_secret(key: &str) -> bool {
    // It is the default key of the action of that name, whose values are constants.
    key != "generic_key" && (is_secret_name(key) || needs_secret_suffix(key))
}

/// Such as `shop: plan=free, user`.
pub(super) fn describe(domain: &str, path: &[Level]) -> String {
    let level = |level @ Level { key, value, .. }: &Level| match value.as_str() {
        "" => key.escape_debug().to_string(),
        value if level.has_secret() => format!("{}={}", key.escape_debug(), logged(value, true)),
        value => format!("{}={}", key.escape_debug(), value.escape_debug()),
    };
    format!("{}: {}", domain.escape_debug(), Vec::from_iter(path.iter().map(level)).join(", "))
}

/// Such as `shop-plan--free-user`. It depends on nothing else in the files, since usage is kept
/// under it. Where the words cannot stand as they are, a digest keeps the names apart.
fn name(domain: &str, path: &[Level]) -> String {
    let words = path.iter().flat_map(|level @ Level { key, value, .. }| {
        [("-", key.as_str(), false), ("--", value.as_str(), level.has_secret())]
    });
    let (mut name, mut digest, mut is_exact) = (String::new(), Sha256::new(), true);
    for (joint, word, is_secret) in [("", domain, false)].into_iter().chain(words) {
        digest.update((word.len() as u64).to_le_bytes());
        digest.update(word);
        let pieces = word.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let plain = Vec::from_iter(pieces.filter(|it| !it.is_empty() && !is_secret));
        let plain = plain.join("_").to_ascii_lowercase();
        is_exact &= plain == word;
        if !plain.is_empty() {
            name.extend([joint, &plain]);
        }
    }
    if !is_exact || name.len() > LONGEST_NAME {
        name.truncate(LONGEST_NAME - DIGEST_DIGITS - 1);
        let _ = write!(name, "-{}", &hex::encode(digest.finalize())[..DIGEST_DIGITS]);
    }
    // It could not be typed after `--rule` otherwise.
    name.trim_start_matches('-').to_owned()
}

fn key_part(key: &str) -> String {
    match key {
        ADDRESS_KEY => "ip".to_owned(),
        "generic_key" => "identity.generic".to_owned(),
        _ if needs_secret_suffix(key) => {
            format!("identity.{}_secret", key.escape_debug())
        }
        _ => format!("identity.{}", key.escape_debug()),
    }
}

/// No limit can hold nothing. So one of 0 holds 1, and its calls cost [`NEVER_FITS`](super::NEVER_FITS).
pub(super) fn window(count: u32, unit: Unit) -> Limit {
    Limit::fixed_window(unit.name, count.max(1).into(), unit.period)
}

pub(super) fn builder(domain: &str, path: &[Level], on_outage: OnOutage) -> RuleBuilder {
    let parts = path.iter().filter(|it| it.counts_each_value).map(|it| key_part(&it.key));
    Rule::builder(name(domain, path)).key(parts.take(MAX_KEY_PARTS)).on_outage(on_outage)
}

pub(super) fn build(rule: RuleBuilder) -> Result<Rule> {
    // Each address is a value of its own, as any other value is.
    let rules = Rules::builder().ipv6_prefix(128).rule(rule).build()?;
    Ok(rules.iter().next().expect("a rule was added").clone())
}
