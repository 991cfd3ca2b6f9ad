//! Logs which rules a reload added, changed and removed.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hasher};

use dripgate::rules::{Rule, Rules};

pub(super) fn log_reload(old: &Rules, new: &Rules) {
    let differs = |rule: &Rule| old.get(rule.name()).is_some_and(|it| hash(it) != hash(rule));
    let added = names(new, |rule| old.get(rule.name()).is_none());
    let changed = names(new, differs);
    let removed = names(old, |rule| new.get(rule.name()).is_none());
    tracing::info!(rules = new.iter().len(), added, changed, removed, "reloaded");
}

/// With commas between them, or `None` for no rule.
fn names(rules: &Rules, is_wanted: impl Fn(&Rule) -> bool) -> Option<String> {
    let names: Vec<_> = rules.iter().filter(|rule| is_wanted(rule)).map(Rule::name).collect();
    (!names.is_empty()).then(|| names.join(","))
}

/// Hashes the `Debug` form, which has every setting, and nothing of where it was written. It is
/// never held whole, since a rule may have 500,000 overrides.
fn hash(rule: &Rule) -> u64 {
    struct Hashed(DefaultHasher);

    impl Write for Hashed {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }

    let mut hashed = Hashed(DefaultHasher::new());
    write!(hashed, "{rule:?}").map_or(0, |()| hashed.0.finish())
}
