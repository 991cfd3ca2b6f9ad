use std::time::Duration;

use serde_core::ser::{self, Serialize, Serializer};

use super::ON_OUTAGE;
use crate::limit::spelling::Setting;
use crate::rate::{parse_period, period_name};
use crate::{Limit, OnOutage, Policy, Rate};

enum Written<'a> {
    Setting(Setting),
    Table(Table<'a>),
}

type Table<'a> = Vec<(&'a str, Written<'a>)>;

impl Serialize for Written<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Setting(Setting::Text(text)) => output.serialize_str(text),
            Self::Setting(Setting::Number(number)) => output.serialize_u64(*number),
            Self::Table(fields) => output.collect_map(fields.iter().map(|(name, it)| (name, it))),
        }
    }
}

fn text(text: impl ToString) -> Written<'static> {
    Written::Setting(Setting::Text(text.to_string()))
}

/// A table, or the value of its only field if that is text.
fn shortest(mut table: Table<'_>) -> Written<'_> {
    match table[..] {
        [(_, Written::Setting(Setting::Text(_)))] => table.remove(0).1,
        _ => Written::Table(table),
    }
}

fn period<E: ser::Error>(period: Duration) -> Result<String, E> {
    let name = period_name(period);
    match parse_period(&name) {
        Ok(_) => Ok(name),
        Err(_) => Err(E::custom(format!("{name} cannot be written: it is not whole milliseconds"))),
    }
}

/// Fails for a limit that could not be read back.
fn settings<E: ser::Error>(limit: &Limit) -> Result<Table<'static>, E> {
    limit.check().map_err(E::custom)?;
    limit.settings().map(|settings| period(settings.rate.period)).transpose()?;
    Ok(limit.spelled().into_iter().map(|(name, value)| (name, Written::Setting(value))).collect())
}

fn outage_settings(on_outage: OnOutage) -> Table<'static> {
    let kind = std::mem::discriminant;
    let words = ON_OUTAGE.iter().filter(|(_, it)| kind(it) == kind(&on_outage));
    let mut table: Table<'_> = words.map(|(word, _)| ("on_outage", text(word))).collect();
    if let OnOutage::Local { instances: instances @ (0 | 2..) } = on_outage {
        table.push(("instances", Written::Setting(Setting::Number(instances.into()))));
    }
    table
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        Limit::from(*self).serialize(output)
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let mut table = settings(self)?;
        if !self.is_bare_rate() {
            table.insert(0, ("name", text(self.name())));
        }
        shortest(table).serialize(output)
    }
}

impl Serialize for OnOutage {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        shortest(outage_settings(*self)).serialize(output)
    }
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let mut table = vec![("name", text(self.name()))];
        if let Some(ban) = self.ban() {
            table.push(("ban", text(period(ban)?)));
        }
        if self.on_outage() != OnOutage::default() {
            table.extend(outage_settings(self.on_outage()));
        }
        let limits = self.limits().iter().map(|it| Ok((it.name(), shortest(settings(it)?))));
        table.push(("limits", Written::Table(limits.collect::<Result<_, S::Error>>()?)));
        Written::Table(table).serialize(output)
    }
}
