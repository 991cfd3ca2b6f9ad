//! The gate with no framework, and fixtures for the other tests.

use std::net::{IpAddr, Ipv4Addr};

use dripgate::http::{Client, Finding, Gate, Outcome, Reason, Request, Verdict};
use dripgate::internal::{Target, Verb, blank_verdict, charge};
use dripgate::{ManualClock, Policy, RateLimiter, SECOND};
use futures_util::FutureExt;
use pollster::block_on;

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

const LEAKY: &str = r#"{ rate = "1/s", algorithm = "leaky-bucket", queue = 2 }"#;

fn outcome_and_delay(verdict: &Verdict) -> (Outcome, u64) {
    (verdict.outcomes().next().unwrap().outcome, verdict.delay().as_secs())
}

#[test]
fn a_check_takes_a_place_without_sleeping_and_hanging_up_frees_it() {
    use Outcome::{Allowed, Delayed, Refused};
    let gate = gate(&rule("match = '/**'").replace("\"1/min\"", LEAKY));
    let verdicts = [(); 4].map(|()| check(&gate, request("GET", "/")));
    let seen = verdicts.each_ref().map(outcome_and_delay);
    assert_eq!(seen, [(Allowed, 0), (Delayed, 1), (Delayed, 2), (Refused, 0)]);
    drop(verdicts);
    assert_eq!(outcome_and_delay(&check(&gate, request("GET", "/"))), (Delayed, 1));
}

#[test]
fn a_rehearsal_and_a_shadow_rule_fill_a_queue_with_nobody_waiting() {
    use Outcome::{Allowed, Delayed, Refused, WouldRefuse};
    let leaky = r#"{ rate = "3/s", algorithm = "leaky-bucket" }"#;
    let rules = rule("match = '/**'").replace("\"1/min\"", leaky);
    let (enforced, shadow) = (gate(&rules), gate(&format!("{rules}shadow = true")));
    let rehearse = |()| enforced.rehearse(&request("GET", "/")).now_or_never().unwrap();
    let seen = [(); 5].map(|()| outcome_and_delay(&rehearse(())).0);
    assert_eq!(seen, [Allowed, Delayed, Delayed, Delayed, Refused]);
    let seen = [(); 5].map(|()| outcome_and_delay(&check(&shadow, request("GET", "/"))).0);
    assert_eq!(seen, [Allowed, Allowed, Allowed, Allowed, WouldRefuse]);
}

#[test]
fn a_queued_request_is_rejected_at_its_turn_if_a_ban_or_another_limit_then_says_so() {
    let site = "[[rule]]\nname = 'site'\nmatch = '/**'\nkey = []\nlimits.day = '3/day'";
    for (rest, others, reason) in [("ban = '2s'", 0, Reason::Banned), (site, 2, Reason::Exhausted)]
    {
        let clock = ManualClock::new();
        let rules = rule(&format!("match = '/**'\n{rest}")).replace("\"1/min\"", LEAKY);
        let gate =
            Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules.parse().unwrap());
        let [_, mut queued, _second, refused] = [(); 4].map(|()| check(&gate, request("GET", "/")));
        assert!(queued.rejection().is_none() && refused.rejection().is_some());
        for host in 0..others {
            let other =
                Request::new("GET", "/", Client::Known(Ipv4Addr::new(10, 0, 0, host).into()));
            assert!(check(&gate, other).rejection().is_none());
        }
        clock.advance(SECOND);
        queued.wait_or_reject().now_or_never().unwrap();
        assert_eq!(queued.rejection().unwrap().reason(), reason);
        assert_eq!(queued.response().unwrap().status(), 429);
    }
}

#[test]
fn another_rules_short_ban_rejects_a_queued_request_that_a_limit_would_only_delay() {
    let clock = ManualClock::new();
    let rules = rule("match = '/**'").replace("\"1/min\"", LEAKY)
        + "\n[[rule]]\nname = 'strict'\nmatch = '/**'\nlimits.day = '99/day'\n\
           [[rule]]\nname = 'site'\nmatch = '/**'\nkey = []\n\
           limits.log = { rate = '2/3s', algorithm = 'sliding-log' }";
    let gate =
        Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules.parse().unwrap());
    let [_, mut queued] = [(); 2].map(|()| check(&gate, request("GET", "/")));
    let other = Request::new("GET", "/", Client::Known(Ipv4Addr::new(10, 0, 0, 1).into()));
    assert!(queued.rejection().is_none() && check(&gate, other).rejection().is_none());
    let policy = gate.rules().get("strict").unwrap().base_policy().clone();
    block_on(gate.limiter().bucket(&policy, CLIENT).hold_off(2 * SECOND)).unwrap();
    clock.advance(SECOND);
    queued.wait_or_reject().now_or_never().expect("it does not wait the ban out");
    assert_eq!(queued.response().unwrap().status(), 429);
}

