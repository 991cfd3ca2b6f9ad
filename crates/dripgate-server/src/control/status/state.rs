//! All that the page shows of a server, in one answer, so that it is all of one process.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use dripgate::Limit;
use dripgate::rules::Rule;
use http::StatusCode;
use http::request::Parts;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::identity::Access;
use crate::key_text::{masked, name_of};
use crate::reply::{self, Reply};
use crate::state::{Config, MOST_REFUSED, RefusedKey, Server};
use crate::text::{allowance, listed};

const CLIENTS_SHOWN: usize = 10;
/// The page must be able to tell a store that is frozen from a server that is.
const STORE_PATIENCE: Duration = Duration::from_secs(1);

/// The first time that this process was asked, by which the page notices a restart.
static STARTED: LazyLock<(Timestamp, Instant)> =
    LazyLock::new(|| (Timestamp::now(), Instant::now()));

pub(in crate::control) async fn state(server: &Server, config: &Config, head: &Parts) -> Reply {
    let store = store(server).await;
    let metrics = server.metrics.render(server.limiter());
    let counters = metrics.lines().filter(|line| line.contains("_total{"));
    let refused = MOST_REFUSED.top(CLIENTS_SHOWN, Instant::now());
    let may_change = config.tokens.admit(head, Access::Admin).is_ok();
    // It may quote a line of a file, with a secret in it.
    let hidden = || "The error is in the server's log, and shows here with the admin token.".into();
    let reload_error = server.reload_error.lock().clone();
    let state = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "process": {"started": STARTED.0, "uptime_seconds": STARTED.1.elapsed().as_secs_f64()},
        "access": {
            "needs_token": config.tokens.guards_every_call(),
            "has_admin_token": config.tokens.has_admin_token(),
            "may_change": may_change,
        },
        "draining": server.stopping.load(Ordering::Relaxed),
        "reload_error": reload_error.map(|error| if may_change { error } else { hidden() }),
        "store": store,
        "metrics": listed(counters, "\n"),
        "rules": Vec::from_iter(config.rules.iter().map(rule)),
        "untrusted_proxies": dripgate::internal::untrusted_proxies(&config.gate),
        "most_refused": Vec::from_iter(refused.into_iter().map(|it| client(it, config))),
    });
    reply::json(StatusCode::OK, &state)
}

async fn store(server: &Server) -> Value {
    let asked = Instant::now();
    let error = match tokio::time::timeout(STORE_PATIENCE, server.limiter().check()).await {
        Ok(checked) => checked.err().map(|error| error.to_string()),
        Err(_) => Some(format!("the store took over {STORE_PATIENCE:?}")),
    };
    let health = server.limiter().health();
    json!({
        "description": server.store.description,
        "degraded": health.degraded || error.is_some(),
        "latency_seconds": error.is_none().then(|| asked.elapsed().as_secs_f64()),
        "error": error,
        "outages": health.outages,
        "failed_calls": health.failed_calls,
        "evictions": health.evictions,
    })
}

fn rule(rule: &Rule) -> Value {
    json!({
        "name": rule.name(),
        "shadow": rule.is_shadow(),
        "limits": Vec::from_iter(rule.base_policy().limits().iter().map(allowance)),
        "limit_names": Vec::from_iter(rule.base_policy().limits().iter().map(Limit::name)),
        "key_parts": Vec::from_iter(rule.key_parts().iter().map(ToString::to_string)),
        "ipv6_prefix": rule.ipv6_prefix(),
        "tiers": Vec::from_iter(rule.tiers().map(|(tier, _)| tier)),
    })
}

fn client(RefusedKey { rule, key, is_shadow, refused }: RefusedKey, config: &Config) -> Value {
    let key = masked(&key, &config.identities);
    json!({"rule": rule, "name": name_of(&key), "key": key, "shadow": is_shadow, "refused": refused})
}
