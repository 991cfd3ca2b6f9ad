use std::fs;
use std::process::Command;

use serde_json::json;

use crate::command::Ran;
use crate::support::{Launch, assert_says, repository, rule};

#[test]
fn promtool_accepts_the_alerts_and_their_tests_pass() {
    for arguments in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]] {
        let mut promtool = Command::new("promtool");
        promtool.args(arguments).current_dir(repository().join("deploy/prometheus"));
        assert_says(&Ran::of(&mut promtool).exits(0), "SUCCESS");
    }
}

#[test]
fn the_server_has_every_metric_that_an_alert_reads() {
    let server = Launch::rules(&rule("1/day")).start();
    server.call("consume", &json!({"rule": "all", "key": "alice"})).statuses::<2>();
    let (metrics, alerts) = (server.metrics(), repository().join("deploy/prometheus/alerts.yml"));
    let alerts = fs::read_to_string(alerts).unwrap();
    let words = alerts.split(|it: char| !it.is_ascii_lowercase() && it != '_');
    let names = Vec::from_iter(words.filter(|word| word.starts_with("dripgate_")));
    assert!(names.len() >= 4);
    names.iter().for_each(|name| assert_says(&metrics, &format!("# TYPE {name} ")));
}
