//! The settings of Envoy's files that change what is reported, and no decision.

use prost_types::value::Kind;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::assert_says;
use crate::support::envoy::{Request, Service, YEAR, descriptor, request, with_yaml};

const COUNTED: &str = "
domain: shop
descriptors:
  - {key: plain, rate_limit: &one {unit: year, requests_per_unit: 1}}
  - {key: api_key, detailed_metric: true, rate_limit: *one}
  - {key: path, value: /a/*, share_threshold: true, detailed_metric: true, rate_limit: *one}
  - {key: plan, descriptors: [{key: user, detailed_metric: true, rate_limit: *one}]}
  - {key: route, value_to_metric: true, descriptors: [{key: user, rate_limit: {unlimited: true}}]}
";

fn counts(shop: &Service) -> Vec<String> {
    let metrics = shop.server.metrics();
    let prefix = "dripgate_envoy_descriptors_total{domain=\"shop\",descriptor=";
    let lines = metrics.lines().filter_map(|line| line.strip_prefix(prefix));
    let mut lines = Vec::from_iter(lines.map(|it| it.replace(['"', '}'], "")));
    lines.sort();
    lines
}

#[test]
fn the_metrics_show_the_values_that_the_files_ask_for() {
    let shop = Service::start(with_yaml(COUNTED));
    assert_eq!(shop.server.api("block", json!({"caller": "name=eve"})).status, 200);
    for text in [
        "plain=1",
        "path=/a/1",
        "plan=free,user=alice",
        "plan=free,user=alice",
        "plan=free,user=eve",
        "plan=free,user=\"\n",
        "route=home,user=alice",
        "route=home,user=bob",
    ] {
        shop.send([descriptor(text)]);
    }
    let expected = [
        "path=/a/*,outcome=allowed 1",
        "plan=free,user=%22%0A,outcome=allowed 1",
        "plan=free,user=alice,outcome=allowed 1",
        "plan=free,user=alice,outcome=refused 1",
        "plan=free,user=eve,outcome=blocked 1",
        "route=home,user,outcome=allowed 2",
    ];
    assert_eq!(counts(&shop), expected);
    shop.send([descriptor("api_key=sk-1234")]);
    assert!(
        counts(&shop)[0].starts_with("api_key=#") && !shop.server.metrics().contains("sk-1234")
    );
}

#[test]
fn a_label_shows_no_listed_key_and_stands_for_one_value() {
    let digest = hex::encode(Sha256::digest("sk-1"));
    let launch =
        with_yaml(COUNTED).file("keys.toml", format!("'sha256:{digest}' = {{ user = 'a' }}"));
    let rules = crate::support::rule("1/day") + "[api_keys]\nfile = 'keys.toml'";
    let shop = Service::start(launch.file("limits.toml", rules).args(&["limits.toml"]));
    for value in ["sk-1", r"a\b", r"a\\b", "a,user=b"] {
        let mut call = descriptor("route=,user=a");
        call.entries[0].value = value.into();
        shop.send([call]);
    }
    let masked = format!("(API-key:{})", &digest[..12]);
    let shown = [&masked, "a%2Cuser%3Db", "a%5C%5Cb", "a%5Cb"];
    assert_eq!(counts(&shop), shown.map(|it| format!("route={it},user,outcome=allowed 1")));
}

#[test]
fn clients_cannot_make_series_without_end() {
    let shop = Service::start(with_yaml(COUNTED));
    for call in 0..5 {
        shop.send((0..250).map(|it| descriptor(&format!("route={call}-{it},user=a"))));
    }
    shop.send([descriptor("route=0-0,user=b"), descriptor("plan=free,user=a")]);
    let counts = counts(&shop);
    assert_eq!(counts.len(), 1002);
    for line in ["route,user,outcome=allowed 250", "route=0-0,user,outcome=allowed 2", "plan=free"]
    {
        assert_says(&counts.join("\n"), line);
    }
}

fn to_json(value: prost_types::Value) -> Value {
    match value.kind.unwrap() {
        Kind::NullValue(_) => Value::Null,
        Kind::BoolValue(it) => it.into(),
        Kind::NumberValue(it) => it.into(),
        Kind::StringValue(it) => it.into(),
        Kind::ListValue(it) => it.values.into_iter().map(to_json).collect(),
        Kind::StructValue(it) => it.fields.into_iter().map(|(k, v)| (k, to_json(v))).collect(),
    }
}

#[test]
fn under_a_flag_answers_carry_the_metadata_of_the_limits_that_passed() {
    let yaml = "
domain: shop
descriptors:
  - key: user
    rate_limit: &many {unit: year, requests_per_unit: 99}
    metadata: {owner: {team: red}, tags: [a, 1.5, true], 7: first}
  - key: backend_name
    descriptors:
      - {key: tenant, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 2}}
      - {key: pool, quota_mode: true, rate_limit: *many, metadata: {owner: {site: eu}, 7: second}}
";
    let metadata = |shop: &Service, request| {
        let answer = shop.try_send(request).unwrap().dynamic_metadata;
        answer.map(|it| to_json(Kind::StructValue(it).into()))
    };
    let model = || ["user=a", "backend_name=x,tenant=a", "backend_name=x,pool=all"].map(descriptor);
    assert_eq!(metadata(&Service::start(with_yaml(yaml)), request(model())), None);

    let shop = Service::start(with_yaml(yaml).args(&["--envoy-dynamic-metadata"]));
    let expected = json!({
        "domain": "shop",
        "hitsAddend": 2.0,
        "descriptors": [
            {"entries": ["user=a"]},
            {"entries": ["backend_name=x", "tenant=a"]},
            {"entries": ["backend_name=x", "pool=all"]},
        ],
        "metadata": {"owner": {"team": "red", "site": "eu"}, "tags": ["a", 1.5, true], "7": "first"},
        "passedBackends": [{"backend_name": "x", "model_name_override": ""}],
    });
    assert_eq!(metadata(&shop, Request { hits_addend: 2, ..request(model()) }), Some(expected));

    // The tenant's quota on x is spent, so its pool is not offered either.
    let other = [descriptor("backend_name=y,tenant=a"), descriptor("own=1").hits(3).limit(5, YEAR)];
    let answer = metadata(&shop, request(model().into_iter().chain(other))).unwrap();
    assert_eq!(answer["metadata"]["owner"], json!({"team": "red"}));
    assert_eq!(answer["passedBackends"], json!([{"backend_name": "y", "model_name_override": ""}]));
    let own =
        json!({"entries": ["own=1"], "hitsAddend": 3.0, "limit": "requests_per_unit:5 unit:YEAR"});
    assert_eq!(answer["descriptors"][4], own);
}
