//! Rules past a stated size are refused before they are built.

use dripgate::rules::Rules;

const RULE: &str = "[[rule]]\nname = 'api'\nkey = 'identity.user'\nlimits.main = '1/s'\n";

fn rule_with(tiers: usize, overrides: usize) -> String {
    let tiers = (0..tiers).map(|n| format!("tiers.t{n}.main = '2/s'\n"));
    let overrides = (0..overrides).map(|n| format!("overrides.u{n}.main = '3/s'\n"));
    [RULE.to_owned()].into_iter().chain(tiers).chain(overrides).collect()
}

fn refusal(text: &str) -> String {
    text.parse::<Rules>().unwrap_err().message().to_owned()
}

#[test]
fn text_is_held_to_the_size_of_a_file() {
    let text = format!("{RULE}#{}", "x".repeat(16 << 20));
    assert_eq!(refusal(&text), "rules is over 16 MiB, the most for rules");
}

#[test]
fn tiers_and_overrides_cannot_multiply_without_bound() {
    assert!(rule_with(256, 2).parse::<Rules>().is_ok());
    assert_eq!(refusal(&rule_with(257, 0)), "a rule has at most 256 tiers");
    let two_halves = rule_with(249, 1000) + &rule_with(249, 1001).replace("api", "other");
    assert_eq!(refusal(&two_halves), "the rules have over 500000 overrides");
}

#[test]
fn an_overlong_name_does_not_crowd_the_cause_out_of_its_report() {
    let error = RULE.replace("api", &"a".repeat(1000)).parse::<Rules>().unwrap_err();
    assert!(error.to_string().contains("cannot be the name of a rule"), "{error}");
}

#[test]
fn a_guard_is_in_use_whatever_the_letter_case_of_its_name() {
    let text = format!("{RULE}{}match = '/**'\nguard = 'API'", RULE.replace("api", "other"));
    assert_eq!(text.parse::<Rules>().unwrap().warnings(), [""; 0]);
}

#[test]
fn too_many_limits_are_refused_before_any_tier_searches_them() {
    let limits: String = (0..32).map(|n| format!("limits.l{n} = '1/s'\n")).collect();
    let message = refusal(&format!("{RULE}{limits}tiers.gold.unknown = '2/s'"));
    assert!(message.contains("more than 32 limits"), "{message}");
}

/// The size of the first limit for a key.
fn size_for(rules: &Rules, rule: &str, key: &[&str]) -> u64 {
    let rule = rules.get(rule).unwrap();
    rule.policy(None, &rule.key(key)).unwrap().limits()[0].settings().unwrap().capacity
}

#[test]
fn equal_limits_share_one_policy() {
    let rules: Rules = (rule_with(2, 2) + "overrides.other.main = '2/s'").parse().unwrap();
    let rule = rules.get("api").unwrap();
    let policy = |tier, key| rule.policy(tier, &rule.key(&[key])).unwrap();
    assert!(std::ptr::eq(policy(None, "u0"), policy(Some("t1"), "u1")));
    assert!(std::ptr::eq(policy(None, "other"), policy(Some("t0"), "anyone")));
}

#[test]
fn thousands_of_overrides_are_read_in_every_spelling() {
    let pairs: String = (1..5000).map(|n| format!("u{n}.main = '{n}/s' # [\r\n")).collect();
    let text = format!(
        "{RULE}limits.day = '9/day'\noverrides.far.main = '7/s'\n{}\
         \"overrides\" . 'f\u{61}r'.day = {{\n rate = '8/day' }}\n\
         [[rule]]\nname = 'pairs'\nkey = ['identity.org', 'identity.user']\n\
         [rule.overrides.acme]\n{pairs}[rule.limits]\nmain = '1/s'\n\
         [rule.overrides.other.bob]\nmain = '6/s'",
        rule_with(0, 5000).replace(RULE, "")
    );
    let rules: Rules = text.parse().unwrap();
    assert_eq!(rules.iter().map(|it| it.overrides().count()).collect::<Vec<_>>(), [5001, 5000]);
    assert!((1..5000).all(|n| size_for(&rules, "pairs", &["acme", &format!("u{n}")]) == n));
    assert_eq!(size_for(&rules, "pairs", &["other", "bob"]), 6);
    let api = rules.get("api").unwrap();
    let far = api.policy(None, &api.key(&["far"])).unwrap().limits();
    assert_eq!(Vec::from_iter(far.iter().map(|it| it.settings().unwrap().capacity)), [7, 8]);
}

#[test]
fn an_unclosed_override_among_thousands_is_reported_where_it_is() {
    let (limits, unclosed) = ("limits.main = '1/s'\n", "overrides.x = { main = '4/s'\n");
    let text = rule_with(0, 5000).replace(limits, "") + unclosed + limits;
    assert!(text.parse::<Rules>().unwrap_err().line().unwrap() > 5000);
}

#[test]
fn a_fault_among_thousands_of_overrides_is_reported_as_among_a_few() {
    for fault in ["u1.main = '4/s'", "x.main = '4/sek'", "x.mian = '4/s'", "x.main = '4/s", "x = ["]
    {
        let [few, many] = [2, 5000].map(|count| {
            let text = format!("{}overrides.{fault}\n", rule_with(0, count));
            let error = text.parse::<Rules>().unwrap_err();
            (error.message().to_owned(), error.line().unwrap() - count, error.column())
        });
        assert_eq!(few, many, "{fault}");
    }
}
