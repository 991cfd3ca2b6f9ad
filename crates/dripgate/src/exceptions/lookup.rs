//! What the exceptions and a rule's own blocks make of one caller.

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::Guard;
use smol_str::SmolStr;

use super::exception::Expiry;
use super::index::Index;
use super::replica::Replica;
use super::{Effect, Exception, Kind};
use crate::key::{Digest, LONGEST_PART};
use crate::rules::key_part::{ANONYMOUS, is_secret_name, needs_secret_suffix};
use crate::rules::{KeyPart, Rule, Rules};
use crate::{Key, Policy};

/// What has been verified of a caller.
#[derive(Clone, Copy, Default)]
pub(crate) struct Credentials<'a> {
    pub(crate) fields: &'a [(SmolStr, SmolStr)],
    /// The tiers that count, and those that count only if they are blocked.
    pub(crate) tiers: [&'a [SmolStr]; 2],
    pub(crate) api_keys: &'a [Digest],
}

/// What is known of a caller besides its key.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) address: Option<IpAddr>,
    /// False for a proxy that stands in for a client, who must not inherit what it was granted.
    pub(crate) is_own_address: bool,
    pub(crate) credentials: Credentials<'a>,
    /// There is no request, so the key has to say who calls and from where.
    pub(crate) is_by_name: bool,
}

impl Facts<'_> {
    pub(crate) const BY_NAME: Self = Self {
        address: None,
        is_own_address: true,
        credentials: Credentials { fields: &[], tiers: [&[], &[]], api_keys: &[] },
        is_by_name: true,
    };
}

/// One caller beside the exceptions of the moment.
pub(crate) struct Lookup<'a> {
    replica: &'a Replica,
    index: Option<&'a Index>,
    facts: Facts<'a>,
    /// Those in force for its address and credentials, under any rule.
    found: Vec<&'a Arc<Exception>>,
    /// Whether any exception has one of its identity's values, even one that only a key can fit.
    is_named: bool,
}

/// What applies to one caller under one rule.
pub(crate) struct Ruling<'a> {
    /// The exception of each [`Kind`].
    chosen: [Option<&'a Arc<Exception>>; 3],
    pub(crate) tier: Option<&'a str>,
    pub(crate) is_blocked: bool,
}

/// What a caller gets under a rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Terms {
    /// Whether it is to be refused, by an exception or by the rule.
    pub is_blocked: bool,
    /// Its limits, blocked or not. `None` if it is unlimited.
    pub policy: Option<Policy>,
    /// Its tier as the rule spells it. `None` for the base limits.
    pub tier: Option<String>,
    /// The exceptions that apply: a block, a tier and an override at most.
    pub exceptions: Vec<Arc<Exception>>,
}

impl<'a> Lookup<'a> {
    #[inline]
    pub(crate) fn new(
        replica: &'a Replica,
        index: Option<&'a Guard<Arc<Index>>>,
        facts: Facts<'a>,
    ) -> Self {
        let (index, mut found) = (index.map(|index| &***index), Vec::new());
        let visit = |it: &'a Arc<Exception>| found.extend(is_live(it, replica).then_some(it));
        let is_named = index.is_some_and(|index| visit_callers(index, &facts, visit));
        Self { replica, index, facts, found, is_named }
    }

    /// False for most requests: nothing was found, and the key holds only what was looked up.
    #[inline]
    pub(crate) fn may_affect(&self, rule: &Rule, key: &Key) -> bool {
        let is_known = matches!(rule.key_parts(), [KeyPart::Ip | KeyPart::Identity(_)]);
        !self.found.is_empty()
            || self.is_named
            || self.facts.is_by_name
            || rule.has_blocks()
            || !(is_known && key.is_plain_text())
    }

