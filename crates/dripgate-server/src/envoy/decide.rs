//! Turns a request's descriptors into charges, and those into the answer.
//!
//! Refunds go first. Then the limits are charged all or nothing, and after them each group of
//! quotas. Last, usage that a refusal left uncharged is charged all the same.

use dripgate::Decision;
use dripgate::http::{Gate, Outcome, Reason};
use dripgate::internal::{self, Target, Verb};
use smallvec::SmallVec;

use super::descriptor::{self, Bucket, Found};
use super::grpc::{Code, Failure};
use super::messages::{Descriptor, Entry, OK, OVER_LIMIT, Request, Response, Status};
use super::status;
use crate::config::UsageIn;
use crate::envoy_config::{ADDRESS_KEY, NEVER_FITS};
use crate::state::Config;

const MAX_DESCRIPTORS: usize = 256;
/// Quotas that agree in these entries are those of one model, which is out if any of them is.
const MODEL_KEYS: [&[u8]; 2] = [b"backend_name", b"model_name_override"];

/// The step in which a bucket is charged.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Refunds,
    Limits,
    /// The quotas that belong with the descriptor at this position.
    Quotas(usize),
}

/// What all the descriptors that name one bucket ask of it.
struct Claim<'a> {
    bucket: Bucket<'a>,
    step: Step,
    /// How much of the cost may be usage that is reported after the response.
    usage: u64,
    /// Whether a descriptor's cost is surely that of a request which is yet to be served.
    is_admission: bool,
    /// `None` until it is asked, and if the caller is unlimited.
    outcome: Option<Outcome>,
    decision: Option<Decision>,
    /// Whether its step named a caller who is blocked.
    is_blocked: bool,
}

/// Whether a request may need several calls to the store, of which the last must not be left out.
pub(super) fn takes_steps(request: &Request, usage_in: UsageIn) -> bool {
    request.descriptors.iter().any(|it| it.is_negative_hits || may_be_usage(request, it, usage_in))
}

/// Nothing marks the call that Envoy makes after a stream, except that it brings a number.
fn may_be_usage(request: &Request, descriptor: &Descriptor, usage_in: UsageIn) -> bool {
    match usage_in {
        UsageIn::Neither => false,
        UsageIn::Descriptor => descriptor.hits_addend.is_some(),
        UsageIn::Both => descriptor.hits_addend.is_some() || request.hits_addend > 1,
    }
}

pub(super) async fn decide(
    config: &Config,
    request: &Request,
    usage_in: UsageIn,
) -> Result<Response, Failure> {
    let (mut found, fault) = find_all(config, request)?;
    let mut claims = Claims::default();
    let places: SmallVec<[_; 4]> = (found.iter_mut().enumerate())
        .map(|(position, found)| claims.add(request, position, found, usage_in))
        .collect();
    // A value that is unlimited, unmatched or has a limit of its own is in no bucket's key.
    let entries = request.descriptors.iter().flat_map(|it| &it.entries);
    let entries = entries.map(|it| (&*it.key, &*it.value));
    if internal::blocks_any(&config.gate, entries, ADDRESS_KEY) {
        let is_report =
            |it: &Descriptor| it.is_negative_hits || may_be_usage(request, it, usage_in);
        Box::pin(claims.charge_blocked(&config.gate, request.descriptors.iter().all(is_report)))
            .await?;
        let statuses = found.iter().map(|_| status::unknown(OVER_LIMIT)).collect();
        return Ok(Response { overall_code: OVER_LIMIT, statuses, ..Response::default() });
    }
    let is_refused = claims.charge(&config.gate).await?;
    // The other descriptors have been enforced, so that one fault does not lift every limit.
    if let Some(fault) = fault.filter(|_| !is_refused) {
        return Err(fault);
    }

    let status = |(found, place): (&Found, Option<usize>)| match place {
        Some(place) => claims.0[place].status(found.listed.map_or("", |it| &it.name)),
        None if found.listed.is_some_and(|it| it.counted.is_none()) => status::unlimited(),
        None => status::unknown(OK),
    };
    let statuses = found.iter().zip(places).map(status).collect();
    let retry_after = is_refused.then(|| claims.retry_after()).flatten();
    let header =
        |seconds: u64| Entry { key: "retry-after".into(), value: seconds.to_string().into() };
    Ok(Response {
        overall_code: if is_refused { OVER_LIMIT } else { OK },
        statuses,
        response_headers_to_add: retry_after.map(header).into_iter().collect(),
    })
}

type AllFound<'a> = SmallVec<[Found<'a>; 2]>;

