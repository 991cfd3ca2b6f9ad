//! Whose bucket a request is charged to.

use dripgate::http::{Client, Identity, Request};

use crate::gate::{CLIENT, check, gate, request, rule};
use crate::servers::on_both;

fn guarded(settings: &str) -> String {
    let guard = "[[rule]]\nname = \"address\"\nlimits.minute = \"4/min\"\n";
    rule(&format!("{settings}\nguard = \"address\"")) + guard
}

#[test]
fn a_new_api_key_on_every_request_mints_no_allowance() {
    let by_header = guarded("match = \"/**\"\nkey = \"header.X-API-Key\"");
    let by_identity = rule("match = \"/**\"\nkey = \"identity.user\"").replace("1/min", "4/min");
    for rules in [by_header, by_identity] {
        on_both(&rules, |server| {
            let send = |n| server.send("GET /", &[&format!("X-API-Key: random-{n}")]).status;
            assert_eq!([1, 2, 3, 4, 5].map(send), [200, 200, 200, 200, 429]);
        });
    }
}

#[test]
fn a_guard_applies_even_outside_its_own_match() {
    let rules = guarded("match = \"/a\"\nkey = \"query.k\"") + "match = \"/**\"\nexcept = \"/a\"";
    on_both(&rules, |server| {
        let send = |n| server.send(&format!("GET /a?k={n}"), &[]).status;
        assert_eq!([1, 2, 3, 4, 5].map(send), [200, 200, 200, 200, 429]);
    });
}

#[test]
fn a_respelt_value_shares_the_bucket_and_two_values_are_rejected() {
    let query = "match = \"/**\"\nkey = \"query.email\"";
    let path = "match = \"/users/{id}/**\"\nkey = \"path.id\"";
    for (settings, first, respelt, ambiguous) in [
        (
            query,
            "/?email=a@b",
            ["/?x&%65MAIL=+A%40b", "/?email=a@b&email=A@B"],
            "/?email=c&email=a@b",
        ),
        (path, "/users/al", ["/Users/%41l;v=2/x", "/x/../users/al%2Fx"], "/users/bo/../al"),
        (
            path,
            "/users/a@b",
            ["/users/a%2540b", "/users/%2541@b%252Fx"],
            "/users/bo/%252e%252e/a@b",
        ),
    ] {
        on_both(&guarded(settings), |server| {
            let send = |target| server.send(&format!("GET {target}"), &[]).status;
            assert_eq!((send(first), respelt.map(send), send(ambiguous)), (200, [429; 2], 400));
        });
    }
    on_both(&guarded("match = \"/**\"\nkey = \"header.x-key\""), |server| {
        assert_eq!(server.send("GET /", &["X-Key: a", "X-Key: b"]).status, 400);
    });
}

#[test]
fn a_trusted_header_counts_only_from_a_trusted_proxy() {
    let rule = rule("match = \"/**\"\nkey = \"header.x-user\"\ntrusted_headers = \"X-User\"");
    for (proxy, statuses) in [("127.0.0.1", [200, 200, 429]), ("10.0.0.1", [200, 429, 429])] {
        on_both(&format!("client_ip.trusted_proxies = {proxy:?}\n{rule}"), |server| {
            let send = |user| server.send("GET /", &[&format!("X-User: {user}")]).status;
            assert_eq!(["al", "bo", "al"].map(send), statuses);
        });
    }
}

#[test]
fn a_caller_with_no_identity_is_keyed_by_an_address_that_no_user_can_claim() {
    on_both(&rule("match = \"/**\"\nkey = \"identity.user\""), |server| {
        assert_eq!(server.repeat(2, "GET /", &["X-Verified: 127.0.0.1"]), [200, 429]);
        assert_eq!(server.repeat(2, "GET /", &[]), [200, 429]);
        assert_eq!(server.repeat(1, "GET /", &["X-Verified: "]), [429]);
    });
}

#[test]
fn tiers_overrides_and_allow_lists_choose_the_limit() {
    let rules = rule(
        r#"
        match = ["/**"]
        key = ["identity.user"]
        tiers.premium.minute = "3/min"
        tiers.staff = "unlimited"
        overrides.vip.minute = "5/min"
        allow = ["identity.user=root", "tier=robot"]
        "#,
    );
    on_both(&rules, |server| {
        for (caller, passes) in [
            ("al", 1),
            ("bo premium", 3),
            ("cy platinum", 1),
            ("vip premium", 5),
            ("di staff", 7),
            ("root", 7),
            ("ed robot", 7),
            // An upgrade keeps what was used.
            ("al Premium", 2),
        ] {
            let statuses = server.repeat(7, "GET /", &[&format!("X-Verified: {caller}")]);
            assert_eq!(
                statuses.iter().filter(|status| **status == 200).count(),
                passes,
                "{caller}"
            );
        }
    });
}

#[test]
fn a_value_is_found_wherever_a_backend_would_find_it() {
    for (part, target) in [("query.k", "/?x#&k=a"), ("header.host", "https://a/")] {
        let gate = gate(&guarded(&format!("match = '/**'\nkey = '{part}'")));
        let verdict = check(&gate, request("GET", target));
        let charged = verdict.outcomes().next().unwrap();
        assert_eq!(*charged.key, charged.rule.key(&["a"]), "{target}");
    }
}

