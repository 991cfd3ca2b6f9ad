//! The reverse proxy: the gate decides, and what it allows goes to an upstream.

mod forward;
mod headers;
mod interim;
mod tunnel;

use std::rc::Rc;
use std::sync::Arc;

use dripgate::http::{self as gate, VerdictBody};
use dripgate::internal::{Cors, Verb, blank_verdict, check_in_place, content_limits};
use forward::Forwarder;
use http::header::{EXPECT, HOST};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::Either;
use hyper::body::Body as _;

use crate::access_log::{Asked, Entry};
use crate::net::{Client, Handler, RequestBody};
use crate::problem::Problem;
use crate::reply;
use crate::state::{Config, ConfigCache, Server, ThreadConfig};
use crate::upstream::{Download, Pool, Quota};

type Body = Either<reply::Body, VerdictBody<Download>>;

/// One thread's gateway.
pub(crate) struct Gateway {
    /// A pool for each upstream.
    cache: Rc<ConfigCache<Vec<Rc<Pool>>>>,
}

impl Gateway {
    pub(crate) fn new(server: &Server, quota: Quota) -> Self {
        let pools = move |config: &Config| {
            config
                .upstreams
                .iter()
                .map(|it| Pool::new(Arc::clone(&it.origin), quota.clone()))
                .collect()
        };
        Self { cache: ConfigCache::new(server, pools) }
    }
}

fn route<'a>(
    loaded: &'a ThreadConfig<Vec<Rc<Pool>>>,
    head: &Parts,
    client: &'a Client,
) -> Result<Forwarder<'a>, Problem> {
    let host =
        || head.headers.get(HOST).and_then(|it| it.to_str().ok()).map_or("", gate::host_name);
    let path = std::cell::LazyCell::new(|| gate::canonical_path(head.uri.path()));
    let mut routes = loaded.config.upstreams.iter().zip(&loaded.local);
    match routes.find(|(upstream, _)| upstream.serves(host, || &path)) {
        Some((upstream, pool)) => Ok(Forwarder { client, upstream, pool }),
        None => Err(Problem::new(StatusCode::NOT_FOUND, "nothing serves this host and path")),
    }
}

impl Handler for Gateway {
    type Body = Body;
    /// Most of it is the connection to the upstream.
    const REQUEST_BYTES: usize = 32 * 1024;
    const KEEPS_BODIES: bool = false;

    async fn answer(&self, request: Request<RequestBody>, client: &Rc<Client>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let loaded = self.cache.get();
        let route =
            headers::normalize_target(&mut head).and_then(|()| route(&loaded, &head, client));
        let Config { gate, rules, identities, .. } = &*loaded.config;
        let source = gate::Client::Peer(client.address);
        let request = gate::Request::from_http(&head.method, &head.uri, &head.headers, source);
        let mut entry = Entry::begin(rules, || Asked {
            client: gate.client_address(&request).or(Some(client.address)),
            method: head.method.as_str(),
            host: head.headers.get(HOST).map(|host| host.as_bytes()),
            target: head.uri.path(),
        });
        let cors = Cors::of(rules, &head.headers);
        let own_answer = |problem: Problem| {
            let mut reply = problem.reply_in(rules.error_style());
            cors.allow(reply.headers_mut());
            reply.map(Either::Left)
        };
        let route = match route {
            Ok(route) => route,
            Err(problem) => return entry.answered(own_answer(problem)),
        };
        let identity = match identities.of(&head.headers) {
            Ok(identity) => identity,
            Err(problem) => return entry.answered(own_answer(problem)),
        };
        let request = request.with_identity(identity.as_deref()).with_body(!body.is_end_stream());
        let mut verdict = blank_verdict(gate, Verb::Serve);
        let body = match content_limits(&verdict, &request) {
            Some(limits) => {
                let limits = limits.with_max_wait(client.timeouts.client);
                Box::pin(limits.read(body.keeping(limits.max_bytes()))).await
            }
            None => body.into(),
        };
        check_in_place(&mut verdict, &request.with_content(body.content())).await;
        client.unless_hung_up(verdict.wait_or_reject()).await;
        entry.judged(identity.as_deref(), &verdict);
        if let Some(refusal) = verdict.response_for(&head.headers) {
            return entry.answered(refusal).map(reply::body).map(Either::Left);
        }

        // The client has been told to continue, and has.
        if let gate::Content::Whole(_) = body.content() {
            head.headers.remove(EXPECT);
        }
        if verdict.needs_body() {
            client.end_request_on_hangup();
        }
        let forwarded = {
            let mut outgoing = route.prepare(head, body, &loaded.config, &mut verdict);
            route.forward(&mut outgoing).await
        };
        let (mut response, tunnel) = match forwarded {
            Ok(forwarded) => forwarded,
            Err(failure) => {
                let mut reply = own_answer(failure.report(&route.upstream.origin));
                verdict.write_headers(reply.headers_mut());
                verdict.finish(reply.status().as_u16(), reply.headers()).await;
                verdict.end().await;
                return entry.answered(reply);
            }
        };
        verdict.write_headers(response.headers_mut());
        let response = if let Some(tunnel) = tunnel {
            verdict.finish(response.status().as_u16(), response.headers()).await;
            client.spawn_tunnel(tunnel.run(verdict.needs_body().then_some(verdict)));
            response.map(VerdictBody::from)
        } else if verdict.needs_response() {
            // Boxed, so that a request with nothing to correct does not carry its state.
            Box::pin(verdict.carry(response)).await
        } else {
            response.map(VerdictBody::from)
        };
        entry.answered(response).map(Either::Right)
    }
}
