//! `serde` for limits and policies, in the spelling of a rules file and through its readers.

mod read;
mod value;
mod write;

use super::read_policy::FALLBACKS;
use crate::OnOutage;

const ON_OUTAGE: [(&str, OnOutage); 4] =
    [("error", OnOutage::Error), FALLBACKS[0], FALLBACKS[1], FALLBACKS[2]];
