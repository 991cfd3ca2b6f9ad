//! Who is calling, from a verified JWT or a known API key. Anyone else is anonymous.

mod access;
mod api_keys;
mod claims;
mod jwt;
mod key_set;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use access::{Access, ControlTokens, read_token};
use anyhow::Result;
use api_keys::ApiKeys;
pub(crate) use api_keys::DIGEST_PREFIX;
use dripgate::Key;
use dripgate::http::{Headers, Identity};
use dripgate::internal::{Owners, identity_in};
use dripgate::rules::{KeyPart, Rule, Rules};
use foldhash::HashMap;
use http::header::{AUTHORIZATION, AsHeaderName};
use http::{HeaderMap, HeaderName};
use jwt::Jwt;
use sha2::{Digest as _, Sha256};
use smol_str::SmolStr;

use crate::config::Document;
use crate::files::Files;
use crate::problem::Problem;
use crate::text::KEY_PREFIX;

#[derive(Default)]
pub(crate) struct Identities {
    jwt: Option<Jwt>,
    api_keys: Option<ApiKeys>,
    /// By each rule's name, so that no call has to search the owners. Rules with the same key
    /// share one.
    agreed: HashMap<String, Arc<HashMap<Key, Agreed>>>,
}

/// What all the owners have in common who give the same identity fields to a key.
struct Agreed {
    /// The tier, or the lack of one. `None` if they differ.
    tier: Option<Option<SmolStr>>,
    /// Those outside a key that names a user. A tenant's key would take on those of its only user.
    fields: Vec<(SmolStr, SmolStr)>,
}

impl Agreed {
    fn by_rule(rules: &Rules, api_keys: &ApiKeys) -> HashMap<String, Arc<HashMap<Key, Self>>> {
        let has_tiers = |rule: &Rule| rule.tiers().next().is_some();
        let mut by_rule = HashMap::default();
        for rule in rules.iter() {
            let is_alike =
                |it: &&Rule| it.key_parts() == rule.key_parts() && has_tiers(it) == has_tiers(rule);
            let known = rules.iter().find(is_alike).and_then(|first| by_rule.get(first.name()));
            let by_key = known.cloned().unwrap_or_else(|| Arc::new(Self::under(rule, api_keys)));
            by_rule.insert(rule.name().to_owned(), by_key);
        }
        by_rule
    }

    fn under(rule: &Rule, api_keys: &ApiKeys) -> HashMap<Key, Self> {
        let is_in_key = |field: &str| {
            rule.key_parts().iter().any(|it| matches!(it, KeyPart::Identity(it) if it == field))
        };
        let names_user = is_in_key("user");
        let is_outside_key = |(field, _): &(&str, &str)| names_user && !is_in_key(field);
        let mut by_key = HashMap::default();
        for owner in api_keys.owners() {
            let key = key_with(owner, rule, Some("")).and_then(|it| identity_in(rule, &it));
            let Some(key) = key else { continue };
            let fields = owner.fields().filter(is_outside_key).map(|(a, b)| (a.into(), b.into()));
            let own =
                || Self { tier: Some(owner.tier().map(SmolStr::new)), fields: fields.collect() };
            let agreed = by_key.entry(key).or_insert_with(own);
            agreed.tier.take_if(|tier| tier.as_deref() != owner.tier());
            agreed.fields.retain(|(field, value)| owner.get(field) == Some(value));
            agreed.fields.shrink_to_fit();
        }
        by_key.retain(|_, it| rule.tiers().next().is_some() || !it.fields.is_empty());
        by_key.shrink_to_fit();
        by_key
    }
}

impl Owners for Identities {
    fn shared_fields(&self, rule: &Rule, key: &Key) -> &[(SmolStr, SmolStr)] {
        self.agreed(rule, key).map_or(&[], |it| &it.fields)
    }
}

impl Identities {
    pub(crate) async fn load(
        document: &Document,
        previous: Option<&Self>,
        files: &mut Files,
    ) -> Result<Self> {
        let mut identities = Self::of_api_keys(document, files)?;
        if let Some(section) = &document.sections.jwt {
            let previous = previous.and_then(|previous| previous.jwt.as_ref());
            identities.jwt = Some(Jwt::load(section.get_ref(), document, previous, files).await?);
        }
        Ok(identities)
    }

