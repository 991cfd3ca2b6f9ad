use serde_json::json;
use testkit::free_port;

use crate::support::{Launch, Upstream, Wire, assert_says, gateway, rule};

#[test]
fn requests_pass_up_to_the_limit_and_no_further() {
    let (server, upstream) = gateway(&rule("2/day"));
    let first = server.get("/a").method("POST").body("hello").send();
    assert_eq!((first.status, &first.json()["body"]), (200, &json!("hello")));
    assert_says(first.header("ratelimit").unwrap(), ";a=1;");
    assert_eq!(server.get("/b").send().status, 200);

    let refused = server.get("/c").send();
    refused.problem(429);
    assert!(refused.header("retry-after").is_some());
    assert_eq!(upstream.ask("/seen"), json!(["/a", "/b"]));
}

#[test]
fn the_path_is_matched_as_a_backend_reads_it_and_forwarded_as_it_came() {
    let (server, _upstream) = gateway(&rule("5/day").replace("/**", "/login"));
    for target in ["//login", "/x/../login", "/%6Cogin", "/login;a=1", "/Login/?a=%2F&b=+"] {
        assert_eq!(server.get(target).send().json()["target"], target);
    }
    assert_eq!(server.get("/login").send().status, 429);
    assert_eq!(server.get("http://other.test/login").send().status, 429);
    assert_eq!(server.get("/login#x").send().status, 429);
}

#[test]
fn the_rules_and_the_upstream_agree_on_the_host() {
    let (server, _upstream) = gateway(&(rule("1/day") + "hosts = ['app.test']"));
    let absolute = server.get("http://app.test/a").header("Host", "other.test").send().json();
    assert_eq!(
        (&absolute["headers"]["host"], &absolute["target"]),
        (&json!("app.test"), &json!("/a"))
    );
    for host in ["app.test", "APP.test:80", "app.test."] {
        let call = server.get("/").header("Host", host).header("X-Forwarded-Host", "other.test");
        assert_eq!(call.send().status, 429, "{host}");
    }
    server.get("/").header("Host", "other.test").header("Host", "app.test").send().problem(400);
    for host in ["", "me@app.test", "other.test, app.test", "app%2Etest"] {
        server.get("/").header("Host", host).send().problem(400);
    }
}

#[test]
fn a_client_cannot_speak_for_a_proxy() {
    let (server, _upstream) = gateway(&rule("2/day"));
    let forged = ["X-Forwarded-For", "X_Forwarded_For", "X-Forwarded-Proto", "X-Forwarded-Host"]
        .into_iter()
        .chain(["X-Forwarded-Prefix", "Forwarded", "X-Real-IP", "X-Original-URL"]);
    let from = |address| {
        let call = server.get("/").header("Host", "app.test");
        forged.clone().fold(call, |call, name| call.header(name, address)).send()
    };
    let expected = json!({
        "host": "app.test",
        "via": "1.1 dripgate",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-host": "app.test",
        "x-forwarded-proto": "http",
    });
    assert_eq!(from("198.51.100.1").json()["headers"], expected);
    assert_eq!([from("198.51.100.2").status, from("198.51.100.3").status], [200, 429]);
}

#[test]
fn a_trusted_proxy_names_the_client_and_its_headers_are_passed_on() {
    let (server, _upstream) =
        gateway(&(rule("1/day") + "[client_ip]\ntrusted_proxies = ['127.0.0.1']"));
    let from = |address| {
        let call = server.get("/").header("X-Forwarded-For", "198.51.100.9");
        call.header("X-Forwarded-For", address).header("X-Forwarded-Proto", "https").send()
    };
    let headers = &from("203.0.113.7").json()["headers"];
    assert_eq!(headers["x-forwarded-for"], "198.51.100.9, 203.0.113.7, 127.0.0.1");
    assert_eq!(headers["x-forwarded-proto"], "https");
    assert_eq!([from("203.0.113.8").status, from("203.0.113.7").status], [200, 429]);
}

