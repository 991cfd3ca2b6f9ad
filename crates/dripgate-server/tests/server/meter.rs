//! `cost_body` in the gateway.

use std::net::TcpListener;
use std::process::Command;

use serde_json::json;
use testkit::{Redis, wait_until};

use crate::support::{
    Call, Dripgate, Launch, Upstream, Wire, assert_says, binary, gateway, repository,
};

const BUDGET: u64 = 2_000_000;
/// It refills nothing for a day, so that what was charged can be read exactly.
const RULE: &str = "[[rule]]\nname = 'llm'\nmatch = '/**'\ncost_body = 'model-usage'\n\
    limits.budget = { rate = '2,000,000/day', refill = 'interval' }\n";
const EVENTS: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

fn used(server: &Dripgate) -> u64 {
    let bucket = server.api("inspect", json!({"rule": "llm", "key": "127.0.0.1"})).json();
    BUDGET - bucket["remaining"].as_u64().unwrap()
}

/// A gateway whose upstream the test plays.
struct Stage {
    server: Dripgate,
    upstream: TcpListener,
}

impl Stage {
    fn new() -> Self {
        Self::with(|launch| launch)
    }

    fn with(change: impl FnOnce(Launch) -> Launch) -> Self {
        let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", upstream.local_addr().unwrap());
        // A hang-up must be noticed by itself, and not through a timeout.
        let flags = ["--upstream", &url, "--client-timeout", "1h", "--upstream-timeout", "1h"];
        let launch = Launch::rules(&format!("{RULE}cost = 10")).listening().args(&flags);
        Self { server: change(launch).start(), upstream }
    }

    /// The client's and the upstream's ends of a call with a prompt of 100 tokens, sent in chunks.
    fn call(&self) -> (Wire, Wire) {
        let call = self.server.get("/").method("POST").header("Transfer-Encoding", "chunked");
        let client = call.body(chunk(&"x".repeat(400)) + &chunk("")).begin();
        let mut upstream = Wire::over(self.upstream.accept().unwrap().0);
        upstream.skip_request_head();
        while !upstream.chunk().is_empty() {}
        (client, upstream)
    }
}

