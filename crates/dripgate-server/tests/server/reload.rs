use std::fs::{self, File};
use std::io::Write;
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
    assert_says(&server.metrics(), "dripgate_rules_stale 1\n");

    fs::write(server.path("limits.toml"), rule("20/day")).unwrap();
    server.wait_for_log(RELOADED, 1);
    assert_eq!(remaining(&server, "alice"), 12);
    assert_says(&server.metrics(), "dripgate_reloads_total{outcome=\"ok\"} 1");
    assert_says(&server.metrics(), "dripgate_rules_stale 0\n");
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

const WAITING: &str = "still open for writing";

fn named(name: &str, rate: &str) -> String {
    rule(rate).replace("all", name)
}

#[test]
fn half_of_a_file_is_not_loaded_on_sighup_either() {
    let login = named("login", "1/day");
    let server = Launch::rules(&(rule("10/day") + &login)).start();
    let log_in = server.call("consume", &json!({"rule": "login", "key": "alice"}));
    assert_eq!(log_in.statuses(), [200, 429]);

    for (round, is_made_anew) in [(1, false), (2, true)] {
        if is_made_anew {
            fs::remove_file(server.path("limits.toml")).unwrap();
        }
        let mut file = File::create(server.path("limits.toml")).unwrap();
        file.write_all(rule(&format!("{round}/day")).as_bytes()).unwrap();
        server.process.hang_up();
        server.wait_for_log(WAITING, round);
        assert_eq!(log_in.send().status, 429);
        file.write_all(login.as_bytes()).unwrap();
        drop(file);
        testkit::wait_until("the whole file applies", || remaining(&server, "bob") == round as u64);
        assert_eq!(log_in.send().status, 429);
    }
    assert!(!server.output().contains("removed="), "{}", server.output());
}

#[test]
fn the_start_waits_for_a_writer_who_began_before_it() {
    let launch = Launch::new(&["limits.toml"]);
    let (mut file, output) =
        (File::create(launch.path("limits.toml")).unwrap(), launch.path("output"));
    file.write_all(named("first", "1/day").as_bytes()).unwrap();
    let writer = thread::spawn(move || {
        let is_waiting = || fs::read_to_string(&output).is_ok_and(|it| it.contains(WAITING));
        testkit::wait_until("the server waits", is_waiting);
        file.write_all(rule("7/day").as_bytes()).unwrap();
    });
    assert_eq!(remaining(&launch.start(), "alice"), 7);
    writer.join().unwrap();
}

#[test]
fn a_reload_names_the_rules_that_it_added_changed_and_removed() {
    let same = named("same", "1/s") + "overrides.'192.0.2.1'.main = '2/s'\n";
    let server = Launch::rules(&(rule("1/s") + &same + &named("old", "1/s"))).start();
    let next = named("new", "1/s") + &same + &rule("1/s") + "allow = '10.0.0.0/8'";
    fs::write(server.path("limits.toml"), next).unwrap();
    server.wait_for_log(r#"reloaded rules=3 added="new" changed="all" removed="old""#, 1);
}

#[test]
fn a_key_file_that_is_empty_or_half_written_revokes_nothing() {
    let entry = |digit: &str, user| {
        format!("'sha256:{}' = {{ user = '{user}', tier = 'gold' }}\n", digit.repeat(64))
    };
    let rules = rule("1/day")
        + "key = 'identity.user'\ntiers.gold.main = '5/day'\n[api_keys]\nfile = 'keys.toml'";
    let server = Launch::rules(&rules).file("keys.toml", entry("a", "alice")).start();
    fs::write(server.path("keys.toml"), "# none\n").unwrap();
    server.wait_for_log("write `allow_empty = true`", 1);
    assert_eq!(remaining(&server, "alice"), 5);

    let mut file = File::create(server.path("keys.toml")).unwrap();
    file.write_all(entry("b", "bob").as_bytes()).unwrap();
    server.wait_for_log(WAITING, 1);
    assert_eq!(remaining(&server, "alice"), 5);
    drop(file);

    fs::write(server.path("keys.toml"), "allow_empty = true").unwrap();
    testkit::wait_until("no key is left", || {
        ["alice", "bob"].iter().all(|user| remaining(&server, user) == 1)
    });
}

#[test]
fn a_long_key_file_is_read_whole_and_its_faults_are_placed() {
    let entry = |n| format!("'sha256:{n:064x}'.user = 'u{n}'\n'sha256:{n:064x}'.tier = 'gold'\n");
    let keys: String = (0..1500).map(entry).collect();
    let rules = rule("1/day")
        + "key = 'identity.user'\ntiers.gold.main = '5/day'\n[api_keys]\nfile = 'keys.toml'";
    let launch = |keys: &str| Launch::rules(&rules).file("keys.toml", keys);
    let server = launch(&keys).start();
    assert_eq!(["u0", "u500", "u501", "u1499"].map(|user| remaining(&server, user)), [5; 4]);
    let apart =
        format!("'sha256:{0:064x}'.user = 'far'\n{keys}'sha256:{0:064x}'.tier = 'gold'", 9999);
    assert_eq!(remaining(&launch(&apart).start(), "far"), 5);
    assert_says(&launch(&(keys + &entry(0))).failure(), "line 3001 repeats a key");
}
