//! The service that stands in front of the user's.

use std::future::{Ready, ready};
use std::rc::Rc;

use actix_web::body::{EitherBody, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::http::header::HeaderMap;
use actix_web::{Error, HttpMessage};
use futures_util::future::LocalBoxFuture;

use super::RateLimit;
use super::body::{carry, meter_request};
use super::convert::{converted, write_fields};

impl<S, B> Transform<S, ServiceRequest> for RateLimit
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Transform = RateLimitService<S>;
    type InitError = ();
    type Future = Ready<Result<RateLimitService<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(RateLimitService { inner: Rc::new(inner), settings: self.clone() }))
    }
}

/// A service behind [`RateLimit`].
#[derive(Debug)]
pub struct RateLimitService<S> {
    inner: Rc<S>,
    settings: RateLimit,
}

impl<S, B> Service<ServiceRequest> for RateLimitService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, Error>>;

    forward_ready!(inner);

    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        let mut verdict = self.settings.gate().begin();
        let unplanned = self.settings.plan(&request, &mut verdict);
        let inner = Rc::clone(&self.inner);
        Box::pin(async move {
            if let Some(unplanned) = unplanned {
                Box::pin(unplanned.plan(&mut request, &mut verdict)).await;
            }
            verdict.decide().await;
            verdict.wait_or_reject().await;
            if let Some(response) = verdict.response_for(request.headers()) {
                return Ok(request.into_response(converted(response)).map_into_right_body());
            }
            if let Some(decision) = verdict.decision() {
                request.extensions_mut().insert(decision.clone());
            }
            if verdict.hears_cost() {
                let cost = verdict.hear_cost(request.extensions_mut().remove());
                request.extensions_mut().insert(cost);
            }
            if let Some(count) = verdict.count_request() {
                meter_request(&mut request, count);
            }
            let mut response = match inner.call(request).await {
                Ok(response) => response,
                // Inner middleware may answer with an error, which becomes a response further out.
                Err(error) => {
                    let status = error.as_response_error().status_code().as_u16();
                    verdict.finish(status, &HeaderMap::new()).await;
                    verdict.end().await;
                    return Err(error);
                }
            };
            verdict.finish(response.status().as_u16(), response.headers()).await;
            write_fields(verdict.fields(), response.headers_mut());
            if verdict.needs_body() {
                return Ok(Box::pin(carry(verdict, response)).await.map_into_right_body());
            }
            Ok(response.map_into_left_body())
        })
    }
}
