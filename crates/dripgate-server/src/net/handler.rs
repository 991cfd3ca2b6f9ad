//! What answers the requests of a listener.

use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Body;

use super::{Client, RequestBody};

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) trait Handler: 'static {
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Unpin;

    /// About how much memory an ordinary open request takes.
    const REQUEST_BYTES: usize;
    /// Whether a request's body stays in memory once it has been read.
    const KEEPS_BODIES: bool;
    /// Whether its HTTP/2 responses get a `Date`, which gRPC has no use for.
    const SENDS_DATE: bool = true;

    async fn answer(
        &self,
        request: Request<RequestBody>,
        client: &Rc<Client>,
    ) -> Response<Self::Body>;
}
