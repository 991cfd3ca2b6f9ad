//! Metrics and log events. Neither grows with the number of callers or the size of an attack.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use metrics::{Counter, Histogram, counter, histogram};

use crate::rules::Rule;
use crate::{Decision, Key, Policy, Refusal};

const EVENTS_PER_WINDOW: u64 = 10;
const WINDOW_SECONDS: u64 = 10;

/// Reading the clock twice takes as long as a decision in memory, so only one in this many is timed.
const TIMED_IN_MEMORY: u8 = 64;

/// What became of a request under one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It was charged and passed.
    Allowed,
    /// It was charged, and passes after a wait in a leaky bucket's queue.
    Delayed,
    /// The rule's limit refused it.
    Refused,
    /// The rule's ban refused it.
    Banned,
    /// A shadow rule would have refused it.
    WouldRefuse,
    /// It was not charged, because another rule refused it.
    Spared,
    /// The store could not decide, and the rule does not let requests pass meanwhile.
    Unavailable,
}

impl Outcome {
    /// Its name as the `outcome` label of a metric.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Delayed => "delayed",
            Self::Refused => "refused",
            Self::Banned => "banned",
            Self::WouldRefuse => "would_refuse",
            Self::Spared => "spared",
            Self::Unavailable => "unavailable",
        }
    }

    /// Whether the caller went over the rule's limit.
    pub fn is_violation(self) -> bool {
        matches!(self, Self::Refused | Self::Banned | Self::WouldRefuse)
    }

    pub(super) fn of(decision: &Decision, is_shadow: bool) -> Self {
        match decision.refusal() {
            None if is_shadow || decision.delay().is_zero() => Self::Allowed,
            None => Self::Delayed,
            Some(Refusal::StoreUnavailable) => Self::Unavailable,
            Some(_) if is_shadow => Self::WouldRefuse,
            Some(Refusal::Banned) => Self::Banned,
            Some(_) => Self::Refused,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// An [`Outcome`], with the rule and the key that it is about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RuleOutcome<'a> {
    /// The rule.
    pub rule: &'a Rule,
    /// The key that the request had under it.
    pub key: &'a Key,
    /// The tier whose limits it had. `None` for the base limits.
    pub tier: Option<&'a str>,
    /// Its limits, after that tier and any override.
    pub policy: &'a Policy,
    /// What became of the request.
    pub outcome: Outcome,
    /// The decision of the rule's bucket, if it was asked and answered.
    pub decision: Option<&'a Decision>,
}

/// Hides the credentials in a key that is about to be logged. Only the server knows any.
#[derive(Clone, Default)]
pub(crate) struct KeyMask(pub(crate) Option<Arc<dyn Fn(String) -> String + Send + Sync>>);

impl KeyMask {
    fn apply(&self, key: String) -> String {
        self.0.iter().fold(key, |key, mask| mask(key))
    }
}

/// One rule's instruments. They are registered at first use, so a recorder may be installed late.
#[derive(Default)]
pub(super) struct Instruments {
    requests: [OnceLock<Counter>; Outcome::Unavailable as usize + 1],
    degraded: OnceLock<Counter>,
    latency: OnceLock<Histogram>,
    violations: LogThrottle,
}

impl Instruments {
    #[inline]
    pub(super) fn count(&self, seen: RuleOutcome<'_>, mask: &KeyMask) {
        let RuleOutcome { rule, outcome, decision, .. } = seen;
        let label = || rule.name().to_owned();
        let register = || counter!("dripgate_requests_total", "rule" => label(), "outcome" => outcome.as_str());
        self.requests[outcome as usize].get_or_init(register).increment(1);
        let Some(decision) = decision else { return };
        if decision.degraded() {
            let register = || counter!("dripgate_degraded_total", "rule" => label());
            self.degraded.get_or_init(register).increment(1);
        }
        if outcome.is_violation() {
            self.log_violation(seen, decision, mask);
        }
    }

    #[cold]
    fn log_violation(&self, seen: RuleOutcome<'_>, decision: &Decision, mask: &KeyMask) {
        if let Some(suppressed) = self.violations.admit(decision.decided_at()) {
            tracing::warn!(
                target: "dripgate::violation",
                rule = seen.rule.name(),
                limit = decision.tightest().map(|limit| limit.name()),
                key = %mask.apply(seen.key.to_string()),
                outcome = seen.outcome.as_str(),
                retry_after_ms = decision.retry_after().map(|wait| wait.as_millis() as u64),
                suppressed,
                "rate limit exceeded",
            );
        }
    }

    pub(super) fn time(&self, rule: &str, elapsed: Duration) {
        let register = || histogram!("dripgate_decision_seconds", "rule" => rule.to_owned());
        self.latency.get_or_init(register).record(elapsed);
    }
}

thread_local! {
    /// The decisions in memory that this thread is to make before it times one.
    static UNTIMED: Cell<u8> = const { Cell::new(0) };
}

/// The start of a decision, if this one is to be timed.
#[inline]
pub(super) fn start_timing(is_in_memory: bool) -> Option<Instant> {
    if is_in_memory && skip_timing() {
        return None;
    }
    UNTIMED.set(TIMED_IN_MEMORY - 1);
    Some(Instant::now())
}

/// Counts a decision in memory as not timed, unless it is due to be.
#[inline]
pub(super) fn skip_timing() -> bool {
    UNTIMED.get().checked_sub(1).map(|left| UNTIMED.set(left)).is_some()
}

/// Counts and logs a call that was blocked under a rule, or under every rule.
#[cold]
pub(crate) fn report_blocked(rule: Option<&str>, caller: &str, mask: &KeyMask) {
    static THROTTLE: LogThrottle = LogThrottle::new();
    counter!("dripgate_blocked_total", "rule" => rule.unwrap_or("*").to_owned()).increment(1);
    if let Some(suppressed) = THROTTLE.admit(SystemTime::now()) {
        let caller = mask.apply(caller.to_owned());
        tracing::warn!(target: "dripgate::violation", rule, %caller, suppressed, "caller blocked");
    }
}

/// Reports a failure that did not change any answer.
pub(crate) fn report_lost(cause: &dyn fmt::Display) {
    static THROTTLE: LogThrottle = LogThrottle::new();
    if let Some(suppressed) = THROTTLE.admit(SystemTime::now()) {
        tracing::warn!(%cause, suppressed, "a refund, a settlement or a shadow charge was lost");
    }
}

/// Counts a request whose response did not state its cost.
pub(crate) fn count_estimate(rule: &Rule, is_complete: bool) {
    let (rule, reason) =
        (rule.name().to_owned(), if is_complete { "no_usage" } else { "cut_short" });
    counter!("dripgate_cost_estimates_total", "rule" => rule, "reason" => reason).increment(1);
}

/// Reports a cost in a response that could not be read. `source` is where the rule looks for it.
pub(crate) fn report_unreadable(rule: &Rule, source: &str, value: &str) {
    static THROTTLE: LogThrottle = LogThrottle::new();
    if let Some(suppressed) = THROTTLE.admit(SystemTime::now()) {
        let (rule, value) = (rule.name(), &value[..value.floor_char_boundary(64)]);
        tracing::warn!(rule, source, ?value, suppressed, "a response's cost cannot be read");
    }
}

/// Lets a few events through in each window of time, and counts the rest.
#[derive(Default)]
pub struct LogThrottle {
    window: AtomicU64,
    seen: AtomicU64,
}

impl LogThrottle {
    /// One that has seen no event.
    pub const fn new() -> Self {
        Self { window: AtomicU64::new(0), seen: AtomicU64::new(0) }
    }

    /// If this event is to be logged, how many were not since the last one that was.
    pub fn admit(&self, now: SystemTime) -> Option<u64> {
        let since_epoch = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let window = since_epoch.as_secs() / WINDOW_SECONDS;
        // An event may be a little late for its window. One that is earlier still shows a clock set back.
        let is_new = |current: u64| !(window..=window + 1).contains(&current);
        if self.window.fetch_update(Relaxed, Relaxed, |it| is_new(it).then_some(window)).is_ok() {
            return Some(self.seen.swap(1, Relaxed).saturating_sub(EVENTS_PER_WINDOW));
        }
        (self.seen.fetch_add(1, Relaxed) < EVENTS_PER_WINDOW).then_some(0)
    }
}
