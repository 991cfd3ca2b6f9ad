//! Rules mean what they say, however they were typed, saved or built.

use dripgate::rules::{Rule, Rules, RulesFile};
use dripgate::{Calendar, DAY, Key, Limit, MINUTE, OnOutage, Policy, SECOND};

fn rule(settings: &str) -> Rule {
    let rules: Rules = format!("[[rule]]\nname = 'api'\n{settings}").parse().unwrap();
    rules.get("api").unwrap().clone()
}

fn described(policy: Option<&Policy>) -> Vec<String> {
    let settings = |limit: &Limit| limit.settings().unwrap();
    let limits = policy.iter().flat_map(|policy| policy.limits()).map(settings);
    limits.map(|limit| format!("{} {}", limit.rate, limit.algorithm)).collect()
}

#[test]
fn every_setting_of_a_limit_can_be_written() {
    let bucket = || Limit::token_bucket("a");
    let calendar = |unit| Limit::calendar_window("a", 9, unit, "Europe/Paris");
    for (written, limit) in [
        ("'100 / Minute'", bucket().refill_greedy(100, MINUTE)),
        ("'100r/m'", bucket().refill_greedy(100, MINUTE)),
        ("'10,000 per day'", bucket().refill_greedy(10_000, DAY)),
        (
            "{ initial_tokens = 15, rate = '9/s', capacity = 2_0, refill = 'interval' }",
            bucket().capacity(20).refill_intervally(9, SECOND).initial_tokens(15),
        ),
        ("{ rate = '9/s', algorithm = 'Fixed_Window' }", Limit::fixed_window("a", 9, SECOND)),
        ("{ rate = '9/s', algorithm = 'sliding counter' }", Limit::sliding_counter("a", 9, SECOND)),
        (
            "{ rate = '9/s', algorithm = 'sliding-log', counts = 'calls' }",
            Limit::sliding_log("a", 9, SECOND).counts_calls(),
        ),
        (
            "{ rate = '9/s', algorithm = 'leaky-bucket', queue = 3 }",
            Limit::leaky_bucket("a", 9, SECOND).queue(3),
        ),
        ("{ rate = '9/day', time_zone = 'Europe/Paris' }", calendar(Calendar::Day)),
        ("{ rate = '9/week', time_zone = 'Europe/Paris' }", calendar(Calendar::Week)),
        ("{ rate = '9 per Month', time_zone = 'Europe/Paris' }", calendar(Calendar::Month)),
    ] {
        assert_eq!(rule(&format!("limits.a = {written}")).base_policy().limits(), [limit]);
    }
}

#[test]
fn an_override_goes_on_top_of_a_tier_and_both_keep_the_algorithm() {
    let rule = rule(
        r#"
        key = ["identity.tenant", "ip"]
        limits.minute = { rate = "1/min", algorithm = "sliding-log" }
        limits.day = "10/day"
        tiers.premium = { minute = "2/min", day = "unlimited" }
        tiers.staff = "unlimited"
        overrides.acme."2001:db8::1".minute = "3/min"
        "#,
    );
    let (other, acme) = (Key::from("other"), rule.key(&["acme", "2001:db8::2"]));
    for (tier, key, limits) in [
        (None, &other, &["1/minute sliding-log", "10/day token-bucket"][..]),
        (Some("premium"), &other, &["2/minute sliding-log"]),
        (Some("staff"), &other, &[]),
        (None, &acme, &["3/minute sliding-log", "10/day token-bucket"]),
        (Some("premium"), &acme, &["3/minute sliding-log"]),
    ] {
        assert_eq!(described(rule.policy(tier, key)), limits, "{tier:?} {key}");
    }
}

#[test]
fn a_rule_rides_out_an_outage_locally_unless_it_says_otherwise() {
    let outage = |more| rule(&format!("limits.a = '1/s'\n{more}")).base_policy().on_outage();
    assert_eq!(outage(""), OnOutage::Local { instances: 1 });
    assert_eq!(outage("instances = 3\non_outage = 'Local'"), OnOutage::Local { instances: 3 });
    assert_eq!(outage("on_outage = 'deny'"), OnOutage::Deny);

    let shortest = Rules::per_address(Policy::new("api", ["1/s".parse().unwrap()]).unwrap());
    assert_eq!(shortest.get("api").unwrap().base_policy().on_outage(), outage(""));
}

const FILE: &str = r#"[client_ip]
trusted_proxies = ["10.0.0.0/8"]

[[rule]]
name = "login"
match = ["POST /login"]
except = ["/login/help"]
hosts = ["example.com"]
key = ["identity.user"]
limits.minute = "5/min"
tiers.premium.minute = "50/min"
overrides.alice.minute = "9/min"
allow = ["192.0.2.0/24"]
cost = 2
cost_header = "x-used"
refund_on = ["2xx", 404]
ban = "15m"
on_outage = "deny"
"#;