#[test]
fn a_query_is_read_as_a_form_is() {
    use dripgate::http::Reason::{AmbiguousKey, KeyNotText};
    for (name, query, expected) in [
        ("user_id", "x=1;user_id=a", Ok(())),
        ("user_id", "[user_id]=a&user_ids[]=b&q=%u00e9%E9", Ok(())),
        ("user_id", "user.id=a", Ok(())),
        ("page[of]", "page%5Bof%5D=a&page[size]=b&page=c", Ok(())),
        ("_", "_=a&_b=c&d=e", Ok(())),
        ("user_id", "user_id=a;fresh", Err(AmbiguousKey)),
        ("user_id", "user_id=fresh&+user_id=a", Err(AmbiguousKey)),
        ("user_id", "user_id=fresh&user_id[]=a", Err(KeyNotText)),
    ] {
        let gate = gate(&guarded(&format!("match = '/**'\nkey = 'query.{name}'")));
        let verdict = check(&gate, request("GET", &format!("/?{query}")));
        assert_eq!(verdict.rejection().map(|it| it.reason()), expected.err(), "{query}");
        let is_a = verdict.outcomes().any(|it| *it.key == it.rule.key(&["a"]));
        assert_eq!(is_a, expected.is_ok(), "{query}");
    }
}

#[test]
fn a_global_rule_has_one_bucket_and_needs_no_address() {
    let gate = gate(&rule("match = \"/**\"\nkey = []"));
    assert!(check(&gate, Request::new("GET", "/", Client::Unknown)).rejection().is_none());
    assert!(check(&gate, request("GET", "/")).rejection().is_some());
}

#[test]
fn a_rule_makes_from_values_the_key_that_a_request_gets_and_secrets_are_digests() {
    let gate = gate(&guarded(
        r#"
        match = ["/{tenant}/{token}"]
        key = ["path.tenant", "ip", "identity.user", "identity.api_key", "path.token", "header.authorization", "query.k"]
        "#,
    ));
    let identity = Identity::new().with("user", "Al").with("api_key", "hush-1");
    let headers = [("Authorization", "Bearer hush-3")];
    let full = request("GET", "/Acme/hush-2?k=hush-4").with_identity(Some(&identity));
    let verdict = check(&gate, full.with_headers(&headers));
    let charged = verdict.outcomes().next().unwrap();

    let values = ["acme", "192.0.2.1", "Al", "hush-1", "hush-2", "Bearer hush-3", "hush-4"];
    assert_eq!(*charged.key, charged.rule.key(&values));
    assert!(charged.key.to_string().starts_with("acme 192.0.2.1 Al #"));
    assert!(!format!("{verdict:?} {identity:?} {full:?}").contains("hush"));
}

#[test]
fn the_anonymous_key_is_the_one_that_a_request_without_identity_gets() {
    let gate = gate(&rule("match = \"/**\"\nkey = \"identity.user\""));
    let verdict = check(&gate, request("GET", "/"));
    let charged = verdict.outcomes().next().unwrap();
    assert_eq!(*charged.key, charged.rule.anonymous_key(CLIENT));
    assert_eq!(charged.key.to_string(), "192.0.2.1 anonymous");
}

#[test]
fn a_header_spelt_with_underscores_is_the_same_header_but_no_proxy_vouches_for_it() {
    on_both(&guarded("match = '/**'\nkey = 'header.x-key'"), |server| {
        let send = |headers: &[&str]| server.send("GET /", headers).status;
        assert_eq!([send(&["X-Key: a"]), send(&["X_Key: a"])], [200, 429]);
        assert_eq!(send(&["X-Key: b", "X_Key: a"]), 400);
    });
    let rule = rule("match = '/**'\nkey = 'header.x-user'\ntrusted_headers = 'x-user'");
    on_both(&format!("client_ip.trusted_proxies = '127.0.0.1'\n{rule}"), |server| {
        assert_eq!(
            ["X_User: a", "X_User: b"].map(|it| server.send("GET /", &[it]).status),
            [200, 429]
        );
    });
}

#[test]
fn an_override_can_name_a_secret_by_the_digest_that_logs_show() {
    let digest = "#ba7816bf8f01cfea414140de5dae2223";
    let gate = gate(&guarded(&format!(
        "match = '/**'\nkey = 'header.k'\noverrides.'{digest}' = 'unlimited'"
    )));
    let is_limited = |value| {
        let verdict = check(&gate, request("GET", "/").with_headers(&[("k", value)]));
        verdict.outcomes().any(|charged| charged.rule.name() == "test")
    };
    assert_eq!(["abc", "abd", digest].map(is_limited), [false, true, true]);
}

#[test]
fn the_spacing_of_an_authorization_header_makes_no_new_key() {
    let guard = "[[rule]]\nname = 'guard'\nlimits.minute = '99/min'";
    on_both(
        &(rule("match = '/'\nkey = 'header.authorization'\nguard = 'guard'") + guard),
        |server| {
            let statuses = ["Bearer abc", "bearer   abc", "BEARER\t abc", "Bearer abd"]
                .map(|value| server.send("GET /", &[&format!("Authorization: {value}")]).status);
            assert_eq!(statuses, [200, 429, 429, 200]);
        },
    );
}
