//! Live exceptions, and the rules file's own blocks, as the gate and the middleware apply them.

use std::net::IpAddr;

use dripgate::exceptions::{Caller, Effect, Exception, Kind};
use dripgate::http::{Client, Finding, Gate, Identity, Outcome, Request};
use dripgate::internal::{Target, Verb, blank_verdict, charge};
use dripgate::{DAY, HOUR, SECOND};
use futures_util::FutureExt;

use crate::gate::{check, gate, request, rule};
use crate::servers::on_both;

const API: &str = r#"
[[rule]]
name = "api"
match = ["/api/**"]
key = ["identity.user"]
allow = ["198.51.100.0/24", "tier=internal"]
limits.minute = { rate = "2/min", algorithm = "sliding-log" }
limits.day = "100/day"
tiers.premium.minute = "4/min"
tiers.suspended = "blocked"
overrides.carol.day = "50/day"
"#;

fn caller(text: &str) -> Caller {
    text.parse().unwrap()
}

fn set(gate: &Gate, exception: Exception) {
    drop(gate.limiter().exceptions().set(exception).now_or_never().unwrap().unwrap());
}

fn remove(gate: &Gate, kind: Kind, whom: &str, rule: Option<&str>) -> bool {
    let removal = gate.limiter().exceptions().remove(kind, caller(whom), rule);
    removal.now_or_never().unwrap().unwrap().is_some()
}

fn limits(gate: &Gate, whom: &str, limits: &[(&str, &str)]) -> dripgate::Result<Exception> {
    let rules = gate.rules();
    Exception::limits(caller(whom), rules.iter().next().unwrap(), limits.iter().copied())
}

fn status(gate: &Gate, request: Request<'_>) -> u16 {
    check(gate, request).rejection().map_or(200, |it| it.status().as_u16())
}

fn from<'a>(address: &str, path: &'a str) -> Request<'a> {
    Request::new("GET", path, Client::Known(address.parse::<IpAddr>().unwrap()))
}

fn user(name: &str) -> Identity {
    Identity::new().with("user", name)
}

/// What `RateLimit-Policy` says, or else the status.
fn quotas(gate: &Gate, request: Request<'_>, identity: &Identity) -> String {
    let (verdict, mut headers) =
        (check(gate, request.with_identity(Some(identity))), http::HeaderMap::new());
    verdict.write_headers(&mut headers);
    let quotas = headers.get("ratelimit-policy").map_or("", |it| it.to_str().unwrap());
    let quotas = quotas.split(';').filter_map(|it| it.strip_prefix("q="));
    verdict.rejection().map_or(Vec::from_iter(quotas).join(" "), |it| it.status().as_str().into())
}

#[test]
fn a_blocked_caller_gets_403_and_is_charged_nothing_until_the_block_ends() {
    on_both(API, |server| {
        let alice = ["X-Verified: alice"];
        assert_eq!(server.send("GET /api/a", &alice).body, "1 left");
        set(&server.gate, Exception::block(caller("alice")).lasting(30 * SECOND).because("fraud"));
        let refusal = server.send("GET /api/a", &alice);
        assert_eq!((refusal.status, refusal.header("retry-after")), (403, None));
        assert_eq!(refusal.json()["detail"], "Requests from this caller are blocked.");
        assert_eq!(server.repeat(3, "GET /no-rule", &alice), [403; 3]);
        assert_eq!(server.send("GET /api/a", &["X-Verified: bob"]).status, 200);
        let grpc = server.send("POST /api/a", &[alice[0], "Content-Type: application/grpc"]);
        assert_eq!((grpc.header("grpc-status"), server.handled()), (Some("7"), 2));

        server.clock.advance(30 * SECOND);
        assert_eq!(server.send("GET /api/a", &alice).body, "0 left");
        assert!(server.gate.limiter().exceptions().list().is_empty());
    });
}

#[test]
fn a_user_is_blocked_even_if_no_rule_asks_who_calls() {
    on_both(&rule("match = '/**'"), |server| {
        set(&server.gate, Exception::block(caller("alice")));
        assert_eq!(server.send("GET /", &["X-Verified: alice"]).status, 403);
        assert_eq!(server.send("GET /", &["X-Verified: bob"]).status, 200);
    });
}

