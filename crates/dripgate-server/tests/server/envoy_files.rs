//! The YAML files of envoyproxy/ratelimit: reading, checking and reloading them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::envoy::{Request, Service, descriptor, request, with_yaml};
use crate::support::{Launch, assert_says, binary};

/// The exit code of `dripgate check` among these files, and all that it wrote.
fn check(files: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("config")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    let output = binary().current_dir(&directory).arg("check").args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn yaml(domain: &str, count: u32) -> String {
    format!(
        "domain: {domain}\ndescriptors:\n- key: user\n  rate_limit: {{unit: year, requests_per_unit: {count}}}\n"
    )
}

#[test]
fn yaml_reads_as_people_write_it() {
    let text = "\u{feff}---
# A comment.
name: from-envoy-gateway
domain: shop
descriptors:
  - key: port
    value: 0443
    rate_limit: &slow
      unit: Year
      requests_per_unit: 1_000
  - key: is_new
    value: True
    rate_limit:
      <<: *slow
      requests_per_unit: 2
  - key: rule
    value:
    shadow_mode: no
    detailed_metric: true
    metadata: {team: [a, {b: 1.5}]}
    rate_limit: *slow
    descriptors:
  - key: open
    rate_limit:
  - key: closed
    rate_limit: {unit: day}
---
";
    let shop = Service::start(with_yaml(&text.replace('\n', "\r\n")).args(&["--limit", "1/day"]));
    shop.expect(&[
        ("port=0443 port=443 is_new=True is_new=true", "OK: ok 999/1000, ok, ok 1/2, ok"),
        ("rule=default open=1", "OK: ok 999/1000, ok"),
        ("closed=1", "OVER: over 0/0"),
    ]);
    assert!(!shop.server.output().contains("shop.yaml:"), "{}", shop.server.output());

    let customers =
        (0..500).map(|it| format!("- {{key: customer, value: {it}, rate_limit: *gold}}\n"));
    let text =
        yaml("shop", 5).replace("rate_limit:", "rate_limit: &gold") + &String::from_iter(customers);
    Service::start(with_yaml(&text)).expect(&[("customer=499", "OK: ok 4/5")]);
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_the_cause() {
    for (descriptors, phrase) in [
        ("- {key: a, key: b}", "duplicate"),
        ("- key: a\n---\ndomain: mail", "document"),
        ("- value: a", "a.yaml:3: the descriptor has no `key`"),
        (
            "- {key: a, value: b}\n- {key: a, value: b}",
            "a.yaml:4: duplicate descriptor (shop: a=b)",
        ),
        ("- {key: a}\n- {key: a, value: ''}", "duplicate descriptor"),
        ("- {key: a, value: b*}\n- {key: a, value: b*}", "duplicate descriptor"),
        ("- key: a\n  rate_limit: {unit: minutes}", "a.yaml:4: the `unit` is \"minutes\""),
        ("- {key: a, rate_limit: {requests_per_unit: 5}}", "must be one of second, minute"),
        ("- {key: a, rate_limit: {unlimited: true, unit: day}}", "takes no `unit`"),
        ("- {key: a, rate_limit: {unit: day, requests_per_unit: -1}}", "line 3"),
        ("- {key: api_key, value: hush}\n- {key: api_key, value: hush}", "api_key=#"),
        ("- {key: a, value: Bearer dg_hush}\n- {key: a, value: Bearer dg_hush}", "a=#"),
        ("- {key: api_key, value: hush, rate_limt: {}}", "rate_limt"),
        ("- {key: a, rate_limit: {unit: day, unit_multiplier: 2}}", "unit_multiplier"),
        ("- {key: a, rate_limit: {unit: day, replaces: [{name: ''}]}}", "has no `name`"),
        (
            "- {key: a, rate_limit: {unit: day, name: n, replaces: [{name: n}]}}",
            "`replaces` itself",
        ),
        ("- {key: a, value: b, share_threshold: true}", "needs a `value` with a *"),
        (&format!("- {}", "{key: a, descriptors: [".repeat(10_000)), "a.yaml"),
        (&format!("- {{{}: b}}", "a".repeat(10_000)), "unknown field `aaa"),
    ] {
        let text = format!("domain: shop\ndescriptors:\n{descriptors}\n");
        let (code, output) = check(&[("a.yaml", &text)], &["a.yaml"]);
        assert_eq!(code, 1, "{output}");
        assert_says(&output, phrase);
        assert!(output.len() < 2000 && !output.contains("hush"), "{output}");
    }
    assert_says(&check(&[("a.yaml", "descriptors: []")], &["a.yaml"]).1, "a.yaml has no `domain`");
    assert_says(&check(&[], &["config"]).1, "config holds no files");
}

#[test]
fn check_lists_each_limit_with_its_rule() {
    let second = "domain: shop
descriptors:
  - {key: path, value: /a/*, rate_limit: {unit: minute, requests_per_unit: 1000, shadow_mode: true}}
  - {key: path, value: /A/*, shadow_mode: true, rate_limit: {unit: minute}}
  - {key: plan, value: gold, descriptors: [{key: user, rate_limit: {unlimited: true}}]}
";
    let (first, rules) = (yaml("shop", 5), "[[rule]]\nname = 'shop-user'\nlimits.main = '1/s'");
    let files = [
        ("config/a", &*first),
        ("config/b.yaml", second),
        ("config/b.yaml~", "["),
        ("limits.toml", rules),
    ];
    assert_says(&check(&files, &["config"]).1, "both have the domain \"shop\"");
    let (code, output) = check(&files, &["config", "--envoy-merge-domains", "--strict"]);
    assert_eq!(code, 3);
    for phrase in [
        "shop: user\n  5 per year, as rule shop-user\n",
        "shop: path=/a/*\n  1,000 per minute, as rule shop-path--a-",
        "0 per minute, as shadow rule shop-path--a-",
        "shop: plan=gold, user\n  unlimited\n",
        "config is valid: 4 limits, 1 warning.",
        "config/b.yaml:3: `shadow_mode` has no effect at this depth",
    ] {
        assert_says(&output, phrase);
        assert!(output.len() < 2000, "{output}");
    }
    assert_says(
        &check(&files, &["limits.toml", "--envoy-config", "config/a"]).1,
        "needs another name",
    );
}

/// Changes a directory as Kubernetes does a mounted ConfigMap.
fn mount(directory: &Path, version: &str, files: &[(&str, &str)]) {
    fs::create_dir_all(directory.join(version)).unwrap();
    files
        .iter()
        .for_each(|(name, text)| fs::write(directory.join(version).join(name), text).unwrap());
    symlink(version, directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
    for (name, _) in files.iter().filter(|(name, _)| !directory.join(name).exists()) {
        symlink(format!("..data/{name}"), directory.join(name)).unwrap();
    }
}

#[test]
fn a_config_map_reloads_and_keeps_usage() {
    let launch = Launch::new(&["--envoy-config", "config"]);
    let directory = launch.path("config");
    mount(&directory, "..2027_1", &[("shop.yaml", &yaml("shop", 2))]);
    let shop = Service::start(launch);
    shop.expect(&[("user=a", "OK: ok 1/2")]);

    mount(&directory, "..2027_2", &[("shop.yaml", &yaml("shop", 9))]);
    shop.server.wait_for_log("changed=\"shop-user\"", 1);
    shop.expect(&[("user=a", "OK: ok 7/9")]);

    fs::write(directory.join("mail.yaml"), yaml("mail", 4)).unwrap();
    shop.server.wait_for_log("added=\"mail-user\"", 1);
    fs::write(directory.join("mail.yaml"), "domain: [").unwrap();
    shop.server.wait_for_log("not reloaded", 1);
    let mail = Request { domain: "mail".into(), ..request([descriptor("user=a")]) };
    assert_eq!(shop.try_send(mail).unwrap().summary(), "OK: ok 3/4");
}

/// The digests of these two agree in their first eight digits.
#[test]
fn the_limits_of_many_api_keys_have_names_of_their_own() {
    let limit = |key| format!("{{key: api_key, value: {key}, rate_limit: {{unit: day}}}}");
    let text =
        format!("domain: shop\ndescriptors: [{}]", ["k14138", "k59864"].map(limit).join(", "));
    Service::start(with_yaml(&text)).expect(&[("api_key=k14138", "OVER: over 0/0")]);
}