    pub(crate) fn of_api_keys(document: &Document, files: &mut Files) -> Result<Self> {
        let load = |section| ApiKeys::load(section, document, files);
        let api_keys = document.sections.api_keys.as_ref().map(load).transpose()?;
        let of_rules = |keys| Agreed::by_rule(&document.rules, keys);
        let agreed = api_keys.as_ref().map(of_rules).unwrap_or_default();
        Ok(Self { jwt: None, api_keys, agreed })
    }

    fn agreed(&self, rule: &Rule, key: &Key) -> Option<&Agreed> {
        self.agreed.get(rule.name())?.get(&identity_in(rule, key)?)
    }

    /// The fields outside this key on which its owners agree.
    pub(crate) fn shared_by_owners(&self, rule: &Rule, key: &Key) -> Identity {
        let fields = self.shared_fields(rule, key).iter();
        fields.fold(Identity::new(), |shared, (field, value)| shared.with(field, value))
    }

    pub(crate) fn owner_of(&self, api_key: &str) -> Option<&Identity> {
        self.api_keys.as_ref()?.owner_of(api_key.trim().as_bytes())
    }

    /// Whether it is a known key, or looks like one that was withdrawn or mistyped.
    pub(crate) fn is_api_key(&self, value: &str) -> bool {
        // It may have been pasted after a scheme.
        let mut texts = std::iter::once(value).chain(value.split_whitespace());
        texts.any(|text| text.starts_with(KEY_PREFIX) || self.owner_of(text).is_some())
    }

    /// The tier, or the lack of one, on which the owners who have this key under a rule agree.
    pub(crate) fn tier_of(&self, rule: &Rule, key: &Key) -> Option<Option<&str>> {
        let tier = self.agreed(rule, key)?.tier.as_ref()?.as_deref();
        let token_may_give_one = tier.is_none() && self.jwt.as_ref().is_some_and(Jwt::gives_tiers);
        (!token_may_give_one).then_some(tier)
    }

    fn owners(&self) -> impl Iterator<Item = &Identity> {
        self.api_keys.iter().flat_map(ApiKeys::owners)
    }

    pub(crate) fn are_unset(&self) -> bool {
        self.jwt.is_none() && self.api_keys.is_none()
    }

    /// Sentences about the fields and tiers that rules name and no credential can give, and
    /// the tiers of API keys that no rule names.
    pub(crate) fn warnings(&self, rules: &Rules) -> Vec<String> {
        let gives_field = |field: &&str| {
            self.jwt.as_ref().is_some_and(|jwt| jwt.gives_field(field))
                || self.owners().any(|owner| owner.get(field).is_some())
        };
        let gives_tier = |tier: &&str| {
            self.jwt.as_ref().is_some_and(Jwt::gives_tiers)
                || self.owners().filter_map(Identity::tier).any(|it| it.eq_ignore_ascii_case(tier))
        };
        let mut warnings = Vec::new();
        for rule in rules.iter().filter(|rule| !self.are_unset() && rules.judges_requests(rule)) {
            let fields = rule.identity_fields().filter(|field| !gives_field(field));
            let fields = fields.map(|field| (format!("identity.{field}"), "identity"));
            let tiers = rule.tier_names().filter(|tier| !gives_tier(tier));
            let tiers = tiers.map(|tier| (format!("the tier {tier:?} without `set-tier`"), "tier"));
            warnings.extend(fields.chain(tiers).map(|(what, setting)| {
                format!(
                    "rule {:?}: no caller can have {what}, since neither `{setting}` under [jwt] \
                     nor an API key gives it",
                    rule.name()
                )
            }));
        }
        let tiers = || rules.iter().flat_map(Rule::tier_names);
        for tier in BTreeSet::from_iter(self.owners().filter_map(Identity::tier)) {
            if !tiers().any(|it| it.eq_ignore_ascii_case(tier)) {
                let hint = dripgate::internal::closest(tier, tiers())
                    .map(|it| format!("; did you mean {it:?}?"));
                warnings.push(format!(
                    "an API key has the tier {tier:?}, which no rule names, and so the base limits{}",
                    hint.unwrap_or_default()
                ));
            }
        }
        warnings
    }

