//! Preflights, pages from other origins, and caches.

use std::net::TcpStream;

use dripgate::http::Finding;

use crate::client::exchange;
use crate::gate::{check, gate, request, rule};
use crate::servers::on_both;

const PREFLIGHT: [&str; 2] = ["Origin: https://app.test", "Access-Control-Request-Method: PUT"];
const TIERED: &str = "match = '/**'\nkey = 'identity.user'
                      tiers = { staff = 'unlimited', big.minute = '3/min', small.minute = '2/min' }";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";
const EXPOSE: &str = "access-control-expose-headers";

#[test]
fn preflights_have_their_own_bucket_of_the_largest_limited_tier() {
    on_both(&rule(TIERED), |server| {
        assert_eq!(server.repeat(4, "OPTIONS /", &PREFLIGHT), [200, 200, 200, 429]);
        assert_eq!(server.repeat(2, "GET /", &[]), [200, 429]);
    });
    on_both(&rule(&format!("preflights = 'shared'\n{TIERED}")), |server| {
        assert_eq!(server.repeat(2, "OPTIONS /", &PREFLIGHT), [200, 429]);
        assert_eq!(server.send("GET /", &[]).status, 429);
    });
}

#[test]
fn a_preflight_does_not_pay_the_estimate_of_a_call() {
    let rules = rule("match = '/**'\ncost = 2").replace("1/min", "4/min");
    on_both(&rules, |server| {
        assert_eq!(server.repeat(3, "OPTIONS /", &PREFLIGHT), [200, 200, 429]);
    });
    on_both(&rules.replace("cost = 2", "cost = 2\ncost_header = 'x-used'"), |server| {
        assert_eq!(server.repeat(5, "OPTIONS /", &PREFLIGHT), [200, 200, 200, 200, 429]);
    });
}

#[test]
fn what_carries_more_than_a_preflight_is_an_ordinary_request() {
    on_both(&rule(TIERED), |server| {
        assert_eq!(server.send("GET /", &[]).status, 200);
        assert_eq!(server.send("GET /", &["X-Verified: al"]).status, 200);
        for more in [
            "Authorization: Bearer x",
            "Cookie: session=x",
            "X_API_Key: x",
            "X-Verified: al",
            "Content-Length: 5",
            "Content-Type: application/json",
            "X-HTTP-Method-Override: DELETE",
            "Origin: https://second.test",
        ] {
            let headers = [PREFLIGHT[0], PREFLIGHT[1], more];
            assert_eq!(server.send("OPTIONS /", &headers).status, 429, "{more}");
        }
        for (request, headers) in [
            ("GET /", &PREFLIGHT[..]),
            ("options /", &PREFLIGHT),
            ("OPTIONS /?_method=DELETE", &PREFLIGHT),
            ("OPTIONS /", &PREFLIGHT[..1]),
            ("OPTIONS /", &PREFLIGHT[1..]),
        ] {
            assert_eq!(server.send(request, headers).status, 429, "{request} {headers:?}");
        }
        let chunked = [PREFLIGHT[0], PREFLIGHT[1], "Transfer-Encoding: chunked"];
        let socket = TcpStream::connect(server.address).unwrap();
        assert_eq!(exchange(socket, "OPTIONS /", &chunked, "0\r\n\r\n").status, 429);
        let with_no_body = [PREFLIGHT[0], PREFLIGHT[1], "Content-Length: 0"];
        assert_eq!(server.send("OPTIONS /", &with_no_body).status, 200);
    });
}

#[test]
fn explain_names_the_bucket_and_the_limits_that_a_preflight_is_charged_under() {
    let guard = "\nguard = 'guard'\n[[rule]]\nname = 'guard'\nlimits.minute = '9/min'";
    let headers = [("Origin", "null"), ("Access-Control-Request-Method", "GET"), ("X-App", "a")];
    for (settings, key, capacity) in [
        (String::new(), "192.0.2.1 preflight", 1),
        ("key = []".into(), "preflight", 1),
        ("tiers.held.minute = '1/day'".into(), "192.0.2.1 preflight", 1),
        ("overrides.'192.0.2.1'.minute = '7/min'".into(), "192.0.2.1 preflight", 7),
        (
            "key = 'identity.id'\ntiers.a.minute = '5/min'".into(),
            "192.0.2.1 anonymous preflight",
            5,
        ),
        (format!("key = 'header.origin'{guard}"), "192.0.2.1 anonymous preflight", 1),
        (format!("key = 'header.x-app'{guard}"), "#ca978112ca1bbdcafac231b39a23dc4d", 1),
    ] {
        let gate = gate(&rule(&format!("match = '/**'\n{settings}")));
        let request = request("OPTIONS", "/").with_headers(&headers);
        let Finding::Applies { key: told, policy, .. } = gate.explain(&request).remove(0).finding
        else {
            panic!("{settings}");
        };
        let verdict = check(&gate, request);
        let charged = verdict.outcomes().next().unwrap();
        assert_eq!([told.to_string(), charged.key.to_string()], [key; 2]);
        let told = policy.limits()[0].settings().unwrap().capacity;
        assert_eq!([told, charged.decision.unwrap().remaining() + 1], [capacity; 2], "{settings}");
    }
}

