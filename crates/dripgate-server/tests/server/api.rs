use serde_json::{Value, json};
use testkit::wait_until;

use crate::support::{Dripgate, Launch, assert_says};

pub(crate) const RULES: &str = r#"
[[rule]]
name = "user"
key = ["identity.user"]
limits.day = "10/day"
tiers.premium.day = "100/day"
tiers.staff = "unlimited"
overrides.vip.day = "50/day"

[[rule]]
name = "site"
key = []
cost = 2
limits.day = "30/day"

[[rule]]
name = "trial"
limits.day = "2/day"
shadow = true
"#;

fn alice(cost: u64) -> Value {
    json!({"rule": "user", "key": "alice", "cost": cost})
}

fn outcome(server: &Dripgate, verb: &str, body: Value) -> (u16, Value) {
    let reply = server.api(verb, body);
    (reply.status, reply.json()["remaining"].clone())
}

fn left(server: &Dripgate, mut bucket: Value) -> Value {
    bucket.as_object_mut().unwrap().remove("cost");
    outcome(server, "inspect", bucket).1
}

#[test]
fn the_four_verbs_act_on_one_bucket() {
    let server = Launch::rules(RULES).start();
    for (verb, cost, status, remaining) in [
        ("consume", 8, 200, 2),
        ("consume", 5, 429, 2),
        ("consume", 2, 200, 0),
        ("add", 3, 200, 3),
        ("add", 99, 200, 10),
        ("consume", 10, 200, 0),
        ("reset", 1, 200, 10),
    ] {
        let call = json!({"rule": "user", "key": "alice", "tier": "", "cost": cost});
        assert_eq!(outcome(&server, verb, call), (status, remaining.into()), "{verb} {cost}");
    }
    assert_eq!(server.api("estimate", alice(10)).json()["allowed"], true);
    assert_eq!(server.api("estimate", alice(11)).json()["allowed"], false);
    assert_eq!(left(&server, alice(1)), 10);
}

#[test]
fn a_refusal_says_why_and_for_how_long() {
    let server = Launch::rules(RULES).start();
    let allowed = server.api("consume", alice(10)).json();
    assert_eq!([&allowed["allowed"], &allowed["degraded"]], [true, false]);
    assert_eq!(allowed["retry_after_ms"], 0);
    let time = |name: &str| allowed[name].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(time("full_at").as_second() - time("refill_at").as_second(), 9 * 8640);

    let refused = server.api("consume", alice(1));
    let wait = refused.json()["retry_after_ms"].as_u64().unwrap();
    assert!((8_500_000..=8_640_000).contains(&wait), "{wait}");
    assert_eq!(refused.header("retry-after").unwrap(), wait.div_ceil(1000).to_string());
    assert_eq!([&refused.json()["reason"], &refused.json()["limit"]], ["exhausted", "day"]);

    let never = server.api("consume", alice(u64::MAX));
    assert_eq!((never.status, never.header("retry-after")), (429, None));
    assert_eq!(
        [&never.json()["reason"], &never.json()["retry_after_ms"]],
        [&json!("too_costly"), &Value::Null]
    );
    assert_says(&server.metrics(), "dripgate_requests_total{rule=\"user\",outcome=\"refused\"} 2");
}

#[test]
fn keys_tiers_and_overrides_choose_the_bucket_and_its_limits() {
    let server = Launch::rules(RULES).start();
    for (body, remaining) in [
        (json!({"rule": "user", "key": 42}), json!(9)),
        (json!({"rule": "user", "key": "42"}), json!(8)),
        (json!({"rule": "user", "key": "42", "tier": "premium"}), json!(97)),
        (json!({"rule": "user", "key": "bob", "tier": "unlisted"}), json!(9)),
        (json!({"rule": "user", "key": "bob", "tier": "staff"}), Value::Null),
        (json!({"rule": "user", "key": "vip"}), json!(49)),
        (json!({"rule": "user", "key": ["a:b", "c"]}), json!(9)),
        (json!({"rule": "user", "key": ["a", "b:c"]}), json!(9)),
        (json!({"rule": "user", "key": "\"\n\u{1b}é"}), json!(9)),
        (json!({"rule": "site"}), json!(28)),
        (json!({"rule": "site", "key": "anyone"}), json!(26)),
    ] {
        assert_eq!(outcome(&server, "consume", body.clone()), (200, remaining), "{body}");
    }
}

