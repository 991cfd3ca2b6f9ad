//! Charges the buckets that a request's descriptors name.
//!
//! Refunds go first. Then the limits are charged all or nothing, and after them each group of
//! quotas. Last, usage that a refusal left uncharged is charged all the same.

use dripgate::Key;
use dripgate::http::{Gate, Outcome, Reason};
use dripgate::internal::{self, Target, Verb, blank_verdict};
use smallvec::SmallVec;

use super::descriptor::{Found, model_of};
use super::grpc::Failure;
use super::messages::{Descriptor, OK, OVER_LIMIT, Request, Status};
use super::status::{self, Figures};
use crate::config::UsageIn;
use crate::envoy_config::NEVER_FITS;
use crate::state::Config;

/// The step in which a bucket is charged.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Refunds,
    Limits,
    /// The quotas that belong with the descriptor at this position.
    Quotas(usize),
}

/// What all the descriptors that name one bucket ask of it.
struct Claim {
    step: Step,
    /// The count of its limit, where that is stated as Envoy states one.
    stated: Option<u32>,
    is_shadow: bool,
    /// How much of the cost may be usage that is reported after the response.
    usage: u64,
    /// Whether a descriptor's cost is surely that of a request which is yet to be served.
    is_admission: bool,
    /// `None` until it is asked, and if the caller is unlimited.
    outcome: Option<Outcome>,
    figures: Option<Figures>,
    /// In whole seconds. `None` if no wait would do.
    retry_after: Option<u64>,
    /// Whether its step named a caller who is blocked.
    is_blocked: bool,
}

pub(super) struct Claims<'a> {
    claims: Vec<Claim>,
    /// One for each claim. They lie together, so that the usual call charges them in place.
    targets: Vec<Target<'a>>,
    /// The place of each descriptor's claim.
    places: SmallVec<[Option<u16>; 4]>,
    /// Whether a descriptor shows that the request is yet to be served.
    is_admission: bool,
}

/// Nothing marks the call that Envoy makes after a stream, except that it brings a number.
pub(super) fn may_be_usage(request: &Request, descriptor: &Descriptor, usage_in: UsageIn) -> bool {
    match usage_in {
        UsageIn::Neither => false,
        UsageIn::Descriptor => descriptor.hits_addend.is_some(),
        UsageIn::Both => descriptor.hits_addend.is_some() || request.hits_addend > 1,
    }
}

/// The position of the first descriptor that is for the same model as the one at `position`.
fn quota_group(descriptors: &[Descriptor], position: usize) -> usize {
    let own = model_of(&descriptors[position]);
    descriptors.iter().position(|it| own.is_some() && model_of(it) == own).unwrap_or(position)
}

