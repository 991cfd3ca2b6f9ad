//! `dripgate explain`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use clap::ArgMatches;
use dripgate::RateLimiter;
use dripgate::exceptions::{Exception, Kind};
use dripgate::http::{
    Client, Content, Explanation, Finding, Gate, Identity, Reason, Request, canonical_path,
};
use dripgate::rules::Rules;
use http::Method;
use serde_json::{Value, json};

use super::destination::{Addresses, names_redis};
use super::exceptions::fetch;
use super::output::{Table, plain, print_json, warn};
use super::{block_on, parse_pair};
use crate::config::{Document, TrustedProxies};
use crate::exceptions::{Import, Query, Record, in_words};
use crate::files::Files;
use crate::text::{allowance, listed, terms};

#[derive(clap::Args)]
#[command(after_help = "\
No bucket is read or charged, and no credential is verified: say who calls with --identity.

Examples:
  dripgate explain limits.toml POST /login --ip 203.0.113.7 --live
  dripgate explain limits.toml GET /api/orders --identity user=alice --tier premium
  dripgate explain limits.toml GET https://api.example.com/ --ip 10.0.0.1 -H 'X-Forwarded-For: 203.0.113.7'")]
pub(crate) struct Explain {
    /// The rules file
    rules: PathBuf,

    /// The request's method
    #[arg(value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Method,

    /// Its path and query, or its whole URL
    #[arg(value_parser = parse_target)]
    path: String,

    /// The address that it comes from, which may be a trusted proxy's
    #[arg(long, visible_alias = "address", value_name = "ADDRESS", default_value = "192.0.2.1")]
    ip: IpAddr,

    #[command(flatten)]
    trusted_proxies: TrustedProxies,

    /// A header; may be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    #[arg(value_parser = |text: &str| parse_pair(text, ':'))]
    headers: Vec<(String, String)>,

    /// Its body, as JSON or a form
    #[arg(long = "data", short = 'd', value_name = "BODY")]
    body: Option<String>,

    /// A verified field of the caller, such as user=alice; may be repeated
    #[arg(long = "identity", value_name = "NAME=VALUE")]
    #[arg(value_parser = |text: &str| parse_pair(text.trim_start_matches("identity."), '='))]
    fields: Vec<(String, String)>,

    /// The caller's tier; may be repeated
    #[arg(long = "tier", value_name = "TIER")]
    tiers: Vec<String>,

    /// Write JSON
    #[arg(long)]
    json: bool,

    /// Also apply the exceptions of a running server; --control and --redis imply it
    #[arg(long)]
    live: bool,

    #[command(flatten)]
    addresses: Addresses,
}

fn parse_target(text: &str) -> Result<String, &'static str> {
    let is_target = text.starts_with('/') || text.contains("://");
    is_target.then(|| text.to_owned()).ok_or("expected a path that begins with /, or a whole URL")
}

impl Explain {
    pub(crate) fn run(self, arguments: &ArgMatches) -> Result<()> {
        let Document { rules, sections, .. } = Document::read(&self.rules, &mut Files::default())?;
        let rules = self.trusted_proxies.add_to(rules)?;
        let key_header = sections.api_keys.as_ref().and_then(|it| it.header.as_ref());
        let credentials = ["Authorization", key_header.map_or("X-API-Key", |it| it.get_ref())];
        for credential in credentials {
            if self.has_header(credential) {
                warn(format!("{credential} was not checked: --identity and --tier say who calls"));
            }
        }
        let identity = self.identity(&rules, credentials);
        let request = Request::new(self.method.as_str(), &self.path, Client::Peer(self.ip))
            .with_headers(&self.headers)
            .with_content(Content::Whole(self.body.as_deref().unwrap_or_default().as_bytes()))
            .with_identity(identity.as_ref());
        let gate = Gate::new(RateLimiter::in_memory(), rules.clone());
        let is_live = self.live || self.addresses.are_given(arguments);
        if is_live {
            block_on(self.copy_exceptions(&gate, arguments))?;
        }
        let (client, explanations) = (gate.client_address(&request), gate.explain(&request));
        let client = client.unwrap_or(self.ip);
        if self.json {
            let rules = Vec::from_iter(explanations.iter().map(|it| to_json(it, &rules)));
            return print_json(&json!({"client": client, "rules": rules}));
        }

        let mut table = Table::default();
        table.line(format!("{} {} from {client}", self.method, self.path));
        let path = self.path.split('?').next().unwrap_or_default();
        if path.starts_with('/') && canonical_path(path) != path {
            table.line(format!("The path reads as {}.", canonical_path(path)));
        }
        let header = rules.client_ip_header();
        if self.has_header(header) && !rules.trusts(self.ip) {
            table.line(format!("{header} is ignored, since {} is no trusted proxy.", self.ip));
        }
        let reads_the_body = |it: &Explanation| {
            it.rule.needs_content() && matches!(it.finding, Finding::Applies { .. })
        };
        if self.body.is_none() && explanations.iter().any(reads_the_body) {
            table.line("A rule takes a key from the body, which --data gives.");
        }
        table.line("");
        explanations.iter().for_each(|explanation| describe(explanation, &mut table));
        if explanations.iter().all(|it| matches!(it.finding, Finding::Skipped(_))) {
            table.line("");
            table.line("No rule applies, so the request is not limited.");
        }
        if !is_live {
            table.line("");
            table.line("Exceptions in the store are left out; --live applies them.");
        }
        table.print()
    }