    /// The block that holds whatever rules apply, even none.
    #[inline]
    pub(crate) fn block(&self) -> Option<&'a Arc<Exception>> {
        if self.found.is_empty() {
            return None;
        }
        let blocks = self.found.iter().filter(|it| it.kind() == Kind::Block && it.rule.is_none());
        blocks.max_by_key(|it| it.rank()).copied()
    }

    /// A block under all rules on this value of a field. A bare name counts only if some rule is keyed
    /// by the field, or a block on the user `free` would close the plan `free`.
    pub(crate) fn block_on(
        &self,
        (field, value): (&str, &str),
        address: Option<IpAddr>,
        rules: &Rules,
    ) -> Option<&'a Arc<Exception>> {
        let (index, mut block) = (self.index?, None);
        let mut offer = |it: &'a Arc<Exception>| {
            if it.kind() == Kind::Block && it.rule.is_none() && is_live(it, self.replica) {
                block = Some(it);
            }
        };
        if let Some(address) = address {
            index.at(address, &mut offer);
        }
        if index.has_names() {
            let is_field = |part: &KeyPart| matches!(part, KeyPart::Identity(it) if it == field);
            let fits = |it: &&Arc<Exception>| match it.caller.field() {
                Some(only) => only == field,
                None => rules.iter().flat_map(Rule::key_parts).any(is_field),
            };
            index.named(Key::from(value).as_bytes()).iter().filter(fits).for_each(&mut offer);
        }
        if index.has_secrets() {
            let named = index.named(Key::digest(value.as_bytes()).as_bytes()).iter();
            let is_field = |only: &str| {
                only == field
                    || (only.strip_suffix("_secret") == Some(field) && needs_secret_suffix(field))
            };
            let fits =
                |it: &&Arc<Exception>| it.caller.field().map_or(it.caller.is_secret(), is_field);
            named.filter(fits).for_each(&mut offer);
        }
        block
    }

    pub(crate) fn ruling<'r>(&self, rule: &Rule, key: &Key, tier: Option<&'r str>) -> Ruling<'r>
    where
        'a: 'r,
    {
        let mut chosen: [Option<&Arc<Exception>>; 3] = [None; 3];
        let mut offer = |exception: &'a Arc<Exception>| {
            let best = &mut chosen[exception.kind() as usize];
            if exception.is_under(rule)
                && is_live(exception, self.replica)
                && best.is_none_or(|best| best.rank() < exception.rank())
            {
                *best = Some(exception);
            }
        };
        let is_by_name = self.facts.is_by_name;
        let address = if is_by_name { address_in(rule, key) } else { self.facts.address };
        self.found.iter().copied().for_each(&mut offer);
        if let Some(index) = self.index {
            if let Some(address) = address.filter(|_| is_by_name) {
                index.at(address, &mut offer);
            }
            let needs_key = is_by_name || rule.key_parts() != [KeyPart::Ip];
            if index.has_names() && needs_key {
                visit_key(index, rule, key, &mut offer);
            }
            // Whoever asks by name may give an API key where the rule expects no secret.
            for part in
                Key::parts_in(key.as_bytes()).take_while(|_| is_by_name && index.has_secrets())
            {
                let found = index.named(Key::digest(part).as_bytes()).iter();
                found.filter(|it| it.caller.is_secret()).for_each(&mut offer);
            }
        }
        let mut ruling =
            Ruling { chosen, tier, is_blocked: chosen[Kind::Block as usize].is_some() };
        ruling.tier = ruling.set_tier().or(tier);
        ruling.is_blocked |= rule.has_blocks() && self.is_denied(rule, key, address, &ruling);
        ruling
    }

    /// Whether the rule itself blocks the caller.
    fn is_denied(&self, rule: &Rule, key: &Key, ip: Option<IpAddr>, ruling: &Ruling<'_>) -> bool {
        let (deny, Credentials { fields, tiers, .. }) = (&rule.0.deny, self.facts.credentials);
        let is_in_key = |(field, value): &(String, String)| {
            let mut parts = rule.key_parts().iter().zip(Key::parts_in(key.as_bytes())).enumerate();
            parts.any(|(position, (source, part))| {
                matches!(source, KeyPart::Identity(name) if name == field)
                    && rule.0.recipe.part(position, value).is_some_and(|it| it.as_bytes() == part)
            })
        };
        let is_listed = |entry: &(String, String)| {
            fields.iter().any(|(field, value)| *field == entry.0 && *value == entry.1)
                || (self.facts.is_by_name && is_in_key(entry))
        };
        let mut own_tiers = tiers.into_iter().flatten().filter(|_| ruling.set_tier().is_none());
        rule.blocks(ruling.tier, key)
            || own_tiers.any(|tier| rule.blocks_tier(tier))
            || ip.is_some_and(|address| deny.networks.contains_client(address))
            || deny.identities.iter().any(is_listed)
    }
}

#[inline]
fn is_live(exception: &Exception, replica: &Replica) -> bool {
    exception.expiry == Expiry::Never || exception.is_live_at(replica.now())
}

