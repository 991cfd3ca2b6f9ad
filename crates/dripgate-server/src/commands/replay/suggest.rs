//! The smallest limits that would have left a share of the clients untouched.
//!
//! Each client's need is found by bisection, with the real engine as the judge, so the answer is
//! exact under every algorithm. One pass over the spool halves the range of every client at once.

use anyhow::Result;
use dripgate::{Algorithm, Limit, LimitSettings, Policy, Rate};
use foldhash::HashMap;
use serde::Serialize;

use super::limiter::ReplayLimiter;
use super::spool::{Spool, SpooledCharge};
use super::tally::RuleTally;
use crate::text::settings;

/// The shares of clients to leave untouched, in thousandths, from the least.
const SHARES: [usize; 3] = [990, 999, 1000];
/// More than any limit can be.
const UNBOUNDED: u64 = 1 << 40;

#[derive(Serialize)]
pub(super) struct Suggestion {
    pub(super) limit: String,
    pub(super) current: String,
    pub(super) untouched: [Size; SHARES.len()],
}

/// Without a count or a setting if no limit of this kind is large enough.
#[derive(Serialize)]
pub(super) struct Size {
    pub(super) percent: f64,
    /// A client who needs just this much.
    pub(super) set_by: Option<String>,
    /// Whether the share leaves out less than one client, and so is the same as all.
    pub(super) too_few_clients: bool,
    count: Option<u64>,
    pub(super) setting: Option<String>,
}

/// What is known of the smallest count that never refuses a client.
#[derive(Clone, Copy)]
struct Need {
    too_small: u64,
    enough: u64,
}

impl Need {
    /// Most clients need far less than their total, so a wide range is split by its ratio.
    fn middle(self) -> u64 {
        let by_ratio = ((self.too_small + 1) as f64 * self.enough as f64).sqrt() as u64;
        by_ratio.clamp(self.too_small + 1, self.enough - 1)
    }
}

/// Unless the log `has_costs`, only limits that count calls get a suggestion.
pub(super) async fn suggest(
    tally: &RuleTally,
    spool: &mut Spool,
    has_costs: bool,
) -> Result<Vec<Suggestion>> {
    let rule = &tally.rule;
    let mut suggestions = Vec::new();
    if spool.totals.is_empty() {
        return Ok(suggestions);
    }
    for limit in rule.base_policy().limits() {
        let Some(current) = limit.settings().filter(|it| has_costs || it.counts_calls) else {
            continue;
        };
        let needs = find_needs(&current, spool).await?;
        let clients = needs.iter().filter(|need| need.enough > 0).count();
        let size = |share| {
            let count = at_share(&needs, share, |need| need.enough);
            let setting =
                resized(&current, count).map(|policy| setting(&settings(&policy.limits()[0])));
            let setter =
                needs.iter().position(|it| it.enough == count && it.too_small + 1 == count);
            let set_by =
                setter.and_then(|it| tally.clients.get_index(it)).map(|it| it.0.to_string());
            Size {
                percent: share as f64 / 10.0,
                set_by,
                too_few_clients: share < 1000 && clients * (1000 - share) < 1000,
                count: setting.as_ref().map(|_| count),
                setting,
            }
        };
        let (limit, untouched) = (limit.name().to_owned(), SHARES.map(size));
        suggestions.push(Suggestion { limit, current: setting(&current), untouched });
    }
    Ok(suggestions)
}

