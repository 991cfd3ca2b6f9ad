//! The control address: the decision API, forward auth, health checks, metrics and the status page.

mod answer;
mod api;
mod body;
mod call;
mod exceptions;
mod ext_authz;
mod forward_auth;
mod ingress_nginx;
mod reservation;
mod status;
mod unsettled;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use api::Endpoint;
use dripgate::http::Client::Proxy;
use http::header::ALLOW;
use http::{HeaderValue, Method, Request, StatusCode};
use serde_json::json;

use crate::buckets::{Action, Caller};
use crate::exceptions::Context;
use crate::identity::Access;
use crate::net::{Client, Handler, RequestBody};
use crate::problem::Problem;
use crate::reply::{self, Reply};
use crate::state::{ConfigCache, Server};
use crate::usage;

#[derive(Clone, Copy)]
enum Route {
    Api(Endpoint),
    ForwardAuth,
    AuthRequest,
    IngressNginx,
    ExtAuthz,
    OpenApi,
    Health,
    Readiness,
    Metrics,
    StatusPage,
    StatusFile(status::File),
    StatusState,
    Buckets(Action),
    Usage,
    Exceptions(exceptions::Endpoint),
}

/// The route at a path, with who may call it and how. A proxy may use any method.
fn find(path: &str) -> Option<(Route, Access, Option<Method>)> {
    let post = |endpoint, access| (Route::Api(endpoint), access, Some(Method::POST));
    let buckets = |action, access| (Route::Buckets(action), access, Some(Method::POST));
    let get = |route, access| (route, access, Some(Method::GET));
    Some(match path {
        "/v1/consume" => post(Endpoint::Consume, Access::Caller),
        "/v1/estimate" => post(Endpoint::Estimate, Access::Caller),
        "/v1/inspect" => post(Endpoint::Bucket(Action::Inspect), Access::Caller),
        "/v1/reserve" => post(Endpoint::Reserve, Access::Caller),
        "/v1/renew" => post(Endpoint::Renew, Access::Caller),
        "/v1/settle" => post(Endpoint::Settle, Access::Caller),
        "/v1/cancel" => post(Endpoint::Cancel, Access::Caller),
        "/v1/add" => post(Endpoint::Bucket(Action::Add), Access::Admin),
        "/v1/reset" => post(Endpoint::Bucket(Action::Reset), Access::Admin),
        usage::PATH => (Route::Usage, Access::Caller, Some(Method::POST)),
        "/v1/forward-auth" => (Route::ForwardAuth, Access::Proxy, None),
        "/v1/auth-request" => (Route::AuthRequest, Access::Proxy, None),
        "/v1/ingress-nginx" => (Route::IngressNginx, Access::Proxy, None),
        "/v1/openapi.json" | "/openapi.json" => get(Route::OpenApi, Access::Caller),
        "/healthz" => get(Route::Health, Access::Anyone),
        "/readyz" => get(Route::Readiness, Access::Anyone),
        "/metrics" => get(Route::Metrics, Access::Caller),
        "/" | "/status" => get(Route::StatusPage, Access::Caller),
        "/status/state" => get(Route::StatusState, Access::Caller),
        "/status/inspect" => buckets(Action::Inspect, Access::Caller),
        "/status/add" => buckets(Action::Add, Access::Admin),
        "/status/reset" => buckets(Action::Reset, Access::Admin),
        _ if ext_authz::serves(path) => (Route::ExtAuthz, Access::Envoy, None),
        _ => match exceptions::Endpoint::at(path) {
            Some((endpoint, method)) => (Route::Exceptions(endpoint), Access::Admin, Some(method)),
            None => get(Route::StatusFile(status::File::at(path)?), Access::Anyone),
        },
    })
}

/// One thread's control address.
pub(crate) struct Control {
    server: Arc<Server>,
    cache: Rc<ConfigCache<()>>,
}