impl<'a> Claims<'a> {
    /// Takes the targets out of what the descriptors have found.
    pub(super) fn of(request: &Request, found: &mut [Found<'a>], usage_in: UsageIn) -> Self {
        let mut claims = Self {
            claims: Vec::with_capacity(found.len()),
            targets: Vec::with_capacity(found.len()),
            places: SmallVec::new(),
            is_admission: false,
        };
        for (position, found) in found.iter_mut().enumerate() {
            let place = claims.add(request, position, found, usage_in);
            claims.places.push(place.map(|it| it as u16));
        }
        claims
    }

    fn add(
        &mut self,
        request: &Request,
        position: usize,
        found: &mut Found<'a>,
        usage_in: UsageIn,
    ) -> Option<usize> {
        let descriptor = &request.descriptors[position];
        let is_admission = !may_be_usage(request, descriptor, usage_in);
        self.is_admission |= is_admission && !descriptor.is_negative_hits;
        let target = found.target.as_ref()?;
        let of_request = (request.hits_addend > 0).then_some(request.hits_addend.into());
        let mut cost = descriptor.hits_addend.or(of_request).unwrap_or(target.cost);
        let mut usage = if is_admission { 0 } else { cost };
        if found.stated == Some(0) {
            (cost, usage) = (if descriptor.is_negative_hits { 0 } else { NEVER_FITS }, 0);
        }
        let step = match found.listed {
            _ if descriptor.is_negative_hits => Step::Refunds,
            Some(listed) if listed.is_quota => {
                Step::Quotas(quota_group(&request.descriptors, position))
            }
            _ => Step::Limits,
        };
        let is_alike = |it: Step| (it == Step::Refunds) == (step == Step::Refunds);
        let Some(place) = self.place_of(is_alike, target.rule.name(), &target.key) else {
            self.claims.push(Claim {
                step,
                stated: found.stated,
                is_shadow: target.rule.is_shadow(),
                usage,
                is_admission,
                outcome: None,
                figures: None,
                retry_after: None,
                is_blocked: false,
            });
            self.targets.push(Target { cost, ..found.target.take()? });
            return Some(self.claims.len() - 1);
        };
        let (claim, earlier) = (&mut self.claims[place], &mut self.targets[place]);
        let cost = earlier.cost.saturating_add(cost);
        // Two limits of the descriptors' own share a count, so the lower one decides.
        if found.stated < claim.stated {
            (claim.stated, *earlier) = (found.stated, found.target.take()?);
        }
        earlier.cost = cost;
        claim.usage = claim.usage.saturating_add(usage);
        claim.is_admission |= is_admission;
        Some(place)
    }

    fn all(&self) -> impl Iterator<Item = (&Claim, &Target<'a>)> {
        self.claims.iter().zip(&self.targets)
    }

    fn place_of(&self, is_meant: impl Fn(Step) -> bool, rule: &str, key: &Key) -> Option<usize> {
        self.all().position(|(claim, target)| {
            is_meant(claim.step) && target.rule.name() == rule && target.key == *key
        })
    }

    /// Whether the request is refused. `is_blocked` says that a block under all rules refuses it.
    pub(super) async fn charge(
        &mut self,
        config: &Config,
        is_blocked: bool,
    ) -> Result<bool, Failure> {
        if !is_blocked && self.claims.iter().all(|it| it.step == Step::Limits && it.usage == 0) {
            return self.ask(&config.gate, Step::Limits).await;
        }
        // Boxed, so that the usual call does not carry its state.
        Box::pin(self.charge_in_steps(config, is_blocked)).await
    }

    async fn charge_in_steps(
        &mut self,
        config: &Config,
        is_blocked: bool,
    ) -> Result<bool, Failure> {
        let gate = &config.gate;
        self.ask(gate, Step::Refunds).await?;
        let is_over_a_limit = is_blocked || self.ask(gate, Step::Limits).await?;
        let (mut groups, mut spent_groups) = (Vec::new(), 0);
        for place in (0..self.claims.len()).filter(|_| !is_over_a_limit) {
            let step = self.claims[place].step;
            if matches!(step, Step::Quotas(_)) && !groups.contains(&step) {
                groups.push(step);
                spent_groups += usize::from(self.ask(gate, step).await?);
            }
        }
        // Another group's quota is no way round a block.
        let is_out_of_quota = self.claims.iter().any(|it| it.is_blocked && it.refuses())
            || (spent_groups > 0 && spent_groups == groups.len());
        let is_refused = is_over_a_limit || is_out_of_quota;
        if is_refused {
            self.keep_usage_that_is_owed(config, is_blocked);
            let unused = self.at_costs(|it, cost| if it.has_paid() { cost - it.usage } else { 0 });
            internal::charge(&mut blank_verdict(gate, Verb::Refund), &unused).await?;
        }
        let unpaid = self.at_costs(|it, _| if it.has_paid() { 0 } else { it.usage });
        internal::charge(&mut blank_verdict(gate, Verb::Surcharge), &unpaid).await?;
        Ok(is_refused)
    }

    /// A call that is refused may come before its request, and then none of its numbers is usage.
    /// That can never be ruled out, so a caller who is blocked pays only into its own buckets.
    fn keep_usage_that_is_owed(&mut self, config: &Config, is_blocked: bool) {
        let is_closed = |it: &Target| config.terms(it.rule, &it.key, it.tier).is_blocked;
        let is_enforced = |it: &Claim| it.step != Step::Refunds && !it.is_shadow;
        let is_blocked =
            is_blocked || self.all().any(|(it, target)| is_enforced(it) && is_closed(target));
        let is_admission = match is_blocked {
            true => self.is_admission,
            false => self.claims.iter().any(|it| it.is_admission && it.refuses()),
        };
        for (claim, target) in self.claims.iter_mut().zip(&self.targets) {
            if is_admission || (is_blocked && !is_closed(target)) {
                claim.usage = 0;
            }
        }
    }

    /// The targets of the limits and quotas at other costs, but for those of 0.
    fn at_costs(&self, cost: impl Fn(&Claim, u64) -> u64) -> Vec<Target<'a>> {
        let charges = self.all().filter(|(claim, _)| claim.step != Step::Refunds);
        let costed = charges.map(|(claim, target)| (cost(claim, target.cost), target));
        costed
            .filter(|(cost, _)| *cost > 0)
            .map(|(cost, it)| Target { cost, ..it.clone() })
            .collect()
    }

