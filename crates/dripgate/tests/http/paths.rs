//! No respelling dodges a limit or earns an exemption.

use dripgate::http::{Finding, canonical_path};

use crate::gate::{applies, gate, request, rule};
use crate::servers::on_both;

#[test]
fn no_respelling_of_an_exhausted_path_passes() {
    on_both(&rule(r#"match = ["/login"]"#), |server| {
        assert_eq!(server.send("GET /login", &[]).status, 200);
        for path in [
            "//login",
            "/x/../login",
            "/%6Cogin",
            "/login;a=1",
            "/LOGIN",
            "/login/",
            "/login?x=1",
            "/./login",
            "/../login",
            "/x/%2e%2E/login",
            "/x/..;/login",
            "/x%2F..%2Flogin",
            "/x\\..\\login",
            "/x%5c..%5clogin",
            "/x//../login",
            "/login//../",
            "/login/..;/../a/..;",
            "/login%00.png",
            "/login%20",
            "/login%3Ba=1",
            "/log%C4%B1n",
            "//other.example/login",
            "http://localhost/login",
            "/%256Cogin",
            "/%25%36%43ogin",
            "/x/%252e%252E/login",
            "/x%252F..%252flogin",
            "/login%2500",
            "/login%2520",
            "/log%25C4%25B1n",
        ] {
            assert_eq!(server.send(&format!("GET {path}"), &[]).status, 429, "{path}");
        }
        for path in ["/", "/logins", "/login/x", "/x/login", "/log/in", "/login%25", "/%2540login"]
        {
            assert_eq!(server.send(&format!("GET {path}"), &[]).status, 200, "{path}");
        }
    });
}

#[test]
fn only_the_exact_spelling_is_exempt() {
    on_both(
        &rule("match = \"/api/**\"\nexcept = [\"GET /api/health\", \"/api/static/**\"]"),
        |server| {
            assert_eq!(server.send("GET /api/search", &[]).status, 200);
            for request in [
                "GET /api/health",
                "HEAD /api/health?full=1",
                "GET /api/static/a%20b.png",
                "GET /api/static/.well-known/",
            ] {
                assert_eq!(server.send(request, &[]).status, 200, "{request}");
            }
            for request in [
                "GET /api/health/../search",
                "GET /api/search/../health",
                "GET /api/Health",
                "GET /api/%68ealth",
                "GET /api/health/",
                "GET /api/health;x",
                "POST /api/health",
                "GET /api/static/../search",
                "GET /api/static/..%2Fsearch",
                "GET /api/static/%252e%252e/search",
                "GET /api/static/..%c0%afsearch",
                "GET /api/static/..;/search",
            ] {
                assert_eq!(server.send(request, &[]).status, 429, "{request}");
            }
        },
    );
}

#[test]
fn a_backend_that_tidies_nothing_is_covered_too() {
    for (pattern, path) in [
        ("/files/**", "/files/../other"),
        ("/files/{name}", "/files/a%2Fb"),
        ("/files/{name}", "/files/.."),
        ("/files/{name}", "/files/;x"),
        ("/files/{name}", "/files/%20"),
        ("/files/{name}", "/files/a\\b"),
        ("/users/*/profile", "/users//profile"),
        ("/files/{name}", "/x/../files/%2e%2e"),
    ] {
        assert!(applies(&gate(&rule(&format!("match = {pattern:?}"))), "GET", path), "{path}");
    }
}

