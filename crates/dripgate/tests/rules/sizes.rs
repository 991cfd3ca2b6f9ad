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
