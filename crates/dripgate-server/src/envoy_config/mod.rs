//! The YAML files of envoyproxy/ratelimit. Each of their limits becomes a rule that is used by name.

mod load;
mod rule;
mod tree;
mod unit;
mod value_metric;
mod yaml;

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dripgate::internal::joined_rules;
use dripgate::rules::{Rule, Rules};
use dripgate::{Limit, OnOutage, Policy, SECOND};
use foldhash::HashMap;
use load::Loader;
pub(crate) use rule::holds_secret;
pub(crate) use tree::{Counted, Node, NodeLimit};
pub(crate) use unit::Unit;
pub(crate) use value_metric::ValueMetric;

use crate::files::Files;

/// The cost of a call under a limit of 0.
pub(crate) const NEVER_FITS: u64 = 2;
/// The key under which Envoy gives the client's address.
pub(crate) const ADDRESS_KEY: &str = "remote_address";
const OWN_LIMIT_RULE: &str = "envoy-descriptor-limit";

#[derive(clap::Args)]
pub(crate) struct EnvoyFiles {
    /// A YAML file of envoyproxy/ratelimit, or a directory of them
    #[arg(long, env = "DRIPGATE_ENVOY_CONFIG", value_name = "PATH")]
    pub(crate) envoy_config: Option<PathBuf>,

    /// Let several of those files have one domain, as MERGE_DOMAIN_CONFIG does
    #[arg(long, env = "DRIPGATE_ENVOY_MERGE_DOMAINS")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    envoy_merge_domains: bool,
}

impl EnvoyFiles {
    /// Takes a path that stands in a rules file's place if it is YAML or a directory, and otherwise
    /// gives it back.
    pub(crate) fn take_over(&mut self, mut rules: Option<PathBuf>) -> Option<PathBuf> {
        let is_yaml =
            |it: &OsStr| it.eq_ignore_ascii_case("yaml") || it.eq_ignore_ascii_case("yml");
        let taken = rules.take_if(|it| it.is_dir() || it.extension().is_some_and(is_yaml));
        self.envoy_config = taken.or(self.envoy_config.take());
        rules
    }

    /// For a command that decides no requests.
    pub(crate) fn load_if_given(&self) -> Result<Option<EnvoyConfig>> {
        let load = |_| EnvoyConfig::load(self, OnOutage::Error, &mut Files::default());
        self.envoy_config.as_ref().map(load).transpose()
    }
}

pub(crate) struct EnvoyConfig {
    domains: HashMap<String, Node>,
    /// Every `rate_limit`, in the order of the files.
    pub(crate) listed: Vec<Listed>,
    pub(crate) warnings: Vec<String>,
    /// Counts the descriptors that bring a limit of their own.
    pub(crate) own_limit_rule: Rule,
}

pub(crate) struct Listed {
    pub(crate) descriptor: String,
    /// `None` if it is unlimited.
    pub(crate) counted: Option<Counted>,
}

impl EnvoyConfig {
    pub(crate) fn load(
        options: &EnvoyFiles,
        on_outage: OnOutage,
        files: &mut Files,
    ) -> Result<Self> {
        let mut loader = Loader::new(on_outage, options.envoy_merge_domains);
        if let Some(path) = &options.envoy_config {
            loader.read(path, 0, files)?;
            ensure!(!loader.domains.is_empty(), "{} holds no files", path.display());
        }
        // Each call brings the limit that takes this one's place.
        let own_limit =
            Rule::builder(OWN_LIMIT_RULE).limit(Limit::fixed_window("second", 1, SECOND));
        let own_limit_rule = rule::build(own_limit.on_outage(on_outage))?;
        let Loader { domains, listed, warnings, .. } = loader;
        Ok(Self { domains, listed, warnings, own_limit_rule })
    }

    pub(crate) fn domain(&self, name: &str) -> Option<&Node> {
        self.domains.get(name)
    }

    /// Made for each call and kept nowhere, since callers can bring any number of limits.
    pub(crate) fn own_limit_policy(&self, count: u32, unit: Unit) -> dripgate::Result<Policy> {
        let on_outage = self.own_limit_rule.base_policy().on_outage();
        Policy::builder(OWN_LIMIT_RULE, [rule::window(count, unit)]).on_outage(on_outage).build()
    }

    fn rules(&self, is_zero: bool) -> impl Iterator<Item = Rule> {
        let counted = self.listed.iter().filter_map(|it| it.counted.as_ref());
        counted.filter(move |it| (it.count == 0) == is_zero).map(|it| it.rule.clone())
    }

    /// Adds its rules to those of a rules file. The first set has the rules with buckets to show.
    /// The second also has those whose stated limit is only a stand-in, to count calls under.
    pub(crate) fn add_rules(&self, own: Rules) -> Result<(Rules, Rules)> {
        let rename =
            "a rule of the rules file needs another name, since one of Envoy's limits has it";
        let shown = joined_rules(Some(own), self.rules(false)).context(rename)?;
        let unshown = self.rules(true).chain([self.own_limit_rule.clone()]);
        Ok((shown.clone(), joined_rules(Some(shown), unshown).context(rename)?))
    }
}
