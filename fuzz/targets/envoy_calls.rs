//! A running server answers any message of Envoy's, and nothing else in a call lifts a limit of 0.
//!
//! libFuzzer cannot see into the server. It is guided by the decoding of each call and its answer.

#![no_main]

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use h2::client::SendRequest;
use prost::Message;
use prost::bytes::Bytes;
use tempfile::TempDir;
use testkit::{Process, free_port, wait_for_port};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

const OVER_LIMIT: i32 = 2;
const MAX_DESCRIPTORS: usize = 256;
/// Invalid argument, not found and failed precondition.
const CALLERS_FAULTS: [&str; 3] = ["3", "5", "9"];

const YAML: &str = "
domain: shop
descriptors:
  - { key: closed, rate_limit: { unit: second, requests_per_unit: 0 } }
  - { key: remote_address, rate_limit: { name: ip, unit: second, requests_per_unit: 9 } }
  - { key: staff, rate_limit: { unlimited: true, replaces: [name: ip] } }
  - { key: api_key, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 4294967295 } }
  - { key: backend_name, quota_mode: true, rate_limit: { unit: second, requests_per_unit: 50 } }
  - key: path
    value: /a/*
    descriptors: [{ key: user, rate_limit: { unit: minute, requests_per_unit: 5 } }]
";
const RULES: &str = "
[[rule]]
name = 'api'
key = ['identity.user', 'ip']
limits.burst = '5/s'
limits.log = { rate = '20/2s', algorithm = 'sliding-log' }
tiers.gold.burst = '50/s'
ban = '1s'

[[rule]]
name = 'queue'
limits.main = { rate = '1000/s', algorithm = 'leaky-bucket', queue = 2 }
";

/// Only the fields that are looked at, or that may be malformed.
#[derive(Message)]
struct Request {
    #[prost(bytes, tag = "1")]
    domain: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    descriptors: Vec<Descriptor>,
    #[prost(uint32, tag = "3")]
    hits_addend: u32,
}

#[derive(Message)]
struct Descriptor {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
    #[prost(message, tag = "2")]
    limit: Option<Limit>,
    #[prost(message, tag = "3")]
    hits_addend: Option<u64>,
    #[prost(bool, tag = "4")]
    is_negative_hits: bool,
}

#[derive(Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct Limit {
    #[prost(uint32, tag = "1")]
    count: u32,
    #[prost(int32, tag = "2")]
    unit: i32,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message)]
struct Response {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(message, repeated, tag = "2")]
    statuses: Vec<Status>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(message, tag = "2")]
    limit: Option<Limit>,
    #[prost(uint32, tag = "3")]
    remaining: u32,
}

static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    let (answer, request) = (SERVER.call(message), Request::decode(message));
    match &answer {
        Ok(Response { code, statuses }) => {
            assert_eq!(statuses.len(), request.as_ref().unwrap().descriptors.len());
            assert!(*code != OVER_LIMIT || statuses.iter().any(|it| it.code == OVER_LIMIT));
            for Status { limit, remaining, .. } in statuses {
                assert!(limit.as_ref().is_none_or(|it| *remaining <= it.count), "{answer:?}");
            }
        }
        Err((code, why)) => assert!(CALLERS_FAULTS.contains(&&**code), "{code}: {why}"),
    }

    // Two messages in a row read as one, with the descriptors of both.
    if request.is_ok_and(|it| it.descriptors.len() < MAX_DESCRIPTORS) {
        let entries = vec![Entry { key: "closed".into(), value: "fuzz".into() }];
        let descriptors = vec![Descriptor { entries, ..Descriptor::default() }];
        let closed = Request { domain: "shop".into(), descriptors, hits_addend: 0 };
        let answer = SERVER.call(&[message, &closed.encode_to_vec()].concat());
        assert_eq!(answer.map(|it| it.code), Ok(OVER_LIMIT));
    }
});

struct Server {
    runtime: Runtime,
    sender: SendRequest<Bytes>,
    _process: Process,
    _directory: TempDir,
}

impl Server {
    fn start() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        std::fs::write(directory.path().join("shop.yaml"), YAML).unwrap();
        std::fs::write(directory.path().join("limits.toml"), RULES).unwrap();
        let mut command = Command::new(std::env::var("FUZZ_DRIPGATE").expect("run scripts/fuzz"));
        command.env_clear().current_dir(&directory).stdin(Stdio::null());
        command.args(["serve", "limits.toml", "--envoy-config=shop.yaml", "--log-level=error"]);
        command.args(["--control=0", "--threads=1", &format!("--envoy-listen=127.0.0.1:{port}")]);
        let process = Process::spawn(&mut command);
        wait_for_port(port);
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let stream = runtime.block_on(TcpStream::connect(("127.0.0.1", port))).unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = runtime.block_on(h2::client::handshake(stream)).unwrap();
        runtime.spawn(connection);
        Self { runtime, sender, _process: process, _directory: directory }
    }

    /// The answer, or gRPC's status and its message.
    fn call(&self, message: &[u8]) -> Result<Response, (String, String)> {
        let url = "http://fuzz.test/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let head = http::Request::post(url).header("content-type", "application/grpc").body(());
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        self.runtime.block_on(async {
            let mut sender = self.sender.clone().ready().await.unwrap();
            let (response, mut upload) = sender.send_request(head.unwrap(), false).unwrap();
            upload.send_data(framed.into(), true).unwrap();
            let (head, mut body) = response.await.unwrap().into_parts();
            if head.headers.contains_key("grpc-status") {
                let text = |name| head.headers[name].to_str().unwrap().to_owned();
                return Err((text("grpc-status"), text("grpc-message")));
            }
            let mut bytes = Vec::new();
            while let Some(piece) = body.data().await.transpose().unwrap() {
                body.flow_control().release_capacity(piece.len()).unwrap();
                bytes.extend(piece);
            }
            assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
            Ok(Response::decode(&bytes[5..]).unwrap())
        })
    }
}