    /// Fails if the backend could serve the request as another caller than the one who is charged.
    pub(crate) fn of(&self, headers: &HeaderMap) -> Result<Option<Cow<'_, Identity>>, Problem> {
        if self.are_unset() {
            return Ok(None);
        }
        let keys = self.api_keys.as_ref();
        let key = match keys.and_then(|keys| keys.own_header.as_ref()) {
            Some(name) => credential(headers, name)?,
            None => None,
        };
        let shared_keys = keys.filter(|keys| keys.are_in_authorization);
        let authorization = match self.jwt.is_some() || shared_keys.is_some() {
            true => credential(headers, &AUTHORIZATION)?,
            false => None,
        };
        let from_key = key.and_then(|key| keys?.owner_of(key));
        let from_authorization = authorization.and_then(|it| self.authorized(it, shared_keys));
        // Beside a known key, `Authorization` may hold a token that only the service understands.
        let may_be_a_key = |value| shared_keys.is_some() && self.token_in(value).is_none();
        let is_other_bad = from_authorization.is_none() && authorization.is_some_and(may_be_a_key);
        if from_key.is_none() && (key.is_some() || is_other_bad) {
            count_rejected("api_key");
        }
        Ok(match (from_authorization, from_key) {
            (Some(first), Some(second)) if *first != *second => {
                Some(Cow::Owned(joined(first.into_owned(), second)?))
            }
            (first, second) => first.or(second.map(Cow::Borrowed)),
        })
    }

    /// The caller whom an `Authorization` value proves, as a key or else as a token.
    fn authorized<'a>(&self, value: &[u8], keys: Option<&'a ApiKeys>) -> Option<Cow<'a, Identity>> {
        match keys.and_then(|keys| keys.owner_of_authorization(value)) {
            Some(owner) => Some(Cow::Borrowed(owner)),
            None => self.jwt.as_ref()?.identify(self.token_in(value)?).map(Cow::Owned),
        }
    }

    /// What of an `Authorization` value is to be verified as a JWT. Each JWT has dots.
    fn token_in<'a>(&self, value: &'a [u8]) -> Option<&'a [u8]> {
        let token = self.jwt.as_ref().and(bearer(value))?;
        let could_be_a_key = self.api_keys.as_ref().is_some_and(|keys| keys.are_in_authorization);
        (!could_be_a_key || token.contains(&b'.')).then_some(token)
    }
}

/// A caller's key under a rule that is keyed by identity alone.
pub(crate) fn key_of(caller: &Identity, rule: &Rule) -> Option<Key> {
    key_with(caller, rule, None)
}

/// The same, with `other` for each part that is no identity field.
fn key_with(caller: &Identity, rule: &Rule, other: Option<&str>) -> Option<Key> {
    let values = rule.key_parts().iter().map(|part| match part {
        KeyPart::Identity(field) => caller.get(field),
        _ => other,
    });
    values.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()).map(|it| rule.key(&it))
}

fn credential<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a [u8]>, Problem> {
    let (mut value, mut lines) = (None, 0);
    headers.visit_any_spelling(name.as_str(), &mut |line| {
        value = Some(line.trim_ascii());
        lines += 1;
    });
    match lines {
        0 | 1 => Ok(value),
        _ => Err(Problem::bad_request("a credential must be sent only once").at(name.as_str())),
    }
}

/// Two credentials name one caller if they have a field in common, and differ in none.
fn joined(first: Identity, second: &Identity) -> Result<Identity, Problem> {
    let agreements =
        || second.fields().filter_map(|(field, value)| Some(first.get(field)? == value));
    if agreements().next().is_none() || agreements().any(|agrees| !agrees) {
        return Err(Problem::bad_request("the request's two credentials name different callers"));
    }
    Ok(dripgate::internal::with_second_identity(first, second))
}

/// A header's value, unless it has two: then there is no telling which the backend will read.
pub(crate) fn only_value(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&[u8]> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none()).map(|value| value.as_bytes().trim_ascii())
}

fn bearer(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked("bearer".len())?;
    (scheme.eq_ignore_ascii_case(b"bearer") && token.first()?.is_ascii_whitespace())
        .then(|| token.trim_ascii())
}

pub(crate) type Digest = [u8; 32];

pub(crate) fn digest(secret: &[u8]) -> Digest {
    Sha256::digest(secret).into()
}

fn count_rejected(kind: &'static str) {
    metrics::counter!("dripgate_credentials_rejected_total", "kind" => kind).increment(1);
}
