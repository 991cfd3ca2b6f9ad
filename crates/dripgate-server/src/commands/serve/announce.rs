//! What the server says once it is ready.

use std::io;
use std::net::SocketAddr;

use dripgate::rules::{Rule, Rules};
use dripgate::{Algorithm, OnOutage};

use crate::access_log;
use crate::line_writer::{self, LineWriter};
use crate::logging::Format;
use crate::net::reachable;
use crate::state::Server;
use crate::text::{allowance, listed, settings, worst_burst};

pub(super) fn announce(
    server: &Server,
    control: SocketAddr,
    gateway: Option<SocketAddr>,
    envoy: Option<SocketAddr>,
) -> io::Result<()> {
    let config = server.config();
    let store = &server.store.description;
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let sample = gateway.map(|it| format!("  curl -i {scheme}://{}/\n", reachable(it)));
    let sample = sample.unwrap_or_default();
    let gateway = gateway.map(|address| format!("{scheme}://{address}"));
    let envoy = envoy.map(|address| format!("grpc://{address}"));
    let limits = describe_limits(server, &config.rules);
    if server.options.logs.log_format == Format::Json {
        tracing::info!(
            store,
            limits,
            control = format!("http://{control}"),
            gateway,
            envoy,
            "ready"
        );
        return Ok(());
    }

    let names: Vec<_> = config.rules.iter().map(|rule| rule.name()).collect();
    let mut lines = vec![format!("Store:   {store}"), format!("Rules:   {}", names.join(", "))];
    lines.extend(limits.map(|limits| format!("Limits:  {limits}")));
    lines.push(format!("Control: http://{control}"));
    if let Some(gateway) = gateway {
        let upstreams = listed(config.upstreams.iter().map(|it| &it.origin), ", ");
        lines.push(format!("Gateway: {gateway} -> {upstreams}"));
    }
    lines.extend(envoy.map(|envoy| format!("Envoy:   {envoy}")));
    let is_undivided =
        |rule: &Rule| rule.base_policy().on_outage() == OnOutage::Local { instances: 1 };
    if server.store.is_shared && config.rules.iter().any(is_undivided) {
        let outage = "each instance allows all that it last knew to be left, unless the rule sets `instances`";
        lines.insert(1, format!("Outage:  {outage}"));
    }
    let local = reachable(control);
    lines.push(format!("Status:  http://{local}/"));
    let token = if config.tokens.guards_every_call() {
        " -H \"Authorization: Bearer $DRIPGATE_TOKEN\""
    } else {
        ""
    };
    let rule = serde_json::Value::from(names.first().copied()).to_string().replace('\'', r"'\''");
    lines.push(format!(
        "Try:\n{sample}  curl http://{local}/v1/consume -H 'Content-Type: application/json'{token} \
         -d '{{\"rule\": {rule}, \"key\": \"alice\"}}'\n"
    ));
    let output = match server.options.logs.access_log.as_deref() {
        Some(path) if access_log::is_standard_output(path) => {
            LineWriter::to_stream("banner", io::stderr())
        }
        _ => LineWriter::to_stream("banner", io::stdout()),
    };
    // Warnings come first. Nobody may be reading either stream, which is no reason to stop.
    line_writer::flush();
    output?.write_line(lines.join("\n").as_bytes());
    Ok(())
}

/// Says how much can really pass, since few expect "100/min" to admit 200 in its first minute.
fn describe_limits(server: &Server, rules: &Rules) -> Option<String> {
    let Some(limit) = server.options.limit() else {
        let mut limits = rules.iter().flat_map(|rule| rule.base_policy().limits());
        let text = "a token bucket allows its capacity at once, plus what refills; \
                    `dripgate check` gives each limit's worst burst";
        return limits
            .any(|it| it.settings().is_some_and(|it| it.algorithm == Algorithm::TokenBucket))
            .then(|| text.into());
    };
    let (algorithm, burst) =
        (settings(&limit).algorithm, worst_burst(rules.iter().next()?, &limit));
    let advice = match algorithm {
        Algorithm::SlidingLog | Algorithm::LeakyBucket => "",
        _ => "; for a strict cap, give --algorithm sliding-log",
    };
    Some(format!("{} ({algorithm}) allows {burst}{advice}", allowance(&limit)))
}
