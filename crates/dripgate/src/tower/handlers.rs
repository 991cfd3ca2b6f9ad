//! Extractors and responses for axum's handlers.

use std::convert::Infallible;

use axum::extract::{FromRef, FromRequestParts};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use http::request::Parts;

use super::Limits;
use super::layer::peer;
use crate::http::{ClientAddress, Reason, Rejection, TrueCost};
use crate::{Decision, Error};

impl<S: Sync> FromRequestParts<S> for ClientAddress
where
    Limits: FromRef<S>,
{
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Rejection> {
        let layer = Limits::from_ref(state).template;
        let address = layer.client_address(peer(&parts.extensions), &parts.headers);
        address.map(Self).ok_or_else(|| Rejection::new(Reason::NoAddress).report(None))
    }
}

impl<S: Sync> FromRequestParts<S> for TrueCost {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        let cost = parts.extensions.get().cloned();
        cost.ok_or_else(|| Rejection::new(Reason::NoEstimate).report(None))
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        self.response(None).map(Into::into)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.response().map(Into::into)
    }
}

/// Put it after any header that lets caches keep the response, so that it can see that.
impl IntoResponseParts for Decision {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        self.write_headers(parts.headers_mut());
        Ok(parts)
    }
}
