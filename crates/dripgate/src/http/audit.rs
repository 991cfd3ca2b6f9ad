//! Notices rules that limit nobody, or not whom they were meant to, and logs each once.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Request;
use super::matching::{Matcher, Routes};
use crate::rules::segment::Segment;
use crate::rules::{KeyPart, Pattern, Rule, Rules};

/// Enough to outlast the health checks that come before any caller.
const REQUESTS_WATCHED: u32 = 10_000;
/// After this many requests with no rule applied, or with no caller named, chance is unlikely.
const UNMATCHED: u32 = 100;
const UNNAMED: u32 = 5;
/// The most segments that a router's prefix is taken to have.
const LONGEST_PREFIX: usize = 8;

/// Logs what is known before any request.
pub(super) fn log_warnings(rules: &Rules) {
    rules.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
}

/// Watches the first requests, until each rule has been seen to work or has been reported. The
/// default watches none.
#[derive(Default)]
pub(super) struct Audit {
    is_watching: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    requests: u32,
    has_any_applied: bool,
    doubts: Vec<Doubt>,
}

/// Something that a rule has yet to be seen doing.
struct Doubt {
    rule: usize,
    /// The part of its key that has had no value. With none, the rule has matched nothing.
    part: Option<KeyPart>,
    /// The requests that it applied to meanwhile.
    misses: u32,
}

impl Audit {
    pub(super) fn of(rules: &Rules) -> Self {
        let is_supplied = |part: &&KeyPart| {
            matches!(part, KeyPart::Identity(_) | KeyPart::Function | KeyPart::Quota)
        };
        let mut doubts = Vec::new();
        for (position, rule) in rules.iter().enumerate().filter(|it| rules.judges_requests(it.1)) {
            let parts = rule.key_parts().iter().filter(is_supplied).cloned().map(Some);
            let doubt = |part| Doubt { rule: position, part, misses: 0 };
            doubts.extend(parts.chain([None]).map(doubt));
        }
        Self { is_watching: true.into(), state: State { doubts, ..State::default() }.into() }
    }

    #[inline]
    pub(super) fn watch(&self, routes: &Routes, request: &Request<'_>) {
        if self.is_watching.load(Relaxed) {
            self.examine(routes, request);
        }
    }

    #[cold]
    fn examine(&self, routes: &Routes, request: &Request<'_>) {
        let Some(path) = routes.read_path(request) else { return };
        let matcher = Matcher::new(routes, request, &path, None);
        let applying = matcher.rules();
        let mut state = self.state.lock();
        state.requests += 1;
        state.has_any_applied |= !applying.is_empty();
        if state.requests == UNMATCHED && !state.has_any_applied {
            tracing::warn!(
                "no rule has applied to any of the first {UNMATCHED} requests; if some should have, \
                 check each `match` against the whole path, with the prefix of any nested router"
            );
        }
        state.doubts.retain_mut(|doubt| {
            let (rule, applies) = (routes.rules.at(doubt.rule), applying.contains(&doubt.rule));
            match &doubt.part {
                None => !applies && !lacks_prefix(rule, &matcher, request.path),
                // A preflight has no credentials.
                Some(_) if !applies || request.method == "OPTIONS" => true,
                Some(part) => {
                    doubt.misses += 1;
                    may_yet_be_given(rule, part, request, doubt.misses)
                }
            }
        });
        if state.doubts.is_empty() || state.requests >= REQUESTS_WATCHED {
            self.is_watching.store(false, Relaxed);
        }
    }
}

/// Logs a pattern that fits the end of a path, as one that was written for a nested router does.
fn lacks_prefix(rule: &Rule, matcher: &Matcher<'_>, path: &str) -> bool {
    let ends = path.match_indices('/').skip(1).take(LONGEST_PREFIX).map(|(at, _)| &path[at..]);
    let fits_an_end = |pattern: &&Pattern| {
        // Wildcards alone fit the end of nearly any path.
        pattern.segments.iter().any(|segment| !matches!(segment, Segment::Any(_)))
            && matcher.has_method_of(pattern)
            && !pattern.fits(path)
            && ends.clone().any(|end| pattern.fits(end))
    };
    let Some(pattern) = rule.patterns().iter().find(fits_an_end) else { return false };
    tracing::warn!(
        "rule {:?} has matched no request so far, but \"{pattern}\" fits the end of one's path; if \
         it is for a nested router or a scope, add that prefix, since patterns see the whole path",
        rule.name()
    );
    true
}

/// False once a part of the key has had a value, or there is no more to say of its lack.
fn may_yet_be_given(rule: &Rule, part: &KeyPart, request: &Request<'_>, misses: u32) -> bool {
    let fields = request.identity.into_iter().flat_map(|identity| identity.fields());
    let fields = Vec::from_iter(fields.map(|(field, _)| field));
    let cause = match part {
        KeyPart::Identity(field) if fields.contains(&field.as_str()) => return false,
        KeyPart::Function | KeyPart::Quota if request.supplied.is_some() => return false,
        KeyPart::Identity(_) if !fields.is_empty() => {
            format!("a caller's identity has only {fields:?}, so check the field's spelling")
        }
        _ if misses != UNNAMED => return true,
        KeyPart::Function | KeyPart::Quota => format!("it gave none for the first {UNNAMED}"),
        _ => format!(
            "the first {UNNAMED} had no identity. Unless they were anonymous, call `identify`, or \
             let authentication run first and put an `Identity` in the request's extensions: the \
             layer that is added last runs first"
        ),
    };
    tracing::warn!(
        "rule {:?} is keyed by {part}, but has counted every request by address so far: {cause}",
        rule.name()
    );
    // Those may have been health checks, and a misspelt field is yet to show.
    fields.is_empty() && matches!(part, KeyPart::Identity(_))
}
