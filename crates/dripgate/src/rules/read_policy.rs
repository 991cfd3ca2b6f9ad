//! Reads what a policy has besides its limits.

use std::num::NonZero;
use std::time::Duration;

use super::field::{Field, parse};
use super::{Result, RulesError};
use crate::OnOutage;
use crate::limit::check_period;
use crate::rate::read_period;

/// What a rule may do during an outage. It has nobody to give an error to.
pub(super) const FALLBACKS: [(&str, OnOutage); 3] = [
    ("local", OnOutage::Local { instances: 1 }),
    ("allow", OnOutage::Allow),
    ("deny", OnOutage::Deny),
];

pub(super) fn ban(field: &Field<'_>) -> Result<Duration> {
    parse(&field.text()?, |text| {
        let period = read_period(text).map_err(RulesError::misread)?;
        check_period("the ban", period).map(|()| period).map_err(RulesError::new)
    })
}

/// `on_outage`, with the number of instances that the field gives.
pub(super) fn with_instances(on_outage: OnOutage, field: &Field<'_>) -> Result<OnOutage> {
    let OnOutage::Local { .. } = on_outage else {
        return Err(RulesError::at(field.span(), "`instances` needs on_outage = \"local\""));
    };
    Ok(OnOutage::Local { instances: field.number::<NonZero<u32>>()?.into_inner().get() })
}