#[test]
fn a_shadow_rules_queue_does_not_make_a_request_wait_longer() {
    let clock = ManualClock::new();
    let slow = "[[rule]]\nname = 'slow'\nmatch = '/**'\nshadow = true\n\
                limits.pace = { rate = '1000/day', algorithm = 'leaky-bucket' }";
    let rules = rule(&format!("match = '/**'\n{slow}"));
    let rules = rules.replace("\"1/min\"", LEAKY).parse().unwrap();
    let gate = Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules);
    let [_, mut queued] = [(); 2].map(|()| check(&gate, request("GET", "/")));
    let policy = gate.rules().get("test").unwrap().base_policy().clone();
    block_on(gate.limiter().bucket(&policy, CLIENT).hold_off(60 * SECOND)).unwrap();
    clock.advance(SECOND);
    queued.wait_or_reject().now_or_never().expect("a full queue takes less than a minute");
    assert!(queued.rejection().is_some());
}

#[test]
fn a_queued_request_is_refunded_after_its_turn() {
    let clock = ManualClock::new();
    let rules = rule("match = '/**'\nlimits.day = '9/day'\nrefund_on = ['5xx']");
    let rules = rules.replace("\"1/min\"", LEAKY).parse().unwrap();
    let gate = Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules);
    let [_, mut first, mut second] = [(); 3].map(|()| check(&gate, request("GET", "/")));
    let policy = gate.rules().get("test").unwrap().base_policy().clone();
    let left = || {
        let limits = gate.limiter().bucket(&policy, CLIENT).blocking().inspect().unwrap();
        limits.iter().find(|limit| limit.name() == "day").unwrap().remaining()
    };
    clock.advance(2 * SECOND);
    first.wait_or_reject().now_or_never().unwrap();
    second.wait_or_reject().now_or_never().unwrap();
    assert_eq!(left(), 6);
    for verdict in [&mut first, &mut second] {
        assert!(verdict.needs_response());
        verdict.finish(500, &[("", ""); 0]).now_or_never().unwrap();
    }
    assert_eq!(left(), 8);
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
fn a_target_gets_the_headers_of_its_rules_policy_or_of_one_that_it_brings() {
    let gate = gate(&rule(""));
    let rules = gate.rules();
    let own = Policy::new("test", ["1/h".parse().unwrap()]).unwrap();
    for (policy, header) in [
        (None, "\"test.minute\";r=0;t=60;a=0;w=60"),
        (Some(own), "\"test.hour\";r=0;t=3600;a=0;w=3600"),
    ] {
        let (rule, key) = (rules.get("test").unwrap(), header.into());
        let targets = [Target { rule, key, tier: None, cost: 1, is_estimate: true, policy }];
        let [mut allowed, mut refused] = [(); 2].map(|()| blank_verdict(&gate, Verb::Consume));
        for verdict in [&mut allowed, &mut refused] {
            charge(verdict, &targets).now_or_never().unwrap().unwrap();
        }
        assert!(allowed.response().is_none());
        assert_eq!(refused.response().unwrap().headers()["ratelimit"], header);
    }
}

#[test]
fn verdicts_outlive_their_rules_and_are_finished_on_another_thread() {
    let gate =
        gate(&rule("match = '/**'\ncost = 3\ncost_header = 'used'").replace("1/min", "99/min"));
    let policy = gate.rules().get("test").unwrap().base_policy().clone();
    let verdicts = [(); 30].map(|()| check(&gate, request("GET", "/")));
    gate.set_rules(rule("").replace("test", "other").parse().unwrap());
    let finish = |mut it: Verdict| it.finish(200, &[("used", "1")]).now_or_never().unwrap();
    std::thread::spawn(move || verdicts.into_iter().for_each(finish)).join().unwrap();
    assert_eq!(
        gate.limiter().bucket(&policy, CLIENT).blocking().estimate(0).unwrap().remaining(),
        69
    );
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