#[test]
fn several_buckets_pass_or_fail_together() {
    let server = Launch::rules(RULES).start();
    let both = json!({"buckets": [{"rule": "site"}, alice(4)]});
    assert_eq!(server.call("consume", &both).statuses(), [200, 200, 429, 429]);
    assert_eq!(server.api("consume", both).json()["rule"], "user");
    assert_eq!([left(&server, json!({"rule": "site"})), left(&server, alice(1))], [26, 2]);
}

#[test]
fn a_shadow_rule_counts_and_refuses_no_one() {
    let server = Launch::rules(RULES).start();
    let both = json!({"buckets": [{"rule": "trial", "key": "alice"}, alice(1)]});
    assert_eq!(server.call("consume", &both).statuses(), [200; 3]);
    assert_eq!(outcome(&server, "consume", json!({"rule": "trial", "key": "alice"})).0, 200);
    assert_eq!(left(&server, alice(1)), 7);
    assert_says(&server.metrics(), "{rule=\"trial\",outcome=\"would_refuse\"} 2");
}

#[test]
fn a_reservation_is_settled_or_cancelled_once() {
    let server = Launch::rules(RULES).start();
    let premium = |cost| json!({"rule": "user", "key": "alice", "tier": "premium", "cost": cost});
    let reserve = |cost| server.api("reserve", premium(cost)).json()["reservation"].clone();
    let (first, second, third) = (reserve(40), reserve(30), reserve(20));
    assert_eq!(reserve(11), Value::Null);

    for (verb, body, remaining) in [
        ("settle", json!({"reservation": first, "cost": 15}), 35),
        ("cancel", json!({"reservation": second}), 65),
        ("settle", json!({"reservation": third, "cost": 50}), 35),
    ] {
        assert_eq!(server.api(verb, body.clone()).status, 200);
        assert_eq!(server.api(verb, body).problem(404)["field"], "reservation");
        assert_eq!(left(&server, premium(1)), remaining);
    }
}

#[test]
fn an_expired_reservation_keeps_its_cost() {
    let server = Launch::rules(RULES).start();
    let mut call = alice(4);
    call["ttl_ms"] = 1.into();
    let reserved = server.api("reserve", call).json();
    let expiry: jiff::Timestamp = reserved["expires_at"].as_str().unwrap().parse().unwrap();
    wait_until("it has expired", || jiff::Timestamp::now().as_second() > expiry.as_second() + 1);
    server.api("cancel", json!({"reservation": reserved["reservation"]})).problem(404);
    assert_eq!(left(&server, alice(1)), 6);
}