    fn has_header(&self, wanted: &str) -> bool {
        self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case(wanted))
    }

    async fn copy_exceptions(&self, gate: &Gate, arguments: &ArgMatches) -> Result<()> {
        let rules = names_redis(arguments).then_some(&*self.rules);
        let source = self.addresses.open(rules, arguments).await?;
        let copy = Import { exceptions: fetch(&source, &Query::default()).await?.exceptions };
        let all = copy.read().map_err(plain)?;
        Ok(gate.limiter().exceptions().import(all).await.map(drop)?)
    }

    fn identity(&self, rules: &Rules, credentials: [&str; 2]) -> Option<Identity> {
        let fields = self.fields.iter();
        let identity = fields.fold(Identity::new(), |it, (name, value)| it.with(name, value));
        for tier in &self.tiers {
            let mut tiers = rules.iter().flat_map(|rule| rule.tiers());
            if !tiers.any(|(known, _)| known.eq_ignore_ascii_case(tier)) {
                warn(format!("no rule has limits for a tier named {tier:?}"));
            }
        }
        // The key is not looked up, but an exception may be for it.
        let is_key = |name: &str| credentials.iter().any(|it| it.eq_ignore_ascii_case(name));
        let keys = self.headers.iter().filter(|(name, _)| is_key(name));
        let keys = keys.filter_map(|(_, value)| value.split_whitespace().last());
        let identity = keys.fold(identity, Identity::with_api_key);
        Some(identity.with_tiers(&self.tiers)).filter(|it| *it != Identity::new())
    }
}

fn describe(Explanation { rule, finding, exceptions, .. }: &Explanation, table: &mut Table) {
    match finding {
        Finding::Skipped(why) => table.row(&[&rule.name(), &"skipped", why]),
        Finding::Rejects(rejection) => {
            let is_everywhere =
                |it: &Arc<Exception>| it.kind() == Kind::Block && it.rule().is_none();
            let is_enforced = !rule.is_shadow() || exceptions.iter().any(is_everywhere);
            let verb = if is_enforced { "rejects" } else { "would reject" };
            let why = format!("{}: {}", rejection.status(), rejection.detail());
            table.row(&[&rule.name(), &verb, &why]);
            let has_block = exceptions.iter().any(|it| it.kind() == Kind::Block);
            if rejection.reason() == Reason::Blocked && !has_block {
                table.row(&[
                    &"",
                    &"",
                    &"The rules file blocks the caller, by `deny` or \"blocked\".",
                ]);
            }
        }
        Finding::Applies { key, policy, guarding } => {
            let parts = match rule.key_parts() {
                [] => "global".to_owned(),
                parts => listed(parts, ", "),
            };
            let verb = if rule.is_shadow() { "applies in shadow" } else { "applies" };
            table.row(&[&rule.name(), &verb, &format!("key: {key} ({parts})")]);
            let limits =
                policy.limits().iter().map(|it| format!("{}: {}", it.name(), allowance(it)));
            let guarding = guarding.iter().map(|other| format!("It is the guard of {other}."));
            for detail in limits.chain(terms(rule)).chain(guarding) {
                table.row(&[&"", &"", &detail]);
            }
        }
    }
    for exception in exceptions {
        table.row(&[&"", &"", &format!("exception: {}", in_words(exception, SystemTime::now()))]);
    }
}

fn to_json(Explanation { rule, finding, exceptions, .. }: &Explanation, rules: &Rules) -> Value {
    let mut value = match finding {
        Finding::Skipped(why) => json!({"finding": "skipped", "reason": why.to_string()}),
        Finding::Rejects(rejection) => json!({"finding": "rejects", "reason": rejection.detail()}),
        Finding::Applies { key, policy, guarding } => {
            let limits = policy.limits().iter();
            let limits = limits.map(|it| json!({"name": it.name(), "allows": allowance(it)}));
            let (key, limits) = (key.to_string(), Vec::from_iter(limits));
            json!({"finding": "applies", "key": key, "limits": limits, "guarding": guarding})
        }
    };
    if !exceptions.is_empty() {
        value["exceptions"] = exceptions.iter().map(|it| json!(Record::of(it, rules))).collect();
    }
    value["rule"] = rule.name().into();
    value["shadow"] = rule.is_shadow().into();
    value
}
