//! Reserve on one instance; renew, settle or cancel on any.
//!
//! An id is the ticket of the enforced rules, then a dot and a ticket for each shadow rule.

use std::cell::Cell;
use std::time::Duration;

use dripgate::internal::{self, Verb};
use dripgate::{Limit, Policy, TicketedBucket};
use http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::Answer;
use super::call::Call;
use super::unsettled::Unsettled;
use crate::problem::Problem;
use crate::reply::{self, Reply};
use crate::state::Config;

const DEFAULT_TTL_MS: u64 = 300_000;
const MAX_TTL_MS: u64 = 86_400_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settle {
    reservation: Option<String>,
    cost: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cancel {
    reservation: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Renew {
    reservation: Option<String>,
    ttl_ms: Option<u64>,
}

fn lifetime(ttl_ms: Option<u64>) -> Result<Duration, Problem> {
    match ttl_ms.unwrap_or(DEFAULT_TTL_MS) {
        ttl @ 1..=MAX_TTL_MS => Ok(Duration::from_millis(ttl)),
        _ => Err(Problem::bad_request(format!("give 1 to {MAX_TTL_MS}")).at("ttl_ms")),
    }
}

pub(super) async fn reserve(config: &Config, call: &Call) -> Result<Reply, Problem> {
    let ttl = lifetime(call.ttl_ms)?;
    let targets = call.targets(config)?;
    if !targets.iter().any(|target| target.is_estimate) {
        let detail = "give the call a cost, for the buckets that have none: only it is settled";
        return Err(Problem::bad_request(detail).at("cost"));
    }
    let mut verdict = internal::blank_verdict(&config.gate, Verb::Reserve);
    internal::charge(&mut verdict, &targets).await?;
    let mut holds = internal::take_reservations(&mut verdict).into_iter();
    let answer = Answer::of(&verdict, &targets);
    let Some((group, enforced)) = holds.next() else { return Ok(answer.charge_reply()) };
    let unsettled = Unsettled::of(&targets, ttl);
    if let Err(problem) = unsettled.add(config.gate.limiter()).await {
        for hold in holds.map(|(_, hold)| hold).chain([enforced]) {
            hold.cancel().await?;
        }
        return Err(problem);
    }
    // A ticket names rules and keys. Its note gives the tier of each, in order, then any limits that
    // were lifted for it, and last the count that the reservation belongs to.
    let outcomes = Vec::from_iter(verdict.outcomes());
    let note = |group: &[usize]| {
        let charged = group.iter().map(|&it| &outcomes[it]);
        let tiers = charged.clone().map(|it| it.tier.map(str::to_owned));
        let lifted = charged.enumerate().flat_map(|(index, it)| {
            lacking(Some(it.rule.base_policy()), Some(it.policy))
                .map(move |limit| Some(lifted_mark(index, limit)))
        });
        Value::from_iter(tiers.chain(lifted).chain([Some(unsettled.label())])).to_string()
    };
    let decided_at = enforced.decision().decided_at();
    let mut id = vec![enforced.into_ticket(ttl, &note(&group)).await?];
    for (group, shadow) in holds {
        id.extend(shadow.into_ticket(ttl, &note(&group)).await);
    }
    Ok(answer.reserved(id.join("."), decided_at, ttl).charge_reply())
}

pub(super) async fn renew(config: &Config, call: Renew) -> Result<Reply, Problem> {
    let (id, ttl) = (given(call.reservation)?, lifetime(call.ttl_ms)?);
    let expires_at = Timestamp::now() + ttl;
    let renew = |ticket| config.gate.limiter().renew(ticket, ttl, |it| policy_of(config, it));
    let mut tickets = id.split('.');
    if !renew(tickets.next().unwrap_or_default()).await? {
        return Err(unknown());
    }
    for shadow in tickets.take(config.rules.iter().count()) {
        let Ok(_) = renew(shadow).await else { break };
    }
    Ok(reply::json(StatusCode::OK, &json!({"expires_at": expires_at})))
}

pub(super) async fn settle(config: &Config, call: Settle) -> Result<Reply, Problem> {
    let id = given(call.reservation)?;
    let cost = call.cost.ok_or_else(|| Problem::bad_request("give the actual cost").at("cost"))?;
    spend(config, &id, Some(cost)).await
}

pub(super) async fn cancel(config: &Config, call: Cancel) -> Result<Reply, Problem> {
    spend(config, &given(call.reservation)?, None).await
}

fn given(id: Option<String>) -> Result<String, Problem> {
    id.ok_or_else(|| Problem::bad_request("give the id from /v1/reserve").at("reservation"))
}

fn unknown() -> Problem {
    let detail = "the reservation is unknown, has expired, or is spent already";
    Problem::new(StatusCode::NOT_FOUND, detail).at("reservation")
}

fn note_of(bucket: &TicketedBucket<'_>) -> Vec<Option<String>> {
    serde_json::from_str(bucket.note).unwrap_or_default()
}

fn lifted_mark(index: usize, limit: &Limit) -> String {
    format!("lifted/{index}/{}", limit.name())
}

/// The limits of `own` that `applied` lacks.
fn lacking<'a>(
    own: Option<&'a Policy>,
    applied: Option<&'a Policy>,
) -> impl Iterator<Item = &'a Limit> {
    let limits = |policy: Option<&'a Policy>| policy.into_iter().flat_map(Policy::limits);
    limits(own).filter(move |limit| limits(applied).all(|it| it.name() != limit.name()))
}

