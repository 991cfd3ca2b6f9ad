//! CORS preflights, which carry no credential and would otherwise drain the anonymous bucket.
//!
//! Anybody can send one, so whatever a browser's would not carry makes it an ordinary request.

use super::Request;
use crate::rules::{KeyPart, Preflights, Rule};

/// Follows the key of an anonymous caller. No other key has that many parts and ends so.
pub(super) const KEY_SUFFIX: &str = "preflight";

/// Each of these brings a credential, a body or another protocol.
const NEVER_SENT: [&str; 6] =
    ["authorization", "cookie", "x-api-key", "content-type", "transfer-encoding", "upgrade"];
/// The headers of a preflight that a rule may well be keyed by.
const ALWAYS_SENT: [&str; 4] = ["host", "origin", "referer", "user-agent"];

/// Whether an `OPTIONS` request is as a browser sends it.
pub(super) fn is_genuine(request: &Request<'_>) -> bool {
    let is_sent_once = |name| matches!(*request.headers.lines(name), [[_, ..]]);
    is_sent_once("origin")
        && is_sent_once("access-control-request-method")
        && !request.has_body
        && request.headers.lines("content-length").iter().all(|length| *length == b"0")
        && !NEVER_SENT.iter().any(|name| has_header(request, name))
        && request.identity.is_none_or(|identity| identity.fields().next().is_none())
}

/// Whether a genuine preflight has its own bucket under a rule. One that names a caller in a header
/// of the rule's key is charged to that caller.
pub(super) fn is_separate(request: &Request<'_>, rule: &Rule) -> bool {
    let names_a_caller = |part: &KeyPart| {
        matches!(part, KeyPart::Header(name) if !ALWAYS_SENT.contains(&name.as_str())
            && !rule.trusted_headers().contains(name)
            && has_header(request, name))
    };
    rule.preflights() == Preflights::Separate && !rule.key_parts().iter().any(names_a_caller)
}

/// Where the true cost comes later, a rule's own is an estimate, which no answer to a preflight
/// corrects. Preflights would then run out long before calls that prove cheaper.
pub(super) fn cost(rule: &Rule) -> u64 {
    let has_source = rule.cost_header().or(rule.cost_body()).is_some();
    if has_source || rule.0.is_cost_reported { 1 } else { rule.cost() }
}

fn has_header(request: &Request<'_>, name: &str) -> bool {
    !request.headers.lines_of_any_spelling(name).is_empty()
}