#[test]
fn an_override_and_a_tier_keep_the_usage() {
    on_both(API, |server| {
        let (gate, send) = (&server.gate, |n| server.repeat(n, "GET /api/a", &["X-Verified: al"]));
        assert_eq!(send(3), [200, 200, 429]);
        set(gate, Exception::tier(caller("al"), "Premium"));
        assert_eq!(send(3), [200, 200, 429]);
        set(gate, limits(gate, "al", &[("minute", "5/min")]).unwrap());
        assert_eq!(send(2), [200, 429]);
        assert!(remove(gate, Kind::Override, "al", Some("API")));
        assert!(!remove(gate, Kind::Override, "al", Some("api")));
        assert_eq!(send(1), [429]);
    });
}

#[test]
fn a_range_holds_every_spelling_of_its_addresses_whatever_the_credential() {
    let gate = gate(API);
    for range in ["203.0.113.77/24", "10.0.0.0/7", "::ffff:192.0.2.8", "2001:db8:1::5", "2a00::/12"]
    {
        set(&gate, Exception::block(caller(range)));
    }
    let listed = gate.limiter().exceptions().list();
    let mut listed = Vec::from_iter(listed.iter().map(|it| it.caller().to_string()));
    listed.sort();
    assert_eq!(
        listed,
        ["10.0.0.0/7", "192.0.2.8", "2001:db8:1::/64", "203.0.113.0/24", "2a00::/12"]
    );
    for (addresses, expected) in [
        ("203.0.113.0 203.0.113.255 ::ffff:203.0.113.9 64:ff9b::203.0.113.9 11.255.0.1", 403),
        ("192.0.2.8 2001:db8:1:0:ffff::1 2a0f:ffff::1", 403),
        ("203.0.114.0 12.0.0.0 192.0.2.9 2001:db8:1:1::5 2a10::1 cb00:7100::1", 200),
    ] {
        for address in addresses.split(' ') {
            let identity = user(address).with_tier("internal");
            assert_eq!(status(&gate, from(address, "/no-rule")), expected, "{address}");
            let request = from(address, "/api/a").with_identity(Some(&identity));
            assert_eq!(status(&gate, request), expected, "{address}");
        }
    }
}

#[test]
fn blocks_outrank_allow_lists_which_outrank_overrides_which_go_on_top_of_tiers() {
    let gate = gate(API);
    let usual = |identity: Identity| quotas(&gate, request("GET", "/api/a"), &identity);
    let allowed = |identity: Identity| quotas(&gate, from("198.51.100.1", "/api/a"), &identity);
    assert_eq!(usual(user("carol")), "2 50");
    set(&gate, Exception::tier(caller("carol"), "premium"));
    assert_eq!(usual(user("carol").with_tier("suspended")), "4 50");
    assert_eq!(usual(user("carol").with_tier("internal")), "4 50");
    set(&gate, limits(&gate, "192.0.2.0/24", &[("day", "7/day")]).unwrap());
    set(&gate, limits(&gate, "carol", &[("minute", "9/min")]).unwrap());
    assert_eq!([usual(user("carol")), usual(user("dan"))], ["9 50", "2 7"]);
    assert_eq!(allowed(user("carol")), "");
    set(&gate, Exception::block(caller("carol")).under("api"));
    assert_eq!([usual(user("carol")), allowed(user("carol"))], ["403", "403"]);
    assert_eq!(quotas(&gate, request("GET", "/other"), &user("carol")), "");

    set(&gate, Exception::tier(caller("erin"), "internal"));
    set(&gate, Exception::tier(caller("fay"), "suspended"));
    set(&gate, Exception::new(caller("gus"), Effect::Unlimited).under("api"));
    assert_eq!([usual(user("erin")), usual(user("fay")), usual(user("gus"))], ["", "403", ""]);
    assert_eq!(allowed(user("gus").with_tiers(["premium", "suspended"])), "403");

    let carol = user("carol");
    let explained = gate.explain(&request("GET", "/api/a").with_identity(Some(&carol))).remove(0);
    assert!(matches!(explained.finding, Finding::Rejects(it) if it.status() == 403));
    assert_eq!(
        Vec::from_iter(explained.exceptions.iter().map(ToString::to_string)),
        [
            "carol is blocked under rule api",
            "carol has the tier premium",
            "carol has minute=9/min under rule api"
        ]
    );
}

#[test]
fn the_rules_file_denies_by_address_identity_tier_and_key() {
    let gate = gate(&rule(
        "match = '/a'\nkey = 'identity.user'\nallow = '10.0.0.0/8'\noverrides.eve = 'Blocked'\n\
         deny = ['10.1.0.0/16', '2001:db8::7', 'identity.tenant=spam', 'tier=gone']",
    ));
    for (address, identity, expected) in [
        ("10.1.2.3", user("a"), "403"),
        ("64:ff9b::10.1.2.3", user("a"), "403"),
        ("10.2.2.3", user("a"), ""),
        ("2001:db8::8", user("a"), "403"),
        ("10.2.2.3", user("a").with("tenant", "spam"), "403"),
        ("10.2.2.3", user("a").with_tier("GONE"), "403"),
        ("10.2.2.3", user("eve"), "403"),
        ("192.0.2.1", user("a"), "1"),
    ] {
        assert_eq!(
            quotas(&gate, from(address, "/a"), &identity),
            expected,
            "{address} {identity:?}"
        );
    }
    assert_eq!(status(&gate, from("10.1.2.3", "/b")), 200);
}

