use serde_json::Value;

use crate::command::{Folder, hit, line, replay};
use crate::support::{assert_says, rule};

fn address(client: u64) -> String {
    format!("198.18.{}.{}", client / 256, client % 256)
}

fn sizes(report: &Value) -> &[Value] {
    report["rules"][0]["suggestions"][0]["untouched"].as_array().unwrap()
}

#[test]
fn it_gives_the_limits_for_99_percent_999_in_a_thousand_and_all() {
    let burst = |client| match client {
        0 => 50,
        1..10 => 20,
        10..20 => 7,
        _ => 1,
    };
    let log: String =
        (0..1000).map(|client| hit(0, &address(client)).repeat(burst(client))).collect();
    let report = replay(&rule("5/min"), &log, "--suggest");
    assert_eq!(Vec::from_iter(sizes(&report).iter().map(|it| &it["count"])), [7, 20, 50]);
    let text = Folder::new(&rule("5/min"))
        .file("log", log)
        .run("replay limits.toml --suggest <log")
        .exits(0);
    assert_says(&text, "main   7/minute        20/minute  50/minute  5/minute");
}

#[test]
fn under_every_algorithm_the_suggestion_is_enough_and_one_less_is_not() {
    let mut seed = 7u64;
    let mut random = |below: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) % below
    };
    let mut request = |number: i64| {
        let (client, status) = (random(200) * random(200) / 200, [200, 404][random(2) as usize]);
        line(number / 5, &address(client), "GET /", status)
    };
    let log: String = (0..2500).map(&mut request).collect();
    for limit in [
        "'N/min'",
        "'N/min'\ncost = 3",
        "'N/min'\nrefund_on = [404]",
        "{ rate = 'N/min', capacity = DOUBLE }",
        "{ rate = 'N/min', refill = 'interval' }",
        "{ rate = 'N/min', algorithm = 'fixed-window' }",
        "{ rate = 'N/day', time_zone = 'Asia/Tokyo' }",
        "{ rate = 'N/min', algorithm = 'sliding-log' }",
        "{ rate = 'N/min', algorithm = 'sliding-counter' }",
        "{ rate = 'N/min', algorithm = 'leaky-bucket' }",
    ] {
        let rules = |count: u64| {
            let limit =
                limit.replace('N', &count.to_string()).replace("DOUBLE", &(2 * count).to_string());
            format!("[[rule]]\nname = 'all'\nmatch = ['/**']\nlimits.main = {limit}")
        };
        let report = replay(&rules(5), &log, "--suggest");
        let clients = report["rules"][0]["clients"].as_u64().unwrap();
        let touched = |count| {
            replay(&rules(count), &log, "")["rules"][0]["refused_clients"].as_u64().unwrap()
        };
        for (size, most_touched) in [(0, clients / 100), (2, 0)] {
            let count = sizes(&report)[size]["count"].as_u64().unwrap();
            assert!(touched(count) <= most_touched, "{limit}: {count} is not enough");
            assert!(touched(count - 1) > most_touched, "{limit}: {count} is not the smallest");
        }
    }
}

#[test]
fn a_caller_with_limits_of_its_own_has_no_say() {
    let rules = rule("5/min") + "overrides.'192.0.2.1'.main = '500/min'";
    let log = hit(0, "192.0.2.1").repeat(100) + &hit(0, "192.0.2.2").repeat(3);
    assert_eq!(sizes(&replay(&rules, log, "--suggest"))[2]["setting"], "3/minute");
}

#[test]
fn there_is_no_suggestion_where_no_size_would_do() {
    let rules = rule("5/min").replace("'5/min'", "{ rate = '5/min', initial_tokens = 0 }");
    assert_eq!(sizes(&replay(&rules, hit(0, "192.0.2.1"), "--suggest"))[2]["count"], Value::Null);
}

#[test]
fn it_says_when_one_client_of_few_sets_every_figure() {
    let log = hit(0, "192.0.2.1") + &hit(0, "192.0.2.2").repeat(50);
    let text = Folder::new(&rule("5/min")).file("log", log).run("replay limits.toml log --suggest");
    assert_says(&text.exits(0), "the figure for all is set by 192.0.2.2.");
    assert_says(&text.exits(0), "too few clients for 99% or 99.9%");
}