#[test]
fn patterns_take_whole_segments_and_named_methods() {
    for (pattern, method, path, expected) in [
        ("/**", "OPTIONS", "*", true),
        ("/**", "BREW", "/", true),
        ("/", "GET", "http://example.com", true),
        ("/", "GET", "/a", false),
        ("/api/**", "GET", "/api", true),
        ("/api/**", "GET", "/apis", false),
        ("/a/*/c", "GET", "/a/b/c", true),
        ("/a/*/c", "GET", "/a/b/b/c", false),
        ("/a/{id}", "GET", "/a/", false),
        ("/Café", "GET", "/CAF%C3%89", true),
        ("/a", "GET", "/a#b", true),
        ("GET /a", "HEAD", "/a", true),
        ("HEAD /a", "GET", "/a", false),
        ("get, post /a", "post", "/a", true),
        ("GET /a", "BREW", "/a", false),
        ("DELETE /a", "POST", "/a?_method=delete", true),
    ] {
        let gate = gate(&rule(&format!("match = {pattern:?}")));
        assert_eq!(applies(&gate, method, path), expected, "{pattern} on {method} {path}");
    }
}

#[test]
fn a_method_override_dodges_no_limit_and_earns_no_exemption() {
    for settings in ["match = \"DELETE /a\"", "match = \"/a\"\nexcept = \"POST /a\""] {
        on_both(&rule(settings), |server| {
            assert_eq!(server.repeat(2, "POST /a", &[]), [200, 200]);
            assert_eq!(
                server.repeat(2, "POST /a", &["X-HTTP-Method-Override: DELETE"]),
                [200, 429]
            );
            for respelt in ["X_HTTP_METHOD_OVERRIDE: DELETE", "X-HTTP_Method.Override: DELETE"] {
                assert_eq!(server.send("POST /a", &[respelt]).status, 429, "{respelt}");
            }
        });
    }
}

#[test]
fn a_host_matches_however_it_is_given() {
    on_both(&rule("match = \"/**\"\nhosts = [\"API.example.com\", \"*.example.org\"]"), |server| {
        assert_eq!(server.send("GET /", &["Host: api.example.com"]).status, 200);
        for (request, header, status) in [
            ("GET /", "Host: Api.Example.Com.:8443", 429),
            ("GET /", "Host: api.example.com..", 429),
            ("GET /", "Host: api.example.com:]1", 429),
            ("GET /", "X-Forwarded-Host: api.example.com:1@x", 429),
            ("GET /", "X_Forwarded_Host: api.example.com", 429),
            ("GET /", "Host: a.b.example.org", 429),
            ("GET /", "X-Forwarded-Host: x, api.example.com", 429),
            ("GET http://api.example.com/", "Host: api.example.com", 429),
            ("GET /", "Host: example.org", 200),
            ("GET /", "Host: badexample.org", 200),
            ("GET /", "Host: www.example.com", 200),
        ] {
            assert_eq!(server.send(request, &[header]).status, status, "{request} {header}");
        }
    });
}

#[test]
fn a_path_with_too_many_readings_for_its_length_is_rejected() {
    on_both(&rule(r#"match = ["/login"]"#), |server| {
        assert_eq!(server.send(&format!("GET /{}", "a%20/".repeat(5000)), &[]).status, 200);
        assert_eq!(server.send(&format!("GET /{}", "/%2e;%2f%5c".repeat(200)), &[]).status, 414);
    });
}

