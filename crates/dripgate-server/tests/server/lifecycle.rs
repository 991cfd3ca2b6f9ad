use std::net::TcpStream;

use serde_json::{Value, json};
use testkit::wait_until;

use crate::support::{Launch, Upstream, assert_says, gateway, rule};

#[test]
fn sigterm_lets_open_requests_finish() {
    let (mut server, upstream) = gateway(&rule("9/day"));
    let mut idle = server.get("/").begin();
    idle.reply();
    let mut open = server.get("/hold").begin();
    upstream.ask("/await_hold");

    server.process.terminate();
    assert_eq!(idle.bytes_until_closed(), 0);
    wait_until("it stops listening", || TcpStream::connect(("127.0.0.1", server.gateway)).is_err());
    assert!(server.process.is_running());
    upstream.ask("/release");
    assert_eq!(open.reply().json(), "released");
    assert!(server.process.wait().success());
    assert_says(&server.output(), "drained");
}

#[test]
fn a_drain_ends_when_its_time_is_up() {
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("9/day")).in_front_of(&upstream);
    let mut server = launch.args(&["--drain-timeout", "200ms"]).start();
    let _socket =
        tungstenite::connect(format!("ws://127.0.0.1:{}/socket", server.gateway)).unwrap();
    server.process.terminate();
    assert!(server.process.wait().success());
    assert_says(&server.output(), "connections still open");
}

#[test]
fn during_the_drain_delay_only_readiness_fails_and_a_second_signal_ends_it() {
    let mut server = Launch::rules(&rule("9/day")).args(&["--drain-delay", "1h"]).start();
    assert_eq!(server.control("/readyz").send().status, 200);
    server.process.terminate();
    wait_until("readiness fails", || server.control("/readyz").send().status == 503);
    assert_eq!(server.control("/healthz").send().status, 200);
    assert_eq!(server.api("consume", json!({"rule": "all", "key": "a"})).status, 200);
    server.process.interrupt();
    assert!(server.process.wait().success());
}

#[test]
fn metrics_count_by_rule_and_outcome_and_never_by_key() {
    let (server, _upstream) = gateway(&rule("2/day"));
    server.get("/").statuses::<3>();
    server.api("consume", json!({"rule": "all", "key": "alice"}));
    let metrics = server.metrics();
    assert_says(&metrics, "dripgate_requests_total{rule=\"all\",outcome=\"allowed\"} 3");
    assert_says(&metrics, "dripgate_requests_total{rule=\"all\",outcome=\"refused\"} 1");
    assert_says(&metrics, "dripgate_decision_seconds_bucket{rule=\"all\"");
    assert!(!metrics.contains("alice") && !metrics.contains("127.0.0.1"));
}

#[test]
fn with_json_logs_every_line_is_json() {
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("1/day")).in_front_of(&upstream);
    let server = launch.env("DRIPGATE_LOG_FORMAT", "json").start();
    server.get("/").statuses::<2>();
    std::fs::write(server.path("limits.toml"), "[[rule").unwrap();
    server.wait_for_log("old rules stay", 1);
    let lines: Vec<Value> =
        server.output().lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["control"] == format!("http://127.0.0.1:{}", server.control))
    );
    assert!(lines.iter().any(|line| line["rule"] == "all" && line["level"] == "WARN"));
}
