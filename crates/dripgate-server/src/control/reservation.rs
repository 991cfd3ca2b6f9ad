//! Reserve on one instance; settle or cancel on any.
//!
//! An id is the ticket of the enforced rules, then a dot and a ticket for each shadow rule.

use std::time::Duration;

use dripgate::{Reservation, TicketedBucket};
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::answer::Answer;
use super::api::{Charges, charge};
use super::call::{Call, shared_cost};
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
    if shared_cost(&targets).is_none() {
        let detail = "give the call a cost, for the buckets that have none: only it is settled";
        return Err(Problem::bad_request(detail).at("cost"));
    }
    let Charges { enforced, shadows } = charge(config, &targets).await?;
    let decision = enforced.decision();
    if !decision.allowed() {
        return Ok(Answer::new(&decision).charge_reply());
    }
    // A ticket names rules and keys. Its note gives the tier of each, in order.
    let tiers: Vec<_> = targets.iter().filter(|it| it.is_enforced()).map(|it| &it.tier).collect();
    let mut id = vec![enforced.into_ticket(ttl, &json!(tiers).to_string()).await?];
    for (shadow, tier) in shadows {
        id.extend(shadow.into_ticket(ttl, &json!([tier]).to_string()).await);
    }
    Ok(Answer::new(&decision).reserved(id.join("."), decision.decided_at(), ttl).charge_reply())
}

pub(super) async fn settle(config: &Config, call: Settle) -> Result<Reply, Problem> {
    let id = given(call.reservation)?;
    let cost = call.cost.ok_or_else(|| Problem::bad_request("give the actual cost").at("cost"))?;
    spend(config, &id, |reservation| reservation.settle(cost)).await
}

pub(super) async fn cancel(config: &Config, call: Cancel) -> Result<Reply, Problem> {
    spend(config, &given(call.reservation)?, Reservation::cancel).await
}

fn given(id: Option<String>) -> Result<String, Problem> {
    id.ok_or_else(|| Problem::bad_request("give the id from /v1/reserve").at("reservation"))
}

async fn spend<F: Future<Output = dripgate::Result<()>>>(
    config: &Config,
    id: &str,
    correct: impl Fn(Reservation) -> F,
) -> Result<Reply, Problem> {
    let gone = || {
        let detail = "the reservation is unknown, has expired, or is spent already";
        Problem::new(StatusCode::NOT_FOUND, detail).at("reservation")
    };
    let mut parts = id.split('.');
    let policy_for = |bucket: &TicketedBucket<'_>| {
        let tiers: Vec<Option<String>> = serde_json::from_str(bucket.note).ok()?;
        let tier = tiers.get(bucket.index)?.as_deref();
        config.rules.get(bucket.policy)?.policy(tier, bucket.key).cloned()
    };
    let redeem = |ticket| config.gate.limiter().redeem(ticket, policy_for);

    correct(redeem(parts.next().ok_or_else(gone)?).await?.ok_or_else(gone)?).await?;
    for shadow in parts {
        let Ok(Some(reservation)) = redeem(shadow).await else { break };
        // A shadow rule must not fail a call.
        let _ = correct(reservation).await;
    }
    Ok(reply::json(StatusCode::OK, &json!({"settled": true})))
}
