//! Envoy's deadline, which is shorter than the one for Redis.

use std::time::Duration;

use serde_json::json;
use testkit::{Cluster, Proxy, Redis, free_port, wait_until};

use crate::support::assert_says;
use crate::support::envoy::{Service, descriptor, with_yaml};

const SHOP: &str = "
domain: shop
descriptors: [{key: user, rate_limit: {unit: year, requests_per_unit: 10}}]
";

fn left_in_redis(shop: &Service, user: &str) -> serde_json::Value {
    shop.server.api("inspect", json!({"rule": "shop-user", "key": user})).json()["remaining"].take()
}

/// Redis has 20 s here, and the client gives up after 15.
#[test]
fn a_late_call_is_answered_here_and_charged_once_without_an_outage() {
    let redis = Redis::start();
    let mut shop = Service::start(with_yaml(SHOP).redis(&redis.url()));
    shop.expect(&[("user=a", "OK: ok 9/10")]);
    redis.freeze();
    let envoys = "x-envoy-expected-rq-timeout-ms";
    for (metadata, answer) in [
        // With nine digits, the client does not itself hold a busy machine to it.
        (vec![("grpc-timeout", "000000020m"), (envoys, "60000")], "OK: ok 8/10"),
        (vec![("grpc-timeout", "30S"), (envoys, "20")], "OK: ok 7/10"),
        (vec![], "OK: ok 6/10"),
    ] {
        shop.metadata = metadata;
        shop.expect(&[("user=a", answer)]);
    }
    assert_says(&shop.send([descriptor("user=b").hits(15)]), "OVER");
    assert_says(&shop.send([descriptor("user=b").hits(0)]), "OVER");
    redis.thaw();
    wait_until("Redis has each call", || left_in_redis(&shop, "a") == 6);
    wait_until("Redis has the usage", || left_in_redis(&shop, "b") == 0);

    shop.metadata = vec![("grpc-timeout", "30S")];
    shop.expect(&[("user=a", "OK: ok 5/10")]);
    assert_eq!(shop.send([descriptor("user=b").refund(8)]), "OK: ok 3/10");
    let metrics = shop.server.metrics();
    assert_says(&metrics, "dripgate_store_outages_total 0");
    assert_says(&metrics, "dripgate_degraded_total{rule=\"shop-user\"} 5");
}

#[test]
fn late_usage_is_charged_even_if_redis_had_no_room_for_it() {
    for (on_outage, answer) in
        [("local", "OK: ok 5/10"), ("allow", "OK: ok"), ("deny", "OVER: over")]
    {
        let redis = Redis::start();
        let launch = || with_yaml(SHOP).redis(&redis.url()).args(&["--envoy-on-outage", on_outage]);
        let [other, mut shop] = [(); 2].map(|()| Service::start(launch()));
        shop.expect(&[("user=b", "OK: ok 9/10")]);
        assert_eq!(other.send([descriptor("user=a").hits(8)]), "OK: ok 2/10");
        redis.freeze();
        shop.metadata.clear();
        assert_eq!(shop.send([descriptor("user=a").hits(5)]), answer);
        redis.thaw();
        wait_until("Redis has the usage", || left_in_redis(&other, "a") == 0);
        assert_eq!(other.send([descriptor("user=a").refund(7)]), "OK: ok 4/10", "{on_outage}");
    }
}

#[test]
fn a_late_shard_gives_back_its_part_of_a_call_that_another_refused() {
    let cluster = Cluster::start();
    let owner = |user: &str| cluster.owner_of(cluster.slot_of(user.as_bytes()));
    for on_outage in ["local", "allow"] {
        let launch = with_yaml(SHOP).redis(&cluster.url());
        let mut shop = Service::start(launch.args(&["--envoy-on-outage", on_outage]));
        let mut users = (0..).map(|number| format!("{on_outage}{number}"));
        let late = users.next().unwrap();
        let spent = users.find(|it| owner(it).port() != owner(&late).port()).unwrap();
        let user = |name: &str| descriptor(&format!("user={name}"));
        assert_eq!(shop.send([user(&late), user(&spent).hits(10)]), "OK: ok 9/10, ok 0/10");

        let late_shard = owner(&late);
        late_shard.freeze();
        // At equal costs both shards are asked at once, and the other has a second to refuse in.
        shop.metadata = vec![("x-envoy-expected-rq-timeout-ms", "1000")];
        std::thread::scope(|scope| {
            scope.spawn(|| assert_says(&shop.send([user(&late), user(&spent)]), "OVER"));
            assert_says(&shop.send([user(&late).hits(3), user(&spent).hits(3)]), "OVER");
        });
        late_shard.thaw();
        shop.metadata = vec![("grpc-timeout", "30S")];
        // This one goes behind them, so Redis has had every charge.
        shop.send([user(&late).hits(0)]);
        wait_until("only the usage stays", || left_in_redis(&shop, &late) == 6);
    }
}

#[test]
fn a_call_that_was_denied_for_being_late_is_given_back() {
    let redis = Redis::start();
    let mut shop =
        Service::start(with_yaml(SHOP).redis(&redis.url()).args(&["--envoy-on-outage", "deny"]));
    shop.expect(&[("user=a", "OK: ok 9/10")]);
    redis.freeze();
    shop.metadata.clear();
    shop.expect(&[("user=a", "OVER: over"), ("user=a", "OVER: over")]);
    redis.thaw();
    shop.metadata = vec![("grpc-timeout", "30S")];
    // This one goes behind them.
    assert_says(&shop.send([descriptor("user=b")]), "OK");
    wait_until("both are given back", || left_in_redis(&shop, "a") == 9);
}

#[test]
fn a_redis_that_is_always_late_still_keeps_instances_together() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address());
    let mut both = [(); 2].map(|()| Service::start(with_yaml(SHOP).redis(&proxy.url())));
    proxy.set_delay(Duration::from_millis(30));
    both.iter_mut().for_each(|shop| shop.metadata.clear());
    assert_says(&both[0].send([descriptor("user=a").hits(10)]), "OK");
    wait_until("Redis has it", || left_in_redis(&both[0], "a") == 0);
    // Alone, the other would have room for ten more.
    let admitted = (0..10).take_while(|_| {
        let is_admitted = both[1].send([descriptor("user=a")]).starts_with("OK");
        let _ = left_in_redis(&both[1], "other");
        is_admitted
    });
    assert!(admitted.count() < 10);
}

#[test]
fn usage_and_a_share_of_the_limit_hold_while_redis_is_down() {
    let down = format!("redis://127.0.0.1:{}", free_port());
    let shop = Service::start(with_yaml(SHOP).redis(&down).args(&["--envoy-instances", "2"]));
    let admitted = (0..10).filter(|_| shop.send([descriptor("user=a")]).starts_with("OK"));
    assert_eq!(admitted.count(), 5);
    assert_says(&shop.send([descriptor("user=b").hits(8)]), "OVER");
    assert_eq!(shop.send([descriptor("user=b").hits(0)]), "OVER: over 0/10");

    let open = Service::start(with_yaml(SHOP).redis(&down).args(&["--envoy-on-outage", "allow"]));
    assert!((0..12).all(|_| open.send([descriptor("user=a")]) == "OK: ok"));
}
