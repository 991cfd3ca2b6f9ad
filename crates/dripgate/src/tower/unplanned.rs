//! Plans a request that first needs its quota looked up, or its body read for a key.

use std::sync::Arc;

use http::Request;

use super::RateLimitLayer;
use super::layer::Lookup;
use crate::http::Verdict;
use crate::http::adapter::Caller;

pub(super) struct Unplanned {
    pub(super) layer: Arc<RateLimitLayer>,
    pub(super) caller: Caller,
    pub(super) lookup: Option<Lookup>,
}

impl Unplanned {
    /// The service must get a body of the type that came, and only axum's can be made from another.
    /// Any other stays unread, which the rule that needs it rejects.
    pub(super) async fn plan<B: 'static>(self, request: &mut Request<B>, verdict: &mut Verdict) {
        let Self { layer, mut caller, lookup } = self;
        if let Some(lookup) = lookup {
            caller.supplied = lookup.await;
        }
        #[cfg(feature = "axum")]
        if let Some(limits) = { verdict.content_limits(&layer.view(request).with_caller(&caller)) }
            && let Some(body) = axum_body(request).map(std::mem::take)
        {
            let body = limits.read(body).await;
            verdict.plan(&layer.view(request).with_caller(&caller).with_content(body.content()));
            *axum_body(request).expect("its type is as before") = axum::body::Body::new(body);
            return;
        }
        verdict.plan(&layer.view(request).with_caller(&caller));
    }
}

#[cfg(feature = "axum")]
pub(super) fn axum_body<B: 'static>(request: &mut Request<B>) -> Option<&mut axum::body::Body> {
    (request.body_mut() as &mut dyn std::any::Any).downcast_mut()
}
