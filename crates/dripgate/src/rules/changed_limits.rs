//! A rule's policy with some limits replaced while it runs, as an exception asks.

use foldhash::HashMap;
use parking_lot::RwLock;
use toml::de::DeTable;

use super::field::fields_of;
use super::read::is_unlimited;
use super::variants::{build_policy, position_of_limit};
use super::{KeyPart, Result, Rule, RulesError, read_limit};
use crate::error::quoted;
use crate::{DAY, Limit, Policy};

/// With more sets of changes than this in use, the policies are made anew as they are needed.
const MAX_KEPT: usize = 100_000;
/// The same, for the policies that one set of changes is made to.
const MAX_KEPT_EACH: usize = 64;

/// Each limit's name, and its replacement as a rules file would write it.
type Changes = [(String, String)];
/// Each policy that a caller had, and what the changes make of it.
type ByOwn = Vec<(Option<Policy>, Option<Policy>)>;

/// The policies that have been made so far.
#[derive(Debug, Default)]
pub(super) struct ChangedPolicies(RwLock<HashMap<Box<Changes>, ByOwn>>);

impl Rule {
    pub(crate) fn check_changes(&self, changes: &Changes) -> Result<()> {
        for (position, (name, text)) in changes.iter().enumerate() {
            if changes[..position].iter().any(|(earlier, _)| earlier == name) {
                return Err(RulesError::new(format!("the limit {} is given twice", quoted(name))));
            }
            let listed = self.base_policy().limits();
            if !self.takes_quotas() {
                self.read_change(listed, name, text)?;
                continue;
            }
            // Only its caller's quota knows what kind of limit has this name.
            let kinds = [
                Limit::token_bucket(name).refill_greedy(1, DAY),
                Limit::leaky_bucket(name, 1, DAY),
                Limit::in_flight(name, 1),
                #[cfg(feature = "calendar")]
                Limit::calendar_window(name, 1, crate::Calendar::Day, "UTC"),
            ];
            let fits = |listed: &[Limit]| self.read_change(listed, name, text).is_ok();
            if !fits(listed) && !kinds.chunks(1).any(fits) {
                self.read_change(&kinds, name, text)?;
            }
        }
        Ok(())
    }

    /// A caller's `own` policy with the changes on top. Any that fits neither it nor the rule is
    /// left out, since a reload may have taken its limit away.
    pub(crate) fn policy_with(&self, own: Option<&Policy>, changes: &Changes) -> Option<Policy> {
        let is_own =
            |it: Option<&Policy>| it.zip(own).map_or(it.or(own).is_none(), |(a, b)| a.is(b));
        let find = |all: &ByOwn| all.iter().find(|it| is_own(it.0.as_ref())).map(|it| it.1.clone());
        let kept = &self.0.changed_policies.0;
        if let Some(policy) = kept.read().get(changes).and_then(find) {
            return policy;
        }
        let policy = self.changed(own, changes);
        let mut kept = kept.write();
        if kept.len() >= MAX_KEPT {
            kept.clear();
        }
        let all = kept.entry(changes.into()).or_default();
        all.truncate(MAX_KEPT_EACH - 1);
        all.insert(0, (own.cloned(), policy.clone()));
        policy
    }

    fn takes_quotas(&self) -> bool {
        self.key_parts() == [KeyPart::Quota]
    }

    fn changed(&self, own: Option<&Policy>, changes: &Changes) -> Option<Policy> {
        let base = self.base_policy();
        // A change keeps the algorithm of the limit that it replaces, and so its usage.
        let first = own.filter(|_| self.takes_quotas()).unwrap_or(base).limits();
        let is_new = |it: &&Limit| first.iter().all(|known| known.name() != it.name());
        let listed =
            Vec::from_iter(first.iter().chain(base.limits().iter().filter(is_new)).cloned());
        let limit = |name: &str| {
            let change = changes.iter().find(|(changed, _)| changed == name);
            let unchanged = || own?.limits().iter().find(|it| it.name() == name).cloned();
            let read = change.and_then(|(_, text)| self.read_change(&listed, name, text).ok());
            read.unwrap_or_else(unchanged)
        };
        let limits = Vec::from_iter(listed.iter().map(Limit::name).filter_map(limit));
        if limits.is_empty() {
            return None;
        }
        let kept = own.unwrap_or(base);
        build_policy(base.name(), &limits, kept.ban(), kept.on_outage()).ok().or(own.cloned())
    }

    /// `None` if the limit is lifted.
    fn read_change(&self, listed: &[Limit], name: &str, text: &str) -> Result<Option<Limit>> {
        let replaced = &listed[position_of_limit(listed, name)?];
        let is_toml = text.trim_start().starts_with(['{', '"', '\'']);
        let line = if is_toml { format!("limit = {text}") } else { format!("limit = '{text}'") };
        let unreadable = || {
            RulesError::new(format!("{} is not a limit", quoted(text)))
                .with_help("write 5000/min, unlimited, or { rate = \"10/s\", capacity = 50 }")
        };
        let table = DeTable::parse(&line).map_err(|_| unreadable())?;
        let [mut field] = fields_of(table.get_ref()).try_into().map_err(|_| unreadable())?;
        if is_unlimited(&field) {
            return Ok(None);
        }
        field.name = name;
        let limit = read_limit::read(&field, Some(replaced))?;
        let flaw = match limit.settings() {
            _ if limit.slots().is_some() != replaced.slots().is_some() => {
                if limit.slots().is_some() { "needs a rate" } else { "needs a number of calls" }
            }
            Some(it) if !it.counts_calls && it.capacity < self.cost() => {
                "would hold less than a request costs"
            }
            _ => return Ok(Some(limit)),
        };
        Err(RulesError::new(format!("the limit {name:?} {flaw}")))
    }
}
