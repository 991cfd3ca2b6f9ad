//! What only the `dripgate` binary needs. Any of it may change in any release.

pub use toml::Spanned;

pub use crate::charge::telemetry::LogThrottle;
pub use crate::charge::{Owners, Target, Verb};
use crate::engine::Operation;
use crate::http::Identity;
pub use crate::http::address::{check_trusted_proxies, has_trusted_proxies, parse_ip};
pub use crate::http::correction::parse_cost;
pub use crate::http::cors::Cors;
pub use crate::http::explain::terms_for;
pub use crate::http::gate::{
    blank_verdict, blocks_any, charge, check_in_place, content_limits, observed_gate,
    untrusted_proxies,
};
pub use crate::http::identity::{with_key_digest, with_second_identity};
pub use crate::http::masking::{masked_field, masked_path};
pub use crate::http::openai::OpenAiError;
pub use crate::http::verdict::{base_costs, take_reservations, wait_or_reject_by};
pub use crate::key::shown::key_shown_as;
pub use crate::limiter::calls::finish_detached_calls;
pub use crate::limiter::hurry::{answer_by, report_usage_by};
pub use crate::limiter::inspection::Inspection;
pub use crate::limiter::leases::release_all_slots;
pub use crate::limiter::settlement::settle_ticket;
pub use crate::limiter::survey::{Survey, Used};
pub use crate::rules::error::closest;
pub use crate::rules::key_part::{is_secret_name, needs_secret_suffix};
pub use crate::rules::set::joined_rules;
pub use crate::rules::warnings::warnings_for_use_by_name;
use crate::rules::{KeyPart, Rule};
pub use crate::store::listing::Progress;
pub use crate::store::memory::listing::listable_memory;
use crate::{Buckets, Key, Reservation, Result};

/// As [`Buckets::queue`], for a call that nobody waits for: it is charged at once.
pub async fn rehearse(buckets: &Buckets<'_>, cost: u64) -> Result<Reservation> {
    buckets.hold(cost, Operation::queue_or_take).await
}

/// Checks all that an import will, whatever the rules are.
pub fn check_exception(exception: &crate::exceptions::Exception) -> Result<()> {
    exception.check_sizes()
}

/// Whether the rule's allow-list names a caller of whom only these are known: the values of its key,
/// the owner of its API key, and its tier.
pub fn is_allow_listed(
    rule: &Rule,
    values: &[String],
    owner: Option<&Identity>,
    tier: Option<&str>,
) -> bool {
    let allow = &rule.0.allow;
    let is_callers = |(field, value): &(String, String)| {
        let part = KeyPart::Identity(field.clone());
        rule.key_parts().iter().zip(values).any(|in_key| in_key == (&part, value))
            || owner.is_some_and(|owner| owner.get(field) == Some(value))
    };
    values.iter().filter_map(|value| value.parse().ok()).any(|ip| allow.networks.contains(ip))
        || allow.identities.iter().any(is_callers)
        || tier.is_some_and(|tier| allow.tiers.iter().any(|it| it.eq_ignore_ascii_case(tier)))
}

/// The parts of a key that are identity fields. `None` if it has none, or is an anonymous caller's.
pub fn identity_in(rule: &Rule, key: &Key) -> Option<Key> {
    let parts = || Key::parts_in(key.as_bytes());
    let fields = parts().zip(rule.key_parts()).filter(|it| matches!(it.1, KeyPart::Identity(_)));
    let identity = Key::from_iter(fields.map(|(part, _)| Key::from_bytes(part)));
    (parts().count() == rule.key_parts().len() && !identity.is_global()).then_some(identity)
}
