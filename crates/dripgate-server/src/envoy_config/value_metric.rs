//! The label under which a limit's calls are counted by value.

use percent_encoding::{AsciiSet, utf8_percent_encode};

use super::rule::{Level, holds_secret, logged};

/// What parts a label's entries, and a backslash, of which the exporter writes one and two alike.
const AMBIGUOUS: &AsciiSet = &AsciiSet::EMPTY.add(b',').add(b'=').add(b'\\');

pub(crate) struct ValueMetric {
    pub(crate) domain: String,
    /// The label with no caller's value in it, such as `plan=free,user`.
    pub(crate) unfilled: String,
    /// Each level's key, and its part of the label unless that has the caller's value.
    levels: Vec<(String, Option<String>)>,
}

impl ValueMetric {
    /// `None` if no setting asks for it. `is_detailed` asks for the value at every level.
    pub(super) fn of(domain: &str, path: &[Level], is_detailed: bool) -> Option<Self> {
        if !is_detailed && !path.iter().any(|it| it.value_to_metric) {
            return None;
        }
        let written = |level @ Level { key, value, .. }: &Level| match value.as_str() {
            "" => key.clone(),
            _ if level.has_secret() => entry(key, &logged(value, true)),
            _ => entry(key, value),
        };
        let level = |it: &Level| {
            let is_filled = it.counts_each_value && (is_detailed || it.value_to_metric);
            (it.key.clone(), (!is_filled).then(|| written(it)))
        };
        Some(Self {
            domain: domain.to_owned(),
            unfilled: Vec::from_iter(path.iter().map(written)).join(","),
            levels: path.iter().map(level).collect(),
        })
    }

    /// Such as `plan=free,user=alice`, from a value for each level. `mask` hides API keys.
    pub(crate) fn label(
        &self,
        values: impl Iterator<Item = impl AsRef<str>>,
        mask: impl Fn(&str) -> String,
    ) -> String {
        let levels = self.levels.iter().zip(values).map(|((key, written), value)| {
            written
                .clone()
                .unwrap_or_else(|| entry(key, &mask(&logged(value.as_ref(), holds_secret(key)))))
        });
        Vec::from_iter(levels).join(",")
    }
}

fn entry(key: &str, value: &str) -> String {
    format!("{key}={}", utf8_percent_encode(value, AMBIGUOUS))
}
