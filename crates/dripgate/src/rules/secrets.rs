//! Keeps credentials out of the reports that quote a rules file.

use toml::de::DeTable;

use super::KeyPart;
use super::field::{Field, fields_of};
use crate::Key;

/// Shorter texts guard nothing, and masking them would garble the words that hold them.
const SHORTEST: usize = 4;

/// Stars in place of all but TOML's punctuation, so that every column stays where it was.
pub(super) fn mask(text: &str) -> String {
    let is_kept = |c: char| !c.is_ascii_graphic() || "\"'=[]{},".contains(c);
    text.chars().map(|c| if is_kept(c) { c } else { '*' }).collect()
}

/// Where a line begins to give a secret by its own account. It need not be valid TOML.
pub(super) fn start_in(line: &str) -> Option<usize> {
    let line = line.to_ascii_lowercase();
    let value_of = |(start, _): (usize, &str)| {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "_-\"' \t".contains(c);
        let value = line[start..].trim_start_matches(is_in_name).strip_prefix(['=', ':'])?;
        Some(line.len() - value.len())
    };
    let names = ["secret", "password"].into_iter().flat_map(|word| line.match_indices(word));
    let login = line.find("://").filter(|start| line[*start..].contains('@'));
    names.filter_map(value_of).chain(login).min()
}

/// The values that a file's overrides, `allow` and `deny` give for secret parts of keys.
pub(super) fn key_values(text: &str) -> Vec<String> {
    let (document, _errors) = DeTable::parse_recoverable(text);
    let sections = fields_of(document.get_ref());
    let mut values = Vec::new();
    for rule in sections.iter().filter(|section| section.name == "rule").flat_map(Field::items) {
        let fields = inner(&rule);
        let named = |name| fields.iter().filter(move |field| field.name == name);
        let texts = |name| named(name).flat_map(Field::items).filter_map(|item| item.text().ok());
        let mut tables: Vec<_> = named("overrides").cloned().collect();
        for part in texts("key") {
            tables = tables.iter().flat_map(inner).collect();
            if may_be_secret(part.get_ref()) {
                values.extend(tables.iter().map(|table| table.name.to_owned()));
            }
        }
        for entry in texts("allow").chain(texts("deny")) {
            let pair = entry.get_ref().split_once('=').filter(|(part, _)| may_be_secret(part));
            values.extend(pair.map(|(_, value)| value.trim().to_owned()));
        }
    }
    values.retain(|value| value.len() >= SHORTEST && Key::from_shown_digest(value).is_none());
    // A value that is part of another must not break that one up.
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    values
}

fn inner<'a>(table: &Field<'a>) -> Vec<Field<'a>> {
    table.fields("").unwrap_or_default()
}

fn may_be_secret(part: &str) -> bool {
    part.trim() != "tier" && KeyPart::parse(part.trim()).ok().is_none_or(|part| part.is_secret())
}