/// The limits that the reservation was charged to, as they are today or were before an exception
/// lifted them.
fn policy_of(config: &Config, bucket: &TicketedBucket<'_>) -> Option<Policy> {
    let (note, rule) = (note_of(bucket), config.rules.get(bucket.policy)?);
    let (tier, base) = (note.get(bucket.index)?.as_deref(), rule.base_policy());
    let today = config.terms(rule, bucket.key, tier).policy;
    // With no limits of its own, the caller was charged under an override.
    let own = rule.policy(tier, bucket.key).or(today.is_none().then_some(base));
    let rates = lacking(own, today.as_ref()).filter(|limit| limit.slots().is_none());
    // To free a slot that is not held does no harm.
    let slots = lacking(Some(base), today.as_ref()).filter(|limit| limit.slots().is_some());
    let was_charged = |limit: &&Limit| !note.contains(&Some(lifted_mark(bucket.index, limit)));
    let all = today.iter().flat_map(Policy::limits).chain(rates).chain(slots);
    let limits = Vec::from_iter(all.filter(was_charged).cloned());
    if today.as_ref().is_some_and(|today| today.limits() == limits) {
        return today;
    }
    Policy::builder(rule.name(), limits).on_outage(base.on_outage()).build().ok()
}

async fn spend(config: &Config, id: &str, actual: Option<u64>) -> Result<Reply, Problem> {
    let unsettled = Cell::new(None);
    let policy_for = |bucket: &TicketedBucket<'_>| {
        unsettled.set(note_of(bucket).last()?.as_deref().and_then(Unsettled::from_label));
        policy_of(config, bucket)
    };
    let settle =
        |ticket| internal::settle_ticket(config.gate.limiter(), ticket, actual, policy_for);
    let mut tickets = id.split('.');
    let is_settled = settle(tickets.next().unwrap_or_default()).await?;
    if let Some(unsettled) = unsettled.take().filter(|_| is_settled) {
        unsettled.remove(config.gate.limiter()).await;
    }
    // Also on a retry whose first try got no further. A shadow rule must not fail a call.
    for shadow in tickets.take(config.rules.iter().count()) {
        let Ok(_) = settle(shadow).await else { break };
    }
    if !is_settled {
        return Err(unknown());
    }
    Ok(reply::json(StatusCode::OK, &json!({"settled": true})))
}
