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
}

impl Active {
    pub(super) fn new(charger: Charger, on_rejection: Option<RejectionHook>) -> Self {
        let (routes, untrusted) = (Routes::of(&charger.rules), UntrustedPeers::default());
        // Only the server observes, and it checks its rules against its own sources of identity.
        let audit =
            if charger.observer.is_none() { Audit::of(&charger.rules) } else { Audit::over() };
        Self { routes, charger, on_rejection, untrusted, audit }
    }
}