#[test]
fn respellings_in_any_mix_still_match() {
    const RESPELLINGS: [(&str, &str); 12] = [
        ("/", "//"),
        ("/", "/./"),
        ("/", "/x/../"),
        ("/", "/x/%2e%2e/"),
        ("/", "/x/..;y/"),
        ("/", "%2F"),
        ("/", "\\"),
        ("api", "api;v=1"),
        ("api", "API"),
        ("login", "%6cogin"),
        ("gin", "gin/"),
        ("gin", "gin%00"),
    ];
    let gate = gate(&rule(r#"match = "/v/api/login""#));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut rest = String::from("v/api/login");
        for _ in 0..random.usize(1..4) {
            let (plain, respelt) = RESPELLINGS[random.usize(..RESPELLINGS.len())];
            rest = rest.replacen(plain, respelt, 1);
        }
        assert!(applies(&gate, "GET", &format!("/{rest}")), "/{rest}");
    }
}

#[test]
fn no_path_causes_a_panic_or_escapes_the_rule_for_its_canonical_form() {
    const PIECES: [&str; 16] =
        ["/", "/", "/", "a", "B", "..", ".", ";", "%", "%2f", "%ff", "\\", "é", "#", "%00", " "];
    let patterns = ["/", "/a", "/a/**", "/*/b", "/b/*/**", "/é", "/a/b/a"];
    let rules = patterns.iter().enumerate().map(|(number, pattern)| {
        rule(&format!("match = {pattern:?}")).replace("\"test\"", &format!("\"r{number}\""))
    });
    let gate = gate(&rules.collect::<String>());
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..3000 {
        let path: String = (0..random.usize(..8)).map(|_| PIECES[random.usize(..16)]).collect();
        let path = format!("/{path}");
        let canonical = canonical_path(&path).to_lowercase();
        for (explanation, pattern) in gate.explain(&request("GET", &path)).iter().zip(patterns) {
            let applies = matches!(explanation.finding, Finding::Applies { .. });
            assert!(applies || canonical != pattern, "{path} is {pattern}");
        }
    }
}

#[test]
fn a_pattern_can_cover_every_extension() {
    on_both(&rule("match = ['/login{.*}', '/v1.0{.*}/a']\nexcept = '/login.css'"), |server| {
        assert_eq!(server.send("GET /login.json", &[]).status, 200);
        for path in
            ["/login", "/LOGIN.Xml/", "/login.", "/login%2Ea.b", "//login.js;a", "/v1.0.x/a"]
        {
            assert_eq!(server.send(&format!("GET {path}"), &[]).status, 429, "{path}");
        }
        for path in ["/logins", "/logins.json", "/login.json/x", "/a.login", "/v1/a", "/login.css"]
        {
            assert_eq!(server.send(&format!("GET {path}"), &[]).status, 200, "{path}");
        }
    });
}

#[test]
fn an_extension_gives_a_capture_no_new_key() {
    let guard = "[[rule]]\nname = 'guard'\nlimits.minute = '99/min'";
    on_both(&(rule("match = '/u/{id}{.*}'\nkey = 'path.id'\nguard = 'guard'") + guard), |server| {
        let statuses = ["al", "al.json", "AL%2ea.b", "bo.json"]
            .map(|id| server.send(&format!("GET /u/{id}"), &[]).status);
        assert_eq!(statuses, [200, 429, 429, 200]);
    });
}

#[test]
fn warnings_about_exceptions_know_of_extensions() {
    for (pattern, exception, warning) in [
        ("/a{.*}", "/a", None),
        ("/a{.*}", "/a.css", None),
        ("/*", "/a{.*}", None),
        ("/a.json", "/a{.*}", Some("can never match")),
        ("/a{.*}", "/*", Some("can never match")),
        ("/a{.*}", "/ab{.*}", Some("is outside")),
    ] {
        let gate = gate(&rule(&format!("match = '{pattern}'\nexcept = '{exception}'")));
        let warnings = gate.rules().warnings().concat();
        let is_right = warning.map_or(warnings.is_empty(), |it| warnings.contains(it));
        assert!(is_right, "{pattern} except {exception}: {warnings}");
    }
}

#[test]
fn only_a_path_with_no_odd_byte_and_no_slash_or_dot_after_a_slash_is_taken_as_it_is() {
    let characters = || (0..=u8::MAX).map(char::from);
    let pairs = characters().flat_map(|one| characters().map(move |two| format!("{one}{two}")));
    for path in pairs.flat_map(|pair| ["", "/", "/a"].map(|start| format!("{start}{pair}"))) {
        let is_odd = |it: char| !it.is_ascii_graphic() || "%;\\#".contains(it);
        let is_plain = !(path.contains(is_odd) || path.contains("//") || path.contains("/."));
        let canonical = canonical_path(&path);
        assert_eq!(matches!(canonical, std::borrow::Cow::Borrowed(_)), is_plain, "{path:?}");
    }
}
