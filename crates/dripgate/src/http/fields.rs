//! The response headers that tell a caller how its limits stand.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use crate::rules::HeaderStyle;
use crate::{Decision, Limit, LimitStatus, Policy};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LEGACY: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// The largest integer of a Structured Field.
const MAX_INTEGER: u128 = 999_999_999_999_999;

/// All that the headers say about a policy whatever the request, written once.
pub(super) struct Advert {
    policy_field: HeaderValue,
    /// Each limit's name, and `"rule.limit"` as a string of both Structured Fields and JSON.
    names: Vec<(String, String)>,
}

impl Advert {
    pub(super) fn of(policy: &Policy) -> Self {
        let quoted = |limit: &Limit| {
            let name = format!("{}.{}", policy.name(), limit.name());
            format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
        };
        let limits = policy.limits().iter();
        let items: Vec<_> = limits.clone().map(|limit| quoted(limit) + &quota(limit)).collect();
        Self {
            policy_field: field_value(items.join(", ").as_bytes()),
            names: limits.map(|limit| (limit.name().to_owned(), quoted(limit))).collect(),
        }
    }

    pub(super) fn quoted_name(&self, limit: &LimitStatus) -> Option<&str> {
        self.names.iter().find(|(name, _)| name == limit.name()).map(|(_, quoted)| quoted.as_str())
    }
}

fn quota(limit: &Limit) -> String {
    let Some(settings) = limit.settings() else { return String::new() };
    let (count, period) = (settings.rate.count, settings.rate.period);
    #[cfg(feature = "calendar")]
    if let Some((crate::Calendar::Month, _)) = settings.calendar {
        return format!(";q={count}");
    }
    // A window is whole seconds, so any other period is scaled up to the next.
    let window = whole_seconds(period);
    let scaled = u128::from(count) * u128::from(window) * 1_000_000 / period.as_micros();
    format!(";q={};w={window}", scaled.min(MAX_INTEGER))
}

/// Rounded up, and at least 1: a client that waits exactly this long must get through.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1)
}

fn field_value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("a policy's names are printable ASCII")
}

/// The header lines for one response.
#[derive(Debug, Default)]
pub(crate) struct Fields {
    ietf: Option<[HeaderValue; 2]>,
    legacy: Option<[u64; 3]>,
}

impl Fields {
    /// Describes each rule by its tightest limit. A rule that was decided blindly is left out.
    pub(super) fn new<'a>(
        style: HeaderStyle,
        overall: &Decision,
        rules: impl Iterator<Item = (&'a Advert, &'a Decision)>,
    ) -> Self {
        let legacy = |limit: &LimitStatus| {
            [limit.capacity(), limit.remaining(), whole_seconds(limit.full_after())]
        };
        let has = |one| style == one || style == HeaderStyle::Both;
        Self {
            ietf: if has(HeaderStyle::Ietf) { ietf(rules) } else { None },
            legacy: overall.tightest().filter(|_| has(HeaderStyle::Legacy)).map(legacy),
        }
    }

    /// Gives each line to `add`, with whether it is a list that may join the application's own.
    pub(crate) fn for_each(self, mut add: impl FnMut(HeaderName, HeaderValue, bool)) {
        if let Some([status, policy]) = self.ietf {
            add(RATE_LIMIT, status, true);
            add(POLICY, policy, true);
        }
        if let Some(numbers) = self.legacy {
            LEGACY.into_iter().zip(numbers).for_each(|(name, n)| add(name, n.into(), false));
        }
    }

    pub(crate) fn write(self, headers: &mut HeaderMap) {
        self.for_each(|name, value, is_list| match is_list {
            true => drop(headers.append(name, value)),
            false => drop(headers.insert(name, value)),
        });
    }
}

fn ietf<'a>(rules: impl Iterator<Item = (&'a Advert, &'a Decision)>) -> Option<[HeaderValue; 2]> {
    let mut status = SmallVec::<[u8; 128]>::new();
    let mut policies = SmallVec::<[&HeaderValue; 4]>::new();
    let mut digits = itoa::Buffer::new();
    for (advert, decision) in rules {
        let Some(limit) = decision.tightest() else { continue };
        let Some(name) = advert.quoted_name(limit) else { continue };
        // The window of a violated limit must not outlast Retry-After.
        let wait = decision.retry_after().filter(|_| !decision.allowed());
        let window = limit.refill_after().min(wait.unwrap_or(Duration::MAX));
        let mut write = |text: &str| status.extend_from_slice(text.as_bytes());
        if !policies.is_empty() {
            write(", ");
        }
        write(name);
        write(";a=");
        write(digits.format(limit.remaining()));
        write(";w=");
        write(digits.format(whole_seconds(window)));
        policies.push(&advert.policy_field);
    }
    let policy = match *policies {
        [] => return None,
        [only] => only.clone(),
        _ => {
            let lists: SmallVec<[_; 4]> = policies.iter().map(|list| list.as_bytes()).collect();
            field_value(&lists.join(&b", "[..]))
        }
    };
    Some([field_value(&status), policy])
}
