//! An exception as JSON, in lists and in exports, and in words.

use std::collections::BTreeMap;
use std::time::SystemTime;

use dripgate::exceptions::{Caller, Effect, Exception, Kind};
use dripgate::rules::Rules;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::caller::written;
use crate::problem::Problem;
use crate::text::wait;

#[derive(Clone, Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub(crate) enum Values {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(untagged)]
pub(crate) enum Word {
    Text(String),
    Number(i64),
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(untagged, expecting = "expected \"unlimited\", or limits as in {\"minute\": \"5000/min\"}")]
pub(crate) enum Limits {
    All(String),
    Each(BTreeMap<String, Word>),
}

/// How JSON spells a [`Kind`].
#[derive(Deserialize, Serialize)]
#[serde(remote = "Kind", rename_all = "snake_case")]
enum KindName {
    Block,
    Tier,
    Override,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Record {
    #[serde(with = "KindName")]
    kind: Kind,
    caller: Values,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Limits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
    pub(crate) made_at: Option<Timestamp>,
    pub(crate) expires_at: Option<Timestamp>,
    /// For people. An import ignores this and the next.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) summary: String,
    /// Why it lacks its full effect under the rules in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) problem: Option<String>,
}

impl Word {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
        }
    }
}

impl Values {
    pub(crate) fn of(mut values: Vec<String>) -> Self {
        match values.len() {
            1 => Self::One(values.remove(0)),
            _ => Self::Several(values),
        }
    }

    pub(super) fn to_vec(&self) -> Vec<String> {
        match self {
            Self::One(value) => vec![value.clone()],
            Self::Several(values) => values.clone(),
        }
    }
}

impl Limits {
    pub(crate) fn of(limits: &[(String, String)]) -> Self {
        Self::Each(limits.iter().map(|it| (it.0.clone(), Word::Text(it.1.clone()))).collect())
    }

    pub(super) fn effect(&self) -> Result<Effect, Problem> {
        match self {
            Self::All(word) if word.trim().eq_ignore_ascii_case("unlimited") => {
                Ok(Effect::Unlimited)
            }
            Self::All(_) => {
                let detail = "write \"unlimited\", or limits as in {\"minute\": \"5000/min\"}";
                Err(Problem::bad_request(detail).at("limits"))
            }
            Self::Each(limits) => {
                Ok(Effect::Limits(limits.iter().map(|it| (it.0.clone(), it.1.text())).collect()))
            }
        }
    }
}

impl Record {
    pub(crate) fn of(exception: &Exception, rules: &Rules) -> Self {
        let (tier, limits) = match exception.effect() {
            Effect::Tier(tier) => (Some(tier.clone()), None),
            Effect::Limits(limits) => (None, Some(Limits::of(limits))),
            Effect::Unlimited => (None, Some(Limits::All("unlimited".to_owned()))),
            _ => (None, None),
        };
        let timestamp = |time: Option<SystemTime>| time?.try_into().ok();
        Self {
            kind: exception.kind(),
            caller: Values::of(written(exception.caller())),
            rule: exception.rule().map(str::to_owned),
            tier,
            limits,
            reason: exception.reason().map(str::to_owned),
            made_at: timestamp(exception.made_at()),
            expires_at: timestamp(exception.expires_at()),
            summary: exception.to_string(),
            problem: exception.check(rules).err().map(|error| error.to_string()),
        }
    }

    /// `read_caller` gets the caller's values and the rule's name.
    pub(super) fn to_exception(
        &self,
        read_caller: impl Fn(&[String], Option<&str>) -> Result<Caller, Problem>,
    ) -> Result<Exception, Problem> {
        let effect = match (self.kind, &self.tier, &self.limits) {
            (Kind::Block, None, None) => Effect::Block,
            (Kind::Tier, Some(tier), None) => Effect::Tier(tier.clone()),
            (Kind::Override, None, Some(limits)) => limits.effect()?,
            _ => {
                let detail = "a tier has `tier`, an override has `limits`, and a block has neither";
                return Err(Problem::bad_request(detail).at("kind"));
            }
        };
        let caller = read_caller(&self.caller.to_vec(), self.rule.as_deref())?;
        let exception = Exception::new(caller, effect);
        let exception = self.rule.as_deref().into_iter().fold(exception, Exception::under);
        let exception = self.reason.as_deref().into_iter().fold(exception, Exception::because);
        let exception =
            self.made_at.iter().fold(exception, |it, &time| it.dated(system_time(time)));
        let exception =
            self.expires_at.iter().fold(exception, |it, &time| it.until(system_time(time)));
        dripgate::internal::check_exception(&exception)?;
        Ok(exception)
    }
}

pub(super) fn system_time(time: Timestamp) -> SystemTime {
    time.try_into().unwrap_or(SystemTime::UNIX_EPOCH)
}

/// `acme has the tier premium, for another 2h 5m: "trial"`.
pub(crate) fn in_words(exception: &Exception, now: SystemTime) -> String {
    let left = exception.expires_at().map(|end| end.duration_since(now).unwrap_or_default());
    let left = left.map(|left| format!(", for another {}", wait(left))).unwrap_or_default();
    let reason = exception.reason().map(|reason| format!(": {reason:?}")).unwrap_or_default();
    format!("{exception}{left}{reason}")
}