#[test]
fn an_error_names_its_field_and_charges_nothing() {
    let server = Launch::rules(RULES).start();
    for (verb, body, status, field) in [
        ("consume", json!({"key": "alice"}), 400, "rule"),
        ("consume", json!({"rule": "usr", "key": "alice"}), 404, "rule"),
        ("consume", json!({"rule": "user"}), 400, "key"),
        ("consume", json!({"rule": "user", "key": null}), 400, "key"),
        ("consume", json!({"rule": "user", "key": []}), 400, "key"),
        ("consume", json!({"rule": "user", "key": {"id": 1}}), 400, "key"),
        ("consume", json!({"rule": "user", "key": "alice", "address": "::1"}), 400, "address"),
        ("consume", json!({"rule": "user", "address": "here"}), 400, "address"),
        ("consume", json!({"rule": "user", "key": "alice", "cost": -1}), 400, "cost"),
        ("consume", json!({"rule": "user", "key": "alice", "cost": 1.5}), 400, "cost"),
        ("consume", json!({"rule": "user", "key": "alice", "cost": "1"}), 400, "cost"),
        ("consume", json!({"rule": "user", "key": "alice", "limit": "9/s"}), 400, "limit"),
        ("consume", json!({"rule": "user", "key": "alice", "ttl_ms": 5}), 400, "ttl_ms"),
        ("consume", json!({"buckets": []}), 400, "buckets"),
        ("consume", json!({"buckets": vec![alice(1); 99]}), 400, "buckets"),
        ("consume", json!({"buckets": [alice(1)], "rule": "user"}), 400, "rule"),
        ("consume", json!({"buckets": [alice(1), {"rule": "user"}]}), 400, "buckets[1].key"),
        ("consume", json!({"buckets": [alice(1), {"cost": true}]}), 400, "buckets[1].cost"),
        ("consume", json!({"buckets": [{"buckets": [alice(1)]}]}), 400, "buckets[0].buckets"),
        ("reserve", json!({"rule": "user", "key": "alice", "ttl_ms": 0}), 400, "ttl_ms"),
        ("reset", json!({"buckets": [alice(1)]}), 400, "buckets"),
        ("settle", json!({"reservation": "made-up"}), 400, "cost"),
        ("settle", json!({"reservation": "made-up", "cost": 1}), 404, "reservation"),
        ("cancel", json!({}), 400, "reservation"),
    ] {
        assert_eq!(server.api(verb, body.clone()).problem(status)["field"], field, "{body}");
    }
    assert_says(&server.api("consume", json!({"rule": "usr"})).text, r#"did you mean \"user\""#);
    let consume = server.call("consume", &alice(1));
    for text in ["", "{", "[]", "[\"user\", \"alice\"]", "null", "{} {}", &"[".repeat(9999)] {
        consume.clone().body(text).send().problem(400);
    }
    assert_eq!(server.control("/v1/consume").send().header("allow"), Some("POST"));
    server.control("/v2/consume").send().problem(404);
    assert_eq!(left(&server, alice(1)), 10);
}

#[test]
fn a_body_as_windows_tools_send_it_is_read() {
    let server = Launch::rules(RULES).start();
    let call = server.control("/v1/consume").method("POST");
    let call = call.header("Content-Type", "Application/JSON; charset=utf-8");
    assert_eq!(call.body(format!("\u{feff}{}\r\n", alice(1))).send().status, 200);
}

#[test]
fn a_key_that_no_request_could_have_is_refused() {
    let rules = crate::support::rule("1/day") + "key = ['identity.user', 'ip']";
    let server = Launch::rules(&rules).start();
    let reset = |key: Value| server.api("reset", json!({"rule": "all", "key": key}));
    for key in [json!("alice"), json!(["alice", "192.0.2.1", "more"])] {
        assert_eq!(reset(key).problem(400)["field"], "key");
    }
    assert_eq!(reset(json!(["alice", "192.0.2.1"])).status, 200);
}

const PLANS: &str = r#"
[api_keys]
file = "keys.toml"

[[rule]]
name = "plan"
key = ["identity.user"]
limits.minute = { rate = "100/min", algorithm = "sliding-log" }
limits.month = "5000/30d"
tiers.premium.minute = "1000/min"

[[rule]]
name = "year"
key = ["identity.user"]
limits.year = "100/365d"
tiers.premium.year = "1000/365d"
"#;

/// The key file makes alice premium, and gives carol two tiers.
fn with_plans() -> Dripgate {
    let owners = [("alice", "Premium"), ("carol", "premium"), ("carol", "free")];
    let entry = |(index, (user, tier))| {
        format!("'sha256:{index:064}' = {{ user = '{user}', tier = '{tier}' }}\n")
    };
    let keys: String = owners.into_iter().enumerate().map(entry).collect();
    Launch::rules(PLANS).file("keys.toml", keys).start()
}

#[test]
fn a_call_with_no_tier_gets_the_one_in_the_key_file_and_names_it() {
    let server = with_plans();
    let year = |key| json!({"rule": "year", "key": key});
    for (call, tier, remaining) in [
        (year("alice"), Some("premium"), 999),
        (year("bob"), None, 99),
        (year("carol"), None, 99),
        (json!({"buckets": [year("alice"), year("bob")]}), None, 98),
        (
            json!({"buckets": [{"rule": "year", "key": "bob", "cost": 1}, year("alice")], "cost": 990}),
            Some("premium"),
            8,
        ),
    ] {
        let answer = server.api("consume", call.clone()).json();
        assert_eq!(
            (answer["tier"].as_str(), &answer["remaining"]),
            (tier, &json!(remaining)),
            "{call}"
        );
    }
}

#[test]
fn tokens_are_added_under_the_callers_tier_or_not_at_all() {
    let server = with_plans();
    for (key, status, remaining) in [("alice", 200, 600), ("bob", 400, 100)] {
        let premium = json!({"rule": "year", "key": key, "tier": "premium", "cost": 900});
        server.api("consume", premium.clone());
        let added = server.api("add", json!({"rule": "year", "key": key, "cost": 500}));
        assert_eq!((added.status, left(&server, premium)), (status, remaining.into()), "{key}");
        assert_eq!(added.json()["field"] == "tier", status == 400);
    }
}

#[test]
fn inspect_shows_every_limit() {
    let (server, bob) = (with_plans(), json!({"rule": "plan", "key": "bob", "cost": 7}));
    assert_eq!(server.api("inspect", bob.clone()).json()["found_usage"], false);
    server.api("consume", bob.clone());
    let answer = server.api("inspect", bob).json();
    let limits = answer["limits"].as_array().unwrap().iter();
    let limits = limits.map(|it| json!([it["name"], it["remaining"], it["capacity"]]));
    assert_eq!(Value::from_iter(limits), json!([["minute", 93, 100], ["month", 4993, 5000]]));
    assert_eq!([&answer["limit"], &answer["found_usage"]], [&json!("minute"), &json!(true)]);
}

#[test]
fn calls_are_counted_and_timed_as_requests_are_and_every_metric_has_help() {
    let redis = testkit::Redis::start();
    let server = Launch::rules(RULES).redis(&redis.url()).start();
    let all = json!({"buckets": [{"rule": "site"}, alice(6), {"rule": "trial", "key": "alice"}]});
    assert_eq!(server.call("consume", &all).statuses(), [200, 429]);
    server.api("estimate", all);
    let metrics = server.metrics();
    for (rule, second) in [("site", "spared"), ("user", "refused"), ("trial", "spared")] {
        for outcome in ["allowed", second] {
            assert_says(&metrics, &format!("{{rule=\"{rule}\",outcome=\"{outcome}\"}} 1\n"));
        }
        assert_says(&metrics, &format!("dripgate_decision_seconds_count{{rule=\"{rule}\"}} 2\n"));
    }
    for described in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert_says(&metrics, &format!("# HELP {} ", described.split(' ').next().unwrap()));
    }
}

