//! The reverse proxy: the gate decides, and what it allows goes to an upstream.

mod early_answer;
mod failure;
mod forward;
mod headers;
mod multiplex;
mod pool;
mod tunnel;
mod upload;
mod upstream;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use dripgate::http as gate;
use failure::Failure;
use forward::Route;
use headers::Sender;
use http::header::HOST;
use http::request::Parts;
use http::{Request, StatusCode};
use hyper::body::Incoming;
pub(crate) use pool::Download;
use pool::Pool;
pub(crate) use upstream::{Upstream, UpstreamSection};

use crate::config::Config;
use crate::net::{Client, Site, parse_address};
use crate::reply::{self, Problem, Reply};
use crate::serve::{Current, Loaded, Server};

#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub(crate) struct GatewayOptions {
    /// Take requests on this address, limit them, and forward them
    #[arg(long, env = "DRIPGATE_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(crate) listen: Option<SocketAddr>,

    /// Forward to this service, unless an [[upstream]] of the rules file serves the request
    #[arg(long, env = "DRIPGATE_UPSTREAM", value_name = "URL", requires = "listen")]
    #[arg(hide_env_values = true)]
    pub(crate) upstream: Option<String>,

    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, env = "DRIPGATE_TLS_CERT", value_name = "FILE", requires_all = ["listen", "tls_key"])]
    pub(crate) tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(long, env = "DRIPGATE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub(crate) tls_key: Option<PathBuf>,
}

/// One thread's gateway.
pub(crate) struct Gateway {
    server: Arc<Server>,
    /// A pool for each upstream.
    current: Current<Vec<Rc<Pool>>>,
}

impl Gateway {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        let pools = |config: &Config| {
            config.upstreams.iter().map(|it| Pool::new(Arc::clone(&it.origin))).collect()
        };
        Self { current: Current::new(&server, pools), server }
    }

    fn route<'a>(
        &self,
        loaded: &'a Loaded<Vec<Rc<Pool>>>,
        head: &Parts,
    ) -> Result<Route<'a>, Problem> {
        let host =
            || head.headers.get(HOST).and_then(|it| it.to_str().ok()).map_or("", gate::host_name);
        let path = std::cell::LazyCell::new(|| gate::canonical_path(head.uri.path()));
        let mut routes = loaded.config.upstreams.iter().zip(&loaded.local);
        match routes.find(|(upstream, _)| upstream.serves(host, || &path)) {
            Some((upstream, pool)) => {
                Ok(Route { upstream, pool, timeouts: self.server.options.timeouts })
            }
            None => Err(Problem::new(StatusCode::NOT_FOUND, "nothing serves this host and path")),
        }
    }
}

impl Site for Gateway {
    async fn answer(&self, request: Request<Incoming>, client: &Rc<Client>) -> Reply {
        let (mut head, body) = request.into_parts();
        let loaded = self.current.get(&self.server);
        let route = headers::pin_target(&mut head).and_then(|()| self.route(&loaded, &head));
        let route = match route {
            Ok(route) => route,
            Err(problem) => return problem.into(),
        };

        let Config { gate, rules, identities, proxy_headers, .. } = &*loaded.config;
        let identity = match identities.of(&head.headers) {
            Ok(identity) => identity,
            Err(problem) => return problem.into(),
        };
        let peer = gate::Client::Peer(client.address);
        let request = gate::Request::from_http(&head.method, &head.uri, &head.headers, peer);
        let mut verdict = gate.check(&request.with_identity(identity.as_deref())).await;
        crate::status::note(&verdict);
        if let Some(refusal) = verdict.response_for(&head.headers) {
            return refusal.map(reply::body);
        }
        verdict.wait_for_turn().await;

        let sender =
            Sender { client, is_trusted_proxy: rules.trusts(client.address), proxy_headers };
        let mut reply = match route.forward(head, body, &sender).await {
            Ok(reply) => reply,
            Err(failure) => failure.report(&route.upstream.origin).into(),
        };
        verdict.write_headers(reply.headers_mut());
        if verdict.needs_response() {
            verdict.finish(reply.status().as_u16(), reply.headers()).await;
        }
        reply
    }
}
