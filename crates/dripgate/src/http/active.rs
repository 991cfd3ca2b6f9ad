//! The rules in force, and all that is prepared for them.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use super::Rejection;
use super::audit::Audit;
use super::matching::Routes;
use super::untrusted::UntrustedPeers;
use crate::charge::Charger;
use crate::policy::PolicyHeaders;

pub(super) type RejectionHook = Arc<dyn Fn(&Rejection, &mut Response<Bytes>) + Send + Sync>;

/// A request keeps the one that it began under.
pub(super) struct Active {
    pub(super) charger: Charger,
    pub(super) routes: Routes,
    pub(super) on_rejection: Option<RejectionHook>,
    pub(super) untrusted: UntrustedPeers,
    pub(super) audit: Audit,
    #[cfg(feature = "tower")]
    pub(super) is_direct: bool,
}

impl Active {
    pub(super) fn new(charger: Charger, on_rejection: Option<RejectionHook>) -> Self {
        // A rule's own policy and its tiers' come ahead of any that are for one caller.
        for rule in charger.rules.iter() {
            rule.0.variants.policies.iter().take(8).for_each(PolicyHeaders::prepare);
        }
        let (routes, untrusted) = (Routes::of(&charger.rules), UntrustedPeers::default());
        // Only the server observes, and it checks its rules against its own sources of identity.
        let audit =
            if charger.observer.is_none() { Audit::of(&charger.rules) } else { Audit::over() };
        Self {
            #[cfg(feature = "tower")]
            is_direct: super::direct::suits(&charger, &routes),
            routes,
            charger,
            on_rejection,
            untrusted,
            audit,
        }
    }
}
