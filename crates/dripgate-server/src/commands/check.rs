//! `dripgate check`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use dripgate::Policy;
use dripgate::rules::{Preflights, Rule};
use indicatif::HumanCount;

use super::output::{Table, warn};
use super::{Exit, block_on};
use crate::config::{Document, TrustedProxies};
use crate::envoy_config::{Counted, EnvoyConfig, EnvoyFiles, Listed};
use crate::files::Files;
use crate::identity::Identities;
use crate::text::{self, counted};
use crate::upstream::Upstream;

#[derive(clap::Args)]
#[command(after_help = "\
Exits with 1 if the file is wrong, and under --strict with 3 if there is a warning.

Examples:
  dripgate check limits.toml
  dripgate check limits.toml --strict --secrets
  dripgate check ./config")]
pub(crate) struct Check {
    /// The rules file, or what --envoy-config takes
    #[arg(required_unless_present = "envoy_config")]
    rules: Option<PathBuf>,

    #[command(flatten)]
    envoy: EnvoyFiles,

    /// Fail on warnings too, but for that of a rule with no `match`
    #[arg(long)]
    strict: bool,

    /// Also load the keys and secrets that [jwt] and [api_keys] name, as the server would
    #[arg(long)]
    secrets: bool,

    #[command(flatten)]
    trusted_proxies: TrustedProxies,
}

impl Check {
    pub(crate) fn run(mut self) -> Result<Exit> {
        let path = self.envoy.take_over(self.rules.take());
        let envoy = self.envoy.load_if_given()?;
        let mut is_clean = true;
        if let Some(path) = path {
            is_clean &= self.check_rules(&path, envoy.as_ref())?;
        }
        if let (Some(envoy), Some(path)) = (&envoy, &self.envoy.envoy_config) {
            is_clean &= check_envoy(path, envoy)?;
        }
        Ok(if self.strict && !is_clean { Exit::CheckFailed } else { Exit::Success })
    }

    /// Whether the file would pass under `--strict`.
    fn check_rules(&self, path: &Path, envoy: Option<&EnvoyConfig>) -> Result<bool> {
        let mut files = Files::default();
        let mut document = Document::read(path, &mut files)?;
        envoy.map(|envoy| envoy.add_rules(document.rules.clone())).transpose()?;
        document.rules = self.trusted_proxies.add_to(document.rules)?;
        Upstream::load_all(None, Some(&document), &mut files)?;
        let mut warnings = document.rules.warnings();
        // A rule with no `match` draws a warning, but a correct file may have one.
        let harmless =
            warnings.len() - dripgate::internal::warnings_for_use_by_name(&document.rules).len();
        if self.secrets {
            let identities = block_on(Identities::load(&document, None, &mut files))?;
            warnings.extend(identities.warnings(&document.rules));
        } else if let Some(jwt) = &document.sections.jwt {
            jwt.get_ref().check(&document)?;
        }

        let mut table = Table::default();
        document.rules.iter().for_each(|rule| describe(rule, &mut table));
        table.line(summary(path, document.rules.iter().len(), "rule", &warnings));
        let names_secrets = document.sections.jwt.is_some() || document.sections.api_keys.is_some();
        if names_secrets && !self.secrets {
            table.line("Its keys and secrets were not read; --secrets reads them.");
        }
        table.print()?;
        warnings.iter().for_each(warn);
        Ok(warnings.len() <= harmless)
    }
}

/// Whether the files would pass under `--strict`.
fn check_envoy(path: &Path, envoy: &EnvoyConfig) -> Result<bool> {
    let mut table = Table::default();
    for Listed { descriptor, counted } in &envoy.listed {
        table.line(descriptor);
        table.line(match counted {
            None => "  unlimited".to_owned(),
            Some(Counted { rule, count, unit }) => {
                let mode = if rule.is_shadow() { "shadow rule" } else { "rule" };
                let count = HumanCount((*count).into());
                format!("  {count} per {}, as {mode} {}", unit.name, rule.name())
            }
        });
    }
    table.line("");
    table.line(summary(path, envoy.listed.len(), "limit", &envoy.warnings));
    table.print()?;
    envoy.warnings.iter().for_each(warn);
    Ok(envoy.warnings.is_empty())
}

fn summary(path: &Path, count: usize, noun: &str, warnings: &[String]) -> String {
    let warnings = counted(warnings.len() as u64, "warning");
    format!("{} is valid: {}, {warnings}.", path.display(), counted(count as u64, noun))
}

fn describe(rule: &Rule, table: &mut Table) {
    let scope = match rule.patterns() {
        [] => "by name or as a guard".to_owned(),
        _ => text::scope(rule, |it| it.to_string()),
    };
    table.line(format!("{}: {scope}, for {}", rule.name(), text::keyed_by(rule)));
    let base = rule.base_policy();
    let mut show = |whose: String, policy: Option<&Policy>, is_blocked: bool| {
        if is_blocked {
            return table.row(&[&format!("  {whose}all"), &"blocked"]);
        }
        let Some(policy) = policy else {
            return table.row(&[&format!("  {whose}all"), &"unlimited"]);
        };
        for limit in base.limits() {
            let name = format!("  {whose}{}", limit.name());
            match policy.limits().iter().find(|it| it.name() == limit.name()) {
                None => table.row(&[&name, &"unlimited"]),
                Some(same) if !whose.is_empty() && same == limit => {}
                Some(limit) if limit.slots().is_some() => {
                    table.row(&[&name, &text::allowance(limit)])
                }
                Some(limit) => {
                    let algorithm = text::settings(limit).algorithm;
                    table.row(&[&name, &format!("{} ({algorithm})", text::allowance(limit))]);
                    table.row(&[&"", &format!("worst burst: {}", text::worst_burst(rule, limit))]);
                }
            }
        }
    };
    show(String::new(), Some(base), false);
    rule.tiers()
        .for_each(|(tier, policy)| show(format!("tier {tier}, "), policy, rule.blocks_tier(tier)));
    rule.overrides()
        .for_each(|(key, policy)| show(format!("key {key}, "), policy, rule.blocks(None, &key)));
    if let order @ [_, _, ..] = rule.tier_order() {
        table.line(format!(
            "  A caller with several tiers gets the first of: {}.",
            order.join(", ")
        ));
    }
    if let (Preflights::Separate, Some(tier), [_, ..]) =
        (rule.preflights(), rule.preflight_tier(), rule.patterns())
    {
        table.line(format!(
            "  Any CORS preflights are counted apart, under the limits of tier {tier}."
        ));
    }
    text::terms(rule).iter().for_each(|term| table.line(format!("  {term}")));
    if rule.is_shadow() {
        table.line("  It is a shadow rule, which counts and refuses no one.");
    }
    table.line("");
}
