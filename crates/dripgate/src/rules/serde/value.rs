//! Takes a value from any self-describing format, as the TOML that the readers know.

use std::fmt;

use serde_core::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::quoted;
use crate::rules::field::unplaced;

/// A policy, its limits, and one of those.
const MAX_DEPTH: u8 = 3;
const MAX_FIELDS: usize = 64;

#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    depth: u8,
}

impl<'de> DeserializeSeed<'de> for Value {
    type Value = Spanned<DeValue<'static>>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_any(self).map(unplaced)
    }
}

impl<'de> Visitor<'de> for Value {
    type Value = DeValue<'static>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a whole number or a table")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(DeValue::String(text.to_owned().into()))
    }

    // The readers take a number and its text alike.
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut table = DeTable::new();
        while let Some(name) = map.next_key::<String>()? {
            if self.depth == MAX_DEPTH || table.len() == MAX_FIELDS {
                return Err(de::Error::custom("the table is too deep or too long for a policy"));
            }
            let value = map.next_value_seed(Self { depth: self.depth + 1 })?;
            // Fields are read in the order of their places.
            let place = table.len()..table.len();
            if table.insert(Spanned::new(place, name.clone().into()), value).is_some() {
                return Err(de::Error::custom(format!("{} is given twice", quoted(&name))));
            }
        }
        Ok(DeValue::Table(table))
    }
}
