//! Settings that are valid, but unlikely to do what was meant.

use std::collections::BTreeSet;

use super::{KeyPart, Rule, Rules};

/// A name that ends so may be a credential's. Digesting it would move the buckets that are stored under it.
const DOUBTFUL_ENDINGS: [&str; 6] =
    ["jwt", "bearer", "auth", "authorization", "credential", "credentials"];

impl Rules {
    /// Sentences about settings that are valid, but have no effect or a surprising one.
    pub fn warnings(&self) -> Vec<String> {
        let unmatched = self.iter().filter(|rule| !self.judges_requests(rule)).map(|rule| {
            about(rule, "it has no `match`, so it applies only where it is asked for by name")
        });
        warnings_for_use_by_name(self).into_iter().chain(unmatched).collect()
    }
}

/// The [`warnings`](Rules::warnings) for a program in which a rule with no `match` is normal.
pub fn warnings_for_use_by_name(rules: &Rules) -> Vec<String> {
    let mut warnings = Vec::new();
    for rule in rules.iter() {
        let mut warn = |what: &str| warnings.push(about(rule, what));
        for pattern in rule.patterns() {
            if let Some(exception) = rule.exceptions().iter().find(|e| e.covers(pattern)) {
                warn(&format!("\"{pattern}\" can never match: \"{exception}\" excepts all of it"));
            }
            if pattern.looks_like_a_prefix() {
                warn(&format!(
                    "\"{pattern}\" is one path; \"{pattern}**\" is all that is under it"
                ));
            }
        }
        for exception in rule.exceptions() {
            if !rule.patterns().iter().any(|pattern| pattern.overlaps(exception)) {
                warn(&format!("the exception \"{exception}\" is outside all that it matches"));
            }
        }
        if !rule.trusted_headers().is_empty() && rules.0.client_ip.trusted_proxies.is_empty() {
            warn("no proxy is trusted, so only forward auth reads its trusted_headers");
        }
        if rule.key_parts().is_empty() && rule.ban().is_some() {
            warn("all callers share its bucket, so any one of them can get everybody banned");
        }
        for part in doubtful_names(rule) {
            warn(&format!(
                "{part} is logged as it is; if it is a credential, put \"token\" in its name"
            ));
        }
    }
    warnings
}

/// The key's parts and the patterns' captures that may be credentials, and are not taken for any.
fn doubtful_names(rule: &Rule) -> BTreeSet<String> {
    let segments = rule.patterns().iter().chain(rule.exceptions()).flat_map(|it| &it.segments);
    let captures = segments.filter_map(|it| Some(KeyPart::Path(it.capture_name()?.to_owned())));
    let parts = rule.key_parts().iter().cloned().chain(captures).filter(|it| !it.is_secret());
    let is_doubtful =
        |name: &String| DOUBTFUL_ENDINGS.iter().any(|it| name.to_lowercase().ends_with(it));
    parts.map(|part| part.to_string()).filter(is_doubtful).collect()
}

fn about(rule: &Rule, what: &str) -> String {
    format!("rule {:?}: {what}", rule.name())
}
