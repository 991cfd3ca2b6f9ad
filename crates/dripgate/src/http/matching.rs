//! Which rules apply to one request, and under which keys.
//!
//! One principle runs through this file. Where backends could understand a request in several ways,
//! a limit applies if it does under any of them, and an exemption only if it does under all.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::net::IpAddr;

use smallvec::SmallVec;

use super::address::{self, Address};
use super::index::{Candidates, Index};
use super::path::Path;
use super::supplied::Supplied;
use super::{Reason, Request, body_key, preflight};
use crate::Key;
use crate::exceptions::{Lookup, Ruling};
use crate::rules::pattern::{Methods, host_fits};
use crate::rules::spelling::{may_be_trimmed, segments_of};
use crate::rules::{KeyPart, Pattern, Rule, Rules};

/// Frameworks such as Rails and Symfony let a POST name another method in these.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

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

/// The rules, prepared for matching.
pub(super) struct Routes {
    pub(super) rules: Rules,
    index: Index,
    /// False if every pattern is `/**`, as with one limit for a whole site.
    reads_paths: bool,
    /// The rules that apply, if they are the same for every request.
    pub(super) for_all: Option<Candidates>,
    pub(super) reads_bodies: bool,
    /// The position of each rule's guard.
    pub(super) guards: Vec<Option<usize>>,
}

impl Routes {
    pub(super) fn of(rules: &Rules) -> Self {
        let is_narrow = |pattern: &Pattern| !pattern.is_open || !pattern.segments.is_empty();
        let reads_paths = (rules.iter())
            .any(|rule| !rule.exceptions().is_empty() || rule.patterns().iter().any(is_narrow));
        let guards = rules.iter().map(|rule| {
            let guard = rules.position(rule.guard()?)?;
            // A shadow rule must not get a request refused, even by way of its guard.
            (!rule.is_shadow() || rules.at(guard).is_shadow()).then_some(guard)
        });
        let is_for_all = |rule: &Rule| {
            rule.patterns().iter().any(|pattern| pattern.methods == Methods::ANY)
                && rule.hosts().is_empty()
                && rule.0.allow.is_empty()
        };
        let applies_all = !reads_paths && rules.iter().all(is_for_all);
        Self {
            for_all: applies_all.then(|| (0..rules.iter().count()).collect()),
            rules: rules.clone(),
            index: Index::of(rules),
            reads_paths,
            reads_bodies: rules.iter().any(Rule::needs_content),
            guards: guards.collect(),
        }
    }

    /// `None` if the path has too many readings.
    #[inline]
    pub(super) fn read_path<'a>(&self, request: &Request<'a>) -> Option<Path<'a>> {
        Path::read(if self.reads_paths { request.path } else { "" })
    }
}

/// A request beside the rules. Its query and headers are parsed only if a rule asks about them.
pub(super) struct Matcher<'a> {
    pub(super) routes: &'a Routes,
    request: &'a Request<'a>,
    path: &'a Path<'a>,
    /// `None` if nobody is blocked or has an exception.
    pub(super) lookup: Option<&'a Lookup<'a>>,
    methods: OnceCell<Methods>,
}

impl<'a> Matcher<'a> {
    #[inline]
    pub(super) fn new(
        routes: &'a Routes,
        request: &'a Request<'a>,
        path: &'a Path<'a>,
        lookup: Option<&'a Lookup<'a>>,
    ) -> Self {
        Self { routes, request, path, lookup, methods: OnceCell::new() }
    }

