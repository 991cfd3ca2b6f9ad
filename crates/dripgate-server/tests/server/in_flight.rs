//! Limits on the calls in flight, through the gateway and the decision API.

use serde_json::json;
use testkit::{Cluster, Redis, Sentinel, wait_until};

use crate::support::in_flight::{RULES, open_streams, slots_left};
use crate::support::{Launch, Upstream, assert_says, gateway};

fn a_hundred_streams_get_exactly_five_slots(url: &str) {
    let upstream = Upstream::start();
    let servers = [(); 2].map(|()| Launch::rules(RULES).redis(url).in_front_of(&upstream).start());
    let mut streams = open_streams(&servers, 100);
    assert_eq!(streams.len(), 5);
    let limits =
        &servers[1].api("inspect", json!({"rule": "llm", "key": "127.0.0.1"})).json()["limits"];
    assert_eq!([&limits[0]["remaining"], &limits[1]["remaining"]], [995, 0]);

    // The upstream is silent meanwhile.
    streams.truncate(3);
    wait_until("those who left hold no slot", || slots_left(&servers[0]) == 2);
    upstream.ask("/release");
    for stream in &mut streams {
        while !stream.chunk().is_empty() {}
    }
    assert_eq!(slots_left(&servers[0]), 5, "a slot is free by the end of its response");
}

#[test]
fn slots_are_exact_on_standalone_redis() {
    a_hundred_streams_get_exactly_five_slots(&Redis::start().url());
}

#[test]
fn slots_are_exact_on_sentinel() {
    a_hundred_streams_get_exactly_five_slots(&Sentinel::start().url());
}

#[test]
fn slots_are_exact_on_a_cluster() {
    a_hundred_streams_get_exactly_five_slots(&Cluster::start().url());
}

#[test]
fn a_client_that_sends_one_request_at_a_time_is_never_refused() {
    let (redis, upstream, rules) = (Redis::start(), Upstream::start(), RULES.replace("= 5", "= 1"));
    let launch = || Launch::rules(&rules).redis(&redis.url()).in_front_of(&upstream).start();
    let servers = [launch(), launch()];
    for server in servers.iter().cycle().take(30) {
        assert_eq!(server.get("/").send().status, 200);
        assert_eq!(server.get("/").method("HEAD").begin().head().status, 200);
        assert_eq!(server.get("/garbage").send().status, 502);
    }
}