#[test]
fn code_builds_the_same_rules_as_a_file() {
    let minute = |count| Limit::token_bucket("minute").refill_greedy(count, MINUTE);
    let login = Rule::builder("login")
        .matching(["POST /login"])
        .except(["/login/help"])
        .hosts(["example.com"])
        .key(["identity.user"])
        .limit(minute(5))
        .tier("premium", [minute(50)])
        .override_for(["alice"], [minute(9)])
        .allow(["192.0.2.0/24"])
        .cost(2)
        .cost_header("X-Used")
        .refund_on(["2xx", "404"])
        .ban(15 * MINUTE)
        .on_outage(OnOutage::Deny);
    let built = Rules::builder().trusted_proxies(["10.0.0.0/8"]).rule(login).build().unwrap();
    assert_eq!(format!("{built:?}"), format!("{:?}", FILE.parse::<Rules>().unwrap()));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let path = format!("{}/windows.toml", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, format!("\u{feff}{}", FILE.replace('\n', "\r\n"))).unwrap();
    let loaded = Rules::load(path).unwrap();
    assert_eq!(format!("{loaded:?}"), format!("{:?}", FILE.parse::<Rules>().unwrap()));
}

#[test]
fn another_program_reads_its_own_sections_with_the_same_errors() {
    #[derive(Debug, serde::Deserialize)]
    struct Sections {
        gateway: Gateway,
    }
    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Gateway {
        upstream: String,
    }
    let read = |more| {
        RulesFile::new("limits.toml", format!("{FILE}{more}")).parse_with::<Sections>(&["gateway"])
    };
    assert_eq!(read("[gateway]\nupstream = 'x'").unwrap().1.gateway.upstream, "x");
    for (more, place, meant) in
        [("[gateway]\nupsteam = 'x'", (20, 1), "upstream"), ("[gatway]", (19, 2), "gateway")]
    {
        let error = read(more).unwrap_err();
        assert_eq!(error.line().zip(error.column()), Some(place));
        assert_eq!(error.help(), Some(&*format!("did you mean {meant:?}?")));
    }
}

#[test]
fn settings_that_can_have_no_effect_are_warned_of() {
    for (settings, warning) in [
        ("match = 'GET /a/b'\nexcept = '/a/**'", Some("can never match")),
        ("match = '/a/**'\nexcept = '/health'", Some("is outside all that it matches")),
        ("", Some("by name")),
        ("match = 'GET /a/'", Some("\"GET /a/**\"")),
        ("match = '/'", Some("\"/**\"")),
        ("match = '/a'\nkey = []\nban = '1h'", Some("everybody banned")),
        ("match = '/a'\nkey = 'identity.Bearer'", Some("identity.Bearer is logged as it is")),
        ("match = '/a'\nkey = ['identity.author', 'identity.token_auth']", None),
        ("match = ['/verify/{jwt}', '/v2/verify/{jwt}']", Some("path.jwt is logged")),
        ("match = ['GET /', '/$metadata', '/Products(1)', '/c++']", None),
        ("match = '/a'\nkey = 'header.u'\ntrusted_headers = 'u'", Some("no proxy is trusted")),
        ("match = '/a/**'\nexcept = ['GET /a/**', '/a/*']", None),
    ] {
        let text = format!("[[rule]]\nname = 'a'\nlimits.a = '1/s'\n{settings}");
        let warnings = text.parse::<Rules>().unwrap().warnings();
        assert_eq!(warnings.len(), usize::from(warning.is_some()), "{warnings:?}");
        assert!(warning.is_none_or(|warning| warnings[0].contains(warning)), "{warnings:?}");
    }
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = ["", "\"", "é", "[", "{", ".", "\n", "\r", "0", "/", "*", "=", "\\", "\u{feff}"];
    for _ in 0..3000 {
        let start = random.usize(..FILE.len());
        let mut text = FILE.to_owned();
        text.replace_range(
            start..FILE.len().min(start + random.usize(..9)),
            pieces[random.usize(..14)],
        );
        if let Err(error) = text.parse::<Rules>() {
            assert!(error.to_string().contains("--> rules"), "{error}");
        }
    }
}

#[test]
fn tiers_are_ordered_as_stated_and_then_from_the_most_generous() {
    let rules: Rules = "
        [[rule]]
        name = 'api'
        limits = { short = '100/min', long = '1000/day', open = { in_flight = 1 } }
        tier_order = 'Held'
        [rule.tiers]
        few.open = 2
        many.open = 20
        quick.short = '1000/min'
        bursty.short = { rate = '1000/min', capacity = 5000 }
        held.long = '1/day'
        steady.long = '100/hour'
        no-quota.long = 'unlimited'
        staff = 'unlimited'"
        .parse()
        .unwrap();
    let order = ["held", "staff", "no-quota", "steady", "bursty", "quick", "many", "few"];
    assert_eq!(rules.get("api").unwrap().tier_order(), order);
}
