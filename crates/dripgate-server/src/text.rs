//! Limits and rules in plain words.

use std::fmt::Display;
use std::time::Duration;

use dripgate::rules::{KeyPart, Rule};
use dripgate::{Algorithm, DAY, HOUR, Limit, LimitSettings, MINUTE, SECOND};
use indicatif::HumanCount;

/// What the keys that `dripgate api-key` makes begin with.
pub(crate) const KEY_PREFIX: &str = "dg_";

pub(crate) fn settings(limit: &Limit) -> LimitSettings {
    limit.settings().expect("a limit that has no slots has a rate")
}

/// `1 request`, `2,000 requests`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub(crate) fn listed(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// `1 minute`, `90 seconds`: exact, in the largest unit that divides it.
pub(crate) fn length(duration: Duration) -> String {
    let millisecond = Duration::from_millis(1);
    [
        (DAY, "day"),
        (HOUR, "hour"),
        (MINUTE, "minute"),
        (SECOND, "second"),
        (millisecond, "millisecond"),
    ]
    .into_iter()
    .find(|(unit, _)| duration.as_nanos().is_multiple_of(unit.as_nanos()))
    .map_or_else(
        || format!("{duration:.2?}"),
        |(unit, name)| counted((duration.as_nanos() / unit.as_nanos()) as u64, name),
    )
}

/// `2h 5m 1s`. Rounded up, since whoever waits this long must get through.
pub(crate) fn wait(duration: Duration) -> String {
    let seconds = duration.as_micros().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX);
    format!("{:#}", jiff::SignedDuration::from_secs(seconds))
}

/// Rounded up: a caller that waits exactly this long must get through.
pub(crate) fn milliseconds(wait: Duration) -> u64 {
    (wait.as_micros() as u64).div_ceil(1000)
}

/// What follows "per" or "any": `minute`, `15 minutes`, `calendar month`.
fn period(limit: &LimitSettings) -> String {
    match &limit.calendar {
        Some((unit, _)) => format!("calendar {unit}"),
        None => length(limit.rate.period).trim_start_matches("1 ").to_owned(),
    }
}

/// What a limit grants, as a caller would want it put.
pub(crate) fn allowance(limit: &Limit) -> String {
    if let Some(slots) = limit.slots() {
        return format!("{} in flight at once", HumanCount(slots));
    }
    let limit = settings(limit);
    let (count, period) = (HumanCount(limit.rate.count), period(&limit));
    let mut words = match (limit.algorithm, &limit.calendar) {
        (_, Some((_, zone))) => format!("{count} per {period} ({zone})"),
        (Algorithm::SlidingLog, _) => format!("{count} in any {period}"),
        (Algorithm::LeakyBucket, _) => format!("{count} per {period}, evenly spaced"),
        _ => format!("{count} per {period}"),
    };
    if limit.capacity != limit.rate.count {
        words += &format!(", in bursts of up to {}", HumanCount(limit.capacity));
    }
    if limit.initial_tokens != limit.capacity {
        words += &format!(", starting with {}", HumanCount(limit.initial_tokens));
    }
    words
}

/// Whether the limit counts something other than the rule's requests.
pub(crate) fn counts_tokens(rule: &Rule, limit: &Limit) -> bool {
    (rule.cost() != 1 || rule.cost_header().or(rule.cost_body()).is_some())
        && limit.settings().is_some_and(|it| !it.counts_calls)
}

/// The most that one key can get past a limit in a short time.
pub(crate) fn worst_burst(rule: &Rule, limit: &Limit) -> String {
    let noun = if counts_tokens(rule, limit) { "token" } else { "request" };
    let limit = settings(limit);
    let (count, capacity, period) = (limit.rate.count, limit.capacity, period(&limit));
    let (at_once, within) = (counted(capacity, noun), length(limit.rate.period));
    let across = |more: u64, edge: &str| {
        let (both, first) = (counted(capacity + more, noun), HumanCount(capacity));
        format!(
            "{both} in a moment: {first} just before {edge}, and {} just after",
            HumanCount(more)
        )
    };
    match limit.algorithm {
        Algorithm::TokenBucket if limit.refills_by_interval => {
            across(count.min(capacity), "a refill")
        }
        Algorithm::TokenBucket => {
            format!("{at_once} at once, and {} within {within}", HumanCount(capacity + count))
        }
        Algorithm::FixedWindow => across(count, "a window ends"),
        Algorithm::SlidingLog => format!("{at_once} at once, and no more in any {period}"),
        Algorithm::SlidingCounter => {
            format!("{at_once} at once, and just under {} within {within}", HumanCount(2 * count))
        }
        Algorithm::LeakyBucket => {
            let time_for = |tokens: u64| {
                let micros =
                    (limit.rate.period.as_micros() * u128::from(tokens)).div_ceil(count.into());
                length(Duration::from_micros(micros.try_into().unwrap_or(u64::MAX)))
            };
            let pace = format!("no burst: one {noun} every {}", time_for(1));
            match limit.queue {
                0 => format!("{pace}, with no queue"),
                queue => {
                    format!("{pace}, with {} waiting up to {}", HumanCount(queue), time_for(queue))
                }
            }
        }
        _ => format!("{at_once} at once"),
    }
}

