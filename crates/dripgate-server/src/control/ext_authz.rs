//! Forward auth for Envoy's `ext_authz` filter, whose call is a copy of the request: its method,
//! its host, and its path after ours.

use std::time::Duration;

use dripgate::http::Client;
use dripgate::internal::answer_by;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::forward_auth::{decide, failure, with_forwarded};
use crate::problem::Problem;
use crate::reply::Reply;
use crate::state::Config;
use crate::{deadline, net};

const PREFIX: &str = "/v1/ext-authz";
/// The filter's own default.
const USUAL_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) fn serves(path: &str) -> bool {
    path.strip_prefix(PREFIX).is_some_and(|rest| rest.starts_with('/'))
}

pub(super) async fn answer(config: &Config, head: &Parts, proxy: &net::Client) -> Reply {
    let style = config.rules.error_style();
    let Some(headers) = translate(head) else {
        return Problem::bad_request("the request's path or host is not valid").reply_in(style);
    };
    let stated = head.headers.get(deadline::ENVOY_TIMEOUT).and_then(deadline::envoy_timeout);
    let timeout = stated.unwrap_or(USUAL_TIMEOUT);
    let deadline = deadline::for_store(timeout);
    let decision = decide(config, &headers, Client::Proxy, proxy, Some(deadline));
    let mut reply = answer_by(deadline, decision).await.unwrap_or_else(|it| failure(config, it));
    // Envoy takes any 5xx for our failure, and may then let the request pass.
    if reply.status() == StatusCode::SERVICE_UNAVAILABLE {
        let detail = "the request cannot be checked against its limits just now";
        *reply.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        *reply.body_mut() = Problem::new(reply.status(), detail).reply_in(style).into_body();
    }
    reply
}

fn translate(head: &Parts) -> Option<HeaderMap> {
    let target = head.uri.path_and_query()?.as_str().strip_prefix(PREFIX)?;
    let authority = head.uri.authority().map(|it| it.as_str().as_bytes());
    let hosts =
        authority.into_iter().chain(head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes));
    with_forwarded(&head.headers, head.method.as_str(), target.as_bytes(), hosts.collect())
}
