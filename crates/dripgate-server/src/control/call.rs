//! The body of a call to the decision API, and the buckets that it names.

use std::fmt;
use std::net::IpAddr;

use dripgate::rules::{Rule, Rules};
use dripgate::{Buckets, Decision, Key, Policy};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use smallvec::{SmallVec, smallvec};
use smol_str::{SmolStr, ToSmolStr};

use crate::buckets::{MAX_KEY_VALUES, find_rule};
use crate::problem::Problem;
use crate::state::Config;

const MAX_BUCKETS: usize = 32;

/// One bucket, or under `buckets` several.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Call {
    rule: Option<SmolStr>,
    key: Option<KeyValues>,
    address: Option<IpAddr>,
    tier: Option<SmolStr>,
    cost: Option<u64>,
    buckets: Option<Vec<Call>>,
    pub(super) ttl_ms: Option<u64>,
}

/// A bucket that a call names.
pub(super) struct Target<'a> {
    pub(super) rule: &'a Rule,
    pub(super) key: Key,
    /// None for a tier or a key that the rule leaves unlimited.
    pub(super) policy: Option<&'a Policy>,
    pub(super) tier: Option<SmolStr>,
    pub(super) cost: u64,
    /// Whether its cost is apart from the call's, and so stays when a reservation is settled.
    pub(super) has_own_cost: bool,
}

impl<'a> Target<'a> {
    /// Whether it can refuse the call.
    pub(super) fn is_enforced(&self) -> bool {
        self.policy.is_some() && !self.rule.is_shadow()
    }

    /// Counts and logs a decision as the gate does its own.
    pub(super) fn record(&self, config: &Config, decision: Decision) {
        let (rule, tier) = (self.rule.name(), self.tier.as_deref());
        if let Some(verdict) = config.gate.record(rule, tier, self.key.clone(), decision) {
            crate::state::count_refusals(&verdict);
        }
    }

    pub(super) fn join(&self, buckets: Buckets<'a>) -> Buckets<'a> {
        match self.policy {
            Some(policy) if self.has_own_cost => buckets.and(policy, &self.key).costing(self.cost),
            Some(policy) => buckets.and(policy, &self.key),
            None => buckets,
        }
    }
}

/// The cost of the buckets that have none of their own, if there are any.
pub(super) fn shared_cost(targets: &[Target<'_>]) -> Option<u64> {
    targets.iter().find(|target| !target.has_own_cost).map(|target| target.cost)
}

pub(super) type Targets<'a> = SmallVec<[Target<'a>; 1]>;

impl Call {
    pub(super) fn targets<'a>(&self, config: &'a Config) -> Result<Targets<'a>, Problem> {
        let Some(buckets) = &self.buckets else { return Ok(smallvec![self.target(config)?]) };
        let given = [
            ("rule", self.rule.is_some()),
            ("key", self.key.is_some()),
            ("address", self.address.is_some()),
        ];
        if let Some((field, _)) = given.into_iter().find(|&(_, is_given)| is_given) {
            return Err(Problem::bad_request("with `buckets`, each bucket has its own").at(field));
        }
        if !(1..=MAX_BUCKETS).contains(&buckets.len()) {
            return Err(Problem::bad_request(format!("give 1 to {MAX_BUCKETS}")).at("buckets"));
        }
        let target = |(index, bucket): (usize, &Self)| {
            let target = bucket.refuse_ttl().and_then(|()| bucket.target_within(self, config));
            target.map_err(|problem| problem.within(&format!("buckets[{index}]")))
        };
        buckets.iter().enumerate().map(target).collect()
    }

    pub(super) fn target<'a>(&self, config: &'a Config) -> Result<Target<'a>, Problem> {
        self.target_within(self, config)
    }

    pub(super) fn refuse_ttl(&self) -> Result<(), Problem> {
        match self.ttl_ms {
            Some(_) => Err(Problem::bad_request("only a whole reservation has one").at("ttl_ms")),
            None => Ok(()),
        }
    }

    /// A bucket takes the tier and the cost of the `call` that lists it, unless it has its own.
    fn target_within<'a>(&self, call: &Self, config: &'a Config) -> Result<Target<'a>, Problem> {
        if self.buckets.is_some() {
            return Err(Problem::bad_request("expected one `rule` and `key`").at("buckets"));
        }
        let rule = find_rule(self.rule.as_deref(), &config.rules).map_err(|it| it.at("rule"))?;
        let key = match (&self.key, self.address) {
            (Some(KeyValues(values)), None) => key_from_values(rule, values, &config.rules)?,
            (None, Some(address)) => rule.anonymous_key(address),
            (None, None) if rule.key_parts().is_empty() => Key::global(),
            (None, None) => {
                return Err(Problem::bad_request("say who is limited, such as \"alice\"").at("key"));
            }
            (Some(_), Some(_)) => {
                return Err(Problem::bad_request("give it only in place of `key`").at("address"));
            }
        };
        let tier = self.tier.as_ref().or(call.tier.as_ref()).cloned();
        let policy = rule.policy(tier.as_deref(), &key);
        let cost = self.cost.or(call.cost).unwrap_or(rule.cost());
        let has_own_cost = call.buckets.is_some() && (self.cost.is_some() || call.cost.is_none());
        Ok(Target { rule, key, policy, tier, cost, has_own_cost })
    }
}

/// A rule that is used only by name takes any key. Under any other, a key of the wrong length would
/// name a bucket that no request is charged to.
fn key_from_values(rule: &Rule, values: &[SmolStr], rules: &Rules) -> Result<Key, Problem> {
    let parts = rule.key_parts();
    if values.len() != parts.len() && !parts.is_empty() && rules.judges_requests(rule) {
        let parts: Vec<_> = parts.iter().map(ToString::to_string).collect();
        let detail =
            format!("give one value for each part of the rule's key: {}", parts.join(", "));
        return Err(Problem::bad_request(detail).at("key"));
    }
    Ok(rule.key(values))
}

/// A string, a whole number, or a list of them.
struct KeyValues(SmallVec<[SmolStr; 1]>);

impl<'de> Deserialize<'de> for KeyValues {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(SmallVec::new()))
    }
}

impl<'de> Visitor<'de> for KeyValues {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a string, a whole number, or a list of 1 to {MAX_KEY_VALUES} of them")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(smallvec![text.into()]))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self, E> {
        self.visit_str(&number.to_smolstr())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Self, E> {
        self.visit_str(&number.to_smolstr())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Self(values)) = list.next_element()? {
            self.0.extend(values);
        }
        match self.0.len() {
            1..=MAX_KEY_VALUES => Ok(self),
            length => Err(Error::invalid_length(length, &self)),
        }
    }
}
