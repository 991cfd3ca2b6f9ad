use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::json;

use crate::support::{Dripgate, Launch, Wire, assert_says, gateway, rule};

const RELOADED: &str = "reloaded rules=";

fn remaining(server: &Dripgate, key: &str) -> u64 {
    server.api("inspect", json!({"rule": "all", "key": key})).json()["remaining"].as_u64().unwrap()
}

#[test]
fn a_saved_file_applies_and_a_bad_one_leaves_the_old_rules() {
    let server = Launch::rules(&rule("10/day")).start();
    server.api("consume", json!({"rule": "all", "key": "alice", "cost": 8}));
    for (failures, bad) in [rule("10/dya"), String::new()].into_iter().enumerate() {
        fs::write(server.path("limits.toml"), bad).unwrap();
        server.wait_for_log("old rules stay", failures + 1);
        assert_eq!(remaining(&server, "alice"), 2);
    }
    assert_says(&server.output(), "limits.toml:4:");
    fs::remove_file(server.path("limits.toml")).unwrap();
    server.wait_for_log("cannot read limits.toml", 1);

    fs::write(server.path("limits.toml"), rule("20/day")).unwrap();
    server.wait_for_log(RELOADED, 1);
    assert_eq!(remaining(&server, "alice"), 12);
    assert_says(&server.metrics(), "dripgate_reloads_total{outcome=\"ok\"} 1");
}

#[test]
fn a_config_map_update_is_noticed() {
    let launch = Launch::new(&["limits.toml"]);
    for (version, rate) in [("..1", "10/day"), ("..2", "20/day")] {
        fs::create_dir(launch.path(version)).unwrap();
        fs::write(launch.path(version).join("limits.toml"), rule(rate)).unwrap();
    }
    symlink("..1", launch.path("..data")).unwrap();
    symlink("..data/limits.toml", launch.path("limits.toml")).unwrap();
    let server = launch.start();

    symlink("..2", server.path("..data_tmp")).unwrap();
    fs::rename(server.path("..data_tmp"), server.path("..data")).unwrap();
    server.wait_for_log(RELOADED, 1);
    assert_eq!(remaining(&server, "alice"), 20);
}

#[test]
fn a_hundred_reloads_under_load_fail_no_request_and_lose_no_usage() {
    let window = |size: u64| {
        rule("?").replace("'?'", &format!("{{ rate = '{size}/day', algorithm = 'sliding-log' }}"))
    };
    let (server, _upstream) = gateway(&window(100_000));
    let done = AtomicBool::new(false);
    let load = || {
        let (mut wire, mut sent) = (Wire::to(server.gateway), 0);
        while !done.load(Ordering::Relaxed) && sent < 20_000 {
            assert_eq!(wire.exchange(&server.get("/").method("POST").body("a")).status, 200);
            sent += 1;
        }
        sent
    };
    let sent: u64 = thread::scope(|scope| {
        let clients = [(); 4].map(|()| scope.spawn(load));
        for reload in 1..=100 {
            fs::write(server.path("next"), window(100_000 - reload as u64)).unwrap();
            fs::rename(server.path("next"), server.path("limits.toml")).unwrap();
            server.process.hang_up();
            server.wait_for_log(RELOADED, reload);
        }
        done.store(true, Ordering::Relaxed);
        clients.map(|client| client.join().unwrap()).iter().sum()
    });
    assert!(sent > 0);
    testkit::wait_until("the last rules apply", || remaining(&server, "someone else") == 99_900);
    assert_eq!(remaining(&server, "127.0.0.1"), 99_900 - sent);
}