#[test]
fn a_block_under_one_rule_spares_the_others_and_a_shadow_rule_only_counts_it() {
    let shadow = rule("match = '/**'\nshadow = true\ndeny = '192.0.2.1'").replace("test", "trial");
    let gate =
        gate(&[rule("match = '/**'"), rule("match = '/b'").replace("test", "b"), shadow].concat());
    set(&gate, Exception::block(caller("192.0.2.1")).under("b"));
    assert_eq!(check(&gate, request("GET", "/b")).blocking_rule().unwrap().name(), "b");
    let outcomes =
        Vec::from_iter(check(&gate, request("GET", "/a")).outcomes().map(|it| it.outcome));
    assert_eq!(outcomes, [Outcome::Allowed, Outcome::WouldRefuse]);
}

#[test]
fn a_name_fits_who_calls_and_not_what_is_asked_for() {
    let guard = rule("").replace("test", "guard").replace("1/min", "99/min");
    let product = rule("match = '/p/{id}'\nkey = 'path.id'\nguard = 'guard'");
    let keyed = rule("match = '/k'\nkey = 'header.authorization'\nguard = 'guard'");
    let gate = gate(&[product, keyed.replace("test", "keyed"), guard].concat());
    for whom in ["42", "identity.tenant=acme", "api-key=Sk_Live_1", "identity.session=Sk_Live_3"] {
        set(&gate, Exception::block(caller(whom)));
    }
    assert_eq!(status(&gate, request("GET", "/p/42")), 200);
    for (identity, expected) in [
        (user("42"), "403"),
        (user("acme"), ""),
        (user("a").with("tenant", "acme"), "403"),
        (user("a").with_api_key("Sk_Live_1"), "403"),
        (user("a").with_api_key("Sk_Live_2"), ""),
        (user("a").with("session", "Sk_Live_3"), "403"),
        (user("Sk_Live_3").with("token", "Sk_Live_3"), ""),
        (user("a").with("token", "Sk_Live_1"), "403"),
        (user("a").with_api_key("Sk_Live_3"), "403"),
    ] {
        assert_eq!(quotas(&gate, request("GET", "/"), &identity), expected, "{identity:?}");
    }
    for (value, expected) in
        [("Bearer  Sk_Live_1", 403), ("sk_live_1", 403), ("42", 403), ("x", 200)]
    {
        let headers = vec![("Authorization".to_owned(), value.to_owned())];
        assert_eq!(status(&gate, request("GET", "/k").with_headers(&headers)), expected, "{value}");
    }
    for name in ["Tea".to_owned(), "Tea".repeat(99)] {
        let product = Caller::under(gate.rules().get("test").unwrap(), &[&name]).unwrap();
        set(&gate, Exception::block(product).under("test"));
        assert_eq!(status(&gate, request("GET", &format!("/p/{}", name.to_uppercase()))), 403);
    }
    assert!(
        !format!("{:?}", gate.limiter().exceptions().list()).to_lowercase().contains("sk_live")
    );
}

#[test]
fn a_grant_to_a_secret_field_holds_for_that_field_alone() {
    let gate = gate(API);
    set(&gate, limits(&gate, "acme", &[("minute", "9/min")]).unwrap());
    set(&gate, Exception::tier(caller("identity.key_owner=acme"), "premium"));
    set(&gate, Exception::tier(caller("identity.key_owner=k1"), "premium"));
    set(&gate, limits(&gate, "identity.key_owner=k1", &[("minute", "8/min")]).unwrap());
    let quotas = |identity| quotas(&gate, request("GET", "/api/x"), &identity);
    assert_eq!(quotas(user("eve").with("key_name", "acme")), quotas(user("bob")));
    assert_eq!(
        quotas(user("al").with("key_owner", "acme")),
        quotas(user("pam").with_tier("premium"))
    );
    assert_eq!(quotas(user("mal").with_api_key("k1")), quotas(user("bob")));
    assert_ne!(quotas(user("pam").with_tier("premium")), quotas(user("bob")));
    let by_name =
        gate.limiter().exceptions().terms(gate.rules().get("api").unwrap(), &"acme".into(), None);
    assert_eq!((by_name.tier, by_name.exceptions.len()), (None, 1));
}

