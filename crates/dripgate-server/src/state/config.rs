//! Everything that a reload replaces.

use std::sync::Arc;

use anyhow::{Result, ensure};
use dripgate::exceptions::Terms;
use dripgate::http::Gate;
use dripgate::internal::{
    has_trusted_proxies, joined_rules, observed_gate, terms_for, warnings_for_use_by_name,
};
use dripgate::rules::{Rule, Rules};
use dripgate::{Key, RateLimiter};
use tokio_rustls::TlsAcceptor;

use crate::config::{Document, EnvoyOptions, ServeOptions};
use crate::envoy_config::EnvoyConfig;
use crate::files::Files;
use crate::identity::{ControlTokens, Identities};
use crate::key_text::masked;
use crate::net::tls;
use crate::upstream::Upstream;

/// Swapped as a whole, so that no request sees half of a change.
pub(crate) struct Config {
    pub(crate) gate: Gate,
    pub(crate) rules: Rules,
    pub(crate) identities: Arc<Identities>,
    /// The headers that the rules believe only from a trusted proxy.
    pub(crate) proxy_headers: Vec<String>,
    pub(crate) upstreams: Vec<Upstream>,
    pub(crate) tls: Option<TlsAcceptor>,
    pub(crate) tokens: ControlTokens,
    /// Set if Envoy's address is served. Its limits are among `rules`.
    pub(crate) envoy: Option<EnvoyConfig>,
    /// Whether any rule comes from a rules file or `--limit`.
    pub(crate) has_own_rules: bool,
}

impl Config {
    /// Notes in `files` what it read, even if it then fails.
    pub(crate) async fn load(
        options: &ServeOptions,
        limiter: &RateLimiter,
        previous: Option<&Self>,
        files: &mut Files,
    ) -> Result<Self> {
        let document = options.rules.as_ref().map(|it| Document::read(it, files)).transpose()?;
        let rules = match (&document, options.limit()) {
            (Some(document), _) => document.rules.clone(),
            (None, Some(limit)) => {
                let rule = Rule::builder("default").matching(["/**"]).limit(limit);
                Rules::builder().rule(rule).build()?
            }
            (None, None) => joined_rules(None, [])?,
        };
        let rules = options.trusted_proxies.add_to(rules)?;
        let tokens = ControlTokens::load(&options.control, files)?;
        let gateway = &options.gateway;
        let upstreams = Upstream::load_all(gateway.upstream.as_deref(), document.as_ref(), files)?;
        ensure!(
            gateway.listen.is_none() || !upstreams.is_empty(),
            "--listen needs somewhere to forward to: give --upstream URL, or an [[upstream]] section"
        );
        ensure!(
            !gateway.proxy_protocol || gateway.listen.is_some() && has_trusted_proxies(&rules),
            "--proxy-protocol needs --listen, and the balancer's address in --trusted-proxies"
        );
        let tls = match (&gateway.tls_cert, &gateway.tls_key) {
            (Some(chain), Some(key)) => Some(tls::acceptor(chain, key, files)?),
            _ => None,
        };
        let identities = Arc::new(match &document {
            Some(document) => {
                Identities::load(document, previous.map(|it| &*it.identities), files).await?
            }
            None => Identities::default(),
        });
        let envoy = load_envoy(&options.envoy, &tokens, files)?;
        let has_own_rules = rules.iter().next().is_some();
        let (shown, counted) = match &envoy {
            Some(envoy) => envoy.add_rules(rules.clone())?,
            None => (rules.clone(), rules.clone()),
        };
        let known = Arc::clone(&identities);
        let mask = move |key: String| masked(&key, &known);
        let observe = super::most_refused::observe;
        let gate = observed_gate(limiter.clone(), counted, observe, mask, identities.clone());
        let trusted = rules.iter().flat_map(Rule::trusted_headers).cloned();
        let proxy_headers = trusted.chain([rules.client_ip_header().to_owned()]).collect();
        log_warnings(&rules, &identities, gateway.listen.is_some());
        Ok(Self {
            gate,
            rules: shown,
            identities,
            proxy_headers,
            upstreams,
            tls,
            tokens,
            envoy,
            has_own_rules,
        })
    }

    /// What the gate gives a caller who is named by a key alone.
    pub(crate) fn terms(&self, rule: &Rule, key: &Key, tier: Option<&str>) -> Terms {
        let owner = self.identities.shared_by_owners(rule, key);
        terms_for(self.gate.limiter().exceptions(), Some(&owner), rule, key, tier)
    }
}

fn log_warnings(rules: &Rules, identities: &Identities, has_gateway: bool) {
    let of_rules = match has_gateway {
        true => rules.warnings(),
        false => warnings_for_use_by_name(rules),
    };
    for warning in of_rules.into_iter().chain(identities.warnings(rules)) {
        tracing::warn!("{warning}");
    }
    if has_gateway && rules.needs_identity() && identities.are_unset() {
        tracing::warn!("with no [jwt] or [api_keys] section, every caller is keyed by address");
    }
    if !has_gateway {
        let on_paths = || rules.iter().filter(|rule| !rule.patterns().is_empty());
        for rule in on_paths().filter(|rule| rule.needs_content()) {
            tracing::warn!("{}", crate::text::needs_the_body(rule));
        }
        for rule in on_paths().filter(|rule| rule.needs_response()) {
            tracing::warn!("{}", crate::text::needs_a_response(rule));
        }
    }
}

fn load_envoy(
    options: &EnvoyOptions,
    tokens: &ControlTokens,
    files: &mut Files,
) -> Result<Option<EnvoyConfig>> {
    let Some(address) = options.envoy_listen else {
        ensure!(options.files.envoy_config.is_none(), "--envoy-config needs --envoy-listen");
        return Ok(None);
    };
    ensure!(
        tokens.guards_every_call()
            || options.envoy_no_token
            || address.ip().to_canonical().is_loopback(),
        "Envoy's address {address} is not loopback, so it needs a bearer token: set DRIPGATE_TOKEN, \
         or give --token-file, or in a private mesh --envoy-no-token"
    );
    let envoy = EnvoyConfig::load(&options.files, options.on_outage(), files)?;
    envoy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(Some(envoy))
}
