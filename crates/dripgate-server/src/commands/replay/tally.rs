//! Sends a log's requests through the gate, and counts what becomes of them.

use anyhow::Result;
use dripgate::Key;
use dripgate::http::{Client, Content, Gate, Outcome, Request, RuleOutcome};
use dripgate::internal::{Verb, base_costs, blank_verdict, check_in_place, parse_cost};
use dripgate::rules::{Rule, Rules};
use foldhash::fast::RandomState;
use http::StatusCode;
use indexmap::IndexMap;
use serde::Serialize;

use super::caveats::Caveats;
use super::details::Details;
use super::limiter::ReplayLimiter;
use super::log_line::{Entry, Kind};
use super::spool::{Spool, SpooledCharge};
use super::timeline::{Span, Timeline};

#[derive(Default)]
pub(super) struct ClientTally {
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) first_refused: u64,
    pub(super) last_refused: u64,
}

pub(super) struct RuleTally {
    pub(super) rule: Rule,
    pub(super) clients: IndexMap<Key, ClientTally, RandomState>,
    pub(super) timeline: Timeline,
    pub(super) banned: u64,
    pub(super) delayed: u64,
    /// The charges under the rule's base limits, if limits are to be suggested.
    pub(super) spool: Option<Spool>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Totals {
    pub(super) requests: u64,
    pub(super) refused: u64,
    /// Passed, though a shadow rule would have refused them.
    pub(super) would_refuse: u64,
    /// Turned away by no limit, such as for a block or for giving two values for a key.
    pub(super) rejected: u64,
    pub(super) unmatched: u64,
}

pub(super) struct Tally {
    pub(super) totals: Totals,
    pub(super) caveats: Caveats,
    pub(super) rules: IndexMap<String, RuleTally, RandomState>,
    pub(super) span: Span,
    pub(super) details: Details,
    in_force: Rules,
    gate: Gate,
    replay: ReplayLimiter,
}

impl Tally {
    pub(super) fn new(rules: Rules, details: Details, start: u64, is_suggesting: bool) -> Self {
        let replay = ReplayLimiter::new();
        let tally = |rule: &Rule| RuleTally {
            rule: rule.clone(),
            clients: IndexMap::default(),
            timeline: Timeline::default(),
            banned: 0,
            delayed: 0,
            spool: is_suggesting.then(Spool::default),
        };
        Self {
            totals: Totals::default(),
            caveats: Caveats::default(),
            rules: rules.iter().map(|rule| (rule.name().to_owned(), tally(rule))).collect(),
            span: Span::at(start),
            details,
            gate: Gate::new(replay.limiter.clone(), rules.clone()),
            in_force: rules,
            replay,
        }
    }

    pub(super) async fn replay(&mut self, entry: &Entry) -> Result<()> {
        if entry.time != self.span.last {
            self.span.extend_to(entry.time);
        }
        self.replay.move_to(entry.time);
        self.details.note(entry);
        let totals = &mut self.totals;
        let is_trusted = self.in_force.trusts(entry.address);
        self.caveats.count(entry, is_trusted);
        let client = if is_trusted { Client::Peer } else { Client::Known }(entry.address);
        let identity = self.details.identity(entry);
        let headers = self.details.view(entry, Kind::Header);
        let request = Request::new(&entry.method, &entry.target, client)
            .with_headers(&headers)
            .with_content(Content::Whole(&[]));
        let mut verdict = blank_verdict(&self.gate, Verb::Rehearse);
        check_in_place(&mut verdict, &request.with_identity(identity.as_ref())).await;
        let response = self.details.view(entry, Kind::ResponseHeader);
        if verdict.needs_response() {
            verdict.finish(entry.status, &response).await;
        }

        totals.requests += 1;
        match verdict.rejection().map(|rejection| rejection.status()) {
            Some(StatusCode::TOO_MANY_REQUESTS) => totals.refused += 1,
            Some(_) => totals.rejected += 1,
            None if verdict.outcomes().next().is_none() => totals.unmatched += 1,
            None => {
                totals.would_refuse +=
                    u64::from(verdict.outcomes().any(|it| it.outcome.is_violation()))
            }
        }
        let is_preflight = |it: RuleOutcome<'_>| it.key.to_string().ends_with(" preflight");
        self.caveats.preflights +=
            u64::from(entry.method == "OPTIONS" && verdict.outcomes().any(is_preflight));
        for (RuleOutcome { rule, key, outcome, .. }, cost) in
            verdict.outcomes().zip(base_costs(&verdict))
        {
            let tally = &mut self.rules[rule.name()];
            let client = tally.count(key, outcome, &self.span);
            let (Some(spool), Some(cost)) = (&mut tally.spool, cost) else { continue };
            let settled = rule.cost_header().and_then(|name| parse_cost(response.last(name)?));
            let kept = (!rule.refunds(entry.status)).then(|| settled.unwrap_or(cost));
            spool.push(SpooledCharge { time: entry.time, client, cost, kept })?;
        }
        Ok(())
    }
}

impl RuleTally {
    /// Counts a request at the end of `span`, and returns its client's number.
    fn count(&mut self, key: &Key, outcome: Outcome, span: &Span) -> usize {
        let known = self.clients.get_index_of(key);
        let number =
            known.unwrap_or_else(|| self.clients.insert_full(key.into(), ClientTally::default()).0);
        let client = &mut self.clients[number];
        client.requests += 1;
        if outcome.is_violation() {
            if client.refused == 0 {
                client.first_refused = span.last;
            }
            client.refused += 1;
            client.last_refused = span.last;
        }
        self.banned += u64::from(outcome == Outcome::Banned);
        self.delayed += u64::from(outcome == Outcome::Delayed);
        self.timeline.count(span, outcome.is_violation());
        number
    }
}
