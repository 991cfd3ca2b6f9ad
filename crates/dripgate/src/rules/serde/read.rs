use serde_core::de::{self, Deserialize, DeserializeSeed, Deserializer};
use toml::Spanned;
use toml::de::DeValue;

use super::ON_OUTAGE;
use super::value::Value;
use crate::rate::period_name;
use crate::rules::field::Field;
use crate::rules::{Result, RulesError, read_limit, read_policy};
use crate::{Limit, OnOutage, Policy, Rate};

const POLICY_FIELDS: [&str; 5] = ["name", "limits", "ban", "on_outage", "instances"];

fn read<'de, D: Deserializer<'de>, T>(
    input: D,
    reader: fn(Spanned<DeValue<'_>>) -> Result<T>,
) -> Result<T, D::Error> {
    reader(Value::default().deserialize(input)?)
        .map_err(|error| de::Error::custom(error.line_of_text()))
}

/// From text, such as `"100/min"`.
impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read(input, |value| {
            let field = Field::new("rate", &value);
            field.text()?;
            let settings = read_limit::read(&field, None)?.settings();
            Ok(settings.expect("text is a rate").rate)
        })
    }
}

/// From a rate, or from a table with the settings of a rules file and perhaps a `name`.
impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read(input, |mut value| {
            let name = match value.get_mut() {
                DeValue::Table(settings) => settings.remove("name"),
                _ => None,
            };
            let name = name.map(|name| Field::new("name", &name).text()).transpose()?;
            let field = Field::new(name.as_ref().map_or("limit", |name| name.get_ref()), &value);
            let limit = read_limit::read(&field, None)?;
            Ok(if name.is_some() { limit } else { named_for_its_period(limit) })
        })
    }
}

fn named_for_its_period(limit: Limit) -> Limit {
    let name = match limit.settings() {
        #[cfg(feature = "calendar")]
        Some(crate::LimitSettings { calendar: Some((unit, _)), .. }) => unit.to_string(),
        Some(settings) => period_name(settings.rate.period),
        None => "in_flight".to_owned(),
    };
    limit.named(name)
}

/// From a word, or from a table with `on_outage` and `instances`.
impl<'de> Deserialize<'de> for OnOutage {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read(input, |value| match Field::new("on_outage", &value) {
            table if table.is_table() => on_outage(&known_fields(&table, &POLICY_FIELDS[3..])?),
            word => word.choice(&ON_OUTAGE),
        })
    }
}

/// From a table with a rule's `name`, `limits`, `ban`, `on_outage` and `instances`. As in
/// [`Policy::new`], `on_outage` is `"error"` unless it is given.
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read(input, |value| policy(&known_fields(&Field::new("policy", &value), &POLICY_FIELDS)?))
    }
}

fn policy(fields: &[Field<'_>]) -> Result<Policy> {
    let needed = |name| {
        named(fields, name).ok_or_else(|| RulesError::new(format!("the policy has no {name}")))
    };
    let limits = needed("limits")?.fields("limits.minute = \"100/min\"")?;
    let limits = limits.iter().map(|field| read_limit::read(field, None));
    let mut policy =
        Policy::builder(needed("name")?.text()?.get_ref(), limits.collect::<Result<Vec<_>>>()?);
    if let Some(ban) = named(fields, "ban") {
        policy = policy.ban(read_policy::ban(ban)?);
    }
    policy.on_outage(on_outage(fields)?).build().map_err(|error| RulesError::new(error.to_string()))
}

fn on_outage(fields: &[Field<'_>]) -> Result<OnOutage> {
    let chosen = named(fields, "on_outage").map(|field| field.choice(&ON_OUTAGE));
    let chosen = chosen.transpose()?.unwrap_or_default();
    named(fields, "instances").map_or(Ok(chosen), |it| read_policy::with_instances(chosen, it))
}

fn known_fields<'a>(table: &Field<'a>, known: &[&str]) -> Result<Vec<Field<'a>>> {
    let fields = table.fields("{ name = \"api\", limits.minute = \"100/min\" }")?;
    match fields.iter().find(|field| !known.contains(&field.name)) {
        Some(field) => Err(field.unknown(known)),
        None => Ok(fields),
    }
}

fn named<'a, 'b>(fields: &'a [Field<'b>], name: &str) -> Option<&'a Field<'b>> {
    fields.iter().find(|field| field.name == name)
}