#[test]
fn a_caller_is_read_back_from_how_it_is_written() {
    let digest = "#ba7816bf8f01cfea414140de5dae2223";
    for (text, shown) in [
        (" acme ", "acme"),
        ("name=10.0.0.1", "name=10.0.0.1"),
        ("name= a\n", r#""name= a\n""#),
        ("identity.user = a=b", "identity.user=a=b"),
        ("identity.token=abc", &format!("identity.token={digest}")),
        ("api-key=Bearer abc", digest),
        ("sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", digest),
        ("2001:db8::7/128", "2001:db8::7/128"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("auth0|5f7c", "auth0|5f7c"),
        ("山田", "山田"),
    ] {
        assert_eq!(caller(text).to_string(), shown);
        let values = caller(text).values();
        assert_eq!(Caller::from_values(&values).unwrap().values(), values);
    }
    let parts = Caller::from_values(&["10.0.0.1", digest, "name=*", "name="]).unwrap();
    assert_eq!(Caller::from_values(&parts.values()).unwrap(), parts);
    for text in [
        "",
        "10.0.0.256",
        "10.0.0.0/33",
        "10.0.0.*",
        "10.0.0.1:80",
        "::/0",
        "#abc",
        "a=b",
        "a\u{200b}",
    ] {
        assert!(text.parse::<Caller>().unwrap_err().is_invalid(), "{text}");
    }
}

#[test]
fn an_override_is_checked_when_made_and_outlives_a_reload_that_removes_its_limit() {
    let gate = gate(API);
    for (name, text, expected) in [
        ("mnute", "5/min", "did you mean \"minute\""),
        ("minute", "5/mnute", "unknown period"),
        ("minute", "5/min'\nx = '1", "is not a limit"),
        ("minute", "{ in_flight = 5 }", "needs a rate"),
    ] {
        let error = limits(&gate, "al", &[(name, text)]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let both = limits(&gate, "al", &[("minute", "9/min"), ("day", "{ rate = '7/day' }")]).unwrap();
    set(&gate, both.clone());
    assert_eq!(quotas(&gate, request("GET", "/api/a"), &user("al")), "9 7");
    gate.set_rules(API.replace("day", "hour").parse().unwrap());
    assert_eq!(quotas(&gate, request("GET", "/api/a"), &user("al")), "9 100");
    assert!(both.check(&gate.rules()).unwrap_err().to_string().contains("\"day\""));
}

#[test]
fn an_override_changes_the_calls_in_flight() {
    let gate = gate("[[rule]]\nname = 'a'\nmatch = '/**'\nlimits.streams = { in_flight = 1 }");
    let first = check(&gate, request("GET", "/"));
    assert_eq!(status(&gate, request("GET", "/")), 429);
    set(&gate, limits(&gate, "192.0.2.1", &[("streams", "2")]).unwrap());
    let second = check(&gate, request("GET", "/"));
    assert_eq!((second.rejection(), status(&gate, request("GET", "/"))), (None, 429));
    drop(first);
    assert_eq!(status(&gate, request("GET", "/")), 200);
}

#[test]
fn what_cannot_be_kept_is_refused() {
    let gate = gate(API);
    let (exceptions, block) = (gate.limiter().exceptions(), || Exception::block(caller("a")));
    for (exception, expected) in [
        (block().because(&"x".repeat(501)), "at most 500 bytes"),
        (block().until(exceptions.now() - HOUR), "expired already"),
        (Exception::new(caller("a"), Effect::Unlimited), "needs a rule"),
        (Exception::block(caller("*")).lasting(DAY), "needs a rule"),
    ] {
        let error = exceptions.set(exception).now_or_never().unwrap().unwrap_err();
        assert!(error.is_invalid() && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_block_under_a_shadow_rule_does_not_undo_one_under_all_rules() {
    let gate = gate(&rule("key = ['identity.user']\nshadow = true"));
    let rules = gate.rules();
    let (rule, key) = (rules.get("test").unwrap(), "mal".into());
    let targets = [Target { rule, key, tier: None, cost: 1, is_estimate: true, policy: None }];
    for block in [Exception::block(caller("mal")), Exception::block(caller("mal")).under("test")] {
        set(&gate, block);
        let mut verdict = blank_verdict(&gate, Verb::Consume);
        charge(&mut verdict, &targets).now_or_never().unwrap().unwrap();
        assert_eq!(verdict.rejection().unwrap().status(), 403);
    }
}
