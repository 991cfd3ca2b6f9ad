//! The service that stands in front of the user's.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::future::{ResponseBody, own_response};
use super::unplanned::Unplanned;
use super::{RateLimitLayer, ResponseFuture, metering};
use crate::http::adapter::Caller;
use crate::http::direct::Direct;
use crate::http::{UpgradeGuard, Verdict, VerdictBody};

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    // axum clones a service for each request, so all the settings share one count.
    layer: Arc<RateLimitLayer>,
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, layer: Arc::new(self.clone()) }
    }
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    In: Send + 'static,
    Out: Body + Send,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let view = |needs_identity| self.layer.view_at_hand(&request, needs_identity);
        match self.layer.gate().check_directly(request.headers(), view) {
            Some(Direct::Passed(decision, fields)) => {
                request.extensions_mut().insert(decision);
                ResponseFuture::passing(self.inner.call(request), fields)
            }
            Some(Direct::Refused(response)) => ResponseFuture::rejected(response),
            None => self.judge(request),
        }
    }
}

impl<S> RateLimit<S> {
    fn judge<In, Out>(
        &mut self,
        mut request: Request<In>,
    ) -> ResponseFuture<S::Future, Out, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
        S::Future: Send,
        In: Send + 'static,
        Out: Body + Send,
    {
        let mut verdict = self.layer.gate().begin();
        let (mut caller, mut lookup) = (Caller::default(), None);
        let needs_identity = verdict.needs_identity();
        if needs_identity || self.layer.supplier.is_some() {
            let (parts, body) = request.into_parts();
            caller.identity = needs_identity.then(|| self.layer.identity(&parts)).flatten();
            lookup = caller.ask(self.layer.supplier.as_ref(), &parts);
            request = Request::from_parts(parts, body);
        }
        let view = self.layer.view(&request).with_caller(&caller);
        let unplanned = if lookup.is_some() || verdict.content_limits(&view).is_some() {
            Some(Box::new(Unplanned { layer: Arc::clone(&self.layer), caller, lookup }))
        } else {
            verdict.plan(&view);
            metering::prepare(&mut verdict, &mut request);
            None
        };

        // In memory the answer is there at once, so most requests need no box and no clone.
        let is_decided = unplanned.is_none()
            && self.layer.gate().limiter().answers_at_once()
            && pin!(verdict.decide()).poll(&mut Context::from_waker(Waker::noop())).is_ready();
        let is_over = is_decided && !verdict.needs_response() && !verdict.hears_cost();
        if is_over && verdict.delay().is_zero() {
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
            if let Some(unplanned) = unplanned {
                Box::pin(unplanned.plan(&mut request, &mut verdict)).await;
                metering::prepare(&mut verdict, &mut request);
            }
            if !is_decided {
                verdict.decide().await;
            }
            verdict.wait_or_reject().await;
            if let Some(response) = verdict.response_for(request.headers()) {
                return Ok(own_response(response));
            }
            share_decision(&verdict, &mut request);
            if verdict.hears_cost() {
                let cost = verdict.hear_cost(request.extensions_mut().remove());
                request.extensions_mut().insert(cost);
            }
            let response = if verdict.needs_response() {
                // Boxed, so that a request with nothing to correct does not carry its state.
                Box::pin(serve(inner, request, verdict)).await?
            } else {
                let mut response = inner.call(request).await?;
                verdict.write_headers(response.headers_mut());
                response.map(VerdictBody::from)
            };
            Ok(response.map(ResponseBody::Left))
        })
    }
}

/// Serves a request whose verdict needs the response.
async fn serve<S: Service<Request<In>, Response = Response<Out>>, In, Out: Body>(
    mut inner: S,
    mut request: Request<In>,
    mut verdict: Verdict,
) -> Result<Response<VerdictBody<Out>>, S::Error> {
    let guard = verdict.needs_body().then(UpgradeGuard::default);
    if let Some(guard) = &guard {
        request.extensions_mut().insert(guard.clone());
    }
    // HTTP/2 opens a WebSocket with CONNECT.
    let is_connect = request.method() == Method::CONNECT;
    let mut response = inner.call(request).await?;
    verdict.write_headers(response.headers_mut());
    let status = response.status();
    if status == StatusCode::SWITCHING_PROTOCOLS || is_connect && status.is_success() {
        verdict.finish(status.as_u16(), response.headers()).await;
        guard.unwrap_or_default().keep(verdict).await;
        return Ok(response.map(VerdictBody::from));
    }
    Ok(verdict.carry(response).await)
}

#[inline]
fn share_decision<B>(verdict: &Verdict, request: &mut Request<B>) {
    if let Some(decision) = verdict.decision() {
        request.extensions_mut().insert(decision.clone());
    }
}
