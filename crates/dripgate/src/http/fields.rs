//! The response headers that tell a caller how its limits stand.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::cors::Exposure;
use super::{Headers, caching};
use crate::algorithm::Kind;
use crate::interned::{Interned, Interner};
use crate::policy::{LimitFacts, PolicyHeaders};
use crate::rules::HeaderStyle;
use crate::time::micros;
use crate::{DAY, Decision, LimitStatus, Policy};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LEGACY: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// The largest integer of a Structured Field.
const MAX_INTEGER: u128 = 999_999_999_999_999;

impl PolicyHeaders {
    #[inline]
    pub(super) fn of(policy: &Policy) -> &Self {
        static TEXTS: Interner<String> = Interner::new();
        policy.prepared().headers.get_or_init(|| {
            Self::written(&policy.prepared().facts, |text| match TEXTS.intern(text) {
                Interned::Static(text) => HeaderValue::from_static(text),
                Interned::Counted(text) => field_value(text.as_bytes().into()),
            })
        })
    }

    /// For a decision, which knows no more of its policy than one limit.
    pub(super) fn of_limit(status: &LimitStatus) -> Self {
        Self::written(std::slice::from_ref(&status.facts), |text| field_value(text.into()))
    }

    fn written(limits: &[Interned<LimitFacts>], to_value: fn(String) -> HeaderValue) -> Self {
        let (items, names): (Vec<_>, _) = (limits.iter())
            .map(|limit| {
                let quoted = quoted_name(&limit.policy, &limit.name);
                (format!("{quoted}{}", parameters(limit)), (limit.name.to_string(), quoted))
            })
            .unzip();
        Self { policy_field: to_value(items.join(", ")), names }
    }

    /// The rule's item of the `RateLimit` field, unless it was decided blindly.
    #[inline]
    fn item(&self, decision: &Decision) -> Option<Item<'_>> {
        let limit = decision.tightest()?;
        // The window of a violated limit must not outlast Retry-After.
        let wait = decision.retry_after().filter(|_| !decision.allowed());
        Some(Item {
            name: self.quoted_name(limit)?,
            available: limit.remaining(),
            seconds: whole_seconds(limit.refill_after().min(wait.unwrap_or(Duration::MAX))),
            policy: &self.policy_field,
        })
    }

    #[inline]
    pub(super) fn quoted_name(&self, limit: &LimitStatus) -> Option<&str> {
        let is_it = |name: &String| self.names.len() == 1 || name == limit.name();
        self.names.iter().find(|(name, _)| is_it(name)).map(|(_, quoted)| quoted.as_str())
    }
}

pub(super) fn quoted_name(policy: &str, limit: &str) -> String {
    format!("\"{}\"", format!("{policy}.{limit}").replace('\\', "\\\\").replace('"', "\\\""))
}

fn parameters(&LimitFacts { kind, tokens, period, .. }: &LimitFacts) -> String {
    match kind {
        Kind::Slots => format!(";q={tokens};qu=\"concurrent-requests\""),
        // Months differ in length.
        Kind::Calendar if period > micros(7 * DAY) => format!(";q={tokens}"),
        _ => {
            // A window is whole seconds, so any other period is scaled up to the next.
            let window = whole_seconds(Duration::from_micros(period));
            let scaled = u128::from(tokens) * u128::from(window) * 1_000_000 / u128::from(period);
            format!(";q={};w={window}", scaled.min(MAX_INTEGER))
        }
    }
}

/// Rounded up, and at least 1: a client that waits exactly this long must get through.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1)
}

/// What the two IETF fields say of one rule.
#[derive(Clone, Copy)]
struct Item<'a> {
    name: &'a str,
    available: u64,
    seconds: u64,
    policy: &'a HeaderValue,
}

impl Item<'_> {
    #[inline]
    fn status_length(&self) -> usize {
        let digits = |number: u64| number.max(1).ilog10() as usize + 1;
        self.name.len() + 2 * (digits(self.available) + digits(self.seconds) + 6)
    }

    #[inline]
    fn write_status(&self, text: &mut Vec<u8>) {
        let [available, seconds] = &mut [itoa::Buffer::new(); 2];
        let (available, seconds) = (available.format(self.available), seconds.format(self.seconds));
        text.extend_from_slice(self.name.as_bytes());
        // Draft 12 calls these `a` and `w`, but clients read `r` and `t`, and some only at the front.
        for [left, within] in [[b";r=", b";t="], [b";a=", b";w="]] {
            text.extend_from_slice(left);
            text.extend_from_slice(available.as_bytes());
            text.extend_from_slice(within);
            text.extend_from_slice(seconds.as_bytes());
        }
    }
}

