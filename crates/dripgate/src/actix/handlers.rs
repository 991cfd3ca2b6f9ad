//! Extractors and responses for actix-web's handlers.

use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::{
    FromRequest, HttpMessage, HttpRequest, HttpResponse, Responder, ResponseError, web,
};

use super::Limits;
use super::convert::{converted, converted_status, write_fields};
use crate::http::{ClientAddress, Reason, Rejection, TrueCost};
use crate::{Decision, Error};

/// The [`Limits`] may be in `app_data` as they are, or in a `Data`.
impl FromRequest for ClientAddress {
    type Error = Rejection;
    type Future = Ready<Result<Self, Rejection>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let in_data = || request.app_data::<web::Data<Limits>>().map(web::Data::get_ref);
        let address = (request.app_data::<Limits>().or_else(in_data))
            .and_then(|it| it.template.client_address(request.peer_addr(), request.headers()));
        ready(address.map(Self).ok_or_else(|| Rejection::new(Reason::NoAddress).report(None)))
    }
}

impl FromRequest for TrueCost {
    type Error = Rejection;
    type Future = Ready<Result<Self, Rejection>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let cost = request.extensions().get().cloned();
        ready(cost.ok_or_else(|| Rejection::new(Reason::NoEstimate).report(None)))
    }
}

impl ResponseError for Rejection {
    fn status_code(&self) -> StatusCode {
        converted_status(self.status())
    }

    fn error_response(&self) -> HttpResponse {
        converted(self.response(None))
    }
}

impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        self.rejection().status_code()
    }

    fn error_response(&self) -> HttpResponse {
        converted(self.response())
    }
}

/// A response with the [headers of a decision](Decision::write_headers).
#[derive(Debug)]
pub struct WithLimits<R>(pub Decision, pub R);

impl<R: Responder> Responder for WithLimits<R> {
    type Body = R::Body;

    fn respond_to(self, request: &HttpRequest) -> HttpResponse<R::Body> {
        let mut response = self.1.respond_to(request);
        write_fields(self.0.fields(), response.headers_mut());
        response
    }
}
