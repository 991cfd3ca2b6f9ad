//! What one descriptor of a request names.

use std::borrow::Cow;
use std::fmt::Write;

use dripgate::internal::Target;
use dripgate::rules::Rule;
use dripgate::{Key, Policy};
use percent_encoding::{AsciiSet, utf8_percent_encode};
use smallvec::SmallVec;

use super::grpc::{Code, Failure};
use super::messages::{Descriptor, RateLimit};
use crate::buckets::{Tier, find_rule, key_from_values};
use crate::envoy_config::{Counted, EnvoyConfig, Node, NodeLimit, Unit, holds_secret};
use crate::logging::warn_throttled;
use crate::state::Config;

/// Quotas that agree in these entries are those of one model, which is out if any of them is.
pub(super) const MODEL_KEYS: [&str; 2] = ["backend_name", "model_name_override"];
/// What parts the entries in the key of a descriptor's own limit.
const JOINTS: &AsciiSet = &AsciiSet::EMPTY.add(b',').add(b'=').add(b'%');

type Entries<'d> = [(Cow<'d, str>, Cow<'d, str>)];

/// A descriptor that nothing matches has none of the fields.
#[derive(Default)]
pub(super) struct Found<'a> {
    /// The `rate_limit` that it matched in the YAML files.
    pub(super) listed: Option<&'a NodeLimit>,
    /// With the cost of one hit.
    pub(super) target: Option<Target<'a>>,
    /// The count of the limit, where that is stated as Envoy states one.
    pub(super) stated: Option<u32>,
}

impl<'a> Found<'a> {
    pub(super) fn is_unlimited(&self) -> bool {
        self.listed.is_some_and(|it| it.counted.is_none())
    }

    /// Looks the descriptor up. It works in place, since a target is large to move.
    pub(super) fn fill(
        &mut self,
        config: &'a Config,
        envoy: &'a EnvoyConfig,
        (domain, tree): (&str, Option<&'a Node>),
        descriptor: &Descriptor,
    ) -> Result<(), Failure> {
        let text = String::from_utf8_lossy;
        let mut entries = SmallVec::<[_; 4]>::new();
        for entry in &descriptor.entries {
            entries.push((text(&entry.key), text(&entry.value)));
        }
        // A file that was written for envoyproxy/ratelimit may have a use of its own for this key.
        let names_rule = entries.first().is_some_and(|(key, _)| key == "rule")
            && config.has_own_rules
            && !tree.is_some_and(|tree| tree.has_key("rule"));
        match (&descriptor.limit, tree) {
            (Some(limit), _) if names_rule || tree.is_some() => {
                self.target = Some(own_limit(envoy, domain, &entries, limit)?);
                self.stated = Some(limit.requests_per_unit);
            }
            _ if names_rule => {
                self.target = Some(by_name(config, &entries, descriptor.hits_addend.is_some())?);
            }
            (_, Some(tree)) => self.fill_from_files(tree, &entries),
            (_, None) => {
                let domain = &domain[..domain.floor_char_boundary(80)];
                warn_throttled!(
                    ?domain,
                    "no file has the domain of Envoy's call, so nothing limits it"
                );
            }
        }
        Ok(())
    }

    fn fill_from_files(&mut self, tree: &'a Node, entries: &Entries) {
        let entries = entries.iter().map(|(key, value)| (&**key, &**value));
        let Some((listed, values)) = tree.find(entries) else { return };
        self.listed = Some(listed);
        if let Some(Counted { rule, count, .. }) = &listed.counted {
            self.target = Some(target(rule, rule.key(&values), None));
            self.stated = Some(*count);
        }
    }
}

/// The descriptor's values for [`MODEL_KEYS`], if it has either.
pub(super) fn model_of(descriptor: &Descriptor) -> Option<[&[u8]; 2]> {
    let value = |key: &str| descriptor.entries.iter().rfind(|it| it.key == key);
    let model = MODEL_KEYS.map(|key| value(key).map_or(&[][..], |it| &it.value));
    model.iter().any(|it| !it.is_empty()).then_some(model)
}

fn target(rule: &Rule, key: Key, policy: Option<Policy>) -> Target<'_> {
    Target { rule, key, tier: None, cost: rule.cost(), is_estimate: false, policy }
}

fn own_limit<'a>(
    envoy: &'a EnvoyConfig,
    domain: &str,
    entries: &Entries,
    &RateLimit { requests_per_unit: count, unit, .. }: &RateLimit,
) -> Result<Target<'a>, Failure> {
    let unit = Unit::numbered(unit).ok_or_else(|| {
        Code::InvalidArgument.because("a descriptor's own limit has no known unit")
    })?;
    // As one part, which is digested if it is long.
    let mut text = String::new();
    for (key, value) in entries {
        let [key, value] = [key, value].map(|it| utf8_percent_encode(it, JOINTS));
        let _ = write!(text, "{}{key}={value}", if text.is_empty() { "" } else { "," });
    }
    let mut key = Key::from((domain, unit.name));
    if entries.iter().any(|(key, _)| holds_secret(key)) {
        key.push_secret(text);
    } else {
        key.push(text);
    }
    let policy = envoy.own_limit_policy(count, unit)?;
    Ok(target(&envoy.own_limit_rule, key, Some(policy)))
}

/// `rule=NAME`, then the key's values in order, with a `tier` anywhere among them.
fn by_name<'a>(
    config: &'a Config,
    entries: &Entries,
    has_own_hits: bool,
) -> Result<Target<'a>, Failure> {
    let unfit = |detail: String| Code::FailedPrecondition.because(detail);
    let rule = find_rule(Some(&entries[0].1), &config.rules);
    let rule = rule.map_err(|problem| Code::NotFound.because(problem.detail().to_owned()))?;
    let name = rule.name();
    if rule.has_in_flight() && !rule.is_shadow() {
        return Err(unfit(format!(
            "rule {name:?} has `in_flight`, and Envoy does not say when a request ends: \
             remove it, or use the gateway (--listen)"
        )));
    }
    if rule.needs_response() && !rule.is_shadow() && !has_own_hits {
        return Err(unfit(format!(
            "rule {name:?} corrects its cost by the response, which Envoy does not show: \
             report the cost in its descriptor's hits_addend, or use the gateway (--listen)"
        )));
    }
    let with_key = |is_tier| entries[1..].iter().filter(move |(key, _)| (key == "tier") == is_tier);
    let values: SmallVec<[_; 4]> = with_key(false).map(|(_, value)| &**value).collect();
    let key = key_from_values(rule, &values, &config.rules)
        .map_err(|problem| unfit(format!("rule {name:?}: {}", problem.detail())))?;
    let given = with_key(true).next().map(|(_, value)| &**value);
    let tier = Tier::of(given, rule, &key, &config.identities).listed_in(rule);
    Ok(Target { tier, ..target(rule, key, None) })
}
