//! The verbs of the decision API.

use dripgate::internal::{self, Target, Verb};

use super::answer::Answer;
use super::call::Call;
use super::{body, reservation};
use crate::buckets::{Action, LimitReport};
use crate::key_text::masked;
use crate::problem::Problem;
use crate::reply::Reply;
use crate::state::Config;

#[derive(Clone, Copy)]
pub(super) enum Endpoint {
    Consume,
    Estimate,
    Reserve,
    Renew,
    Settle,
    Cancel,
    Bucket(Action),
}

pub(super) async fn answer(to: Endpoint, config: &Config, body: &[u8]) -> Result<Reply, Problem> {
    // Boxed, so that the usual call does not carry the state of the others.
    match to {
        Endpoint::Consume => decide(config, &parse(body)?.targets(config)?, Verb::Consume).await,
        Endpoint::Estimate => {
            Box::pin(decide(config, &parse(body)?.targets(config)?, Verb::Estimate)).await
        }
        Endpoint::Reserve => Box::pin(reservation::reserve(config, &body::parse(body)?)).await,
        Endpoint::Renew => Box::pin(reservation::renew(config, body::parse(body)?)).await,
        Endpoint::Settle => Box::pin(reservation::settle(config, body::parse(body)?)).await,
        Endpoint::Cancel => Box::pin(reservation::cancel(config, body::parse(body)?)).await,
        Endpoint::Bucket(action) => Box::pin(act(config, &parse(body)?, action)).await,
    }
}

fn parse(body: &[u8]) -> Result<Call, Problem> {
    let call: Call = body::parse(body)?;
    call.refuse_ttl()?;
    Ok(call)
}

async fn decide(config: &Config, targets: &[Target<'_>], verb: Verb) -> Result<Reply, Problem> {
    let mut verdict = internal::blank_verdict(&config.gate, verb);
    internal::charge(&mut verdict, targets).await?;
    let answer = Answer::of(&verdict, targets);
    Ok(if verb == Verb::Estimate { answer.query_reply() } else { answer.charge_reply() })
}

/// Inspects, adds to or resets one bucket, and shows how it then stands for a cost of 1.
async fn act(config: &Config, call: &Call, action: Action) -> Result<Reply, Problem> {
    let (Target { rule, key, cost, .. }, tier) = call.target(call, config)?;
    let limiter = config.gate.limiter();
    let terms = config.terms(rule, &key, tier.listed_in(rule));
    tier.unless_set_in(&terms).check(action, rule, ["`tier`", "an empty one"])?;
    let (policy, tier) = (terms.policy.as_ref(), terms.tier.as_deref());
    let inspections = action.apply(limiter, rule, &key, policy, cost).await?;
    let shown = || masked(&key.to_string(), &config.identities);
    match action {
        Action::Inspect => {}
        Action::Reset => tracing::debug!(rule = rule.name(), key = %shown(), "bucket reset"),
        Action::Add => {
            tracing::debug!(rule = rule.name(), key = %shown(), tokens = cost, "tokens added")
        }
    }
    let (estimate, next);
    let is_blocked = terms.is_blocked && !rule.is_shadow();
    let answer = |next| match is_blocked {
        true => Answer::blocked(Some(rule.name())),
        false => Answer::new(next, tier),
    };
    let (before, after) = match inspections {
        // The rule's `on_outage` answers. An error would have the caller repeat a change that is made.
        Err(error) if error.is_unavailable() => {
            let Some(policy) = policy else { return Ok(answer(None).query_reply()) };
            estimate = limiter.bucket(policy, &key).estimate(1).await?;
            return Ok(answer(Some(&estimate)).query_reply());
        }
        inspections => inspections?,
    };
    next = policy.map(|_| after.estimate(1));
    let limits = if next.is_some() { LimitReport::of_each(&after)? } else { Vec::new() };
    Ok(answer(next.as_ref()).inspected(limits, before.exists()).query_reply())
}
