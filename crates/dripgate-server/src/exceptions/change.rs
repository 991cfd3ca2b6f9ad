//! Sets or removes one exception.

use dripgate::exceptions::{Caller, Effect, Exception, Kind};
use dripgate::rules::Rule;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::caller::check_labels;
use super::record::system_time;
use super::{Context, Limits, Record, Values};
use crate::problem::Problem;

/// How many other exceptions an answer to a removal names.
const MAX_OTHERS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Set(Kind),
    Remove(Kind),
}

const PATHS: [(Verb, &str); 6] = [
    (Verb::Set(Kind::Block), "/v1/block"),
    (Verb::Remove(Kind::Block), "/v1/unblock"),
    (Verb::Set(Kind::Tier), "/v1/set-tier"),
    (Verb::Remove(Kind::Tier), "/v1/unset-tier"),
    (Verb::Set(Kind::Override), "/v1/override"),
    (Verb::Remove(Kind::Override), "/v1/remove-override"),
];

impl Verb {
    pub(crate) fn at(path: &str) -> Option<Self> {
        PATHS.into_iter().find(|it| it.1 == path).map(|it| it.0)
    }

    pub(crate) fn path(self) -> &'static str {
        PATHS.into_iter().find(|it| it.0 == self).expect("each verb has a path").1
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Change {
    pub(crate) caller: Option<Values>,
    /// In place of `caller`, the words that a person gave a command or the status page.
    pub(crate) typed: Option<Values>,
    pub(crate) rule: Option<String>,
    pub(crate) tier: Option<String>,
    pub(crate) limits: Option<Limits>,
    #[serde(rename = "for")]
    pub(crate) length: Option<String>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) reason: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct ChangeReport {
    /// The one that was set or removed. `None` if there was none to remove.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) exception: Option<Record>,
    pub(crate) notes: Vec<String>,
}

impl Change {
    pub(crate) async fn make(
        &self,
        verb: Verb,
        context: Context<'_>,
    ) -> Result<ChangeReport, Problem> {
        let rule = self.rule.as_deref().and_then(|name| context.rules.get(name.trim()));
        let (meant, values) = match (&self.caller, &self.typed) {
            (Some(values), None) => {
                check_labels(&values.to_vec()).map_err(|it| it.at("caller"))?;
                (context.caller(&values.to_vec(), rule), values)
            }
            (None, Some(words)) => (context.typed_caller(&words.to_vec(), rule), words),
            _ => {
                let detail = "give an address, a range, name=NAME or api-key=KEY";
                return Err(Problem::bad_request(detail).at("caller"));
            }
        };
        self.check_fields(verb)?;
        let meant = meant.map_err(|it| it.at("caller"));
        match verb {
            Verb::Set(_) => self.set(meant?, rule, context).await,
            Verb::Remove(kind) => self.remove(kind, meant, &values.to_vec(), context).await,
        }
    }

    fn check_fields(&self, verb: Verb) -> Result<(), Problem> {
        let (Verb::Set(kind) | Verb::Remove(kind)) = verb;
        let (sets, is_override) = (verb == Verb::Set(kind), kind == Kind::Override);
        let (sets_tier, sets_limits) = (sets && kind == Kind::Tier, sets && is_override);
        // Each field, whether it is given, and whether it may and must be.
        let fields = [
            ("rule", self.rule.is_some(), true, is_override),
            ("tier", self.tier.is_some(), sets_tier, sets_tier),
            ("limits", self.limits.is_some(), sets_limits, sets_limits),
            ("for", self.length.is_some(), sets, false),
            ("until", self.until.is_some(), sets && self.length.is_none(), false),
            ("reason", self.reason.is_some(), sets, false),
        ];
        fields.into_iter().try_for_each(|(field, is_given, may, must)| match is_given {
            true if !may => Err(Problem::bad_request(format!("leave `{field}` out")).at(field)),
            false if must => Err(Problem::bad_request(format!("give `{field}`")).at(field)),
            _ => Ok(()),
        })
    }

    async fn set(
        &self,
        caller: Caller,
        rule: Option<&Rule>,
        context: Context<'_>,
    ) -> Result<ChangeReport, Problem> {
        let mut notes = Vec::from_iter(context.note_on_name(&caller).filter(|_| rule.is_none()));
        let effect = match (&self.tier, &self.limits) {
            (Some(tier), _) => Effect::Tier(tier.trim().to_owned()),
            (_, Some(limits)) => limits.effect()?,
            _ => Effect::Block,
        };
        let exception = Exception::new(caller, effect);
        let mut exception = self.rule.as_deref().into_iter().fold(exception, Exception::under);
        if let Some(rule) = rule {
            let shadow = format!("rule {:?} is a shadow rule, and refuses no one", rule.name());
            notes.extend(rule.is_shadow().then_some(shadow));
        }
        if let Some(length) = &self.length {
            let length = dripgate::parse_period(length).map_err(|it| Problem::from(it).at("for"));
            exception = exception.lasting(length?);
        }
        let exception = self.until.iter().fold(exception, |it, &time| it.until(system_time(time)));
        let exception = exception.because(self.reason.as_deref().unwrap_or_default());
        exception.check(context.rules)?;
        let exception = context.exceptions().set(exception).await?;
        notes.extend(context.note_on_store());
        Ok(ChangeReport { exception: Some(Record::of(&exception, context.rules)), notes })
    }

    async fn remove(
        &self,
        kind: Kind,
        meant: Result<Caller, Problem>,
        values: &[String],
        context: Context<'_>,
    ) -> Result<ChangeReport, Problem> {
        // The rule may be gone, or may spell its keys otherwise than it did. So the caller is also
        // taken just as the list shows it.
        let (name, exceptions) = (self.rule.as_deref(), context.exceptions());
        let mut callers = Vec::from_iter(Caller::from_values(values));
        match meant {
            Ok(meant) if !callers.contains(&meant) => callers.insert(0, meant),
            Err(problem) if callers.is_empty() => return Err(problem),
            _ => {}
        }
        let mut removed = None;
        for caller in &callers {
            if removed.is_none() {
                removed = exceptions.remove(kind, caller.clone(), name).await?;
            }
        }
        let overlaps =
            |other: &Caller| callers.iter().any(|it| other.covers(it) || it.covers(other));
        let others = exceptions.list().into_iter();
        let others =
            others.filter(|it| it.kind() == kind && overlaps(it.caller())).take(MAX_OTHERS);
        Ok(ChangeReport {
            exception: removed.map(|it| Record::of(&it, context.rules)),
            notes: others.map(|other| format!("still in force: {other}")).collect(),
        })
    }
}