#[test]
fn hop_by_hop_headers_stop_at_the_gateway_both_ways() {
    let (server, _upstream) = gateway(&rule("9/day"));
    let reply = (server
        .get("/?Connection=x-inner&X-Inner=1&Keep-Alive=5&Proxy-Authenticate=a&X-Kept=1"))
    .header("Connection", "X-Outer, x-forwarded-for, host, upgrade, http2-settings")
    .header("X-Outer", "1")
    .header("Upgrade", "h2c")
    .header("HTTP2-Settings", "AAMAAABk")
    .header("Keep-Alive", "5")
    .header("TE", "gzip")
    .header("Proxy-Connection", "keep-alive")
    .header("Proxy-Authorization", "Basic abc")
    .header("Authorization", "Basic def")
    .send();
    let arrived: Vec<_> = reply.json()["headers"].as_object().unwrap().keys().cloned().collect();
    let added = ["via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"];
    assert_eq!(arrived, [&["authorization", "host"][..], &added].concat());
    for name in ["connection", "x-inner", "keep-alive", "proxy-authenticate"] {
        assert_eq!(reply.header(name), None, "{name}");
    }
    assert_eq!(reply.header("x-kept"), Some("1"));
}

#[test]
fn no_request_can_hide_in_the_body_of_another() {
    let (server, upstream) = gateway(&rule("9/day"));
    let hidden = "GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    let chunked = format!("{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len());
    let get = server.get("/a");
    for call in [
        get.clone().header("Connection", "content-length").body(hidden),
        get.clone().header("Transfer-Encoding", "chunked").body(&chunked),
        get.header("Content-Length", "4").header("Transfer-Encoding", "chunked").body(&chunked),
    ] {
        assert_eq!(call.send().json()["body"], hidden);
    }
    assert_eq!(upstream.ask("/seen"), json!(["/a", "/a", "/a"]));
}

#[test]
fn no_tunnel_opens_but_a_websocket() {
    let (server, _upstream) = gateway(&rule("9/day"));
    server
        .get("/switch")
        .header("Connection", "upgrade")
        .header("Upgrade", "h2c")
        .send()
        .problem(502);
    server.get("app.test:443").method("CONNECT").send().problem(501);
}

#[test]
fn head_and_http_1_0_requests_are_forwarded() {
    let (server, _upstream) = gateway(&rule("9/day"));
    let mut wire = server.get("/").method("HEAD").begin();
    assert!(wire.head().header("content-length").is_some_and(|length| length != "0"));
    wire.write("GET /old HTTP/1.0\r\n\r\n");
    assert_eq!(wire.reply().json()["headers"]["via"], "1.0 dripgate");
}

#[test]
fn upstream_connections_are_reused_and_only_a_safe_request_is_repeated() {
    let (server, upstream) = gateway(&rule("9/day"));
    let mut wire = Wire::to(server.gateway);
    let mut connection = |target| wire.exchange(&server.get(target)).json()["connection"].clone();
    assert_eq!(connection("/first"), connection("/doom"));
    assert!(connection("/safe").is_number());
    connection("/doom");
    wire.exchange(&server.get("/unsafe").method("POST")).problem(502);
    assert_eq!(
        upstream.ask("/seen"),
        json!(["/first", "/doom", "/safe", "/safe", "/doom", "/unsafe"])
    );
}

#[test]
fn an_upstream_failure_is_a_502_or_a_504() {
    let upstream = Upstream::start();
    let down = format!("[[upstream]]\nprefix = '/down'\nurl = 'http://127.0.0.1:{}'", free_port());
    let launch = Launch::rules(&(rule("9/day") + &down)).in_front_of(&upstream);
    let server = launch.args(&["--upstream-timeout", "2s"]).start();
    let refused = server.get("/down").send();
    assert!(!refused.problem(502).to_string().contains("127.0.0.1"));
    assert!(refused.header("ratelimit").is_some());
    server.get("/garbage").send().problem(502);
    // The requests of a connection share a timer, and each has its own time.
    let mut wire = Wire::to(server.gateway);
    let statuses = ["/", "/hold", "/"].map(|target| wire.exchange(&server.get(target)).status);
    assert_eq!(statuses, [200, 504, 200]);
    assert_says(&server.metrics(), "dripgate_upstream_failures_total{kind=\"timeout\"} 1");
}

#[test]
fn the_most_specific_upstream_serves_a_request() {
    let [api, admin] = [Upstream::start(), Upstream::start()];
    let sections = format!(
        "[[upstream]]\nprefix = '/api/'\nurl = '{0}'\n
         [[upstream]]\nprefix = '/api/admin'\nurl = '{1}'\n
         [[upstream]]\nhost = 'Admin.test'\nurl = '{1}'\nrewrite_host = true",
        api.url(),
        admin.url()
    );
    let server = Launch::rules(&(rule("9/day") + &sections)).listening().start();
    for (target, port) in
        [("/api", api.port), ("/api/admins", api.port), ("/api/admin/a", admin.port)]
    {
        assert_eq!(server.get(target).send().json()["port"], port, "{target}");
    }
    let by_host = server.get("/api").header("Host", "admin.TEST:8080").send().json();
    assert_eq!(by_host["port"], admin.port);
    assert_eq!(by_host["headers"]["host"], format!("127.0.0.1:{}", admin.port));
    server.get("/apis").send().problem(404);
    server.get("/api/%2e%2e/private").send().problem(404);
}