#[test]
fn a_reservation_over_many_long_keys_can_be_settled() {
    let server = Launch::rules(RULES).start();
    let bucket = |index| json!({"rule": "user", "key": vec![format!("{index:0128}"); 16]});
    let buckets: Vec<_> = (0..30).map(bucket).collect();
    let id = &server.api("reserve", json!({"buckets": buckets, "cost": 8})).json()["reservation"];
    assert_eq!(server.api("settle", json!({"reservation": id, "cost": 3})).status, 200);
    assert!(buckets.into_iter().all(|bucket| left(&server, bucket) == 7));
}

#[test]
fn a_shadow_rule_is_inspected_as_degraded_during_an_outage() {
    let url = format!("redis://127.0.0.1:{}", testkit::free_port());
    let server = Launch::rules(RULES).args(&["--redis", &url]).start();
    let trial = json!({"rule": "trial", "key": "alice"});
    server.api("consume", trial.clone());
    let answer = server.api("inspect", trial).json();
    assert_eq!([&answer["degraded"], &answer["remaining"]], [&json!(true), &json!(1)]);
}

#[test]
fn tokens_that_were_added_are_not_reported_as_a_failure_if_redis_then_stalls() {
    let redis = testkit::Redis::start();
    let proxy = testkit::Proxy::start(redis.address());
    let direct = Launch::rules(RULES).redis(&redis.url()).start();
    let slow =
        Launch::rules(RULES).args(&["--redis", &proxy.url(), "--redis-timeout", "3s"]).start();
    let site = |cost| json!({"rule": "site", "cost": cost});
    slow.api("consume", site(20));

    // Redis stalls while its answer to the change is on its way.
    proxy.set_delay(dripgate::SECOND);
    let mut adding = slow.call("add", &site(5)).begin();
    wait_until("the tokens are added", || left(&direct, site(1)) == 15);
    redis.freeze();
    assert_eq!(adding.reply().status, 200);
    redis.thaw();
    assert_eq!(left(&direct, site(1)), 15);
}

#[test]
fn adding_under_an_unlimited_tier_leaves_the_base_limits_alone() {
    let server = Launch::rules(RULES).start();
    server.api("consume", alice(6));
    let staff = json!({"rule": "user", "key": "alice", "tier": "staff", "cost": 4});
    assert_eq!(outcome(&server, "add", staff), (200, Value::Null));
    assert_eq!(left(&server, alice(1)), 4);
}