    /// The rules that the request matches and their guards, less those that allow-list the caller.
    #[inline]
    pub(super) fn rules(&self) -> Cow<'a, Candidates> {
        self.routes.for_all.as_ref().map_or_else(|| Cow::Owned(self.find_rules()), Cow::Borrowed)
    }

    fn find_rules(&self) -> Candidates {
        let mut found = Candidates::new();
        for reading in self.path.readings() {
            self.routes.index.collect(segments_of(reading), &mut found);
        }
        found.retain(|position| self.skip(self.routes.rules.at(*position)).is_none());
        for at in 0..found.len() {
            if let Some(guard) = self.routes.guards[found[at]]
                && !found.contains(&guard)
                && !self.is_allow_listed(self.routes.rules.at(guard))
            {
                found.push(guard);
            }
        }
        found
    }

    /// Why a rule does not apply in its own right, if it does not.
    #[inline]
    pub(super) fn skip(&self, rule: &Rule) -> Option<Skip> {
        if !rule.hosts().is_empty() && !self.has_host_among(rule.hosts()) {
            return Some(Skip::Host);
        }
        let fits = |pattern: &Pattern| self.path.readings().any(|reading| pattern.fits(reading));
        if !rule.patterns().iter().any(|pattern| self.has_method_of(pattern) && fits(pattern)) {
            return Some(match rule.patterns() {
                [] => Skip::ByNameOnly,
                patterns if patterns.iter().any(fits) => Skip::Method,
                _ => Skip::Path,
            });
        }
        if let Some(exception) = rule.exceptions().iter().find(|pattern| self.is_exactly(pattern)) {
            return Some(Skip::Excepted(exception.clone()));
        }
        self.is_allow_listed(rule).then_some(Skip::AllowListed)
    }

    pub(super) fn tier(&self, rule: &Rule) -> Option<&'a str> {
        self.request.identity?.tier_under(rule)
    }

    #[inline]
    pub(super) fn is_separate_preflight(&self, rule: &Rule) -> bool {
        self.request.method == "OPTIONS"
            && self.is_preflight()
            && preflight::is_separate(self.request, rule)
    }

    #[cold]
    fn is_preflight(&self) -> bool {
        let is_sent = |name| !self.request.headers.lines_of_any_spelling(name).is_empty();
        preflight::is_genuine(self.request)
            && !METHOD_OVERRIDES.into_iter().any(is_sent)
            && self.query("_method").next().is_none()
    }

    /// The key with the client's address for each part.
    pub(super) fn anonymous_key(&self, rule: &Rule) -> Result<Key, Reason> {
        rule.0.recipe.assemble(|| self.client_ip(), |_, _| Ok(None))
    }

    #[inline]
    fn client_ip(&self) -> Result<IpAddr, Reason> {
        self.address().map(|address| address.ip).ok_or(Reason::NoAddress)
    }

    #[inline]
    pub(super) fn key(&self, rule: &Rule) -> Result<Key, Reason> {
        let address = || self.client_ip();
        rule.0.recipe.assemble(address, |position, part| {
            let spelt = |value: &str| rule.0.recipe.part(position, value);
            match part {
                KeyPart::Identity(field) => {
                    Ok(self.request.identity.and_then(|identity| spelt(identity.get(field)?)))
                }
                KeyPart::Path(name) => {
                    only(self.path.readings().filter_map(|r| spelt(self.capture(rule, r, name)?)))
                }
                KeyPart::Header(name) => {
                    let lines = self.key_header(rule, name);
                    only(lines.iter().filter_map(|line| spelt(&String::from_utf8_lossy(line))))
                }
                KeyPart::Query(name) => only(
                    body_key::query_values(self.request, name)?.iter().filter_map(|it| spelt(it)),
                ),
                KeyPart::Body(name) => {
                    only(body_key::values(self.request, name)?.iter().filter_map(|it| spelt(it)))
                }
                KeyPart::Function | KeyPart::Quota => {
                    Ok(self.request.supplied.and_then(Supplied::key).cloned())
                }
                KeyPart::Ip => Ok(None),
            }
        })
    }

    fn capture<'r>(&self, rule: &Rule, reading: &'r str, name: &str) -> Option<&'r str> {
        let mut patterns = rule.patterns().iter();
        let pattern = patterns.find(|p| self.has_method_of(p) && p.fits(reading))?;
        pattern.capture(name, reading)
    }

    fn key_header(&self, rule: &Rule, name: &str) -> SmallVec<[&'a [u8]; 2]> {
        let headers = self.request.headers;
        let is_trusted = rule.trusted_headers().iter().any(|trusted| trusted == name);
        if is_trusted
            && !address::is_from_trusted_proxy(self.request.client, &self.routes.rules.0.client_ip)
        {
            return SmallVec::new();
        }
        // A proxy vouches only for the spelling that it sets. Any other can merely contradict it.
        let mut lines = match is_trusted && headers.lines(name).is_empty() {
            true => SmallVec::new(),
            false => headers.lines_of_any_spelling(name),
        };
        // HTTP/2 sends the host apart from the headers.
        lines.extend(self.request.host.filter(|_| name == "host").map(str::as_bytes));
        lines
    }

    fn query(&self, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
        (self.request.queries())
            .flat_map(|query| form_urlencoded::parse(query.as_bytes()))
            .filter_map(move |(field, value)| field.eq_ignore_ascii_case(name).then_some(value))
    }

    #[inline]
    fn address(&self) -> Option<Address> {
        address::of_client(self.request, &self.routes.rules.0.client_ip)
    }

    pub(super) fn has_method_of(&self, pattern: &Pattern) -> bool {
        pattern.methods == Methods::ANY || pattern.methods.has_any_of(self.methods())
    }

    /// Every method that a backend could take the request for.
    fn methods(&self) -> Methods {
        *self.methods.get_or_init(|| {
            let mut methods = Methods::named(self.request.method.as_bytes());
            if self.request.method.eq_ignore_ascii_case("POST") {
                let mut add = |name: &[u8]| methods = methods.with(Methods::named(name));
                for header in METHOD_OVERRIDES {
                    self.request.headers.visit_any_spelling(header, &mut |line| {
                        line.split(|byte| *byte == b',').for_each(|name| add(name.trim_ascii()));
                    });
                }
                self.query("_method")
                    .for_each(|name| add(name.trim_matches(may_be_trimmed).as_bytes()));
            }
            methods
        })
    }

    fn has_host_among(&self, patterns: &[String]) -> bool {
        let mut lines = self.request.headers.lines("host");
        lines.extend(self.request.headers.lines_of_any_spelling("x-forwarded-host"));
        lines.extend(self.request.host.map(str::as_bytes));
        // Backends disagree on which side of an `@` is the host.
        let mut hosts = lines.iter().flat_map(|line| line.split(|byte| b",@".contains(byte)));
        hosts.any(|host| {
            let host = String::from_utf8_lossy(host);
            patterns.iter().any(|pattern| host_fits(pattern, &host))
        })
    }

    fn is_exactly(&self, exception: &Pattern) -> bool {
        self.path.unambiguous().is_some_and(|raw| exception.fits_exactly(raw))
            && (exception.methods == Methods::ANY || exception.methods.has_all_of(self.methods()))
    }

    /// What the exceptions and the rule's blocks say, even of a request that has no key.
    pub(super) fn ruling(&self, rule: &Rule) -> Option<Ruling<'a>> {
        let (lookup, key) = (self.lookup?, self.key(rule).unwrap_or_else(|_| "".into()));
        Some(lookup.ruling(rule, &key, self.tier(rule)))
    }

    /// Whether the caller is blocked, or an exception gives it limits.
    pub(super) fn is_ruled_on(&self, rule: &Rule) -> bool {
        self.ruling(rule).is_some_and(|ruling| ruling.is_blocked || ruling.has_override())
    }

    /// A block outranks the allow-list, and a tier that an exception sets replaces the caller's own.
    fn is_allow_listed(&self, rule: &Rule) -> bool {
        let allow = &rule.0.allow;
        if allow.is_empty() {
            return false;
        }
        let ruling = self.ruling(rule);
        if ruling.as_ref().is_some_and(|ruling| ruling.is_blocked) {
            return false;
        }
        let has_tier = |tier: &String| match ruling.as_ref().and_then(Ruling::set_tier) {
            Some(set) => set.eq_ignore_ascii_case(tier),
            None => self.request.identity.is_some_and(|identity| identity.has_tier(tier)),
        };
        let has_listed_address = !allow.networks.is_empty()
            && self.address().is_some_and(|a| a.is_clients_own && allow.networks.contains(a.ip));
        has_listed_address
            || allow.tiers.iter().any(has_tier)
            || self.request.identity.is_some_and(|identity| {
                allow.identities.iter().any(|(field, value)| identity.get(field) == Some(value))
            })
    }
}

/// The one value that a request gives. With two, the gate could charge one and the backend serve
/// the other.
fn only(mut values: impl Iterator<Item = Key>) -> Result<Option<Key>, Reason> {
    let Some(first) = values.next() else { return Ok(None) };
    if values.all(|value| value == first) { Ok(Some(first)) } else { Err(Reason::AmbiguousKey) }
}
