//! The service that stands in front of the user's.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use http::{Request, Response};
use tower_service::Service;

use super::future::{ResponseBody, own_response};
use super::{RateLimitLayer, ResponseFuture};
use crate::http::Verdict;

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    // axum clones a service for each request, so all the settings share one count.
    layer: Arc<RateLimitLayer>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, layer: RateLimitLayer) -> Self {
        Self { inner, layer: Arc::new(layer) }
    }
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    In: Send + 'static,
    Out: Send,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let mut verdict = self.layer.gate().begin();
        let mut identity = None;
        if verdict.needs_identity() {
            let (parts, body) = request.into_parts();
            identity = self.layer.identity(&parts);
            request = Request::from_parts(parts, body);
        }
        verdict.plan(&self.layer.view(&request).with_identity(identity.as_ref()));

        // In memory the answer is there at once, so most requests need no box and no clone.
        let is_decided = self.layer.gate().limiter().answers_at_once()
            && pin!(verdict.decide()).poll(&mut Context::from_waker(Waker::noop())).is_ready();
        if is_decided && !verdict.needs_response() && verdict.delay().is_zero() {
            return match verdict.response_for(request.headers()) {
                Some(response) => ResponseFuture::rejected(response),
                None => {
                    share_decision(&verdict, &mut request);
                    let fields = verdict.fields();
                    ResponseFuture::passing(self.inner.call(request), fields)
                }
            };
        }

        // The service that was polled is the one that is ready, so its clone stays behind.
        let clone = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, clone);
        ResponseFuture::waiting(async move {
            if !is_decided {
                verdict.decide().await;
            }
            verdict.wait_or_reject().await;
            if let Some(response) = verdict.response_for(request.headers()) {
                return Ok(own_response(response));
            }
            share_decision(&verdict, &mut request);
            let mut response = inner.call(request).await?;
            verdict.finish(response.status().as_u16(), response.headers()).await;
            verdict.write_headers(response.headers_mut());
            Ok(response.map(ResponseBody::Left))
        })
    }
}

#[inline]
fn share_decision<B>(verdict: &Verdict, request: &mut Request<B>) {
    if let Some(decision) = verdict.decision() {
        request.extensions_mut().insert(decision.clone());
    }
}