/// What each descriptor names, and why one of them names nothing, if that is a fault.
fn find_all<'a>(
    config: &'a Config,
    request: &Request,
) -> Result<(AllFound<'a>, Option<Failure>), Failure> {
    let envoy = config.envoy.as_ref().expect("it is loaded whenever its address is served");
    if request.domain.is_empty() {
        return Err(Code::InvalidArgument.because("the domain is empty"));
    }
    if !(1..=MAX_DESCRIPTORS).contains(&request.descriptors.len()) {
        return Err(
            Code::InvalidArgument.because(format!("give 1 to {MAX_DESCRIPTORS} descriptors"))
        );
    }
    let domain = String::from_utf8_lossy(&request.domain);
    let (tree, mut fault) = (envoy.domain(&domain), None);
    let find = |descriptor| {
        let found = descriptor::find(config, envoy, (&domain, tree), descriptor);
        found.map_err(|failure| fault = Some(failure)).unwrap_or_default()
    };
    let mut found: AllFound = request.descriptors.iter().map(find).collect();
    let replaced: Vec<_> =
        found.iter().filter_map(|it| it.listed).flat_map(|it| &it.replaces).collect();
    for found in
        found.iter_mut().filter(|it| it.listed.is_some_and(|it| replaced.contains(&&it.name)))
    {
        found.bucket = None;
    }
    Ok((found, fault))
}

/// The position of the first descriptor that is for the same model as the one at `position`.
fn quota_group(descriptors: &[Descriptor], position: usize) -> usize {
    fn model(descriptor: &Descriptor) -> [&[u8]; 2] {
        let value = |key| descriptor.entries.iter().rfind(|it| it.key == key);
        MODEL_KEYS.map(|key| value(key).map_or(&[][..], |it| &it.value))
    }
    let own = model(&descriptors[position]);
    let is_named = own.iter().any(|it| !it.is_empty());
    descriptors.iter().position(|it| is_named && model(it) == own).unwrap_or(position)
}

#[derive(Default)]
struct Claims<'a>(SmallVec<[Claim<'a>; 1]>);

impl<'a> Claims<'a> {
    /// Takes the bucket that a descriptor has found, if any, and gives the place of its claim.
    fn add(
        &mut self,
        request: &Request,
        position: usize,
        found: &mut Found<'a>,
        usage_in: UsageIn,
    ) -> Option<usize> {
        let (mut bucket, descriptor) = (found.bucket.take()?, &request.descriptors[position]);
        let of_request = (request.hits_addend > 0).then_some(request.hits_addend.into());
        let mut cost = descriptor.hits_addend.or(of_request).unwrap_or(bucket.target.cost);
        let is_admission = !may_be_usage(request, descriptor, usage_in);
        let mut usage = if is_admission { 0 } else { cost };
        if bucket.is_closed() {
            (cost, usage) = (if descriptor.is_negative_hits { 0 } else { NEVER_FITS }, 0);
        }
        let step = match found.listed {
            _ if descriptor.is_negative_hits => Step::Refunds,
            Some(listed) if listed.is_quota => {
                Step::Quotas(quota_group(&request.descriptors, position))
            }
            _ => Step::Limits,
        };
        let is_same = |it: &Claim| {
            (it.step == Step::Refunds) == (step == Step::Refunds)
                && it.is_for(bucket.target.rule.name(), &bucket.target.key)
        };
        let Some(place) = self.0.iter().position(is_same) else {
            bucket.target.cost = cost;
            self.0.push(Claim {
                bucket,
                step,
                usage,
                is_admission,
                outcome: None,
                decision: None,
                is_blocked: false,
            });
            return Some(self.0.len() - 1);
        };
        let claim = &mut self.0[place];
        let cost = claim.bucket.target.cost.saturating_add(cost);
        // Two limits of the descriptors' own share a count, so the lower one decides.
        if bucket.stated.map(|(count, _)| count) < claim.bucket.stated.map(|(count, _)| count) {
            claim.bucket = bucket;
        }
        claim.bucket.target.cost = cost;
        claim.usage = claim.usage.saturating_add(usage);
        claim.is_admission |= is_admission;
        Some(place)
    }

    /// Whether the request is refused.
    async fn charge(&mut self, gate: &Gate) -> Result<bool, Failure> {
        if self.0.iter().all(|it| it.step == Step::Limits && it.usage == 0) {
            return self.ask(gate, Step::Limits).await;
        }
        // Boxed, so that the usual call does not carry its state.
        Box::pin(self.charge_in_steps(gate)).await
    }

