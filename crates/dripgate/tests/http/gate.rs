//! The gate with no framework, and fixtures for the other tests.

use std::net::{IpAddr, Ipv4Addr};

use dripgate::http::{Client, Finding, Gate, Outcome, Reason, Request, Verdict};
use dripgate::{ManualClock, RateLimiter, SECOND};
use futures_util::FutureExt;

pub(crate) const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

/// A rule called `test` that lets one request a minute pass.
pub(crate) fn rule(settings: &str) -> String {
    format!("[[rule]]\nname = \"test\"\nlimits.minute = \"1/min\"\n{settings}\n")
}

pub(crate) fn gate(rules: &str) -> Gate {
    Gate::new(RateLimiter::in_memory().with_clock(ManualClock::new()), rules.parse().unwrap())
}

pub(crate) fn request<'a>(method: &'a str, target: &'a str) -> Request<'a> {
    Request::new(method, target, Client::Known(CLIENT))
}

pub(crate) fn check(gate: &Gate, request: Request<'_>) -> Verdict {
    gate.check(&request).now_or_never().expect("memory answers at once")
}

pub(crate) fn applies(gate: &Gate, method: &str, target: &str) -> bool {
    check(gate, request(method, target)).outcomes().next().is_some()
}

#[test]
fn explain_says_why_each_rule_applies_or_not_and_charges_nothing() {
    let rules = [
        ("tenant", "match = '/a/{t}'\nkey = 'path.t'\nguard = 'guard'", "acme"),
        ("guard", "", "192.0.2.1 for tenant"),
        ("named", "", "it has no `match`, and is used by name"),
        ("host", "match = '/**'\nhosts = 'example.com'", "the host is not one of its hosts"),
        ("path", "match = '/b'", "the path fits none of its patterns"),
        ("method", "match = 'POST /a/*'", "the path fits, but the method does not"),
        ("except", "match = '/**'\nexcept = '/a/*'", "the exception \"/a/*\" fits"),
        ("allow", "match = '/**'\nallow = '192.0.2.0/24'", "the caller is on its allow-list"),
        (
            "lifted",
            "match = '/**'\noverrides.'192.0.2.1' = 'unlimited'",
            "the caller's tier or override is unlimited",
        ),
    ];
    let gate =
        gate(&rules.map(|(name, settings, _)| rule(settings).replace("test", name)).concat());
    let explanations = gate.explain(&request("GET", "/a/acme"));
    let found = explanations.into_iter().map(|explanation| match explanation.finding {
        Finding::Applies { key, guarding: Some(rule), .. } => format!("{key} for {rule}"),
        Finding::Applies { key, .. } => key.to_string(),
        Finding::Skipped(why) => why.to_string(),
        Finding::Rejects(rejection) => rejection.detail().to_owned(),
    });
    assert_eq!(found.collect::<Vec<_>>(), rules.map(|(.., expected)| expected));
    assert!(check(&gate, request("GET", "/a/acme")).rejection().is_none());
}

#[test]
fn a_check_books_a_turn_without_sleeping() {
    let leaky = r#"{ rate = "1/s", algorithm = "leaky-bucket", queue = 2 }"#;
    let gate = gate(&rule("match = '/**'").replace("\"1/min\"", leaky));
    let seen = [(); 4].map(|()| {
        let verdict = check(&gate, request("GET", "/"));
        (verdict.outcomes().next().unwrap().outcome, verdict.delay().as_secs())
    });
    use Outcome::{Allowed, Delayed, Refused};
    assert_eq!(seen, [(Allowed, 0), (Delayed, 1), (Delayed, 2), (Refused, 0)]);
}

#[test]
fn a_proxy_that_gives_no_address_is_an_error_rather_than_one_bucket_for_everybody() {
    let gate = gate(&rule("match = '/**'"));
    let from_proxy = Request::new("GET", "/", Client::Proxy);
    for value in ["", "unknown"] {
        let verdict = check(&gate, from_proxy.with_headers(&[("X-Forwarded-For", value)]));
        assert_eq!(verdict.rejection().unwrap().reason(), Reason::NoAddress);
    }
    let named = [("X-Forwarded-For", "198.51.100.9, 192.0.2.1")];
    assert_eq!(gate.client_address(&from_proxy.with_headers(&named)), Some(CLIENT));
}

#[test]
fn a_decision_made_by_name_gets_the_same_headers() {
    let gate = gate(&rule(""));
    let rules = gate.rules();
    let rule = rules.get("test").unwrap();
    let bucket = gate.limiter().bucket(rule.base_policy(), "al");
    let decisions = [(); 2].map(|()| bucket.blocking().try_consume(1).unwrap());
    let [allowed, refused] =
        decisions.map(|made| gate.record("test", None, "al".into(), made).unwrap());

    assert!(allowed.response().is_none());
    assert_eq!(refused.rejection().unwrap().retry_after(), Some(60 * SECOND));
    assert_eq!(refused.response().unwrap().headers()["ratelimit"], "\"test.minute\";a=0;w=60");
}

#[test]
fn a_plain_request_is_decided_without_allocating() {
    let gate = gate(
        &rule("match = 'GET /api/*/Items'\nexcept = '/api/x/items'").replace("1/min", "9/min"),
    );
    let decide =
        || assert!(check(&gate, request("GET", "/api/v1/items?page=2")).decision().is_some());
    decide();
    assert_eq!(allocation_counter::measure(decide).count_total, 0);
}
