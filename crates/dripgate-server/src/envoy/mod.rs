//! The address for Envoy's rate limit filter: `ShouldRateLimit` and gRPC's health check.

mod claims;
mod decide;
mod descriptor;
mod grpc;
mod messages;
mod metadata;
mod status;
mod value_metric;

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dripgate::http::Grpc;
use dripgate::internal::{answer_by, report_usage_by};
use grpc::{Code, Failure};
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};

use crate::deadline;
use crate::identity::Access;
use crate::logging::warn_throttled;
use crate::net::{Client, Handler, RequestBody};
use crate::state::{ConfigCache, Server};

const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// The whole server, this service, and the name that envoyproxy/ratelimit's probes ask for.
const HEALTH_NAMES: [&str; 3] = ["", "envoy.service.ratelimit.v3.RateLimitService", "ratelimit"];

type Reply = Response<grpc::Body>;

/// One thread's address for Envoy.
pub(crate) struct Envoy {
    server: Arc<Server>,
    cache: Rc<ConfigCache<()>>,
}

impl Envoy {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { cache: ConfigCache::new(&server, |_| ()), server }
    }

    async fn should_rate_limit(&self, head: Parts, body: RequestBody) -> Result<Reply, Failure> {
        let (loaded, options) = (self.cache.get(), &self.server.options);
        if loaded.config.tokens.guards_every_call() && !options.envoy.envoy_no_token {
            let admission = loaded.config.tokens.admit(&head, Access::Caller);
            admission.map_err(|it| Code::Unauthenticated.because(it.detail().to_owned()))?;
        }
        let deadline = self.server.store.is_shared.then(|| {
            let stated = head.headers.iter().filter_map(|(name, value)| match name.as_str() {
                "grpc-timeout" => grpc::timeout(value),
                deadline::ENVOY_TIMEOUT => deadline::envoy_timeout(value),
                _ => None,
            });
            deadline::for_store(stated.min().unwrap_or(options.envoy.envoy_timeout))
        });
        // Freed now, while the CPU has it cached, rather than after the wait for the store.
        drop(head);
        let request: messages::Request = match grpc::read(body, options.timeouts.client).await {
            // Clients choose how long its values are, and Envoy lets a request pass at an error.
            Err(Failure { code: Code::ResourceExhausted, detail }) => {
                warn_throttled!("refusing a request of Envoy's: {detail}");
                let overall_code = messages::OVER_LIMIT;
                return Ok(grpc::reply(&messages::Response { overall_code, ..Default::default() }));
            }
            request => request?,
        };
        let response = match deadline {
            Some(deadline) if decide::takes_steps(&request, options.envoy.envoy_usage_in) => {
                let server = Arc::clone(&self.server);
                // On a task of its own, it is finished even if Envoy hangs up.
                let task = tokio::task::spawn_local(report_usage_by(deadline, async move {
                    decide::decide(&loaded.config, &request, &server.options.envoy).await
                }));
                task.await.map_err(|error| Code::Internal.because(error.to_string()))?
            }
            _ => {
                let decision = pin!(decide::decide(&loaded.config, &request, &options.envoy));
                match deadline {
                    Some(deadline) => answer_by(deadline, decision).await,
                    None => decision.await,
                }
            }
        };
        Ok(grpc::reply(&response?))
    }

    /// An outage of the store leaves a server serving, as it leaves it ready.
    async fn check_health(&self, body: RequestBody) -> Result<Reply, Failure> {
        let request: messages::HealthRequest =
            grpc::read(body, self.server.options.timeouts.client).await?;
        if !HEALTH_NAMES.contains(&request.service.as_str()) {
            return Err(Code::NotFound.because("no such service is here"));
        }
        let is_stopping = self.server.stopping.load(Ordering::Relaxed);
        let status = if is_stopping { messages::NOT_SERVING } else { messages::SERVING };
        Ok(grpc::reply(&messages::HealthResponse { status }))
    }
}

impl Handler for Envoy {
    type Body = grpc::Body;
    const REQUEST_BYTES: usize = 8 * 1024;
    const KEEPS_BODIES: bool = true;
    const SENDS_DATE: bool = false;

    async fn answer(&self, request: Request<RequestBody>, _: &Rc<Client>) -> Reply {
        let (head, body) = request.into_parts();
        // This also keeps web pages out: no browser speaks HTTP/2 without TLS.
        if head.version != Version::HTTP_2 || Grpc::of(&head.headers) != Some(Grpc::Native) {
            let detail =
                "this address takes only gRPC: give Envoy's cluster http2_protocol_options";
            warn_throttled!("{detail}");
            let mut reply = grpc::failure(&Code::Unimplemented.because(detail));
            *reply.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
            return reply;
        }
        let reply = match head.uri.path() {
            SHOULD_RATE_LIMIT => self.should_rate_limit(head, body).await.inspect_err(report),
            HEALTH_CHECK => Box::pin(self.check_health(body)).await,
            _ => Err(Code::Unimplemented.because(format!("call {SHOULD_RATE_LIMIT}"))),
        };
        reply.unwrap_or_else(|failure| grpc::failure(&failure))
    }
}

/// By default Envoy lets the request pass and says nothing, so this may be the only sign.
fn report(failure: &Failure) {
    metrics::counter!("dripgate_envoy_errors_total").increment(1);
    warn_throttled!("a call of Envoy's failed: {}", failure.detail);
}