/// The need of each client. It is exact for those who decide a suggestion.
async fn find_needs(limit: &LimitSettings, spool: &mut Spool) -> Result<Vec<Need>> {
    // A limit that holds all of a client's charges from the start never refuses it.
    let holds =
        if limit.algorithm == Algorithm::LeakyBucket { limit.queue } else { limit.initial_tokens };
    let margin = if holds == 0 { UNBOUNDED } else { limit.rate.count.div_ceil(holds) };
    let first_range =
        |total: &u64| Need { too_small: 0, enough: total.saturating_mul(margin).min(UNBOUNDED) };
    let mut needs = Vec::from_iter(spool.totals.iter().map(first_range));
    loop {
        let least_answer = at_share(&needs, SHARES[0], |need| need.too_small + 1);
        let is_open = |need: &Need| need.enough > least_answer.max(need.too_small + 1);
        // Nothing below the least answer needs trying.
        let trial = |need: &Need| is_open(need).then(|| need.middle().max(least_answer));
        let trials = Vec::from_iter(needs.iter().map(trial));
        if trials.iter().all(Option::is_none) {
            return Ok(needs);
        }
        let refused = refusals(limit, &trials, spool).await?;
        for ((need, trial), is_refused) in needs.iter_mut().zip(trials).zip(refused) {
            let Some(count) = trial else { continue };
            *(if is_refused { &mut need.too_small } else { &mut need.enough }) = count;
        }
    }
}

/// The least value that `share` thousandths of the clients do not exceed.
fn at_share(needs: &[Need], share: usize, value: impl Fn(&Need) -> u64) -> u64 {
    let mut values = Vec::from_iter(needs.iter().filter(|need| need.enough > 0).map(value));
    let rank = (values.len() * share).div_ceil(1000) - 1;
    *values.select_nth_unstable(rank).1
}

/// Which clients are refused, each under the count that is being tried for it.
async fn refusals(
    limit: &LimitSettings,
    trials: &[Option<u64>],
    spool: &mut Spool,
) -> Result<Vec<bool>> {
    let mut policies = HashMap::default();
    for &count in trials.iter().flatten() {
        policies.entry(count).or_insert_with(|| resized(limit, count));
    }
    // A count past the algorithm's largest is taken to be enough, which keeps the order of counts.
    let mut on_trial =
        Vec::from_iter(trials.iter().map(|trial| policies[trial.as_ref()?].as_ref()));
    let (mut refused, mut replay) = (vec![false; trials.len()], ReplayLimiter::new());
    for charge in spool.charges()? {
        let SpooledCharge { time, client, cost, kept } = charge?;
        let Some(policy) = on_trial[client] else { continue };
        replay.move_to(time);
        let bucket = replay.limiter.buckets().and(policy, client);
        let hold = dripgate::internal::rehearse(&bucket, cost).await?;
        if !hold.allowed() {
            (refused[client], on_trial[client]) = (true, None);
        }
        match kept {
            Some(cost) => hold.settle(cost).await?,
            None => hold.cancel().await?,
        }
    }
    Ok(refused)
}

/// The limit at another count, with its other sizes in proportion. `None` if that is too large.
fn resized(old: &LimitSettings, count: u64) -> Option<Policy> {
    let scaled = |size: u64| {
        let scaled = (u128::from(size) * u128::from(count)).div_ceil(old.rate.count.into());
        u64::try_from(scaled).unwrap_or(u64::MAX)
    };
    let (name, period) = ("trial", old.rate.period);
    let limit = Limit::new(name, old.algorithm, Rate { count, period });
    let mut limit = match (&old.calendar, old.algorithm) {
        (Some((unit, zone)), _) => Limit::calendar_window(name, count, *unit, zone),
        (None, Algorithm::LeakyBucket) => limit.queue(scaled(old.queue)),
        (None, Algorithm::TokenBucket) => {
            limit.capacity(scaled(old.capacity)).initial_tokens(scaled(old.initial_tokens))
        }
        (None, _) => limit,
    };
    if old.refills_by_interval {
        limit = limit.refill_intervally(count, period);
    }
    Policy::new(name, [if old.counts_calls { limit.counts_calls() } else { limit }]).ok()
}

/// The sizes of a limit, in the words of a rules file.
fn setting(limit: &LimitSettings) -> String {
    let count = limit.rate.count;
    let mut setting = match &limit.calendar {
        Some((unit, _)) => format!("{count}/{unit}"),
        None => limit.rate.to_string(),
    };
    for (name, size, default) in [
        ("capacity", limit.capacity, count),
        ("initial_tokens", limit.initial_tokens, limit.capacity),
        ("queue", limit.queue, count),
    ] {
        if size != default {
            setting += &format!(", {name} = {size}");
        }
    }
    setting
}
