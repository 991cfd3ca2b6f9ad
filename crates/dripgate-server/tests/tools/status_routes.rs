//! The routes behind the status page.

use serde_json::json;
use testkit::wait_until;

use crate::support::{Call, Launch, Upstream, assert_says, rule};

#[test]
fn without_the_token_the_page_gives_nothing_away() {
    let rules = rule("1/day").replace("all", "hush");
    let server = Launch::rules(&rules).env("DRIPGATE_TOKEN", "sesame").start();
    let page = server.control("/").send();
    assert_eq!(page.status, 401);
    assert!(!page.text.contains("hush"));
    assert_says(page.header("content-security-policy").unwrap(), "default-src 'none'");
    assert_eq!(server.control("/").bearer("sesame").send().status, 200);
    server.control("/status/state").send().problem(401);
    server.control("/status/inspect").method("POST").send().problem(401);
}

#[test]
fn another_site_can_neither_read_the_state_nor_make_a_change() {
    let server = Launch::rules(&rule("1/day")).start();
    server.control("/status/state").header("Host", "rebound.test").send().problem(403);
    let reset = server.control("/status/reset").method("POST").body(r#"{"key": ["192.0.2.1"]}"#);
    reset.clone().header("Content-Type", "text/plain").send().problem(415);
    let reset = reset.header("Content-Type", "application/json");
    reset.clone().header("Origin", "https://else.test").send().problem(403);
    assert_eq!(reset.send().status, 200);
    let block = server.call("block", &json!({"caller": "192.0.2.1"}));
    block.header("Origin", "https://else.test").send().problem(403);
    let page = server.control("/").send();
    assert_says(page.header("content-security-policy").unwrap(), "frame-ancestors 'none'");
}

#[test]
fn the_most_refused_come_from_the_gateway_and_forward_auth_and_outlive_a_reload() {
    let upstream = Upstream::start();
    let server = Launch::rules(&rule("1/day")).in_front_of(&upstream).start();
    server.get("/").statuses::<4>();
    let forwarded = [
        ("X-Forwarded-For", "203.0.113.7"),
        ("X-Forwarded-Method", "GET"),
        ("X-Forwarded-Uri", "/"),
    ];
    let add = |call: Call, (name, value)| call.header(name, value);
    forwarded.into_iter().fold(server.control("/v1/forward-auth"), add).statuses::<2>();

    let state = || server.control("/status/state").send().json();
    std::fs::write(server.path("limits.toml"), rule("9/day")).unwrap();
    wait_until("the rules reload", || state()["rules"][0]["limits"][0] == "9 per day");
    let expected = json!([
        {"rule": "all", "key": "127.0.0.1", "name": "127.0.0.1", "shadow": false, "refused": 3},
        {"rule": "all", "key": "203.0.113.7", "name": "203.0.113.7", "shadow": false, "refused": 1},
    ]);
    assert_eq!(state()["most_refused"], expected);
}

#[test]
fn only_the_admin_token_sees_the_line_that_failed_a_reload() {
    let launch = Launch::rules(&rule("1/day")).env("DRIPGATE_TOKEN", "sesame");
    let server = launch.env("DRIPGATE_ADMIN_TOKEN", "root").start();
    std::fs::write(server.path("limits.toml"), rule("1/hush")).unwrap();
    server.wait_for_log("old rules stay", 1);
    let state = |token| server.control("/status/state").bearer(token).send();
    assert_says(&state("root").text, "hush");
    assert!(state("sesame").json()["reload_error"].is_string());
    assert!(!state("sesame").text.contains("hush"));
}
