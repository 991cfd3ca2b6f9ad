//! Finds the buckets that a few typed values mean.

use std::net::IpAddr;

use dripgate::internal::{Inspection, closest};
use dripgate::rules::{KeyPart, Rule, Rules};
use dripgate::{Key, RateLimiter};
use http::StatusCode;
use percent_encoding::percent_decode_str;

use crate::identity::{Identities, key_of};
use crate::key_text::is_stand_in;
use crate::problem::Problem;
use crate::text::listed;

pub(crate) const MAX_KEY_VALUES: usize = 16;

pub(super) struct FoundBucket<'r> {
    pub(super) rule: &'r Rule,
    pub(super) key: Key,
    /// The key as it may be shown and logged.
    pub(super) label: String,
}

impl<'r> FoundBucket<'r> {
    fn plain(rule: &'r Rule, key: Key) -> Self {
        Self { rule, label: key.to_string(), key }
    }
}

pub(super) struct Search<'a> {
    pub(super) values: &'a [String],
    /// The key that the values are the [name](crate::key_text) of.
    pub(super) shown: Option<Key>,
    /// All that was typed in one field, which may be one value with spaces or quotes in it.
    pub(super) whole: Option<&'a str>,
    /// Whether `*` may mean every global rule, which would be too much for a change.
    pub(super) only_looks: bool,
    pub(super) identities: &'a Identities,
    pub(super) limiter: &'a RateLimiter,
}

