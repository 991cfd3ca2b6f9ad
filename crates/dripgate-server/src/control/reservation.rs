//! Reserve on one instance; settle or cancel on any.
//!
//! An id is the ticket of the enforced rules, then a dot and a ticket for each shadow rule.

use std::cell::Cell;
use std::time::Duration;

use dripgate::TicketedBucket;
use dripgate::internal::{self, Verb};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::Answer;
use super::call::{Call, limited};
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

pub(super) async fn reserve(config: &Config, call: &Call) -> Result<Reply, Problem> {
    let ttl = call.ttl_ms.unwrap_or(DEFAULT_TTL_MS);
    if !(1..=MAX_TTL_MS).contains(&ttl) {
        return Err(Problem::bad_request(format!("give 1 to {MAX_TTL_MS}")).at("ttl_ms"));
    }
    let ttl = Duration::from_millis(ttl);
    let targets = call.targets(config)?;
    if !targets.iter().any(|target| target.is_estimate) {
        let detail = "give the call a cost, for the buckets that have none: only it is settled";
        return Err(Problem::bad_request(detail).at("cost"));
    }
    let mut verdict = internal::charge(&config.gate, &targets, Verb::Reserve).await?;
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
    // A ticket names rules and keys. Its note gives the tier of each, in order, and then the count
    // that the reservation belongs to.
    let label = unsettled.label();
    let tiers: Vec<_> = limited(&targets).map(|target| target.tier).collect();
    let note = |group: &[usize]| {
        Value::from_iter(group.iter().map(|&it| tiers[it]).chain([Some(&*label)])).to_string()
    };
    let decided_at = enforced.decision().decided_at();
    let mut id = vec![enforced.into_ticket(ttl, &note(&group)).await?];
    for (group, shadow) in holds {
        id.extend(shadow.into_ticket(ttl, &note(&group)).await);
    }
    Ok(answer.reserved(id.join("."), decided_at, ttl).charge_reply())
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

async fn spend(config: &Config, id: &str, actual: Option<u64>) -> Result<Reply, Problem> {
    let unsettled = Cell::new(None);
    let policy_for = |bucket: &TicketedBucket<'_>| {
        let tiers: Vec<Option<String>> = serde_json::from_str(bucket.note).ok()?;
        unsettled.set(tiers.last()?.as_deref().and_then(Unsettled::from_label));
        let tier = tiers.get(bucket.index)?.as_deref();
        config.rules.get(bucket.policy)?.policy(tier, bucket.key).cloned()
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
        let detail = "the reservation is unknown, has expired, or is spent already";
        return Err(Problem::new(StatusCode::NOT_FOUND, detail).at("reservation"));
    }
    Ok(reply::json(StatusCode::OK, &json!({"settled": true})))
}
