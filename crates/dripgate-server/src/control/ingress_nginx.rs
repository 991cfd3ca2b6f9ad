//! Forward auth for ingress-nginx, which describes a request in headers of its own.
//!
//! It passes on a client's `X-Forwarded-Uri`, as other proxies do a client's `X-Original-URL`. An
//! endpoint that took either would let clients choose their path.

use dripgate::http::Client;
use dripgate::internal::parse_ip;
use http::HeaderMap;
use http::request::Parts;

use super::forward_auth::{auth_request, failure, for_nginx, forwarded, missing, with_forwarded};
use crate::identity::only_value;
use crate::net::{self, is_host};
use crate::problem::Problem;
use crate::reply::Reply;
use crate::state::Config;

const URL: &str = "X-Original-URL";

pub(super) async fn answer(config: &Config, head: &Parts, proxy: &net::Client) -> Reply {
    match translate(config, head) {
        Ok(Some((headers, client))) => auth_request(config, &headers, client, proxy).await,
        Ok(None) => {
            let problem = Problem::bad_request("the request's host is not valid");
            for_nginx(config, problem.reply_in(config.rules.error_style())).await
        }
        Err(problem) => failure(config, problem),
    }
}

/// Puts the request in the headers that other proxies send, and gives its client. `None` if the
/// client has made the URL ambiguous.
fn translate(config: &Config, head: &Parts) -> Result<Option<(HeaderMap, Client)>, Problem> {
    let headers = &head.headers;
    // It sets this whatever header the rules name, and after its own search behind any balancer.
    let client = only_value(headers, "x-real-ip").and_then(|it| parse_ip(str::from_utf8(it).ok()?));
    let client = client.ok_or_else(|| missing("X-Real-IP", "the client's address"))?;
    let method = forwarded(headers, "X-Original-Method", "the request's method")?;
    let url = only_value(headers, URL).ok_or_else(|| missing(URL, "the request's URL"))?;
    let Some((host, target)) = split_url(url) else { return Ok(None) };

    // For `GET http://a/` with `Host: b`, nginx serves a's route and reports b in the URL.
    let routed = head.uri.query().and_then(|query| query.strip_prefix("host="));
    if routed.is_none() && config.rules.iter().any(|rule| !rule.hosts().is_empty()) {
        let detail = "a rule has `hosts`, so the auth-url must end in ?host=$host";
        return Err(Problem::bad_request(detail).at("host"));
    }
    let mut hosts = vec![host];
    hosts.extend(routed.map(str::as_bytes).filter(|routed| *routed != host));
    Ok(with_forwarded(headers, &method, target, hosts).map(|it| (it, Client::Known(client))))
}

/// The URL is the client's `Host` and target, joined as they came. So `http://a:?/login` may be a
/// request for /login, and `http://a?/login` one for the root.
fn split_url(url: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = url.strip_prefix(b"https://").or(url.strip_prefix(b"http://"))?;
    let (host, target) = rest.split_at(memchr::memchr(b'/', rest)?);
    (host.is_empty() || is_host(host)).then_some((host, target))
}