impl Search<'_> {
    pub(super) async fn run<'r>(
        &self,
        rule_name: Option<&str>,
        rules: &'r Rules,
    ) -> Result<Vec<FoundBucket<'r>>, Problem> {
        if self.values.len() > MAX_KEY_VALUES {
            return Err(Problem::bad_request(format!("a key has at most {MAX_KEY_VALUES} values")));
        }
        let named = rule_name.map(|name| find_rule(Some(name), rules)).transpose()?;
        let means_all = self.values.is_empty()
            || self.shown == Some(Key::global())
                && named.map_or(self.only_looks, |rule| rule.key_parts().is_empty());
        let mut found = Vec::new();
        for rule in rules.iter().filter(|rule| named.is_none_or(|it| it.name() == rule.name())) {
            // One caller's reset must not reach a bucket that all share.
            match (rule.key_parts().is_empty(), means_all) {
                (true, true) => found.push(FoundBucket::plain(rule, Key::global())),
                (false, false) => found.extend(self.under(rule, named.is_some()).await?),
                _ => {}
            }
        }
        let why = match named {
            _ if !found.is_empty() => return Ok(found),
            Some(rule) if rule.key_parts().is_empty() => "all callers share this rule: give no key",
            _ if means_all => "give a key, such as a user or an address",
            _ if is_stand_in(self.values) => "this only stands in for a key; give the key itself",
            _ if self.owner().is_some() => "no such rule is keyed by this API key's owner alone",
            _ if self.has_an_api_key() => "this API key is not in the key file, and has no usage",
            _ => "no rule has a key of this shape, or any usage under it",
        };
        Err(Problem::new(StatusCode::NOT_FOUND, why))
    }

    /// Each reading of the values names a bucket if that is in use, since the decision API takes any
    /// key. If none is, the likeliest reading does, where it fits the rule.
    async fn under<'r>(
        &self,
        rule: &'r Rule,
        is_named: bool,
    ) -> Result<Vec<FoundBucket<'r>>, Problem> {
        let typed = |key: Key| match self.has_an_api_key() {
            true => FoundBucket { rule, label: "(the API key)".to_owned(), key },
            false => FoundBucket::plain(rule, key),
        };
        let decode = |value| percent_decode_str(value).decode_utf8_lossy();
        let decoded = Vec::from_iter(self.values.iter().map(String::as_str).map(decode));
        let readings = [Some(rule.key(&decoded)), Some(rule.key(self.values)), self.shown.clone()];
        let mut readings = Vec::from_iter(readings.into_iter().flatten());
        readings.extend(self.whole.map(|whole| rule.key(&[whole])));
        let address = self.only_value().and_then(|it| it.parse::<IpAddr>().ok());
        let anonymous = address.map(|it| rule.anonymous_key(it));
        let owned = self.owner().and_then(|it| key_of(it, rule));

        let mut found = Vec::from_iter(owned.map(|key| FoundBucket::plain(rule, key)));
        for (index, key) in readings.iter().enumerate() {
            let is_new = !readings[..index].contains(key) && anonymous.as_ref() != Some(key);
            if is_new && self.exists(rule, key).await? {
                found.push(typed(key.clone()));
            }
        }
        if found.is_empty() && address.is_none() && !is_stand_in(self.values) {
            let (key, fits) = self.likeliest(rule);
            found.extend((fits || is_named && !self.has_an_api_key()).then(|| typed(key)));
        }
        found.extend(anonymous.map(|key| FoundBucket::plain(rule, key)));
        Ok(found)
    }

    /// The key that the values most likely mean, and whether it has the shape of the rule's keys.
    fn likeliest(&self, rule: &Rule) -> (Key, bool) {
        let (parts, fits) = (rule.key_parts(), self.has_the_shape_of(rule, self.values));
        // Where a request lacks a part, its address stands in, and a mark follows the parts.
        let mark = self.values.get(parts.len()).map(String::as_str);
        let is_marked = matches!(mark, Some("anonymous" | "preflight"));
        match (&self.shown, self.whole) {
            (Some(shown), _) if is_marked => {
                let is_by_address = parts.iter().all(|part| *part == KeyPart::Ip);
                (shown.clone(), mark == Some("anonymous") && !is_by_address)
            }
            (Some(shown), _) if shown.to_string().contains('#') => (shown.clone(), fits),
            (_, Some(whole)) if parts.len() == 1 && self.values.len() > 1 => {
                (rule.key(&[whole]), self.has_the_shape_of(rule, &[whole.to_owned()]))
            }
            _ => (rule.key(self.values), fits),
        }
    }

    async fn exists(&self, rule: &Rule, key: &Key) -> Result<bool, Problem> {
        Ok(Inspection::of(self.limiter, rule.base_policy(), key).await?.exists())
    }

    fn only_value(&self) -> Option<&String> {
        self.values.first().filter(|_| self.values.len() == 1)
    }

    fn owner(&self) -> Option<&dripgate::http::Identity> {
        self.identities.owner_of(self.only_value()?)
    }

    fn has_an_api_key(&self) -> bool {
        self.values.iter().any(|value| self.identities.is_api_key(value))
    }

    fn has_the_shape_of(&self, rule: &Rule, values: &[String]) -> bool {
        let fits = |(part, value): (&KeyPart, &String)| match part {
            KeyPart::Ip => value.parse::<IpAddr>().is_ok(),
            KeyPart::Header(_) | KeyPart::Query(_) | KeyPart::Body(_) => true,
            _ => !self.identities.is_api_key(value),
        };
        let parts = rule.key_parts();
        parts.len() == values.len() && parts.iter().zip(values).all(fits)
    }
}

/// A rule that is used only by name takes any key. Under any other, a key of the wrong length would
/// name a bucket that no request is charged to.
pub(crate) fn key_from_values(
    rule: &Rule,
    values: &[impl AsRef<str>],
    rules: &Rules,
) -> Result<Key, Problem> {
    let parts = rule.key_parts();
    if values.len() != parts.len()
        && !parts.is_empty()
        && (values.is_empty() || rules.judges_requests(rule))
    {
        let detail =
            format!("give one value for each part of the rule's key: {}", listed(parts, ", "));
        return Err(Problem::bad_request(detail).at("key"));
    }
    Ok(rule.key(values))
}

pub(crate) fn find_rule<'a>(name: Option<&str>, rules: &'a Rules) -> Result<&'a Rule, Problem> {
    let name = name.ok_or_else(|| {
        let example = rules.iter().next().map_or("default", |rule| rule.name());
        Problem::bad_request(format!("name a rule, such as {example:?}"))
    })?;
    rules.get(name).ok_or_else(|| {
        let name = &name[..name.floor_char_boundary(80)];
        let detail = match closest(name, rules.iter().map(Rule::name)) {
            Some(closest) => format!("no rule is named {name:?}; did you mean {closest:?}?"),
            None => format!("no rule is named {name:?}"),
        };
        Problem::new(StatusCode::NOT_FOUND, detail)
    })
}
