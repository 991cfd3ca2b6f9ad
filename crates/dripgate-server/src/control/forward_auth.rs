//! Decides a request on behalf of nginx, Caddy, Traefik or Envoy.

use dripgate::http::{Client, Explanation, Finding, Reason, Request};
use dripgate::internal::{Cors, wait_or_reject_by};
use dripgate::rules::ErrorStyle;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use tokio::time::Instant;

use crate::access_log::{Asked, Entry};
use crate::logging::warn_throttled;
use crate::net;
use crate::problem::Problem;
use crate::reply::{self, Reply};
use crate::state::Config;
use crate::text::{needs_a_response, needs_the_body};

const REAL_STATUS: HeaderName = HeaderName::from_static("dripgate-status");
const REAL_BODY: HeaderName = HeaderName::from_static("dripgate-body");

/// For nginx.
pub(super) async fn auth_request(
    config: &Config,
    headers: &HeaderMap,
    client: Client,
    proxy: &net::Client,
) -> Reply {
    match decide(config, headers, client, proxy, None).await {
        Ok(answer) => for_nginx(config, answer).await,
        Err(problem) => failure(config, problem),
    }
}

/// nginx takes only 401 and 403 as refusals, and drops a connection whose reply has a body. The real
/// status travels in a header, and so does a body that nginx could not write itself.
pub(super) async fn for_nginx(config: &Config, answer: Reply) -> Reply {
    if answer.status().is_success() {
        return answer;
    }
    let (mut head, body) = answer.into_parts();
    if config.rules.error_style() != ErrorStyle::Problem {
        let Ok(body) = body.collect().await;
        let body = HeaderValue::from_maybe_shared(body.to_bytes());
        head.headers.extend(body.map(|body| (REAL_BODY, body)));
    }
    head.headers.remove(CONTENT_TYPE);
    head.headers.insert(REAL_STATUS, head.status.as_u16().into());
    head.status = StatusCode::FORBIDDEN;
    Reply::from_parts(head, reply::body(""))
}

pub(super) fn failure(config: &Config, problem: Problem) -> Reply {
    warn_throttled!("forward auth failed: {}", problem.detail());
    problem.reply_in(config.rules.error_style())
}

/// Gives the answer for the client, or else a fault in how the proxy or the rules are set up.
///
/// Reads nothing from this call's own URL, to which Caddy adds the client's query. A request
/// whose turn in a queue will not come by `deadline` is refused.
pub(super) async fn decide(
    config: &Config,
    headers: &HeaderMap,
    client: Client,
    proxy: &net::Client,
    deadline: Option<Instant>,
) -> Result<Reply, Problem> {
    let Config { gate, rules, identities, .. } = config;
    let request = Request::new("GET", "/", client).with_headers(headers);
    if gate.client_address(&request).is_none() {
        return Err(missing(rules.client_ip_header(), "the client's address"));
    }
    let method = forwarded(headers, "X-Forwarded-Method", "the request's method")?;
    let target = forwarded(headers, "X-Forwarded-Uri", "the request's path and query")?;
    if rules.iter().any(|rule| !rule.hosts().is_empty()) {
        forwarded(headers, "X-Forwarded-Host", "the request's host")?;
    }
    let mut entry = Entry::begin(rules, || Asked {
        client: gate.client_address(&request),
        method: &method,
        host: crate::identity::only_value(headers, "x-forwarded-host"),
        target: &target,
    });
    let identity = match identities.of(headers) {
        Ok(identity) => identity,
        Err(problem) => {
            let mut refusal = problem.reply_in(rules.error_style());
            Cors::of(rules, headers).allow(refusal.headers_mut());
            return Ok(entry.answered(refusal));
        }
    };
    let request = Request::new(&method, &target, client)
        .with_headers(headers)
        .with_identity(identity.as_deref());

    // Checked before anything is charged.
    if rules.iter().any(|rule| rule.needs_response() || rule.needs_content()) {
        for Explanation { rule, finding, .. } in gate.explain(&request) {
            let detail = match finding {
                Finding::Applies { .. } if rule.needs_response() => needs_a_response(&rule),
                Finding::Rejects(it) if it.reason() == Reason::BodyUnread => needs_the_body(&rule),
                _ => continue,
            };
            if !rule.is_shadow() {
                entry.answered(reply::empty(StatusCode::NOT_IMPLEMENTED));
                return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
            }
            warn_throttled!("{detail}");
        }
    }

    let mut verdict = gate.check(&request).await;
    match deadline {
        Some(deadline) => proxy.unless_hung_up(wait_or_reject_by(&mut verdict, deadline)).await,
        None => proxy.unless_hung_up(verdict.wait_or_reject()).await,
    }
    entry.judged(identity.as_deref(), &verdict);
    if let Some(refusal) = verdict.response() {
        return Ok(entry.answered(refusal.map(reply::body)));
    }
    entry.passed_on();
    let mut reply = reply::empty(StatusCode::OK);
    verdict.write_headers(reply.headers_mut());
    Ok(reply)
}

/// The headers, with the request in those that Caddy, Traefik and nginx send, in place of any that
/// its client wrote. `None` if a value cannot stand in a header.
pub(super) fn with_forwarded<'a>(
    headers: &'a HeaderMap,
    method: &str,
    target: &[u8],
    mut hosts: Vec<&'a [u8]>,
) -> Option<HeaderMap> {
    // A rule applies if it names any of them. The service may be shown the client's own, too.
    hosts.extend(headers.get_all("x-forwarded-host").iter().map(HeaderValue::as_bytes));
    let (hosts, mut headers) = (hosts.join(&b','), headers.clone());
    let names = ["x-forwarded-method", "x-forwarded-uri", "x-forwarded-host"];
    for (name, value) in names.into_iter().zip([method.as_bytes(), target, &hosts]) {
        headers.insert(name, HeaderValue::from_bytes(value).ok()?);
    }
    Some(headers)
}

/// A second line would be the client's own, from a proxy that adds where it should replace.
pub(super) fn forwarded<'a>(
    headers: &'a HeaderMap,
    name: &str,
    meaning: &str,
) -> Result<std::borrow::Cow<'a, str>, Problem> {
    let value = crate::identity::only_value(headers, name).filter(|value| !value.is_empty());
    value.map(String::from_utf8_lossy).ok_or_else(|| missing(name, meaning))
}

pub(super) fn missing(header: &str, meaning: &str) -> Problem {
    let detail = format!(
        "the proxy did not give {meaning}: have it set the {header} header, \
         as the configurations in Dripgate's deploy directory do"
    );
    Problem::bad_request(detail).at(header)
}