    /// A caller who was blocked during a stream still pays for it.
    async fn charge_blocked(&mut self, gate: &Gate, is_report: bool) -> Result<(), Failure> {
        self.ask(gate, Step::Refunds).await?;
        let used = self.0.iter().filter(|it| is_report && it.step != Step::Refunds && it.usage > 0);
        let used = used.map(|it| Target { cost: it.usage, ..it.bucket.target.clone() });
        drop(internal::charge(gate, &Vec::from_iter(used), Verb::Surcharge).await?);
        Ok(())
    }

    async fn charge_in_steps(&mut self, gate: &Gate) -> Result<bool, Failure> {
        self.ask(gate, Step::Refunds).await?;
        let is_over_a_limit = self.ask(gate, Step::Limits).await?;
        let (mut groups, mut spent_groups) = (Vec::new(), 0);
        for place in (0..self.0.len()).filter(|_| !is_over_a_limit) {
            let step = self.0[place].step;
            if matches!(step, Step::Quotas(_)) && !groups.contains(&step) {
                groups.push(step);
                spent_groups += usize::from(self.ask(gate, step).await?);
            }
        }
        // Another group's quota is no way round a block.
        let is_blocked = self.0.iter().any(|it| it.is_blocked && it.refuses());
        let is_out_of_quota = is_blocked || (spent_groups > 0 && spent_groups == groups.len());
        let is_refused = is_over_a_limit || is_out_of_quota;
        // Then the call was made before the request, and none of its numbers is usage.
        let was_not_admitted =
            is_refused && self.0.iter().any(|it| it.is_admission && it.refuses());

        let (mut refunds, mut surcharges) = (Vec::new(), Vec::new());
        for claim in self.0.iter().filter(|it| it.step != Step::Refunds) {
            let (target, usage) =
                (&claim.bucket.target, if was_not_admitted { 0 } else { claim.usage });
            let (list, cost) = match claim.outcome {
                Some(Outcome::Allowed) if is_out_of_quota => (&mut refunds, target.cost - usage),
                Some(Outcome::Allowed) => continue,
                _ => (&mut surcharges, usage),
            };
            list.extend((cost > 0).then(|| Target { cost, ..target.clone() }));
        }
        drop(internal::charge(gate, &refunds, Verb::Refund).await?);
        drop(internal::charge(gate, &surcharges, Verb::Surcharge).await?);
        Ok(is_refused)
    }

    /// Makes the one call of a step, and says whether it was refused.
    async fn ask(&mut self, gate: &Gate, step: Step) -> Result<bool, Failure> {
        let of_step = self.0.iter().filter(|it| it.step == step);
        let targets: SmallVec<[_; 1]> = of_step.map(|it| it.bucket.target.clone()).collect();
        let verb = if step == Step::Refunds { Verb::Refund } else { Verb::Consume };
        let verdict = internal::charge(gate, &targets, verb).await?;
        for seen in verdict.outcomes() {
            let is_meant =
                |it: &&mut Claim| it.step == step && it.is_for(seen.rule.name(), seen.key);
            if let Some(claim) = self.0.iter_mut().find(is_meant) {
                (claim.outcome, claim.decision) = (Some(seen.outcome), seen.decision.cloned());
                if !std::ptr::eq(seen.policy, seen.rule.base_policy()) {
                    claim.bucket.target.policy = Some(seen.policy.clone());
                }
            }
        }
        if verdict.rejection().is_some_and(|it| it.reason() == Reason::Blocked) {
            self.0.iter_mut().filter(|it| it.step == step).for_each(|it| it.is_blocked = true);
        }
        Ok(verdict.rejection().is_some())
    }

    /// In whole seconds. `None` if no wait would do.
    fn retry_after(&self) -> Option<u64> {
        let waits = self.0.iter().filter(|it| it.refuses());
        let mut waits = waits.map(|it| it.decision.as_ref()?.retry_after());
        waits.try_fold(0, |longest, wait| Some(status::whole_seconds(wait?).max(longest)))
    }
}

impl Claim<'_> {
    fn is_for(&self, rule: &str, key: &dripgate::Key) -> bool {
        self.bucket.target.rule.name() == rule && self.bucket.target.key == *key
    }

    fn refuses(&self) -> bool {
        let passes = matches!(self.outcome, None | Some(Outcome::Allowed | Outcome::Spared));
        let is_over = !passes && !self.bucket.target.rule.is_shadow();
        (is_over || self.is_blocked) && self.step != Step::Refunds
    }

    fn status(&self, name: &str) -> Status {
        let code = if self.refuses() { OVER_LIMIT } else { OK };
        let known = self.decision.as_ref().and_then(|it| status::of(code, name, &self.bucket, it));
        known.unwrap_or_else(|| status::unknown(code))
    }
}