/// Who shares a bucket: `address`, `user and address`, `everyone together`.
pub(crate) fn keyed_by(rule: &Rule) -> String {
    let name = |part: &KeyPart| match part {
        KeyPart::Ip if rule.ipv6_prefix() == 64 => "address".to_owned(),
        KeyPart::Ip => format!("address (or IPv6 /{})", rule.ipv6_prefix()),
        KeyPart::Identity(field) => field.clone(),
        KeyPart::Path(name) => format!("{name} in the path"),
        KeyPart::Header(name) => format!("{name} header"),
        KeyPart::Query(name) => format!("{name} parameter"),
        KeyPart::Body(name) => format!("{name} in the body"),
        other => other.to_string(),
    };
    match rule.key_parts() {
        [] => "all callers together".to_owned(),
        parts => format!("each {}", listed(parts.iter().map(name), " and ")),
    }
}

/// Which requests a rule is for, with each pattern and host put through `quote`.
pub(crate) fn scope(rule: &Rule, quote: fn(&dyn Display) -> String) -> String {
    let mut words = listed(rule.patterns().iter().map(|it| quote(it)), ", ");
    if !rule.hosts().is_empty() {
        words += &format!(" on {}", listed(rule.hosts().iter().map(|it| quote(it)), ", "));
    }
    if !rule.exceptions().is_empty() {
        words += &format!(" except {}", listed(rule.exceptions().iter().map(|it| quote(it)), ", "));
    }
    words
}

/// What else bears on a caller: costs, refunds, bodies and bans.
pub(crate) fn terms(rule: &Rule) -> Vec<String> {
    let mut terms = Vec::new();
    let cost = counted(rule.cost(), "token");
    if let Some(source) = rule.cost_body() {
        let stated = match source {
            "model-usage" => "the tokens that the model reports".to_owned(),
            path => format!("the number at {path} in its response"),
        };
        terms.push(format!("A request takes {cost} at first, and then {stated}."));
        terms.push(format!("Without that figure it costs an estimate, of at least {cost}."));
    } else if rule.cost_header().is_some() {
        terms.push(format!("A request takes {cost} at first, and then what it really cost."));
    } else if rule.cost() != 1 {
        terms.push(format!("A request costs {cost}."));
    }
    let refunded = (1..=9).flat_map(|class| {
        let statuses =
            Vec::from_iter((class * 100..class * 100 + 100).filter(|it| rule.refunds(*it)));
        match statuses.len() {
            100 => vec![format!("{class}xx")],
            _ => statuses.iter().map(u16::to_string).collect(),
        }
    });
    let refunded = listed(refunded, ", ");
    if !refunded.is_empty() {
        terms.push(format!("Requests answered with {refunded} do not count."));
    }
    if rule.needs_content() && !rule.is_shadow() {
        terms
            .push("A body must be uncompressed JSON or a URL-encoded form, of up to 4 MiB.".into());
    }
    terms.extend(rule.ban().map(|ban| format!("Going over brings a ban of {}.", length(ban))));
    terms
}

pub(crate) fn needs_a_response(rule: &Rule) -> String {
    let (field, in_shadow) = if rule.has_in_flight() {
        ("in_flight", "counts no slot for")
    } else if rule.cost_header().is_some() {
        ("cost_header", "counts the full cost of")
    } else if rule.cost_body().is_some() {
        ("cost_body", "counts the full cost of")
    } else {
        ("refund_on", "counts the full cost of")
    };
    let effect = if rule.is_shadow() { in_shadow } else { "fails" };
    format!(
        "rule {:?} has `{field}`, which needs the response. Forward auth sees none, so it {effect} \
         the requests that this rule matches: remove `{field}`, or use the gateway (--listen)",
        rule.name()
    )
}

pub(crate) fn needs_the_body(rule: &Rule) -> String {
    let effect = if rule.is_shadow() { "does not count" } else { "fails" };
    format!(
        "rule {:?} takes a key from the request's body. Forward auth sees none, so it {effect} the \
         requests that this rule matches: change its `key`, or use the gateway (--listen)",
        rule.name()
    )
}
