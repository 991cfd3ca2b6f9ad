//! A domain's descriptors, and the search for the one that a request's entries lead to.

use dripgate::rules::Rule;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Unit, ValueMetric};

#[derive(Default)]
pub(crate) struct Node {
    pub(super) limit: Option<NodeLimit>,
    /// Whether each value that leads here has a bucket of its own.
    pub(super) counts_each_value: bool,
    pub(super) children: HashMap<String, Siblings>,
}

/// The descriptors that have one parent and one key.
#[derive(Default)]
pub(super) struct Siblings {
    pub(super) exact: HashMap<String, Node>,
    /// In the order of the files.
    pub(super) wildcards: Vec<(String, Node)>,
    pub(super) any: Option<Node>,
}

/// A descriptor's `rate_limit`.
pub(crate) struct NodeLimit {
    /// Empty if it has none.
    pub(crate) name: String,
    pub(crate) replaces: Vec<String>,
    pub(crate) is_quota: bool,
    /// `None` if it is unlimited.
    pub(crate) counted: Option<Counted>,
    pub(crate) value_metric: Option<Box<ValueMetric>>,
    pub(crate) metadata: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone)]
pub(crate) struct Counted {
    pub(crate) rule: Rule,
    pub(crate) count: u32,
    pub(crate) unit: Unit,
}

impl Node {
    pub(crate) fn has_key(&self, key: &str) -> bool {
        self.children.contains_key(key)
    }

    /// The limit at the end of these keys and values, and the values that name its bucket.
    ///
    /// Each step takes the best fit and never goes back, and no limit is inherited.
    pub(crate) fn find<'v>(
        &self,
        entries: impl Iterator<Item = (&'v str, &'v str)>,
    ) -> Option<(&NodeLimit, SmallVec<[&'v str; 4]>)> {
        let (mut node, mut values) = (self, SmallVec::new());
        for (key, value) in entries {
            let Siblings { exact, wildcards, any } = node.children.get(key)?;
            let wildcard = || wildcards.iter().find(|(pattern, _)| fits(pattern, value));
            node = exact.get(value).or_else(|| wildcard().map(|(_, it)| it)).or(any.as_ref())?;
            values.extend(node.counts_each_value.then_some(value));
        }
        Some((node.limit.as_ref()?, values))
    }
}

/// `pattern` has at least one `*`, which stands for any run of characters.
fn fits(pattern: &str, value: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or(""), pieces.next_back().unwrap_or(""));
    let middle = value.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|it| pieces.try_fold(it, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::fits;

    #[test]
    fn a_star_stands_for_any_run_of_characters() {
        for (pattern, value, expected) in [
            ("*", "", true),
            ("/files/*", "/files/", true),
            ("/files/*", "/files/a/b", true),
            ("/files/*", "/files", false),
            ("*.pdf", "é.pdf", true),
            ("/a/*/b/*/c", "/a/1/b/2/3/c", true),
            ("/a/*/b/*/c", "/a/1/b/c", false),
            ("ab*ba", "aba", false),
            ("a**b", "ab", true),
            ("*b*a*", "ab", false),
        ] {
            assert_eq!(fits(pattern, value), expected, "{pattern} on {value}");
        }
    }
}