/// The key, and a key file that knows it.
fn alices_key() -> (String, Vec<u8>) {
    let made = binary().args(["api-key", "alice"]).output().unwrap();
    let printed = String::from_utf8(made.stderr).unwrap();
    (printed.split_whitespace().last().unwrap().to_owned(), made.stdout)
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

#[test]
fn the_real_clients_are_charged_what_the_api_reports_on_two_instances() {
    let (key, keys) = alices_key();
    let (redis, api) = (Redis::start(), Upstream::model_api());
    let rules =
        format!("{RULE}key = 'identity.user'\ncost = 500\n[api_keys]\nfile = 'keys.toml'\n");
    let servers = [(); 2].map(|()| {
        let launch = Launch::rules(&rules).file("keys.toml", &keys);
        launch.redis(&redis.url()).in_front_of(&api).start()
    });

    let ports = [api.port, servers[0].control, servers[0].gateway, servers[1].gateway];
    let mut python = Command::new(repository().join("target/tools/model-clients/bin/python"));
    python.arg(repository().join("crates/dripgate-server/tests/support/model_clients.py"));
    python.env_clear().arg(key).args(ports.map(|port| port.to_string()));
    let output = python.output().expect("scripts/test has installed the clients");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_says(&said, "28 calls were charged exactly, and one with no usage cost 500\n");
    let metrics = servers[1].metrics();
    assert_says(&metrics, "# HELP dripgate_cost_estimates_total");
    assert_says(&metrics, "dripgate_cost_estimates_total{rule=\"llm\",reason=\"no_usage\"} 1\n");
    assert!(!servers[0].metrics().contains("dripgate_cost_estimates_total{"));
}

#[test]
fn a_client_that_hangs_up_on_a_silent_upstream_is_noticed_and_pays() {
    let stage = Stage::new();
    let (client, mut upstream) = stage.call();
    drop(client);
    upstream.bytes_until_closed();
    wait_until("the prompt is charged", || used(&stage.server) == 100);

    let (mut client, mut upstream) = stage.call();
    let event = format!("data: {}\n\n", json!({"delta": {"text": "word".repeat(50)}}));
    upstream.write(EVENTS.to_owned() + &chunk(&event));
    client.head();
    assert_eq!(client.chunk(), event);
    drop(client);
    upstream.bytes_until_closed();
    wait_until("the prompt and the text are charged", || used(&stage.server) == 250);
    assert_says(&stage.server.metrics(), "{rule=\"llm\",reason=\"cut_short\"} 2\n");
}

#[test]
fn a_stream_that_a_stop_cuts_off_is_charged() {
    let redis = Redis::start();
    let mut stage = Stage::with(|it| it.redis(&redis.url()).args(&["--drain-timeout", "100ms"]));
    let event = format!("data: {}\n\n", json!({"delta": {"text": "word".repeat(50)}}));
    let _streams = [(); 4].map(|()| {
        let (mut client, mut upstream) = stage.call();
        upstream.write(EVENTS.to_owned() + &chunk(&event));
        client.head();
        assert_eq!(client.chunk(), event);
        (client, upstream)
    });
    stage.server.process.terminate();
    assert!(stage.server.process.wait().success());
    assert_eq!(used(&Launch::rules(RULE).redis(&redis.url()).start()), 4 * 150);
}

#[test]
fn an_upstream_that_breaks_off_leaves_an_estimate() {
    let stage = Stage::new();
    let (mut client, mut upstream) = stage.call();
    upstream.write(EVENTS.to_owned() + &chunk("data: {}\n\n"));
    client.head();
    client.chunk();
    drop(upstream);
    wait_until("the call is charged", || used(&stage.server) == 101);
}

#[test]
fn a_stream_is_settled_by_the_time_that_it_says_done() {
    let stage = Stage::new();
    let (mut client, mut upstream) = stage.call();
    let events = "data: {\"usage\":{\"total_tokens\":77}}\n\ndata: [DONE]\n\n";
    upstream.write(EVENTS.to_owned() + &chunk(events));
    client.head();
    assert_eq!((&*client.chunk(), used(&stage.server)), (events, 77));
    upstream.write(chunk(""));
    assert_eq!((&*client.chunk(), used(&stage.server)), ("", 77));
}

#[test]
fn a_caller_cannot_ask_for_a_body_that_hides_its_usage() {
    let (server, _upstream) = gateway(&format!("{RULE}cost = 10"));
    let head = server.get("/").method("HEAD").body("x".repeat(400));
    assert_eq!((head.begin().head().status, used(&server)), (200, 100));

    let asked =
        [("Accept-Encoding", "br"), ("Range", "bytes=0-9"), ("Connection", "accept-encoding")];
    let call =
        asked.into_iter().fold(server.get("/"), |call: Call, (name, it)| call.header(name, it));
    let headers = &call.send().json()["headers"];
    assert_eq!((&headers["accept-encoding"], headers.get("range")), (&json!("identity"), None));
}

#[test]
fn a_websocket_is_estimated_from_its_bytes_when_it_closes() {
    let (server, _upstream) = gateway(&format!("{RULE}cost = 10"));
    let url = format!("ws://127.0.0.1:{}/socket", server.gateway);
    let (mut socket, _) = tungstenite::connect(&url).unwrap();
    socket.send("x".repeat(100).into()).unwrap();
    socket.read().unwrap();
    assert_eq!(used(&server), 10);
    drop(socket);
    wait_until("both frames are charged", || used(&server) == (106 + 102) / 4);
}

#[test]
fn forward_auth_says_that_it_cannot_meter() {
    let server = Launch::rules(RULE).start();
    server.wait_for_log("\"llm\" has `cost_body`, which needs the response", 1);
}

#[test]
fn the_guides_file_meters_a_stream_and_frees_its_slot() {
    let guide = std::fs::read_to_string(repository().join("docs/model-apis.md")).unwrap();
    let rules = guide.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let (redis, api) = (Redis::start(), Upstream::model_api());
    // A calendar day could end during the test.
    let rules = rules.replace("time_zone = \"UTC\"", "refill = 'interval'");
    let (key, keys) = alices_key();
    let launch = Launch::rules(&rules).file("keys.toml", keys).redis(&redis.url());
    let server = launch.in_front_of(&api).start();
    let call = server.get("/v1/messages").method("POST").body(r#"{"model":"m","stream":true}"#);
    assert_eq!(call.bearer(&key).statuses(), [200; 7]);
    let bucket = server.api("inspect", json!({"rule": "llm", "key": "alice"})).json();
    let limits = bucket["limits"].as_array().unwrap();
    let left = |name| limits.iter().find(|it| it["name"] == name).unwrap()["remaining"].as_u64();
    let reported = api.ask("/reported").as_u64().unwrap();
    assert_eq!([left("budget"), left("streams")], [Some(BUDGET - reported), Some(5)]);
}
