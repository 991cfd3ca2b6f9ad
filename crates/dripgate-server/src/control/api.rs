//! The verbs of the decision API.

use dripgate::{Buckets, RateLimiter, Reservation};
use smol_str::SmolStr;

use super::answer::Answer;
use super::call::{Call, Target, shared_cost};
use super::{body, reservation};
use crate::problem::Problem;
use crate::reply::Reply;
use crate::state::Config;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Consume,
    Estimate,
    Inspect,
    Add,
    Reset,
    Reserve,
    Settle,
    Cancel,
}

pub(super) async fn answer(verb: Verb, config: &Config, body: &[u8]) -> Result<Reply, Problem> {
    let limiter = config.gate.limiter();
    if verb == Verb::Consume {
        let targets = parse(body)?.targets(config)?;
        if let [target @ Target { policy: Some(policy), .. }] = &targets[..]
            && target.is_enforced()
        {
            let decision = limiter.bucket(policy, &target.key).try_consume(target.cost).await?;
            let reply = Answer::new(&decision).charge_reply();
            target.record(config, decision);
            return Ok(reply);
        }
        let charges = Box::pin(charge(config, &targets)).await?;
        return Ok(Answer::new(&charges.enforced.decision()).charge_reply());
    }
    // Boxed, so that the usual call above does not carry the state of these.
    Box::pin(async move {
        match verb {
            Verb::Reserve => reservation::reserve(config, &body::parse(body)?).await,
            Verb::Settle => reservation::settle(config, body::parse(body)?).await,
            Verb::Cancel => reservation::cancel(config, body::parse(body)?).await,
            Verb::Estimate => estimate(limiter, &parse(body)?.targets(config)?).await,
            _ => adjust(verb, limiter, &parse(body)?.target(config)?).await,
        }
    })
    .await
}

fn parse(body: &[u8]) -> Result<Call, Problem> {
    let call: Call = body::parse(body)?;
    call.refuse_ttl()?;
    Ok(call)
}

async fn estimate(limiter: &RateLimiter, targets: &[Target<'_>]) -> Result<Reply, Problem> {
    let cost = shared_cost(targets).unwrap_or_default();
    Ok(Answer::new(&enforced(limiter, targets).estimate(cost).await?).query_reply())
}

/// Adds to or resets one bucket, if asked, and shows how it then stands for a cost of 1.
async fn adjust(verb: Verb, limiter: &RateLimiter, target: &Target<'_>) -> Result<Reply, Problem> {
    let Some(policy) = target.policy else { return Ok(Answer::unlimited().query_reply()) };
    let bucket = limiter.bucket(policy, &target.key);
    let (rule, key) = (policy.name(), &target.key);
    if verb == Verb::Add {
        bucket.add_tokens(target.cost).await?;
        tracing::debug!(rule, %key, tokens = target.cost, "tokens added");
    } else if verb == Verb::Reset {
        bucket.reset().await?;
        tracing::debug!(rule, %key, "bucket reset");
    }
    Ok(Answer::new(&bucket.estimate(1).await?).query_reply())
}

fn enforced<'a>(limiter: &'a RateLimiter, targets: &[Target<'a>]) -> Buckets<'a> {
    let enforced = targets.iter().filter(|target| target.is_enforced());
    enforced.fold(limiter.buckets(), |buckets, target| target.join(buckets))
}

/// What a call was charged.
pub(super) struct Charges {
    pub(super) enforced: Reservation,
    /// Each with its tier. A shadow rule stands alone, so that its refusal holds no other back.
    pub(super) shadows: Vec<(Reservation, Option<SmolStr>)>,
}

pub(super) async fn charge(config: &Config, targets: &[Target<'_>]) -> Result<Charges, Problem> {
    let (limiter, cost) = (config.gate.limiter(), shared_cost(targets).unwrap_or_default());
    let enforced = enforced(limiter, targets).reserve(cost).await?;
    let decided = targets.iter().filter(|target| target.is_enforced()).zip(enforced.decisions());
    // A bucket that had room, in a call that another refused, neither allowed nor refused it.
    for (target, decision) in decided.filter(|(_, it)| it.allowed() == enforced.allowed()) {
        target.record(config, decision);
    }
    let mut shadows = Vec::new();
    for target in targets.iter().filter(|target| target.rule.is_shadow() && enforced.allowed()) {
        if let Ok(reservation) = target.join(limiter.buckets()).reserve(cost).await {
            target.record(config, reservation.decision());
            shadows.push((reservation, target.tier.clone()));
        }
    }
    Ok(Charges { enforced, shadows })
}