#[test]
fn only_listed_origins_may_read_a_refusal() {
    let origins = "response.cors_origins = ['HTTPS://App.test:443/', 'http://*.dev.test:5173']\n";
    on_both(&(origins.to_owned() + &rule("match = '/**'")), |server| {
        assert_eq!(server.send("GET /", &[]).status, 200);
        for (origin, is_listed) in [
            ("https://app.test", true),
            ("http://a.b.dev.test:5173", true),
            ("http://app.test", false),
            ("https://app.test.evil.test", false),
            ("https://app.test:8443", false),
            ("http://dev.test:5173", false),
            ("http://evildev.test:5173", false),
            ("http://evil.test/.dev.test:5173", false),
            ("null", false),
        ] {
            let reply = server.send("GET /", &[&format!("Origin: {origin}")]);
            assert_eq!(reply.header(ALLOW_ORIGIN), is_listed.then_some(origin));
            let credentials = reply.header("access-control-allow-credentials");
            assert_eq!(credentials, is_listed.then_some("true"));
            assert_eq!(reply.header(EXPOSE).is_some(), is_listed);
            assert_eq!((reply.status, reply.header("vary")), (429, Some("Origin")));
        }
    });
}

#[test]
fn any_origin_may_read_a_refusal_but_not_with_cookies() {
    let response = "response = { cors_origins = '*', headers = 'none' }\n";
    let mixed = response.replace("'*'", "['https://app.test', '*']") + &rule("");
    let error = mixed.parse::<dripgate::rules::Rules>().unwrap_err().to_string();
    assert!(error.contains("cannot stand beside"), "{error}");
    on_both(&(response.to_owned() + &rule("match = '/**'")), |server| {
        let [_, reply] = [(); 2].map(|()| server.send("GET /", &[PREFLIGHT[0]]));
        assert_eq!(reply.header(ALLOW_ORIGIN), Some("*"));
        assert_eq!(reply.header("access-control-allow-credentials"), None);
        assert!(reply.list(EXPOSE).contains("Retry-After"));
        let call = server.send("POST /", &["Content-Type: application/grpc-web"]);
        assert!(call.list(EXPOSE).contains("grpc-status,"));
    });
}

#[test]
fn the_services_responses_expose_the_limits_and_keep_their_own_cors() {
    let rules = rule("match = '/**'").replace("1/min", "9/min");
    on_both(&format!("response.cors_origins = 'https://app.test'\n{rules}"), |server| {
        let own = ["X-Reply: Vary: Accept", "X-Reply: Access-Control-Expose-Headers: ETag"];
        let reply = server.send("GET /", &[PREFLIGHT[0], own[0], own[1]]);
        assert!(reply.list(EXPOSE).starts_with("ETag, RateLimit, RateLimit-Policy"));
        assert_eq!((&*reply.list("vary"), reply.header(ALLOW_ORIGIN)), ("Accept, Origin", None));
        let reply = server.send("GET /", &["X-Reply: Vary: Accept, origin"]);
        assert_eq!((reply.header("vary"), reply.header(EXPOSE)), (Some("Accept, origin"), None));
    });
    on_both(&rule("match = '/**'"), |server| {
        for reply in [(); 2].map(|()| server.send("GET /", &[PREFLIGHT[0]])) {
            assert_eq!([ALLOW_ORIGIN, EXPOSE, "vary"].map(|name| reply.header(name)), [None; 3]);
        }
    });
}

#[test]
fn no_cache_may_keep_a_refusal_or_one_callers_figures() {
    const DATE: &str = "Last-Modified: Sat, 02 Jan 2027 09:00:00 GMT";
    let rules = rule("match = '/**'").replace("1/min", "19/min");
    on_both(&format!("response.headers = 'both'\n{rules}"), |server| {
        for (lines, is_shareable) in [
            (&["Cache-Control: public"][..], true),
            (&["Cache-Control: Max-Age=60"], true),
            (&["Cache-Control: max-age=0, s-maxage=\"60\""], true),
            (&["Cache-Control: max-age=0, stale-while-revalidate=60"], true),
            (&["Cache-Control: private=\"Set-Cookie\", max-age=60"], true),
            (&["Cache-Control: no-store", "CDN-Cache-Control: max-age=60"], true),
            (&["Cache-Control: private", "Surrogate-Control: max-age=60"], true),
            (&["X-Accel-Expires: 60"], true),
            (&["Expires: Fri, 01 Jan 2100 00:00:00 GMT"], true),
            (&[DATE], true),
            (&[], false),
            (&["ETag: \"a\""], false),
            (&["Expires: -1"], false),
            (&["Cache-Control: max-age=60", "Cache-Control: Private"], false),
            (&["Cache-Control: public, no-cache"], false),
            (&["Cache-Control: no-store", DATE], false),
            (&["Cache-Control: max-age=0", DATE], false),
            (&["Surrogate-Control: no-store"], false),
            (&["X-Accel-Expires: 0"], false),
        ] {
            let headers: Vec<_> = lines.iter().map(|line| format!("X-Reply: {line}")).collect();
            let reply = server.send("GET /", &Vec::from_iter(headers.iter().map(String::as_str)));
            let figures = ["ratelimit", "ratelimit-policy", "x-ratelimit-remaining"];
            assert_eq!(
                figures.map(|it| reply.header(it).is_none()),
                [is_shareable; 3],
                "{lines:?}"
            );
        }
        let refusal = server.send("GET /", &[]);
        assert_eq!((refusal.status, refusal.header("cache-control")), (429, Some("no-store")));
    });
}
