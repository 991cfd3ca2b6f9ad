//! Typed reading of TOML values that keeps their places, for error reports.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::spelling::is_invisible;
use super::{Result, RulesError};

/// Text and where it was written. Text from code has an empty span.
pub(super) type Text = Spanned<String>;

/// One named value of a table.
#[derive(Clone)]
pub(super) struct Field<'a> {
    pub(super) name: &'a str,
    pub(super) name_span: Range<usize>,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table's fields in the order in which they were written.
pub(super) fn fields_of<'a>(table: &'a DeTable<'a>) -> Vec<Field<'a>> {
    let mut fields: Vec<_> = table
        .iter()
        .map(|(name, value)| Field { name: name.get_ref(), name_span: name.span(), value })
        .collect();
    fields.sort_by_key(|field| field.name_span.start);
    fields
}

impl<'a> Field<'a> {
    /// A value that stands in no table.
    #[cfg(feature = "serde")]
    pub(super) fn new(name: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { name, name_span: 0..0, value }
    }

    pub(super) fn span(&self) -> Range<usize> {
        self.value.span()
    }

    pub(super) fn name_text(&self) -> Text {
        Spanned::new(self.name_span.clone(), self.name.to_owned())
    }

    pub(super) fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }

    /// The error for a field that its table does not have.
    pub(super) fn unknown(&self, known: &[&str]) -> RulesError {
        RulesError::unknown("field", self.name, known).spanning(self.name_span.clone())
    }

    pub(super) fn expected(&self, what: &str) -> RulesError {
        let found = self.value.get_ref().type_str();
        RulesError::at(self.span(), format!("{:?} cannot be this {found}", self.name))
            .with_help(format!("expected {what}"))
    }

    pub(super) fn fields(&self, example: &str) -> Result<Vec<Field<'a>>> {
        let table = self.value.get_ref().as_table();
        table.map(fields_of).ok_or_else(|| self.expected(&format!("a table, as in {example}")))
    }

    /// A list's items. A lone value is a list of one.
    pub(super) fn items(&self) -> Vec<Field<'a>> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|value| Field { value, ..self.clone() }).collect(),
            None => vec![self.clone()],
        }
    }

    /// A string or a whole number as text, trimmed, with the span of just that text.
    pub(super) fn text(&self) -> Result<Text> {
        let span = self.span();
        match self.value.get_ref() {
            DeValue::String(text) => {
                let trimmed = text.trim();
                // In a pattern or a key, it would silently match nothing.
                if trimmed.contains(|c: char| is_invisible(c) && !c.is_whitespace()) {
                    return Err(RulesError::at(
                        span,
                        format!("{trimmed:?} has an invisible character"),
                    ));
                }
                let start = span.start + 1 + text.len() - text.trim_start().len();
                let is_verbatim = span.len() == text.len() + 2 && !trimmed.is_empty();
                let span = if is_verbatim { start..start + trimmed.len() } else { span };
                Ok(Spanned::new(span, trimmed.to_owned()))
            }
            DeValue::Integer(number) => Ok(Spanned::new(span, number.to_string())),
            _ => Err(self.expected("text in quotes")),
        }
    }

    pub(super) fn texts(&self) -> Result<Vec<Text>> {
        self.items().iter().map(Field::text).collect()
    }

    pub(super) fn number<N: std::str::FromStr>(&self) -> Result<Spanned<N>> {
        let number = self.text().ok().and_then(|text| text.get_ref().parse().ok());
        let number = number.ok_or_else(|| self.expected("a whole number that is in range"))?;
        Ok(Spanned::new(self.span(), number))
    }

    pub(super) fn flag(&self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false, without quotes"))
    }

    /// One of a few words. Case is ignored, and so is the choice of `-`, `_` or a space.
    pub(super) fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let word = text.get_ref().to_lowercase().replace(['_', ' '], "-");
        let chosen = choices.iter().find(|(name, _)| *name == word);
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| {
            let known: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            RulesError::unknown(self.name, text.get_ref(), &known).spanning(text.span())
        })
    }
}

/// A value that came from code, and so has no place in a file.
pub(super) fn unplaced<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

pub(super) fn unplaced_texts(texts: impl IntoIterator<Item: ToString>) -> Vec<Text> {
    texts.into_iter().map(|text| unplaced(text.to_string())).collect()
}

/// Parses a text, and points any error at it.
pub(super) fn parse<T>(text: &Text, parser: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    parser(text.get_ref()).map_err(|error| error.within(text.get_ref(), text.span()))
}

pub(super) fn parse_each<T>(
    texts: &[Text],
    mut parser: impl FnMut(&str) -> Result<T>,
) -> Result<Vec<T>> {
    texts.iter().map(|text| parse(text, &mut parser)).collect()
}