/// Joins items with commas. With no spare capacity, the text becomes a header's value as it is.
#[inline(always)]
fn list<T>(
    items: &[T],
    length: impl Fn(&T) -> usize,
    write: impl Fn(&T, &mut Vec<u8>),
) -> HeaderValue {
    let mut text = Vec::with_capacity(items.iter().map(|it| length(it) + 2).sum::<usize>() - 2);
    for item in items {
        if !text.is_empty() {
            text.extend_from_slice(b", ");
        }
        write(item, &mut text);
    }
    field_value(text)
}

#[inline]
fn field_value(text: Vec<u8>) -> HeaderValue {
    HeaderValue::from_maybe_shared(Bytes::from(text)).expect("a policy's names are printable ASCII")
}

/// The header lines for one response.
#[derive(Debug, Default)]
pub(crate) struct Fields {
    ietf: Option<[HeaderValue; 2]>,
    legacy: Option<[u64; 3]>,
    exposure: Exposure,
}

impl Fields {
    /// Describes each rule by its tightest limit. A rule that was decided blindly is left out.
    #[inline]
    pub(super) fn new<'a>(
        style: HeaderStyle,
        exposure: Exposure,
        overall: &Decision,
        rules: impl Iterator<Item = (&'a PolicyHeaders, &'a Decision)>,
    ) -> Self {
        let legacy = |limit: &LimitStatus| {
            [limit.capacity(), limit.remaining(), whole_seconds(limit.full_after())]
        };
        let has = |one| style == one || style == HeaderStyle::Both;
        Self {
            ietf: if has(HeaderStyle::Ietf) { ietf(rules) } else { None },
            legacy: overall.tightest().filter(|_| has(HeaderStyle::Legacy)).map(legacy),
            exposure,
        }
    }

    /// What may join a response, whose headers are given both by name and as `lines`.
    ///
    /// Nothing may, if a cache could show it to another caller. The legacy fields give way to tighter
    /// ones, since they can tell of only one limit.
    #[inline]
    pub(crate) fn beside<'a>(
        mut self,
        response: &dyn Headers,
        lines: impl Iterator<Item = (&'a str, &'a [u8])>,
    ) -> Self {
        if (self.ietf.is_none() && self.legacy.is_none()) || caching::is_shareable(lines) {
            return Self::default();
        }
        self.exposure = self.exposure.beside(response);
        let theirs = || response.last("x-ratelimit-remaining")?.parse::<u64>().ok();
        self.legacy.take_if(|[_, remaining, _]| theirs().is_some_and(|it| it <= *remaining));
        self
    }

    /// Gives each line to `add`, with whether it is a list that may join the application's own.
    #[inline]
    pub(crate) fn for_each(self, mut add: impl FnMut(HeaderName, HeaderValue, bool)) {
        if let Some([status, policy]) = self.ietf {
            add(RATE_LIMIT, status, true);
            add(POLICY, policy, true);
        }
        if let Some(numbers) = self.legacy {
            LEGACY.into_iter().zip(numbers).for_each(|(name, n)| add(name, n.into(), false));
        }
        self.exposure.for_each(|name, value| add(name, value, true));
    }

    #[inline]
    pub(crate) fn write(self, headers: &mut HeaderMap) {
        let lines = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        self.beside(headers, lines).for_each(|name, value, is_list| match is_list {
            true => drop(headers.append(name, value)),
            false => drop(headers.insert(name, value)),
        });
    }
}

#[inline]
fn ietf<'a>(
    rules: impl Iterator<Item = (&'a PolicyHeaders, &'a Decision)>,
) -> Option<[HeaderValue; 2]> {
    let status = |items: &[Item<'_>]| list(items, Item::status_length, Item::write_status);
    let mut items = rules.filter_map(|(headers, decision)| headers.item(decision));
    let first = items.next()?;
    let Some(second) = items.next() else { return Some([status(&[first]), first.policy.clone()]) };
    let mut all = SmallVec::<[_; 4]>::from_slice(&[first, second]);
    items.for_each(|item| all.push(item));
    let policies = list(&all, |it| it.policy.len(), |it, text| text.extend(it.policy.as_bytes()));
    Some([status(&all), policies])
}
