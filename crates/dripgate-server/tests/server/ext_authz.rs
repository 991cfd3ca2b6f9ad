//! Forward auth, as Envoy's `ext_authz` filter calls it. The long tests run the filter itself.

use testkit::Redis;

use crate::support::{Call, Dripgate, Launch, assert_says};

const RULES: &str = r#"
[[rule]]
name = "login"
match = ["POST /login"]
hosts = ["app.test"]
limits.day = "1/day"

[[rule]]
name = "paced"
match = ["/paced"]
limits.day = { algorithm = "leaky-bucket", rate = "24/day" }

[[rule]]
name = "closed"
match = ["/closed"]
limits.day = "9/day"
on_outage = "deny"
"#;

fn ask(server: &Dripgate, method: &str, target: &str) -> Call {
    let call = server.control(&format!("/v1/ext-authz{target}")).method(method);
    call.header("Host", "app.test").header("X-Forwarded-For", "203.0.113.7")
}

#[test]
fn the_call_itself_is_the_request_and_no_header_changes_that() {
    let server = Launch::rules(RULES).start();
    assert_eq!(ask(&server, "GET", "/login").statuses(), [200, 200]);
    assert_eq!(ask(&server, "POST", "/login?next=/").statuses(), [200, 429]);
    for (name, forged) in
        [("X-Forwarded-Uri", "/"), ("X-Forwarded-Method", "GET"), ("X-Forwarded-Host", "else.test")]
    {
        ask(&server, "POST", "//x/../login").header(name, forged).send().problem(429);
    }
    // A page whose name has come to mean this machine.
    assert_eq!(
        ask(&server, "POST", "/login").header("Connection", "keep-alive").send().status,
        403
    );

    let guarded = Launch::rules(RULES).env("DRIPGATE_TOKEN", "sesame").start();
    assert_eq!(ask(&guarded, "GET", "/").bearer("sesame").send().status, 401);
    assert_eq!(ask(&guarded, "GET", "/").header("Dripgate-Token", "sesame").send().status, 200);
}

/// Envoy may let a request pass at a timeout or a 5xx.
#[test]
fn a_long_queue_and_a_frozen_redis_end_in_a_429_before_envoy_gives_up() {
    let server = Launch::rules(RULES).start();
    // Ten minutes are too few for a turn that is an hour away, and more than a test waits.
    let paced = || ask(&server, "GET", "/paced").header("x-envoy-expected-rq-timeout-ms", "600000");
    assert_eq!(paced().send().status, 200);
    for refusal in [paced().send(), paced().send()] {
        refusal.problem(429);
        let wait: u32 = refusal.header("retry-after").unwrap().parse().unwrap();
        assert!((3000..=3600).contains(&wait), "{wait}");
    }
    assert_says(&server.metrics(), "dripgate_requests_total{rule=\"paced\",outcome=\"refused\"} 2");

    let redis = Redis::start();
    let server = Launch::rules(RULES).redis(&redis.url()).start();
    redis.freeze();
    let refusal =
        ask(&server, "GET", "/closed").header("x-envoy-expected-rq-timeout-ms", "20").send();
    refusal.problem(429);
    assert_eq!(refusal.header("retry-after"), Some("1"));
    assert_eq!(ask(&server, "POST", "/login").statuses(), [200, 429]);
}
