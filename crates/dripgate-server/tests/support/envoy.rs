//! A client of Envoy's rate limit service that shares no code with the server.

use std::time::Duration;

use prost::Message;
use testkit::free_port;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{Dripgate, Launch};

pub const YEAR: i32 = 6;

#[derive(Clone, Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(message, repeated, tag = "2")]
    pub descriptors: Vec<Descriptor>,
    #[prost(uint32, tag = "3")]
    pub hits_addend: u32,
}

#[derive(Clone, Message)]
pub struct Descriptor {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Pair>,
    #[prost(message, optional, tag = "2")]
    limit: Option<Limit>,
    #[prost(message, optional, tag = "3")]
    hits_addend: Option<u64>,
    #[prost(bool, tag = "4")]
    is_negative_hits: bool,
}

#[derive(Clone, Message)]
pub struct Pair {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct Limit {
    #[prost(uint32, tag = "1")]
    pub requests_per_unit: u32,
    #[prost(int32, tag = "2")]
    pub unit: i32,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Message)]
pub struct Response {
    #[prost(int32, tag = "1")]
    overall_code: i32,
    #[prost(message, repeated, tag = "2")]
    pub statuses: Vec<Status>,
    #[prost(message, repeated, tag = "3")]
    pub response_headers_to_add: Vec<Pair>,
    #[prost(message, optional, tag = "6")]
    pub dynamic_metadata: Option<prost_types::Struct>,
}

#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(message, optional, tag = "2")]
    pub current_limit: Option<Limit>,
    #[prost(uint32, tag = "3")]
    pub limit_remaining: u32,
    #[prost(message, optional, tag = "4")]
    pub duration_until_reset: Option<Seconds>,
}

#[derive(Message)]
pub struct Seconds {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

/// From text such as `plan=free,user=alice`.
pub fn descriptor(text: &str) -> Descriptor {
    let pairs = text.split(',').map(|pair| pair.split_once('=').unwrap());
    let entries = pairs.map(|(key, value)| Pair { key: key.into(), value: value.into() });
    Descriptor { entries: entries.collect(), ..Descriptor::default() }
}

impl Descriptor {
    pub fn hits(self, hits: u64) -> Self {
        Self { hits_addend: Some(hits), ..self }
    }

    pub fn refund(self, hits: u64) -> Self {
        Self { is_negative_hits: true, ..self.hits(hits) }
    }

    pub fn limit(self, requests_per_unit: u32, unit: i32) -> Self {
        Self { limit: Some(Limit { requests_per_unit, unit, name: String::new() }), ..self }
    }
}

/// In the domain `shop`.
pub fn request(descriptors: impl IntoIterator<Item = Descriptor>) -> Request {
    Request {
        domain: "shop".into(),
        descriptors: descriptors.into_iter().collect(),
        hits_addend: 0,
    }
}

impl Response {
    /// Such as `OVER: ok 4/5, over 0/2, ok`, with what is left of each limit.
    pub fn summary(&self) -> String {
        let word = |code| ["unknown", "ok", "over"][code as usize];
        let statuses =
            self.statuses.iter().map(|it| match (&it.current_limit, it.limit_remaining) {
                (Some(limit), left) => {
                    format!("{} {left}/{}", word(it.code), limit.requests_per_unit)
                }
                (None, u32::MAX) => format!("{} unlimited", word(it.code)),
                (None, _) => word(it.code).to_owned(),
            });
        format!(
            "{}: {}",
            word(self.overall_code).to_uppercase(),
            Vec::from_iter(statuses).join(", ")
        )
    }
}

/// A server with an address for Envoy, and a connection to it.
pub struct Service {
    pub server: Dripgate,
    pub port: u16,
    /// Sent with each call. At first it states a timeout that a busy test machine cannot reach.
    pub metadata: Vec<(&'static str, &'static str)>,
    channel: Channel,
    runtime: Runtime,
}

/// A server that has this as its only file.
pub fn with_yaml(yaml: &str) -> Launch {
    Launch::new(&["--envoy-config", "shop.yaml"]).file("shop.yaml", yaml)
}

impl Service {
    #[track_caller]
    pub fn start(launch: Launch) -> Self {
        let port = free_port();
        Self::connect(launch.args(&["--envoy-listen", &port.to_string()]).start(), port)
    }

    pub fn connect(server: Dripgate, port: u16) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap();
        // Envoy sends the name of its cluster.
        let endpoint = endpoint.origin("http://ratelimit".parse().unwrap());
        let channel = runtime.block_on(endpoint.connect()).unwrap();
        Self { server, port, metadata: vec![("grpc-timeout", "30S")], channel, runtime }
    }

    pub fn try_send(&self, message: Request) -> Result<Response, Box<tonic::Status>> {
        let mut request = tonic::Request::new(message);
        for (name, value) in &self.metadata {
            request.metadata_mut().insert(*name, value.parse().unwrap());
        }
        let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit".parse().unwrap();
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        self.runtime.block_on(async {
            client.ready().await.unwrap();
            let call = client.unary(request, path, tonic_prost::ProstCodec::default());
            let response = tokio::time::timeout(Duration::from_secs(15), call).await;
            Ok(response.expect("an answer comes")?.into_inner())
        })
    }

    #[track_caller]
    pub fn send(&self, descriptors: impl IntoIterator<Item = Descriptor>) -> String {
        self.try_send(request(descriptors)).unwrap().summary()
    }

    /// Each call is its descriptors with spaces between them, and the summary of its answer.
    #[track_caller]
    pub fn expect(&self, calls: &[(&str, &str)]) {
        for (number, (descriptors, expected)) in calls.iter().enumerate() {
            let answer = self.send(descriptors.split(' ').map(descriptor));
            assert_eq!(answer, *expected, "call {number}: {descriptors}");
        }
    }

    pub fn health(&self, service: &str) -> Result<ServingStatus, tonic::Code> {
        let (mut client, service) = (HealthClient::new(self.channel.clone()), service.to_owned());
        let response = self.runtime.block_on(client.check(HealthCheckRequest { service }));
        response.map(|it| it.into_inner().status()).map_err(|status| status.code())
    }
}