#[test]
fn the_response_refunds_or_settles_the_cost() {
    let (server, _upstream) =
        gateway(&(rule("100/day") + "refund_on = ['5xx']\ncost_header = 'x-used'"));
    for (target, remaining) in
        [("/", 99), ("/?status=500", 99), ("/?X-Used=40", 59), ("/?X-Used=59", 0)]
    {
        server.get(target).send();
        let bucket = server.api("inspect", json!({"rule": "all", "key": "127.0.0.1"}));
        assert_eq!(bucket.json()["remaining"], remaining, "{target}");
    }
    assert_eq!(server.get("/").send().status, 429);
}

#[test]
fn a_leaky_rule_delays_what_a_token_bucket_would_refuse() {
    let leaky = "{ rate = '5/s', algorithm = 'leaky-bucket' }";
    let (server, _upstream) = gateway(&rule("?").replace("'?'", leaky));
    let start = std::time::Instant::now();
    assert_eq!(server.get("/").statuses(), [200; 3]);
    assert!(start.elapsed().as_millis() >= 390, "a busy machine can only make this longer");
}

#[test]
fn the_api_mends_the_bucket_that_the_gateway_uses() {
    let (server, _upstream) = gateway(&(rule("1/day") + "key = ['identity.user']"));
    assert_eq!(server.get("/").statuses(), [200, 429]);
    server.api("reset", json!({"rule": "all", "key": "127.0.0.1"}));
    assert_eq!(server.get("/").send().status, 429, "a user of that name is someone else");
    server.api("reset", json!({"rule": "all", "address": "127.0.0.1"}));
    assert_eq!(server.get("/").statuses(), [200, 429]);
}

#[test]
fn every_host_that_reaches_an_upstream_meets_the_rules_on_that_host() {
    let upstream = Upstream::start();
    let section =
        format!("hosts = 'app.test'\n[[upstream]]\nurl = '{}'\nhost = 'app.test'", upstream.url());
    let server = Launch::rules(&(rule("1/day") + &section)).listening().start();
    let hosts = ["app.test", "app.test..", "app.test:]1", "app.test:1:2", "APP.test.:1"];
    assert_eq!(
        hosts.map(|it| server.get("/").header("Host", it).send().status),
        [200, 429, 429, 429, 429]
    );
}

#[test]
fn a_strangers_copy_of_a_trusted_header_does_not_reach_the_upstream() {
    let (server, _upstream) =
        gateway(&(rule("9/day") + "key = 'header.x-org'\ntrusted_headers = 'x-org'"));
    let reply = server.get("/").header("X-Org", "forged").header("X_Org", "forged").send();
    assert!(reply.status == 200 && !reply.text.contains("forged"), "{reply:?}");
}

#[test]
fn the_tighter_legacy_fields_are_the_ones_shown() {
    let (server, _upstream) = gateway(&(rule("9/day") + "[response]\nheaders = 'legacy'"));
    for (upstreams, shown, limit) in [(2, "2", None), (50, "7", Some("9"))] {
        let reply = server.get(&format!("/?X-RateLimit-Remaining={upstreams}")).send();
        assert_eq!(reply.header("x-ratelimit-remaining"), Some(shown));
        assert_eq!(reply.header("x-ratelimit-limit"), limit);
    }
}

#[test]
fn an_upstreams_refusal_in_the_middle_of_an_upload_reaches_the_client() {
    let (server, _upstream) = gateway(&rule("99/day"));
    let upload = server.get("/refuse").method("PUT").body("x".repeat(3 << 20));
    assert_eq!(upload.statuses(), [413; 20]);
}

#[test]
fn surprising_rules_are_warned_of_at_the_start_and_on_a_reload() {
    let rules = rule("1/day").replace("/**", "/a/") + "[[rule]]\nname = 'b'\nlimits.a = '1/s'";
    let (server, _upstream) = gateway(&rules);
    assert_says(&server.output(), "it has no `match`");
    server.process.hang_up();
    server.wait_for_log("\"/a/**\"", 2);

    let output = Launch::rules(&rules).start().output();
    assert!(output.contains("\"/a/**\"") && !output.contains("no `match`"), "{output}");
}
