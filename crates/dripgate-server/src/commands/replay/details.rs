//! What the rules need from a log beyond the request line, and whether the log has it.

use std::sync::Arc;

use dripgate::http::{Headers, Identity};
use dripgate::internal::parse_ip;
use dripgate::rules::{KeyPart, Rule, Rules};

use super::log_line::{Detail, Entry, Kind};

const TIER: &str = "tier";

/// Each detail that a rule reads, with what a replay does without it.
fn needs(rule: &Rule) -> Vec<(Detail, &'static str)> {
    const BY_ADDRESS: &str = "its callers were keyed by address";
    let need = |kind, name: &str, effect| (Detail { kind, name: name.to_owned() }, effect);
    let mut needs = Vec::from_iter(rule.key_parts().iter().filter_map(|part| match part {
        KeyPart::Identity(field) => Some(need(Kind::Identity, field, BY_ADDRESS)),
        KeyPart::Header(name) => Some(need(Kind::Header, name, BY_ADDRESS)),
        _ => None,
    }));
    if !rule.hosts().is_empty() {
        needs.push(need(Kind::Header, "host", "it matched nothing; give --host"));
    }
    if rule.tiers().next().is_some() {
        needs.push(need(Kind::Identity, TIER, "every caller had its base limits"));
    }
    let listed_tier = rule.tier_names().next().map(|_| TIER);
    for field in rule.identity_fields().chain(listed_tier) {
        let listed = need(Kind::Identity, field, "it allowed or denied no one by that");
        if !needs.iter().any(|(detail, _)| *detail == listed.0) {
            needs.push(listed);
        }
    }
    let cost_header = rule.cost_header();
    needs.extend(cost_header.map(|it| need(Kind::ResponseHeader, it, "no cost was settled")));
    needs
}

fn reads_query(rule: &Rule) -> bool {
    rule.key_parts().iter().any(|part| matches!(part, KeyPart::Query(_)))
}

pub(super) struct Details {
    pub(super) wanted: Arc<[Detail]>,
    seen: Vec<bool>,
    has_seen_status: bool,
    has_seen_query: bool,
    default_host: Option<String>,
}

/// The details of one kind in one line.
pub(super) struct View<'a> {
    details: &'a Details,
    entry: &'a Entry,
    kind: Kind,
}

impl Details {
    pub(super) fn new(rules: &Rules, default_host: Option<String>) -> Self {
        let mut wanted = vec![Detail { kind: Kind::Header, name: rules.client_ip_header().into() }];
        for (detail, _) in rules.iter().flat_map(needs) {
            if !wanted.contains(&detail) {
                wanted.push(detail);
            }
        }
        let is_given =
            |it: &Detail| default_host.is_some() && (it.kind, &*it.name) == (Kind::Header, "host");
        Self {
            seen: wanted.iter().map(is_given).collect(),
            has_seen_status: false,
            // No line is searched for one unless a rule needs it.
            has_seen_query: !rules.iter().any(reads_query),
            wanted: wanted.into(),
            default_host,
        }
    }

    pub(super) fn note(&mut self, entry: &Entry) {
        self.has_seen_status |= entry.status != 0;
        self.has_seen_query = self.has_seen_query || entry.target.contains('?');
        entry.details.iter().for_each(|(position, _)| self.seen[*position] = true);
    }

    /// Whether the header in which a proxy names its client, which is wanted first, begins with
    /// another than the line's own address. A server that has read the header logs the same in both.
    pub(super) fn is_forwarded(entry: &Entry) -> bool {
        entry.details.iter().find(|(position, _)| *position == 0).is_some_and(|(_, list)| {
            let first = list.split(',').next().and_then(|it| parse_ip(it.trim_ascii()));
            first.is_none_or(|first| first.to_canonical() != entry.address.to_canonical())
        })
    }

    pub(super) fn view<'a>(&'a self, entry: &'a Entry, kind: Kind) -> View<'a> {
        View { details: self, entry, kind }
    }

    pub(super) fn identity(&self, entry: &Entry) -> Option<Identity> {
        self.view(entry, Kind::Identity).iter().fold(None, |identity, (name, value)| {
            let identity: Identity = identity.unwrap_or_default();
            Some(if name == TIER { identity.with_tier(value) } else { identity }.with(name, value))
        })
    }

    /// Whether any line has given a detail. `None` if no rule needs it.
    fn was_seen(&self, kind: Kind, name: &str) -> Option<bool> {
        Some(self.seen[self.wanted.iter().position(|it| it.kind == kind && it.name == name)?])
    }

    /// Whether the rule's requests were charged what they would really have cost.
    pub(super) fn gives_costs(&self, rule: &Rule) -> bool {
        let by_header = rule.cost_header().and_then(|it| self.was_seen(Kind::ResponseHeader, it));
        by_header.unwrap_or(rule.cost_body().is_none())
    }

    /// Sentences on what a rule needed and no line gave.
    pub(super) fn missed_by(&self, rule: &Rule) -> Vec<String> {
        let missed = needs(rule).into_iter();
        let missed = missed.filter(|(it, _)| self.was_seen(it.kind, &it.name) == Some(false));
        let sentence = |(Detail { kind, name }, effect)| {
            let what = match kind {
                Kind::Header => " header",
                Kind::ResponseHeader => " response header",
                Kind::Identity => "",
            };
            format!("No line gives the {name}{what}, so {effect}.")
        };
        let lacks_status = !self.has_seen_status && (100..1000).any(|it| rule.refunds(it));
        let notes = [
            (lacks_status, "No line gives the status, so nothing was refunded."),
            (
                !self.has_seen_query && reads_query(rule),
                "No line gives a query, so its callers were keyed by address.",
            ),
            (
                rule.needs_content(),
                "A log holds no bodies, so its callers were keyed by the query, or by address.",
            ),
            (
                rule.cost_body().is_some(),
                "A log holds no bodies, so each request was charged `cost` and no more.",
            ),
        ];
        let notes = notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_string());
        missed.map(sentence).chain(notes).collect()
    }
}

impl<'a> View<'a> {
    fn iter(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.entry.details.iter().filter_map(|(position, value)| {
            let detail = &self.details.wanted[*position];
            (detail.kind == self.kind).then_some((&*detail.name, &**value))
        })
    }

    pub(super) fn last(&self, name: &str) -> Option<&'a str> {
        self.iter().filter(|(known, _)| *known == name).last().map(|(_, value)| value.trim())
    }
}

impl Headers for View<'_> {
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        let mut values = self.iter().filter(|(known, _)| *known == name).map(|(_, value)| value);
        let default = match name {
            "host" => self.details.default_host.as_deref(),
            // Logs seldom keep what marks a preflight, and nearly every OPTIONS request is one.
            "origin" | "access-control-request-method" if self.entry.method == "OPTIONS" => {
                (self.details.was_seen(Kind::Header, name) != Some(true)).then_some("*")
            }
            _ => None,
        };
        values.next().or(default).into_iter().chain(values).for_each(|it| visit(it.as_bytes()));
    }
}
