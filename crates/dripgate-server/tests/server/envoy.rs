//! Envoy's rate limit service.

use serde_json::json;
use testkit::{Cluster, Redis, wait_until};
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::support::envoy::{Request, Service, YEAR, descriptor, request, with_yaml};
use crate::support::{Call, Launch, assert_says};

const SHOP: &str = "
domain: shop
descriptors:
  - {key: user, rate_limit: {unit: year, requests_per_unit: 3, name: users}}
  - {key: user, value: root, rate_limit: {unlimited: true}}
  - {key: user, value: banned, rate_limit: {unit: year, requests_per_unit: 0}}
  - {key: tokens, rate_limit: {unit: YEAR, requests_per_unit: 100}}
  - {key: site, value: all, rate_limit: {unit: year, requests_per_unit: 50}}
  - {key: api_key, rate_limit: {unit: year, requests_per_unit: 1}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
  - {key: vip, rate_limit: {unit: year, requests_per_unit: 9, replaces: [{name: users}]}}
  - {key: quota, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
  - key: backend_name
    descriptors:
      - {key: tenant, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
      - {key: pool, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 9}}
  - {key: path, value: /files/*, rate_limit: {unit: year, requests_per_unit: 4}}
  - {key: path, value: /files/*.pdf, rate_limit: {unit: year, requests_per_unit: 99}}
  - {key: path, value: /files/big, rate_limit: {unit: year, requests_per_unit: 5}}
  - {key: path, value: '*/shared/*', share_threshold: true, rate_limit: {unit: year, requests_per_unit: 6}}
  - key: plan
    rate_limit: {unit: year, requests_per_unit: 7}
    descriptors:
      - {key: user, rate_limit: {unit: year, requests_per_unit: 8}}
  - {key: plan, value: free}
";

const RULES: &str = r#"
[[rule]]
name = "api"
match = ["/api/**"]
key = ["identity.user"]
limits.day = "2/day"
tiers.premium.day = "5/day"
tiers.staff = "unlimited"

[[rule]]
name = "login"
limits.tries = { algorithm = "sliding-log", rate = "1 per 15 min" }

[[rule]]
name = "paced"
limits.day = { algorithm = "leaky-bucket", rate = "24/day" }

[[rule]]
name = "streams"
limits.open = { in_flight = 2 }

[[rule]]
name = "metered"
limits.day = "100/day"
cost_header = "x-cost"
"#;

fn shop() -> Service {
    Service::start(with_yaml(SHOP))
}

fn on_each_store(check: impl Fn(&Service)) {
    check(&shop());
    let redis = Redis::start();
    check(&Service::start(with_yaml(SHOP).redis(&redis.url())));
}

#[test]
fn descriptors_match_as_in_envoys_own_service() {
    let shop = shop();
    shop.expect(&[
        ("user=alice other=1 user=root user=bob", "OK: ok 2/3, ok, ok unlimited, ok 2/3"),
        ("user=Alice", "OK: ok 2/3"),
        ("user=", "OK: ok 2/3"),
        // The exact value, then the first wildcard. Each value is counted apart, unless they share.
        ("path=/files/big path=/files/a.pdf path=/files/b/c", "OK: ok 4/5, ok 3/4, ok 3/4"),
        ("path=/a/shared/1", "OK: ok 5/6"),
        ("path=/b/shared/2", "OK: ok 4/6"),
        ("plan=paid plan=paid,user=alice", "OK: ok 6/7, ok 7/8"),
        // Nothing is inherited, and a search never goes back.
        (
            "plan=paid,team=a plan=paid,user=a,more=1 plan=free plan=free,user=a",
            "OK: ok, ok, ok, ok",
        ),
        ("user=carol vip=carol", "OK: ok, ok 8/9"),
        ("user=carol", "OK: ok 2/3"),
        ("rule=api,user=a", "OK: ok"),
    ]);
    let elsewhere =
        Request { domain: "else".into(), ..request([descriptor("user=a").limit(1, YEAR)]) };
    assert_eq!(shop.try_send(elsewhere).unwrap().summary(), "OK: ok");
    shop.server.wait_for_log("no file has the domain", 1);
}

#[test]
fn a_refused_request_costs_nothing_and_says_when_to_retry() {
    on_each_store(|shop| {
        shop.expect(&[
            ("user=a user=a site=all", "OK: ok 1/3, ok 1/3, ok 49/50"),
            ("user=a user=a site=all", "OVER: over 0/3, over 0/3, ok 49/50"),
            ("user=a site=all", "OK: ok 0/3, ok 48/50"),
            ("user=banned site=all", "OVER: over 0/0, ok 48/50"),
            ("trial=a", "OK: ok 0/1"),
            ("trial=a site=all", "OK: ok 0/1, ok 47/50"),
        ]);
        let costly = |hits_addend| Request { hits_addend, ..request([descriptor("tokens=a")]) };
        assert_eq!(shop.try_send(costly(60)).unwrap().summary(), "OK: ok 40/100");
        assert_eq!(shop.try_send(costly(60)).unwrap().summary(), "OVER: over 0/100");
        assert_eq!(shop.try_send(costly(40)).unwrap().summary(), "OK: ok 0/100");

        let refusal = shop.try_send(request([descriptor("user=a")])).unwrap();
        let (status, header) = (&refusal.statuses[0], &refusal.response_headers_to_add[0]);
        let (limit, reset) =
            (status.current_limit.as_ref().unwrap(), status.duration_until_reset.as_ref());
        assert_eq!((limit.unit, &*limit.name, &*header.key), (YEAR, "users", "retry-after"));
        assert_eq!(header.value, reset.unwrap().seconds.to_string().as_bytes());
        let never = shop.try_send(request([descriptor("user=banned")])).unwrap();
        assert!(never.response_headers_to_add.is_empty());
    });
}

#[test]
fn usage_after_a_stream_is_charged_even_over_the_limit() {
    on_each_store(|shop| {
        let tokens = |user: &str, hits| descriptor(&format!("tokens={user}")).hits(hits);
        assert_eq!(shop.send([tokens("a", 0)]), "OK: ok 100/100");
        assert_eq!(shop.send([tokens("a", 90)]), "OK: ok 10/100");
        assert_eq!(shop.send([tokens("a", 0)]), "OK: ok 10/100");
        assert_says(&shop.send([tokens("a", 50), tokens("b", 30)]), "OVER: over 0/100, ok");
        assert_eq!(shop.send([tokens("a", 0)]), "OVER: over 0/100");
        assert_eq!(shop.send([tokens("b", 0)]), "OK: ok 70/100");
        assert_eq!(shop.send([descriptor("tokens=a").refund(45)]), "OK: ok 5/100");

        assert_eq!(
            shop.send([tokens("c", u64::MAX), tokens("c", 1)]),
            "OVER: over 0/100, over 0/100"
        );
        assert_eq!(shop.send([tokens("c", 0)]), "OVER: over 0/100");

        // A descriptor that counts requests shows that this one was never served.
        assert_says(&shop.send([descriptor("user=banned"), tokens("d", 30)]), "OVER");
        assert_eq!(shop.send([tokens("d", 0)]), "OK: ok 100/100");
    });
}

#[test]
fn a_caller_who_is_blocked_pays_for_a_stream_and_drains_no_shared_bucket() {
    on_each_store(|shop| {
        let left = |key| {
            let bucket = json!({"rule": "shop-tokens", "key": key});
            shop.server.api("inspect", bucket).json()["remaining"].take()
        };
        let tokens = |user: &str| descriptor(&format!("tokens={user}")).hits(30);
        for (blocked, team, block) in [
            ("eve", "red", json!({"caller": "name=eve"})),
            ("mal", "blue", json!({"caller": "name=mal", "rule": "shop-tokens"})),
        ] {
            assert_eq!(shop.server.api("block", block.clone()).status, 200);
            assert_says(&shop.send([tokens(blocked), tokens(team)]), "OVER");
            // A descriptor that counts requests shows that this one was never served.
            for counter in ["site=all", "unmatched=1"] {
                assert_says(
                    &shop.send([tokens(blocked), tokens(team), descriptor(counter)]),
                    "OVER",
                );
            }
            shop.server.api("unblock", block);
            assert_eq!([left(blocked), left(team)], [70, 100], "{blocked}");
        }
        // The limits are charged before a block on a quota is met.
        shop.server.api("block", json!({"caller": "name=kim", "rule": "shop-quota"}));
        assert_says(&shop.send([tokens("green"), descriptor("quota=kim").hits(1)]), "OVER");
        assert_eq!(left("green"), 100);
    });
}

#[test]
fn a_block_on_a_secret_entry_holds_for_that_entry_alone() {
    let limit = "rate_limit: {unit: day, requests_per_unit: 9}";
    let shop = Service::start(with_yaml(&format!(
        "domain: shop\ndescriptors: [{{key: session_cookie, {limit}}}]"
    )));
    let is_over = |entry| shop.send([descriptor(entry)]).starts_with("OVER");
    for (caller, rule, blocked, spared) in [
        ("identity.cookie=#ba7816bf8f01cfea414140de5dae2223", None, "cookie=abc", "token=abc"),
        ("identity.authorization_secret=t1", None, "authorization=t1", "cookie=t1"),
        ("identity.client_secret=k1", None, "client_secret=k1", "client=k1"),
        (
            "identity.session_cookie=s1",
            Some("shop-session_cookie"),
            "session_cookie=s1",
            "token=s1",
        ),
    ] {
        assert_eq!(shop.server.api("block", json!({"caller": caller, "rule": rule})).status, 200);
        assert_eq!([blocked, spared].map(is_over), [true, false], "{caller}");
    }
}

#[test]
fn a_block_drops_no_refund_and_is_counted_once() {
    on_each_store(|shop| {
        let both = || ["tokens=u", "tokens=t"].map(descriptor);
        shop.send(both().map(|it| it.hits(50)));
        shop.server.api("block", json!({"caller": "name=u"}));
        shop.send(both().map(|it| it.refund(20)));
        let metrics = shop.server.metrics();
        let counts = metrics.lines().filter(|it| it.starts_with("dripgate_blocked_total"));
        assert_eq!(Vec::from_iter(counts.filter_map(|it| it.rsplit(' ').next())), ["1"]);
        shop.server.api("unblock", json!({"caller": "name=u"}));
        assert_eq!(shop.send(both().map(|it| it.hits(0))), "OK: ok 70/100, ok 70/100");
    });
}

#[test]
fn a_flag_says_which_hits_are_usage() {
    for (which, own, of_request) in [("neither", "OK", "OK"), ("both", "OVER", "OVER")] {
        let shop = Service::start(with_yaml(SHOP).args(&["--envoy-usage-in", which]));
        shop.send([descriptor("tokens=a").hits(150)]);
        shop.try_send(Request { hits_addend: 150, ..request([descriptor("tokens=b")]) }).unwrap();
        assert!(shop.send([descriptor("tokens=a")]).starts_with(own), "{which}");
        assert!(shop.send([descriptor("tokens=b")]).starts_with(of_request), "{which}");
    }
}

#[test]
fn negative_hits_are_given_back_whatever_else_the_request_holds() {
    on_each_store(|shop| {
        let user = || descriptor("user=a");
        assert_eq!(shop.send([user().refund(5)]), "OK: ok 3/3");
        assert_eq!(shop.send([user().hits(3)]), "OK: ok 0/3");
        assert_eq!(shop.send([user(), user().refund(2)]), "OK: ok 1/3, ok 2/3");
        assert_eq!(
            shop.send([descriptor("user=banned"), user().refund(1)]),
            "OVER: over 0/0, ok 2/3"
        );
        assert_says(&shop.send([descriptor("user=banned").refund(1)]), "OK");
    });
}

#[test]
fn quotas_refuse_only_when_every_group_is_spent() {
    on_each_store(|shop| {
        let model = "backend_name=x,tenant=a backend_name=x,pool=all";
        shop.expect(&[
            ("quota=a site=all", "OK: ok 0/1, ok 49/50"),
            ("quota=a quota=b site=all", "OK: over 0/1, ok 0/1, ok 48/50"),
            ("quota=a quota=b other=1", "OVER: over 0/1, over 0/1, ok"),
            ("quota=c user=banned", "OVER: ok, over 0/0"),
            ("quota=c", "OK: ok 0/1"),
            (model, "OK: ok 0/1, ok 8/9"),
            (model, "OVER: over 0/1, ok 8/9"),
        ]);
        assert_says(&shop.send([descriptor("quota=a"), descriptor("site=all")]), "OVER");
        shop.expect(&[("site=all", "OK: ok 47/50")]);
    });
}

#[test]
fn exceptions_block_a_value_and_change_its_limit() {
    let shop = shop();
    shop.server.api("block", json!({"caller": "name=eve"}));
    shop.server.api("block", json!({"caller": "name=mal", "rule": "shop-quota"}));
    let listed = shop.server.api("inspect", json!({"rule": "shop-user", "key": "a"})).json();
    let limits = json!({listed["limit"].as_str().unwrap(): "3/day"});
    shop.server.api("override", json!({"caller": "name=a", "rule": "shop-user", "limits": limits}));
    shop.expect(&[
        ("user=eve site=all", "OVER: over, over"),
        ("quota=mal quota=b", "OVER: over, ok 0/1"),
        ("quota=b site=all", "OK: ok 0/1, ok 49/50"),
    ]);
    let changed = shop.try_send(request([descriptor("user=a")])).unwrap();
    let per_day = 4;
    assert_eq!(changed.statuses[0].current_limit.as_ref().unwrap().unit, per_day);
}

#[test]
fn a_block_holds_for_a_value_that_is_in_no_buckets_key() {
    let shop = shop();
    for caller in
        ["name=root", "identity.team=red", "203.0.113.0/24", "api-key=sk-1234", "name=all"]
    {
        assert_eq!(shop.server.api("block", json!({"caller": caller})).status, 200, "{caller}");
    }
    shop.expect(&[
        ("user=root", "OVER: over"),
        ("remote_address=203.0.113.7 site=all", "OVER: over, over"),
        ("team=red", "OVER: over"),
        ("unlisted=sk-1234", "OVER: over"),
        // A user called `all` must not close the site.
        ("site=all team=root remote_address=203.0.114.7", "OK: ok 49/50, ok, ok"),
    ]);
    assert_eq!(shop.send([descriptor("user=root").limit(5, YEAR)]), "OVER: over");
    assert_says(&shop.server.metrics(), "dripgate_blocked_total{rule=\"*\"} 5");
}

#[test]
fn a_descriptors_own_limit_replaces_the_files_and_keeps_one_bucket() {
    let redis = Redis::start();
    let shop = Service::start(with_yaml(SHOP).redis(&redis.url()));
    let own = |count| descriptor("user=root").limit(count, YEAR);
    assert_eq!(shop.send([own(1)]), "OK: ok 0/1");
    assert_eq!(shop.send([own(1)]), "OVER: over 0/1");
    assert_eq!(shop.send([own(0)]), "OVER: over 0/0");
    assert_eq!(shop.send([own(9), own(5)]), "OK: ok 2/5, ok 2/5");
    let size = || {
        let keys: Vec<String> = redis.query("KEYS *envoy-descriptor-limit*");
        Vec::from_iter(keys.iter().map(|key| redis.query::<u64>(&format!("STRLEN {key}"))))
    };
    let before = size();
    for count in 1000..1300 {
        assert_says(&shop.send([own(count)]), "OK");
    }
    assert_eq!((size(), before.len()), (before.clone(), 1));

    // Neither another unit nor entries that read alike share that count.
    assert_eq!(shop.send([descriptor("user=root").limit(7, 5)]), "OK: ok 6/7");
    let mut alike = descriptor("a=1").limit(1, YEAR);
    alike.entries[0].value = b"1,b=2".to_vec();
    assert_eq!(shop.send([descriptor("a=1,b=2").limit(1, YEAR), alike]), "OK: ok 0/1, ok 0/1");
}

#[test]
fn a_descriptor_names_a_rule_its_key_and_a_tier() {
    let launch =
        Launch::rules(RULES).args(&["--envoy-config", "shop.yaml"]).file("shop.yaml", SHOP);
    let shop = Service::start(launch);
    shop.expect(&[
        ("rule=api,user=a site=all", "OK: ok 1/2, ok 49/50"),
        ("rule=api,tier=premium,user=b rule=api,user=c,tier=staff", "OK: ok 4/5, ok"),
        ("rule=login,remote_address=2001:db8::1", "OK: ok 0/1"),
        ("rule=login,remote_address=2001:db8::2", "OVER: over 0/1"),
        // Envoy cannot wait for a turn.
        ("rule=paced,user=a", "OK: ok 0/24"),
        ("rule=paced,user=a", "OVER: over 0/24"),
    ]);
    assert_eq!(
        shop.server.api("consume", json!({"rule": "api", "key": "a"})).json()["remaining"],
        0
    );
    assert_eq!(shop.send([descriptor("rule=metered,user=a").hits(30)]), "OK: ok 70/100");

    for (faulty, code, phrase) in [
        ("rule=apis,user=a", Code::NotFound, "did you mean \"api\""),
        ("rule=api,user=a,more=1", Code::FailedPrecondition, "one value for each part"),
        ("rule=login", Code::FailedPrecondition, "one value for each part"),
        ("rule=streams,user=a", Code::FailedPrecondition, "in_flight"),
        ("rule=metered,user=a", Code::FailedPrecondition, "hits_addend"),
    ] {
        let error = shop.try_send(request([descriptor(faulty)])).unwrap_err();
        assert_eq!(error.code(), code, "{faulty}");
        assert_says(error.message(), phrase);
        // An error would have Envoy lift the other limit too.
        assert_eq!(
            shop.send([descriptor(faulty), descriptor("rule=api,user=a")]),
            "OVER: ok, over 0/2"
        );
    }
    assert_says(&shop.server.metrics(), "dripgate_envoy_errors_total 5");
    shop.server.wait_for_log("a call of Envoy's failed", 1);
}

#[test]
fn the_tools_see_envoys_limits_and_none_of_its_secrets() {
    let shop = shop();
    shop.expect(&[
        ("user=alice user=\x1b[2J api_key=sk-1234", "OK: ok 2/3, ok 2/3, ok 0/1"),
        ("api_key=sk-1234 user=banned", "OVER: over 0/1, over 0/0"),
        ("user=\x1b[2J user=\x1b[2J user=\x1b[2J", "OVER: over 0/3, over 0/3, over 0/3"),
    ]);
    let server = &shop.server;
    assert_eq!(
        server.api("inspect", json!({"rule": "shop-user", "key": "alice"})).json()["remaining"],
        2
    );
    assert_says(&server.api("usage", json!({"rule": "shop-user"})).text, "alice");
    for rule in ["shop-api_key", "shop-user--banned"] {
        assert_says(&server.metrics(), &format!("{{rule=\"{rule}\",outcome=\"refused\"}} 1"));
    }
    server.wait_for_log("rate limit exceeded", 3);
    let (state, log) = (server.control("/status/state").send().text, server.output());
    assert_says(&state, "shop-site--all");
    assert!(
        !format!("{state}{log}").contains("sk-1234") && !log.contains("\x1b[2J"),
        "{state}{log}"
    );
    assert_eq!(server.api("reset", json!({"rule": "shop-api_key", "key": "sk-1234"})).status, 200);
    shop.expect(&[("api_key=sk-1234", "OK: ok 0/1")]);
}

#[test]
fn no_value_turns_a_call_into_an_error() {
    let shop = shop();
    let send = |value: &[u8]| {
        let mut descriptor = descriptor("api_key=");
        descriptor.entries[0].value = value.to_vec();
        shop.send([descriptor])
    };
    for value in [&b"\xff\xfe{a}:*\0"[..], &[b'x'; 200_000]] {
        assert_eq!([send(value), send(value)], ["OK: ok 0/1", "OVER: over 0/1"]);
    }
    assert_eq!(send(&vec![b'x'; 300_000]), "OVER: ");

    let many = request((0..257).map(|it| descriptor(&format!("user={it}"))));
    let nameless = Request { domain: String::new(), ..request([descriptor("user=a")]) };
    for wrong in [request([]), many, nameless, request([descriptor("user=a").limit(1, 0)])] {
        assert_eq!(shop.try_send(wrong).unwrap_err().code(), Code::InvalidArgument);
    }
    let plain = Call::get(shop.port, "/").method("POST").header("Content-Type", "application/grpc");
    assert_eq!(plain.send().status, 415);
}

#[test]
fn two_instances_on_a_cluster_admit_exactly_the_limit() {
    let cluster = Cluster::start();
    let both = [(); 2].map(|()| Service::start(with_yaml(SHOP).redis(&cluster.url())));
    let admitted = (0..120).filter(|call| {
        let user = descriptor(&format!("user={}", call / 4));
        both[call % 2].send([user, descriptor("site=all")]).starts_with("OK")
    });
    assert_eq!(admitted.count(), 50);
}

#[test]
fn the_address_needs_a_token_unless_it_is_loopback_or_opened() {
    let public = || with_yaml(SHOP).args(&["--envoy-listen", "0.0.0.0:0"]);
    assert_says(&public().failure(), "--envoy-no-token");
    assert_says(&with_yaml(SHOP).failure(), "--envoy-config needs --envoy-listen");

    let mut guarded = Service::start(with_yaml(SHOP).env("DRIPGATE_TOKEN", "sesame"));
    let error = guarded.try_send(request([descriptor("user=a")])).unwrap_err();
    assert_eq!(error.code(), Code::Unauthenticated);
    assert_eq!(guarded.health(""), Ok(ServingStatus::Serving));
    guarded.metadata.push(("authorization", "Bearer sesame"));
    guarded.expect(&[("user=a", "OK: ok 2/3")]);

    let open =
        Service::start(with_yaml(SHOP).env("DRIPGATE_TOKEN", "sesame").args(&["--envoy-no-token"]));
    open.expect(&[("user=a", "OK: ok 2/3")]);
    assert_eq!(open.server.control("/metrics").send().status, 401);
}

#[test]
fn health_fails_while_the_server_drains_and_calls_are_still_answered() {
    let shop = Service::start(with_yaml(SHOP).args(&["--drain-delay", "1min"]));
    assert_eq!(shop.health("ratelimit"), Ok(ServingStatus::Serving));
    assert_eq!(shop.health("other"), Err(Code::NotFound));
    shop.server.process.terminate();
    wait_until("it says so", || shop.health("") == Ok(ServingStatus::NotServing));
    shop.expect(&[("user=a", "OK: ok 2/3")]);
}