impl Control {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { cache: ConfigCache::new(&server, |_| ()), server }
    }

    async fn route(
        &self,
        request: Request<RequestBody>,
        client: &Client,
    ) -> Result<Reply, Problem> {
        let (head, body) = request.into_parts();
        let Some((route, access, method)) = find(head.uri.path()) else {
            let detail = "there is nothing here; /v1/openapi.json describes the API";
            return Err(Problem::new(StatusCode::NOT_FOUND, detail));
        };
        let (server, loaded) = (&*self.server, self.cache.get());
        let config = &*loaded.config;
        match (config.tokens.admit(&head, access), route) {
            (Err(problem), Route::StatusPage) => return Ok(status::page(Err(problem))),
            (admission, _) => admission?,
        }
        let used = if head.method == Method::HEAD { &Method::GET } else { &head.method };
        if let Some(method) = method.filter(|method| method != used) {
            return Ok(wrong_method(&method));
        }
        let max_bytes = match route {
            Route::Api(Endpoint::Renew | Endpoint::Settle | Endpoint::Cancel) => {
                body::MAX_BYTES_WITH_ID
            }
            Route::Exceptions(exceptions::Endpoint::Import) => body::MAX_BYTES_OF_IMPORT,
            _ => body::MAX_BYTES,
        };
        let read_body =
            || body::read(&head.headers, body, max_bytes, server.options.timeouts.client);
        let context =
            Context { rules: &config.rules, identities: &config.identities, store: &server.store };
        Ok(match route {
            Route::Api(endpoint) => api::answer(endpoint, config, &read_body().await?).await?,
            // Boxed, so that their larger state does not slow the decision API.
            Route::ForwardAuth => {
                let answer = forward_auth::decide(config, &head.headers, Proxy, client, None);
                Box::pin(answer).await.unwrap_or_else(|it| forward_auth::failure(config, it))
            }
            Route::AuthRequest => {
                Box::pin(forward_auth::auth_request(config, &head.headers, Proxy, client)).await
            }
            Route::IngressNginx => Box::pin(ingress_nginx::answer(config, &head, client)).await,
            Route::ExtAuthz => Box::pin(ext_authz::answer(config, &head, client)).await,
            Route::OpenApi => {
                reply::content(StatusCode::OK, "application/json", include_str!("openapi.json"))
            }
            Route::StatusPage => status::page(Ok(())),
            Route::StatusFile(file) => file.reply(),
            Route::StatusState => Box::pin(status::state(server, config, &head)).await,
            Route::Buckets(action) => {
                let caller: Caller = body::parse(&read_body().await?)?;
                reply::json(StatusCode::OK, &Box::pin(caller.act(action, context)).await?)
            }
            Route::Usage => {
                let query: usage::Query = body::parse(&read_body().await?)?;
                let report = query.run(context);
                // Readers take turns, so one who has left would slow the others.
                reply::json(StatusCode::OK, &client.unless_hung_up(Box::pin(report)).await?)
            }
            Route::Exceptions(endpoint) => {
                Box::pin(endpoint.answer(&head.uri, read_body(), context)).await?
            }
            Route::Health => reply::json(StatusCode::OK, &json!({"status": "ok"})),
            Route::Readiness => readiness(server),
            Route::Metrics => {
                let metrics = server.metrics.render(server.limiter());
                reply::content(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics)
            }
        })
    }
}

impl Handler for Control {
    type Body = reply::Body;
    const REQUEST_BYTES: usize = 8 * 1024;
    const KEEPS_BODIES: bool = true;

    async fn answer(&self, request: Request<RequestBody>, client: &Rc<Client>) -> Reply {
        self.route(request, client).await.unwrap_or_else(Reply::from)
    }
}

fn wrong_method(allowed: &Method) -> Reply {
    let problem = Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allowed}"));
    let mut reply = Reply::from(problem);
    let allowed = if allowed == Method::GET { "GET, HEAD" } else { "POST" };
    reply.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    reply
}

/// An outage of the store leaves a server ready. It strikes every instance at once, and taking
/// them all out of service would undo each rule's `on_outage`.
fn readiness(server: &Server) -> Reply {
    let stopping = server.stopping.load(Ordering::Relaxed);
    let (code, status) = match (stopping, server.limiter().health().degraded) {
        (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        (false, true) => (StatusCode::OK, "degraded"),
        (false, false) => (StatusCode::OK, "ok"),
    };
    reply::json(code, &json!({"status": status}))
}
