//! Why a request that the rules allowed got no response from its upstream.

use std::io;

use http::StatusCode;

use crate::logging::warn_throttled;
use crate::net::Origin;
use crate::problem::Problem;

pub(crate) enum Failure {
    Unreachable(io::Error),
    Broken(hyper::Error),
    NoResponse,
    TooManyConnections,
    UnwantedUpgrade,
    UnwantedCoding,
    SlowUpload,
    BadRequest,
}

impl Failure {
    /// Logs the cause, and tells the client nothing of the network behind the gateway.
    pub(crate) fn report(self, upstream: &Origin) -> Problem {
        let (kind, cause) = match self {
            Self::SlowUpload => {
                let detail = "the request's body stopped arriving";
                return Problem::new(StatusCode::REQUEST_TIMEOUT, detail);
            }
            Self::BadRequest => return Problem::bad_request("the request is malformed"),
            Self::Unreachable(error) if error.kind() == io::ErrorKind::TimedOut => {
                ("timeout", "no connection in time".to_owned())
            }
            Self::NoResponse => ("timeout", "no response within --upstream-timeout".to_owned()),
            Self::Unreachable(error) => ("connect", error.to_string()),
            Self::Broken(error) => ("response", format!("{:#}", anyhow::Error::new(error))),
            Self::TooManyConnections => ("timeout", "--max-connections are in use".to_owned()),
            Self::UnwantedCoding => ("response", "it used a transfer coding unasked".to_owned()),
            Self::UnwantedUpgrade => ("response", "it switched protocols unasked".to_owned()),
        };
        metrics::counter!("dripgate_upstream_failures_total", "kind" => kind).increment(1);
        warn_throttled!(%upstream, cause, "the upstream failed");
        if kind == "timeout" {
            Problem::new(StatusCode::GATEWAY_TIMEOUT, "the upstream did not answer in time")
        } else {
            Problem::new(StatusCode::BAD_GATEWAY, "the upstream did not give a valid answer")
        }
    }
}
