//! Limits and policies in other programs' settings.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use dripgate::rules::Rules;
use dripgate::{Calendar, DAY, HOUR, Limit, MINUTE, OnOutage, Policy, Rate, SECOND};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// Asserts that the value is written as `json`, and comes back from that and from TOML.
#[track_caller]
fn spells<T: Serialize + DeserializeOwned + Debug>(value: T, json: serde_json::Value) {
    assert_eq!(serde_json::to_value(&value).unwrap(), json);
    let from_json: T = serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap();
    let toml = toml::to_string(&BTreeMap::from([("it", &value)])).unwrap();
    let from_toml: BTreeMap<String, T> = toml::from_str(&toml).unwrap();
    for read in [&from_json, &from_toml["it"]] {
        assert_eq!(format!("{read:?}"), format!("{value:?}"));
    }
}

#[test]
fn every_kind_of_limit_comes_back_as_it_was_and_displays_its_settings() {
    for (limit, json, text) in [
        ("100/min".parse().unwrap(), json!("100/minute"), "100/minute"),
        (
            Limit::token_bucket("burst")
                .refill_intervally(10, SECOND)
                .capacity(50)
                .initial_tokens(0),
            json!({"name": "burst", "rate": "10/second", "capacity": 50, "refill": "interval", "initial_tokens": 0}),
            "burst: 10/second, capacity 50, refill interval, initial_tokens 0",
        ),
        (
            Limit::sliding_log("log", 5, 15 * MINUTE).counts_calls(),
            json!({"name": "log", "rate": "5/15m", "algorithm": "sliding-log", "counts": "calls"}),
            "log: 5/15m, sliding-log, counts calls",
        ),
        (
            Limit::leaky_bucket("pace", 1_000_000_000_000, DAY).queue(0),
            json!({"name": "pace", "rate": "1000000000000/day", "algorithm": "leaky-bucket", "queue": 0}),
            "pace: 1000000000000/day, leaky-bucket, queue 0",
        ),
        (
            Limit::calendar_window("quota", 9, Calendar::Month, "Europe/Paris"),
            json!({"name": "quota", "rate": "9/month", "time_zone": "Europe/Paris"}),
            "quota: 9/month, time_zone Europe/Paris",
        ),
        (Limit::in_flight("open", 4), json!({"name": "open", "in_flight": 4}), "open: in_flight 4"),
    ] {
        assert_eq!(limit.to_string(), text);
        spells(limit, json);
    }
    spells(Rate { count: 3, period: 90 * SECOND }, json!("3/90s"));
    spells(OnOutage::Error, json!("error"));
    spells(OnOutage::Local { instances: 1 }, json!("local"));
    spells(OnOutage::Local { instances: 3 }, json!({"on_outage": "local", "instances": 3}));
}

#[test]
fn a_limit_without_a_name_is_named_for_its_period() {
    for (json, name) in [
        (json!({"rate": "5/min", "capacity": 9}), "minute"),
        (json!({"rate": "5/month", "time_zone": "UTC"}), "month"),
        (json!({"in_flight": 5}), "in_flight"),
    ] {
        assert_eq!(serde_json::from_value::<Limit>(json).unwrap().name(), name);
    }
}

#[test]
fn a_policy_is_spelt_as_a_rule_is() {
    let limits = ["100/min".parse().unwrap(), Limit::in_flight("open", 4)];
    let policy =
        Policy::builder("api", limits).ban(HOUR).on_outage(OnOutage::Local { instances: 3 });
    let policy = policy.build().unwrap();
    let rules: Rules =
        format!("[rule]\n{}", toml::to_string(&policy).unwrap().replace("\n[", "\n[rule."))
            .parse()
            .unwrap();
    assert_eq!(
        rules.get("api").unwrap().policy(None, &"alice".into()).unwrap().limits(),
        policy.limits()
    );
    let limits = json!({"minute": "100/minute", "open": {"in_flight": 4}});
    spells(
        policy,
        json!({"name": "api", "ban": "hour", "on_outage": "local", "instances": 3, "limits": limits}),
    );
}

#[test]
fn what_a_rules_file_rejects_is_rejected_in_its_words() {
    for (fields, cause) in [
        (r#""limits": {"a": "100/mnute"}"#, "did you mean \"minute\"?"),
        (r#""limits": {"a": "0/s"}"#, "must be from 1"),
        (r#""limits": {"a": {"rate": "1/s", "capacty": 2}}"#, "did you mean \"capacity\"?"),
        (r#""limits": {"a": {"rate": "1/s", "queue": 2}}"#, "a setting of a leaky-bucket"),
        (r#""limits": {"a": {"rate": "1/s", "capacity": -2}}"#, "a whole number"),
        (r#""limits": {"a": {"rate": "1/s", "capacity": 2.5}}"#, "a whole number"),
        (r#""limits": {"a": {"rate": {"a": {"a": 1}}}}"#, "too deep"),
        (r#""limits": {"a": "1/s", "a": "2/s"}"#, "given twice"),
        (r#""limits": {"a": null}"#, "null"),
        (r#""limits": {}"#, "no limits"),
        (r#""limit": {"a": "1/s"}"#, "did you mean \"limits\"?"),
        (r#""limits": {"a": "1/s"}, "ban": "400d""#, "366 days"),
        (r#""limits": {"a": "1/s"}, "on_outage": "deny", "instances": 2"#, "needs on_outage"),
    ] {
        let error = serde_json::from_str::<Policy>(&format!(r#"{{"name": "api", {fields}}}"#));
        let error = error.unwrap_err().to_string();
        assert!(error.contains(cause), "{fields}: {error}");
    }
    assert!(serde_json::from_value::<Rate>(json!({"in_flight": 1})).is_err());
}

#[test]
fn what_could_not_be_read_back_is_not_written() {
    let too_fine = Limit::fixed_window("fine", 1, Duration::from_micros(1500));
    for limit in [too_fine, Limit::token_bucket("no refill")] {
        assert!(serde_json::to_string(&limit).is_err(), "{limit}");
    }
}