#[test]
fn a_websocket_holds_its_slot_and_a_refusal_names_the_limit() {
    let (server, _upstream) = gateway(&RULES.replace("= 5", "= 1"));
    let socket = tungstenite::connect(format!("ws://127.0.0.1:{}/socket", server.gateway)).unwrap();
    let refusal = server.get("/").send();
    assert_eq!(refusal.problem(429)["violated-policies"], json!(["llm.streams"]));
    assert_eq!(refusal.header("retry-after"), Some("1"));
    assert_says(refusal.header("ratelimit").unwrap(), r#""llm.streams";r=0;t=1"#);
    let policy = refusal.header("ratelimit-policy").unwrap();
    assert_says(policy, r#""llm.streams";q=1;qu="concurrent-requests""#);
    assert_says(&server.metrics(), r#"dripgate_requests_total{rule="llm",outcome="refused"} 1"#);
    drop(socket);
    wait_until("the slot is free", || slots_left(&server) == 1);
}

#[test]
fn a_shadow_rule_counts_what_it_would_refuse() {
    let (server, _upstream) = gateway(&format!("{RULES}shadow = true"));
    let streams = open_streams(std::slice::from_ref(&server), 8);
    assert_eq!(streams.len(), 8);
    assert_says(&server.metrics(), r#"{rule="llm",outcome="would_refuse"} 3"#);
}

#[test]
fn a_request_from_a_queue_holds_its_slot_too() {
    let paced = "limits.pace = { rate = '100/s', algorithm = 'leaky-bucket' }";
    let (server, _upstream) = gateway(&format!("{RULES}{paced}"));
    let streams = open_streams(std::slice::from_ref(&server), 5);
    assert_eq!((streams.len(), slots_left(&server)), (5, 0));
    drop(streams);
    wait_until("the slots are free", || slots_left(&server) == 5);
}

#[test]
fn a_reservation_holds_a_slot_until_it_is_spent_or_expires() {
    let redis = Redis::start();
    let rules = format!(
        "{RULES}tiers.free.streams = 1\noverrides.'192.0.2.1'.streams = {{ in_flight = 2 }}"
    );
    let [first, second] = [(); 2].map(|()| Launch::rules(&rules).redis(&redis.url()).start());
    let call = json!({"rule": "llm", "key": "127.0.0.1", "tier": "free"});
    assert_says(&first.api("consume", call.clone()).problem(400)["detail"].to_string(), "reserve");

    let id = &first.api("reserve", call.clone()).json()["reservation"];
    let refusal = second.api("reserve", call.clone());
    assert_eq!((refusal.status, &refusal.json()["limit"]), (429, &json!("streams")));
    assert_eq!(second.api("renew", json!({"reservation": id})).status, 200);
    let settle = json!({"reservation": id, "cost": 1});
    assert_eq!(second.api("settle", settle.clone()).status, 200);

    let next = &second.api("reserve", call.clone()).json()["reservation"];
    assert_eq!(first.api("settle", settle).status, 404);
    assert_eq!(first.api("renew", json!({"reservation": id})).status, 404);
    assert_eq!(slots_left(&first), 4, "releasing twice frees one slot");
    assert_eq!(first.api("renew", json!({"reservation": next, "ttl_ms": 2000})).status, 200);
    wait_until("the reservation expires", || slots_left(&first) == 5);

    let overridden = json!({"rule": "llm", "key": "192.0.2.1"});
    assert_eq!(first.call("reserve", &overridden).statuses(), [200, 200, 429]);
    assert_eq!(first.api("reset", overridden.clone()).status, 200);
    assert_eq!(second.api("reserve", overridden).status, 200);
}

#[test]
fn a_reservation_is_taken_back_after_an_exception_has_lifted_its_limits() {
    let redis = Redis::start();
    let rules = "[[rule]]\nname = 'jobs'\nkey = ['identity.user']\nlimits.day = '1000/day'\n\
                 limits.running = { in_flight = 1 }\ntiers.pro.running = 'unlimited'";
    let server = Launch::rules(rules).redis(&redis.url()).start();
    let lifts = [
        json!({"running": "unlimited"}),
        json!({"day": "unlimited"}),
        json!({"running": "unlimited", "day": "unlimited"}),
    ];
    for limits in lifts {
        let call = json!({"rule": "jobs", "key": "bob", "cost": 500});
        let id = json!({"reservation": server.api("reserve", call).json()["reservation"]});
        for (verb, body) in [
            ("override", json!({"caller": "name=bob", "rule": "jobs", "limits": limits})),
            ("renew", id.clone()),
            ("cancel", id),
            ("remove-override", json!({"caller": "name=bob", "rule": "jobs"})),
        ] {
            assert_eq!(server.api(verb, body).status, 200, "{verb}");
        }
        let left = &server.api("inspect", json!({"rule": "jobs", "key": "bob"})).json()["limits"];
        assert_eq!([&left[0]["remaining"], &left[1]["remaining"]], [1000, 1], "{limits}");
    }

    // A limit that was lifted all along was not charged, so it gets no refund.
    let call = |cost| json!({"rule": "jobs", "key": "bob", "cost": cost});
    let reserve = |cost| server.api("reserve", call(cost)).json()["reservation"].take();
    server.api("settle", json!({"reservation": reserve(800), "cost": 800}));
    let lift = json!({"caller": "name=bob", "rule": "jobs", "limits": {"day": "unlimited"}});
    assert_eq!(server.api("override", lift).status, 200);
    assert_eq!(server.api("cancel", json!({"reservation": reserve(500)})).status, 200);
    let outlasting = json!({"reservation": reserve(500)});
    server.api("remove-override", json!({"caller": "name=bob", "rule": "jobs"}));
    assert_eq!(server.api("cancel", outlasting).status, 200);
    let left = &server.api("inspect", json!({"rule": "jobs", "key": "bob"})).json()["limits"];
    assert_eq!([&left[0]["remaining"], &left[1]["remaining"]], [200, 1]);

    // Here it is the override that gives the caller a slot.
    let slot =
        json!({"caller": "name=cy", "rule": "jobs", "limits": {"running": "{ in_flight = 1 }"}});
    assert_eq!(server.api("override", slot).status, 200);
    let reserve =
        |tier| server.api("reserve", json!({"rule": "jobs", "key": "cy", "cost": 1, "tier": tier}));
    let id = json!({"reservation": reserve("pro").json()["reservation"]});
    server.api("remove-override", json!({"caller": "name=cy", "rule": "jobs"}));
    assert_eq!([server.api("cancel", id).status, reserve("").status], [200, 200]);
}

#[test]
fn forward_auth_says_that_it_cannot_see_the_end() {
    let server = Launch::rules(RULES).start();
    assert_says(&server.output(), "rule \"llm\" has `in_flight`");
    let call = server.control("/v1/forward-auth").header("X-Forwarded-For", "203.0.113.7");
    let reply = call.header("X-Forwarded-Method", "GET").header("X-Forwarded-Uri", "/").send();
    assert_says(&reply.problem(501)["detail"].to_string(), "in_flight");
}

#[test]
fn a_rule_needs_no_rate_beside_its_slots() {
    let (server, _upstream) =
        gateway("[[rule]]\nname = 'all'\nmatch = '/**'\nlimits.in_flight = 2");
    assert_eq!(open_streams(std::slice::from_ref(&server), 3).len(), 2);
}

#[test]
fn a_server_that_stops_frees_the_slots_of_the_streams_that_it_cuts_off() {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let launch = || Launch::rules(RULES).redis(&redis.url()).in_front_of(&upstream);
    let (mut old, new) = ([launch().args(&["--drain-timeout", "50ms"]).start()], launch().start());
    let streams = [open_streams(&old, 3), open_streams(std::slice::from_ref(&new), 3)];
    assert_eq!(streams.each_ref().map(Vec::len), [3, 2]);
    old[0].process.terminate();
    assert!(old[0].process.wait().success());
    assert_eq!(slots_left(&new), 3);
}

#[test]
fn a_client_that_pipelines_a_request_and_leaves_frees_its_slot() {
    let (server, _upstream) = gateway(RULES);
    let mut stream = open_streams(std::slice::from_ref(&server), 1).remove(0);
    // With nothing unread, the close is no reset.
    assert!(!stream.chunk().is_empty());
    stream.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    drop(stream);
    wait_until("its slot is free", || slots_left(&server) == 5);
}
