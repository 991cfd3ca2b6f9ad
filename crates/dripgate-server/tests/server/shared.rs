use std::thread;

use serde_json::json;
use testkit::{Cluster, Redis, Sentinel, free_port, wait_until};

use crate::support::burst::two_servers_admit_exactly_the_limit;
use crate::support::{Dripgate, Launch, Upstream, assert_says, rule};

#[test]
fn two_servers_share_one_limit_on_standalone_redis() {
    let redis = Redis::start();
    two_servers_admit_exactly_the_limit(|launch| launch.redis(&redis.url()));
}

#[test]
fn two_servers_share_one_limit_on_sentinel() {
    let sentinel = Sentinel::start();
    two_servers_admit_exactly_the_limit(|launch| launch.redis(&sentinel.url()));
}

#[test]
fn two_servers_share_one_limit_on_a_cluster() {
    let cluster = Cluster::start();
    two_servers_admit_exactly_the_limit(|launch| launch.redis(&cluster.url()));
}

#[test]
fn three_gateways_on_a_cluster_together_admit_exactly_the_limit() {
    let (cluster, upstream) = (Cluster::start(), Upstream::start());
    let launch = || Launch::rules(&rule("200/365d")).redis(&cluster.url()).in_front_of(&upstream);
    let gateways = [(); 3].map(|()| launch().start());
    let statuses = thread::scope(|scope| {
        let clients = gateways.iter().cycle().take(30).map(|it| it.get("/"));
        let clients: Vec<_> =
            clients.map(|call| scope.spawn(move || call.statuses::<20>())).collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
    assert_eq!([count(200), count(429)], [200, 400]);
    assert_eq!(upstream.ask("/seen").as_array().unwrap().len(), 200);
}

#[test]
fn a_reservation_is_spent_once_on_whichever_server_gets_it_first() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    race_to_settle(&redis.url());
    race_to_settle(&cluster.url());
}

fn race_to_settle(url: &str) {
    let servers = [(); 3].map(|()| Launch::rules(crate::api::RULES).redis(url).start());
    let alice = json!({"rule": "user", "key": "alice", "tier": "premium"});
    let reserve = json!({"buckets": [alice, {"rule": "site"}], "cost": 20});
    let reservation = &servers[0].api("reserve", reserve).json()["reservation"];

    let settle = json!({"reservation": reservation, "cost": 5});
    let racing: Vec<_> =
        (0..20).map(|index| servers[1 + index % 2].call("settle", &settle).begin()).collect();
    let mut statuses: Vec<_> = racing.into_iter().map(|mut wire| wire.reply().status).collect();
    statuses.sort();
    assert_eq!(statuses, [&[200][..], &[404; 19]].concat());
    let left = |bucket| servers[0].api("inspect", bucket).json()["remaining"].clone();
    assert_eq!([left(alice), left(json!({"rule": "site"}))], [95, 25]);
}

#[test]
fn a_settlement_that_redis_fails_is_made_once_by_a_retry() {
    let redis = Redis::start();
    let launch = || Launch::rules(crate::api::RULES);
    let first = launch().args(&["--redis", &redis.url(), "--redis-timeout", "1s"]).start();
    let second = launch().redis(&redis.url()).start();
    let alice = json!({"rule": "user", "key": "alice", "tier": "premium", "cost": 40});
    second.api("consume", alice.clone());
    let id = &second.api("reserve", alice.clone()).json()["reservation"];
    let settle = json!({"reservation": id, "cost": 15});

    redis.freeze();
    first.api("settle", settle.clone()).problem(503);
    redis.thaw();
    wait_until("Redis answers", || first.api("inspect", alice.clone()).json()["degraded"] == false);
    assert_eq!(first.call("settle", &settle).statuses(), [200, 404]);
    assert_eq!(second.api("inspect", alice).json()["remaining"], 45);
}

#[test]
fn the_server_starts_before_redis_and_joins_it_later() {
    let rules = ["local", "allow", "deny"].map(|choice| {
        let setting =
            if choice == "local" { String::new() } else { format!("on_outage = '{choice}'") };
        format!(
            "[[rule]]\nname = '{choice}'\nmatch = ['/{choice}']\nlimits.day = '2/day'\n{setting}\n"
        )
    });
    let (port, upstream) = (free_port(), Upstream::start());
    let url = format!("redis://:hunter2@127.0.0.1:{port}");
    let server =
        Launch::rules(&rules.concat()).env("REDIS_URL", url).in_front_of(&upstream).start();
    let consume = |rule| server.api("consume", json!({"rule": rule, "key": "alice"}));

    assert_eq!(server.get("/local").statuses(), [200, 200, 429]);
    assert_eq!(server.get("/allow").statuses(), [200; 3]);
    assert_eq!(server.get("/allow").send().header("ratelimit"), None);
    server.get("/deny").send().problem(503);
    for (rule, status, remaining) in
        [("local", 200, Some(1)), ("allow", 200, None), ("deny", 503, None)]
    {
        let reply = consume(rule);
        assert_eq!((reply.status, reply.json()["remaining"].as_u64()), (status, remaining));
        assert_eq!(reply.json()["degraded"], true);
    }
    server.api("reset", json!({"rule": "local", "key": "alice"})).problem(503);
    assert_eq!(server.control("/readyz").send().status, 200);
    assert_says(&server.metrics(), "dripgate_store_degraded 1");

    let redis = Redis::builder().port(port).password("hunter2").start();
    wait_until("the server has joined Redis", || consume("deny").json()["degraded"] == false);
    assert!(redis.query::<u32>("DBSIZE") > 0);
    wait_until("it says so unprompted", || server.metrics().contains("store_degraded 0"));
    assert!(!server.output().contains("hunter2"));
}

#[test]
fn a_wrong_password_stops_the_start_and_is_not_shown() {
    let redis = Redis::builder().password("right").start();
    let url = format!("redis://:hunter2@{}\n", redis.address());
    let launch = Launch::rules(&rule("9/day")).file("url", url).args(&["--redis-file", "url"]);
    let failure = launch.failure();
    assert_says(&failure, "password");
    assert!(!failure.contains("hunter2"));
}

#[test]
fn the_cap_on_buckets_holds_in_memory_and_for_what_is_known_of_redis() {
    let redis = Redis::start();
    let capped = || Launch::new(&["--limit", "5/day", "--max-buckets", "10"]);
    for server in [capped().start(), capped().redis(&redis.url()).start()] {
        for key in 0..30 {
            server.api("consume", json!({"rule": "default", "key": key.to_string()}));
        }
        assert_says(&server.metrics(), "dripgate_evictions_total 20");
    }
}

#[test]
fn clients_that_hang_up_leave_a_gateways_queue_and_cost_the_others_nothing() {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let leaky = "{ rate = '1/h', algorithm = 'leaky-bucket', queue = 60 }";
    let rules = rule("1/h").replace("'1/h'", leaky);
    let gateways =
        [(); 2].map(|()| Launch::rules(&rules).redis(&redis.url()).in_front_of(&upstream).start());
    assert_eq!(gateways[0].get("/").send().status, 200);
    let wait = |gateway: &Dripgate| {
        let answer = gateway.api("estimate", json!({"rule": "all", "key": "127.0.0.1"})).json();
        answer["retry_after_ms"].as_u64().unwrap().div_ceil(3_600_000)
    };
    let clients: Vec<_> = (0..60).map(|_| gateways[0].get("/").begin()).collect();
    wait_until("the queue is full", || wait(&gateways[0]) == 61);
    assert_eq!(gateways[0].get("/").send().status, 429);

    drop(clients);
    wait_until("the queue is empty", || wait(&gateways[0]) == 1);
    assert_eq!(wait(&gateways[1]), 1);
    let _waiting = gateways[1].get("/").begin();
    wait_until("the next client waits", || wait(&gateways[1]) == 2);
    assert_eq!(upstream.ask("/seen").as_array().unwrap().len(), 1);
}

#[test]
fn unsettled_reservations_of_one_key_are_capped_over_all_instances() {
    let redis = testkit::Redis::start();
    let rules = crate::support::rule("99999/day");
    let servers = [(); 2].map(|()| Launch::rules(&rules).redis(&redis.url()).start());
    let call = |key, ttl_ms| json!({"rule": "all", "key": key, "ttl_ms": ttl_ms});
    let reserve = servers[0].call("reserve", &call("alice", 86_400_000));
    let first = reserve.send().json();
    let mut wires = [(); 99].map(|()| crate::support::Wire::to(servers[0].control));
    wires.iter_mut().for_each(|wire| wire.write(reserve.to_text().repeat(101)));
    for wire in &mut wires {
        (0..101).for_each(|_| assert_eq!(wire.reply().status, 200));
    }

    // One more fits for every nine seconds that this has taken.
    let on_other = || servers[1].api("reserve", call("alice", 86_400_000));
    let refusal = (0..50).map(|_| on_other()).find(|reply| reply.status != 200).unwrap();
    assert!(refusal.problem(409).to_string().contains("10000 reservations unsettled"));
    for other in [call("bob", 86_400_000), call("alice", 60_000)] {
        assert_eq!(servers[1].api("reserve", other).status, 200);
    }
    assert_eq!(servers[1].api("cancel", json!({"reservation": first["reservation"]})).status, 200);
    assert_eq!(on_other().status, 200);
}
