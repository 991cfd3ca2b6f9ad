//! Which of a rule's tiers comes first, for a caller who has several.

use super::field::{Text, parse_each};
use super::variants::Variants;
use super::{Result, RulesError};
use crate::{Limit, Policy};

/// Every tier: those that are blocked, those that are `stated`, and then the rest from the most generous.
pub(super) fn tier_order(stated: &[Text], variants: &Variants) -> Result<Vec<String>> {
    let tiers: Vec<_> = by_generosity(variants).into_iter().flat_map(|(tier, _)| tier).collect();
    let mut order = parse_each(stated, |name| {
        let tier = tiers.iter().find(|tier| tier.eq_ignore_ascii_case(name));
        tier.copied().ok_or_else(|| RulesError::unknown("tier", name, &tiers))
    })?;
    let rest: Vec<_> = tiers.iter().filter(|tier| !order.contains(tier)).collect();
    order.extend(rest);
    order.sort_by_key(|tier| !variants.blocked_tiers.iter().any(|blocked| blocked == tier));
    Ok(order.into_iter().map(str::to_owned).collect())
}

/// The most generous tier that is not unlimited. `None` if none outdoes the base limits.
pub(super) fn most_generous_with_limits(variants: &Variants) -> Option<&str> {
    by_generosity(variants).into_iter().find(|(_, policy)| policy.is_some())?.0
}

/// Each tier with its policy, and the base limits as `None`. Equals stay in their written order.
fn by_generosity(variants: &Variants) -> Vec<(Option<&str>, Option<&Policy>)> {
    let base = &variants.policies[0];
    let tiers = variants.tiers().map(|(tier, policy)| (Some(tier), policy));
    let mut all: Vec<_> = [(None, Some(base))].into_iter().chain(tiers).collect();
    all.sort_by_cached_key(|(_, policy)| {
        std::cmp::Reverse(generosity(policy.map_or(&[], Policy::limits), base.limits().len()))
    });
    all
}

/// The limits' rates from the slowest, which bounds what a caller gets in the long run, and then
/// their bursts and their slots. A limit that is lifted counts as endless.
fn generosity(limits: &[Limit], of: usize) -> [Vec<u128>; 3] {
    let settings: Vec<_> = limits.iter().filter_map(Limit::settings).collect();
    // Fixed point: a count is below 2^40, and a period below 2^45 microseconds.
    let rates =
        settings.iter().map(|it| (u128::from(it.rate.count) << 80) / it.rate.period.as_micros());
    let bursts = settings.iter().map(|it| it.capacity.into());
    let slots = limits.iter().filter_map(Limit::slots).map(u128::from);
    [rates.collect(), bursts.collect(), slots.collect()].map(|mut sizes: Vec<_>| {
        sizes.sort_unstable();
        sizes.resize(of, u128::MAX);
        sizes
    })
}
