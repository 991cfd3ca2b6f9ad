//! What each rule makes of a request, without charging it.

use std::fmt;

use super::gate::Active;
use super::matching::Matcher;
use super::{Reason, Rejection, Request};
use crate::rules::{Pattern, Rule};
use crate::{Key, Policy};

/// What one rule makes of a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The rule.
    pub rule: Rule,
    /// Whether it applies, and how.
    pub finding: Finding,
}

/// Whether a rule applies to a request.
#[derive(Clone, Debug)]
pub enum Finding {
    /// The request is charged to a bucket.
    Applies {
        /// The bucket's key.
        key: Key,
        /// The bucket's policy, after tiers and overrides.
        policy: Policy,
        /// The rule whose guard this one is, if that is the only reason why it applies.
        guarding: Option<String>,
    },
    /// The rule leaves the request alone.
    Skipped(Skip),
    /// The rule cannot tell whom to charge.
    Rejects(Rejection),
}

/// Why a rule leaves a request alone. It displays as a phrase.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Skip {
    /// The rule has no `match`.
    ByNameOnly,
    /// The host is not among its `hosts`.
    Host,
    /// No pattern fits the path.
    Path,
    /// A pattern fits the path, but for other methods.
    Method,
    /// This exception fits.
    Excepted(Pattern),
    /// The caller is on its allow-list.
    AllowListed,
    /// The caller's tier or override is unlimited.
    Unlimited,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ByNameOnly => "it has no `match`, and is used by name",
            Self::Host => "the host is not one of its hosts",
            Self::Path => "the path fits none of its patterns",
            Self::Method => "the path fits, but the method does not",
            Self::Excepted(pattern) => return write!(f, "the exception \"{pattern}\" fits"),
            Self::AllowListed => "the caller is on its allow-list",
            Self::Unlimited => "the caller's tier or override is unlimited",
        })
    }
}

pub(super) fn explain(active: &Active, request: &Request<'_>) -> Vec<Explanation> {
    let path = active.read_path(request);
    let matcher = path.as_ref().map(|path| Matcher::new(active, request, path));
    let matcher = matcher.map(|matcher| (matcher.rules(), matcher));
    let find = |position, rule: &Rule| {
        let (applying, matcher) = matcher.as_ref().ok_or(Reason::PathTooLong)?;
        let skip = matcher.skip(rule);
        if !applying.contains(&position) {
            return Ok(Finding::Skipped(skip.unwrap_or(Skip::Path)));
        }
        let key = matcher.key(rule)?;
        let Some(policy) = rule.policy(matcher.tier(), &key).cloned() else {
            return Ok(Finding::Skipped(Skip::Unlimited));
        };
        let guarded = applying.iter().find(|other| active.states[**other].guard == Some(position));
        let guarding = skip.and(guarded).map(|other| active.rule(*other).name().to_owned());
        Ok(Finding::Applies { key, policy, guarding })
    };
    let explain = |(position, rule): (usize, &Rule)| Explanation {
        rule: rule.clone(),
        finding: find(position, rule).unwrap_or_else(|why| Finding::Rejects(Rejection::new(why))),
    };
    active.rules.iter().enumerate().map(explain).collect()
}