    /// Makes the one call of a step, and says whether it was refused.
    async fn ask(&mut self, gate: &Gate, step: Step) -> Result<bool, Failure> {
        let some: Option<Vec<_>> = self.claims.iter().any(|it| it.step != step).then(|| {
            self.all().filter(|(it, _)| it.step == step).map(|(_, it)| it.clone()).collect()
        });
        let verb = if step == Step::Refunds { Verb::Refund } else { Verb::Consume };
        let mut verdict = blank_verdict(gate, verb);
        internal::charge(&mut verdict, some.as_ref().unwrap_or(&self.targets)).await?;
        for seen in verdict.outcomes() {
            let Some(place) = self.place_of(|it| it == step, seen.rule.name(), seen.key) else {
                continue;
            };
            let claim = &mut self.claims[place];
            claim.outcome = Some(seen.outcome);
            if let Some(decision) = seen.decision {
                claim.figures = Figures::of(seen.policy, decision, claim.stated == Some(0));
                claim.retry_after = decision.retry_after().map(status::whole_seconds);
            }
        }
        if verdict.rejection().is_some_and(|it| it.reason() == Reason::Blocked) {
            self.claims.iter_mut().filter(|it| it.step == step).for_each(|it| it.is_blocked = true);
        }
        Ok(verdict.rejection().is_some())
    }

    /// In whole seconds. `None` if no wait would do.
    pub(super) fn retry_after(&self) -> Option<u64> {
        let mut refusals = self.claims.iter().filter(|it| it.refuses());
        refusals.try_fold(0, |longest, it| Some(it.retry_after?.max(longest)))
    }

    pub(super) fn has_quotas(&self) -> bool {
        self.claims.iter().any(|it| matches!(it.step, Step::Quotas(_)))
    }

    fn of_descriptor(&self, position: usize) -> Option<&Claim> {
        Some(&self.claims[usize::from(self.places[position]?)])
    }

    /// `None` if the descriptor at this position names no bucket. `name` is that of its limit.
    pub(super) fn status(&self, position: usize, name: &str) -> Option<Status> {
        let claim = self.of_descriptor(position)?;
        let code = if claim.refuses() { OVER_LIMIT } else { OK };
        Some(claim.figures.map_or_else(|| status::unknown(code), |it| it.status(code, name)))
    }

    /// What became of a descriptor, as the metrics name it.
    pub(super) fn outcome(&self, position: usize) -> &'static str {
        match self.of_descriptor(position) {
            Some(Claim { is_blocked: true, .. }) => "blocked",
            Some(Claim { outcome: Some(outcome), .. }) => outcome.as_str(),
            // A quota is not asked once a limit has refused.
            Some(_) if self.claims.iter().any(Claim::refuses) => Outcome::Spared.as_str(),
            _ => Outcome::Allowed.as_str(),
        }
    }

    /// Whether neither a descriptor nor another quota of its model refuses.
    pub(super) fn is_open(&self, position: usize) -> bool {
        self.of_descriptor(position).is_none_or(|own| match own.step {
            Step::Quotas(_) => !self.claims.iter().any(|it| it.step == own.step && it.refuses()),
            _ => !own.refuses(),
        })
    }
}

impl Claim {
    fn has_paid(&self) -> bool {
        self.outcome == Some(Outcome::Allowed)
    }

    fn refuses(&self) -> bool {
        let passes = matches!(self.outcome, None | Some(Outcome::Allowed | Outcome::Spared));
        ((!passes && !self.is_shadow) || self.is_blocked) && self.step != Step::Refunds
    }
}
