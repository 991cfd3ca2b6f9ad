//! A primary and a replica under three sentinels.

use testkit::{Redis, Sentinel, wait_until};

use crate::access::{assert_limits, assert_says, refusal};
use crate::harness::{Client, PATIENT, PLENTY, keys};
use crate::keys::{assert_a_crowd_shares_one_limit, assert_a_script_flush_goes_unnoticed};

/// Orders a failover under load, and sees the calls move while the old primary still takes writes.
fn assert_a_failover_is_followed(group: &Sentinel, url: &str) {
    let (old, new) = (group.primary(), group.replica());
    // Otherwise the sentinels would demote it in the end, and its errors would give the game away.
    old.run("ACL SETUSER default -slaveof -replicaof");
    let load = Client::connect(url, PATIENT, PLENTY).load(&keys(4));
    load.wait_for_decisions();
    group.fail_over();
    wait_until("calls reach the new primary", || new.info("cmdstat_evalsha").is_some());
    load.wait_for_decisions();
    assert!(old.is_primary());

    let outcome = load.stop();
    assert!(outcome.tallies.iter().all(|tally| tally.failed == 0), "{:?}", outcome.tallies);
    outcome.assert_never_overcharged();
}

#[test]
fn limits_are_exact() {
    let group = Sentinel::start();
    assert_a_crowd_shares_one_limit(&group.url());
    assert_a_script_flush_goes_unnoticed(&group.url(), group.nodes());
}

#[test]
fn a_demoted_primary_whose_connections_stay_open_is_left() {
    let group = Sentinel::start();
    assert_a_failover_is_followed(&group, &group.url());
}

#[test]
fn a_failover_is_found_by_polling_if_its_announcement_is_missed() {
    let group = Sentinel::start();
    for sentinel in group.sentinels() {
        sentinel
            .run("ACL SETUSER deaf on >secret +sentinel|master +sentinel|get-master-addr-by-name");
    }
    let url = format!("{}?sentinel_username=deaf&sentinel_password=secret", group.url());
    assert_a_failover_is_followed(&group, &url);
}

#[cfg(feature = "redis-tls")]
#[test]
fn usage_outlives_a_killed_primary_behind_tls_and_two_passwords() {
    let group = Redis::builder().tls().password("data").sentinel_password("watch").start_sentinel();
    let url = format!("{}&ca_cert={}", group.url(), group.certificates().ca_file().display());
    let client = Client::connect(&url, PATIENT, 10);
    assert_eq!(client.take("key", 4).unwrap().remaining(), 6);
    let (old, new) = (group.primary(), group.replica());
    new.wait_to_catch_up_with(old);

    let load = Client::connect(&url, PATIENT, PLENTY).load(&keys(4));
    old.kill();
    group.set_down_after(std::time::Duration::from_millis(500));
    group.wait_for_primary(new);
    load.wait_for_decisions();
    load.stop().assert_never_overcharged();
    assert_eq!(client.used("key"), 4);
}

#[test]
fn a_sentinel_that_missed_the_failover_is_overruled() {
    let (current, behind) = (Sentinel::start(), Sentinel::start());
    current.fail_over();
    let [informed, lagging] = [&current, &behind].map(|group| group.sentinels()[0].address());
    let url = format!("redis+sentinel://{lagging},{informed},{lagging}/{}", Sentinel::NAME);
    let load = Client::connect(&url, PATIENT, PLENTY).load(&keys(4));
    wait_until("calls reach the newer primary", || current.primary().query::<u64>("DBSIZE") == 4);
    load.wait_for_decisions();

    current.sentinels()[0].kill();
    let strays = behind.primary().info("cmdstat_evalsha");
    // Long enough for every sentinel to be polled twice.
    std::thread::sleep(std::time::Duration::from_millis(600));
    assert_eq!(behind.primary().info("cmdstat_evalsha"), strays);
}

#[test]
fn one_sentinel_is_enough_to_start_and_none_to_go_on() {
    let group = Sentinel::start();
    group.sentinels()[0].kill();
    group.sentinels()[1].freeze();
    let client = Client::connect(&group.url(), PATIENT, PLENTY);
    let load = client.load(&keys(4));
    load.wait_for_decisions();
    group.sentinels()[2].kill();
    load.wait_for_decisions();
    load.stop().assert_exact();
}

#[test]
fn mistakes_in_a_sentinel_url_fail_the_start_and_say_what_is_wrong() {
    let group = Redis::builder().password("hunter2").sentinel_password("hunter3").start_sentinel();
    let url = group.url();
    assert_limits(&url);
    let (sentinel, primary) = (group.sentinels()[0].address(), group.primary().address());
    for (wrong, words) in [
        (url.replace(Sentinel::NAME, "other"), "no service named \"other\""),
        (url.replace("hunter2", "hunter4"), &format!("{primary} rejects")),
        (url.replace("hunter3", "hunter4"), "sentinel_password"),
        (url.replace("?sentinel_password=hunter3", ""), "sentinel_password"),
        (format!("redis://:hunter3@{sentinel}"), "is a Sentinel"),
        (format!("redis+sentinel://{primary}/name?sentinel_password=hunter2"), "not a Sentinel"),
    ] {
        assert_says(refusal(&wrong), words);
    }
}
