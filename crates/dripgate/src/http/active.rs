//! The rules in force, and all that is prepared for them.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use super::Rejection;
use super::audit::Audit;
use super::matching::Routes;
use super::untrusted::UntrustedPeers;
use crate::charge::Charger;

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
        let (routes, untrusted) = (Routes::of(&charger.rules), UntrustedPeers::default());
        // Only the server observes, and it checks its rules against its own sources of identity.
        let audit =
            if charger.observer.is_none() { Audit::of(&charger.rules) } else { Audit::default() };
        Self {
            #[cfg(feature = "tower")]
            is_direct: asks_only_the_address(&charger, &routes),
            routes,
            charger,
            on_rejection,
            untrusted,
            audit,
        }
    }
}

/// Whether the rules ask nothing of a request but its address.
#[cfg(feature = "tower")]
fn asks_only_the_address(charger: &Charger, routes: &Routes) -> bool {
    routes.for_all.as_deref() == Some(&[0])
        && charger.is_plain(0)
        && charger.rules.at(0).key_parts() == [crate::rules::KeyPart::Ip]
        && charger.rules.0.cors_origins.is_empty()
}