/// Returns whether any exception has one of the identity's values.
#[inline]
fn visit_callers<'a>(
    index: &'a Index,
    facts: &Facts<'_>,
    mut visit: impl FnMut(&'a Arc<Exception>),
) -> bool {
    if let Some(address) = facts.address {
        index.at(address, |exception| {
            if facts.is_own_address || exception.kind() == Kind::Block {
                visit(exception);
            }
        });
    }
    if !index.has_names() {
        return false;
    }
    let mut is_named = false;
    for (field, value) in facts.credentials.fields {
        // As in the file, an override for a bare name goes by the rule's key alone.
        let fits = |it: &&Arc<Exception>| match it.caller.field() {
            Some(only) => only == field,
            None => it.kind() != Kind::Override,
        };
        let named = match value.len() <= LONGEST_PART {
            true => index.named(value.as_bytes()),
            false => index.named(Key::from(value.as_str()).as_bytes()),
        };
        is_named |= !named.is_empty();
        named.iter().filter(fits).for_each(&mut visit);
        if index.has_secrets() && is_secret_name(field) {
            // A bare digest may be another field's, so it can block but grants nothing here.
            let fits = |it: &&Arc<Exception>| match it.caller.field() {
                Some(only) => only == field,
                None => it.caller.is_secret() && it.kind() == Kind::Block,
            };
            let named = index.named(Key::digest(value.as_bytes()).as_bytes());
            named.iter().filter(fits).for_each(&mut visit);
        }
    }
    for digest in facts.credentials.api_keys {
        // A block on a field such as `identity.api_key` may well mean the key itself.
        let fits = |it: &&Arc<Exception>| it.caller.field().is_none() || it.kind() == Kind::Block;
        index.named(Key::of_digest(digest).as_bytes()).iter().filter(fits).for_each(&mut visit);
    }
    is_named
}

#[inline]
fn visit_key<'a>(
    index: &'a Index,
    rule: &Rule,
    key: &Key,
    mut visit: impl FnMut(&'a Arc<Exception>),
) {
    let (sources, bytes) = (rule.key_parts(), key.as_bytes());
    for (position, part) in Key::parts_in(bytes).enumerate() {
        if position == 1 {
            index.named(bytes).iter().for_each(&mut visit);
        }
        if position == sources.len() && part == ANONYMOUS.as_bytes() {
            break;
        }
        let fits = |it: &&Arc<Exception>| match (it.caller.field(), sources.get(position)) {
            (Some(only), source) => matches!(source, Some(KeyPart::Identity(name)) if name == only),
            // These name what is asked for. A block on user 42 must not close product 42.
            (None, Some(KeyPart::Path(_) | KeyPart::Query(_) | KeyPart::Body(_))) => {
                it.rule.is_some() || it.caller.is_secret()
            }
            _ => true,
        };
        index.named(part).iter().filter(fits).for_each(&mut visit);
    }
}

/// The client's address, where it is a part of the key or stands in for one.
fn address_in(rule: &Rule, key: &Key) -> Option<IpAddr> {
    let (sources, parts) = (rule.key_parts(), || Key::parts_in(key.as_bytes()));
    let is_anonymous = parts().nth(sources.len()) == Some(ANONYMOUS.as_bytes());
    let mut parts = parts().zip(sources).filter(|it| is_anonymous || *it.1 == KeyPart::Ip);
    parts.find_map(|(part, _)| str::from_utf8(part).ok()?.parse().ok())
}

impl<'a> Ruling<'a> {
    #[inline]
    pub(crate) fn tier_exception(&self) -> Option<&'a Arc<Exception>> {
        self.chosen[Kind::Tier as usize]
    }

    /// The tier that an exception gives.
    #[inline]
    pub(crate) fn set_tier(&self) -> Option<&'a str> {
        let Effect::Tier(tier) = &self.tier_exception()?.effect else { return None };
        Some(tier)
    }

    pub(crate) fn block(&self) -> Option<&'a Arc<Exception>> {
        self.chosen[Kind::Block as usize]
    }

    /// Whether it is blocked even under a shadow rule, since the block is not that rule's.
    pub(crate) fn is_blocked_everywhere(&self) -> bool {
        self.block().is_some_and(|it| it.rule.is_none())
    }

    pub(crate) fn has_override(&self) -> bool {
        self.chosen[Kind::Override as usize].is_some()
    }

    /// The policy that an exception gives, which is `None` if that is no limit at all.
    /// `quota` stands in for the rule's own policy.
    #[inline]
    pub(crate) fn overridden(
        &self,
        rule: &Rule,
        key: &Key,
        quota: Option<&Policy>,
    ) -> Option<Option<Policy>> {
        Some(match &self.chosen[Kind::Override as usize]?.effect {
            Effect::Limits(limits) => {
                rule.policy_with(quota.or_else(|| rule.policy(self.tier, key)), limits)
            }
            _ => None,
        })
    }

    pub(crate) fn terms(&self, rule: &Rule, key: &Key) -> Terms {
        let own = || rule.policy(self.tier, key).cloned();
        let variants = &rule.0.variants;
        Terms {
            is_blocked: self.is_blocked,
            policy: self.overridden(rule, key, None).unwrap_or_else(own),
            tier: variants.tier_position(self.tier).map(|it| variants.tier_at(it).to_owned()),
            exceptions: self.chosen.into_iter().flatten().cloned().collect(),
        }
    }
}
