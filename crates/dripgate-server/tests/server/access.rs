use serde_json::{Value, json};

use crate::support::{Launch, assert_says, rule};

fn alice() -> Value {
    json!({"rule": "all", "key": "alice"})
}

#[test]
fn beyond_loopback_the_server_refuses_to_start_without_a_token() {
    let open = || Launch::rules(&rule("9/day")).args(&["--control", "0.0.0.0:0"]);
    assert_says(&open().failure(), "DRIPGATE_TOKEN");
    assert_says(&open().env("DRIPGATE_TOKEN", " ").failure(), "DRIPGATE_TOKEN must hold");
    assert_says(&open().env("DRIPGATE_ADMIN_TOKEN", "root").failure(), "needs a bearer token");
}

#[test]
fn a_token_guards_everything_but_the_health_checks() {
    let launch = Launch::rules(&rule("9/day")).file("token", "\u{feff}sesame\r\n");
    let server = launch.args(&["--token-file", "token", "--log-level", "trace"]).start();
    let calls = ["consume", "estimate", "inspect", "reserve"]
        .map(|verb| server.call(verb, &alice()))
        .into_iter()
        .chain(["/metrics", "/v1/openapi.json"].map(|path| server.control(path)));
    for call in calls {
        assert_eq!(call.send().header("www-authenticate"), Some("Bearer"));
        call.clone().bearer("sesam").send().problem(401);
        assert_eq!(call.bearer("sesame").header("Host", "limiter.internal").send().status, 200);
    }
    for verb in ["settle", "cancel"] {
        server.api(verb, json!({"reservation": "x"})).problem(401);
    }
    for path in ["/healthz", "/readyz"] {
        assert_eq!(server.control(path).header("Host", "10.0.0.1").send().status, 200);
    }
    assert!(!server.output().contains("sesam"));
}

#[test]
fn changing_state_can_have_its_own_token() {
    let launch = Launch::rules(&rule("9/day")).env("DRIPGATE_TOKEN", "caller");
    let server = launch.env("DRIPGATE_ADMIN_TOKEN", "admin").start();
    for (verb, as_caller) in [("consume", 200), ("add", 403), ("reset", 403)] {
        let status = |token| server.call(verb, &alice()).bearer(token).send().status;
        assert_eq!([status("caller"), status("admin"), status("other")], [as_caller, 200, 401]);
    }
}

#[test]
fn a_control_token_alone_allows_no_changes() {
    let server = Launch::rules(&rule("9/day")).env("DRIPGATE_TOKEN", "caller").start();
    for path in ["/v1/add", "/v1/reset", "/status/add", "/status/reset"] {
        let call = server.control(path).method("POST");
        call.send().problem(401);
        assert_says(&call.bearer("caller").send().problem(403).to_string(), "DRIPGATE_ADMIN_TOKEN");
    }
}

#[test]
fn on_loopback_an_admin_token_alone_guards_only_changes() {
    let server = Launch::rules(&rule("9/day")).env("DRIPGATE_ADMIN_TOKEN", "admin").start();
    assert_eq!(server.api("consume", alice()).status, 200);
    server.api("reset", alice()).problem(401);
}

#[test]
fn a_web_page_cannot_drive_the_loopback_api() {
    let server = Launch::rules(&rule("9/day")).start();
    let consume = server.call("consume", &alice());
    for origin in ["https://page.test", "null", "http://127.0.0.1:1"] {
        consume.clone().header("Origin", origin).send().problem(403);
    }
    for host in ["rebound.test", "127.0.0.1.rebound.test", "localhost.rebound.test:8081"] {
        consume.clone().header("Host", host).send().problem(403);
        server.control("/metrics").header("Host", host).send().problem(403);
    }
    let form = server.control("/v1/consume").method("POST").body(alice().to_string());
    form.send().problem(415);
    for kind in ["text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"]
    {
        form.clone().header("Content-Type", kind).send().problem(415);
    }
    let preflight = server.control("/v1/consume").method("OPTIONS").send();
    assert_eq!(preflight.header("access-control-allow-origin"), None);

    let own_page = consume.header("Host", "[::1]:8081").header("Origin", "http://[::1]:8081");
    assert_eq!(own_page.send().json()["remaining"], 8);
}
