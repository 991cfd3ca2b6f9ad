//! Lets the meter know the size of a request whose body may be of any type.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Request, Version};

use crate::http::Verdict;

/// A service takes only its own type of body, and only axum's can be wrapped and keep its type. Any
/// other must declare its length.
#[inline]
pub(super) fn prepare<B: 'static>(verdict: &mut Verdict, request: &mut Request<B>) {
    if !verdict.is_metered() {
        return;
    }
    verdict.narrow_request(request.headers_mut());
    #[cfg(feature = "axum")]
    if let Some(body) = super::unplanned::axum_body(request)
        && let Some(count) = verdict.count_request()
    {
        use http_body_util::BodyExt;
        let counted = std::mem::take(body)
            .inspect_frame(move |frame| count.add(frame.data_ref().map_or(0, |it| it.len())));
        *body = axum::body::Body::new(counted);
        return;
    }
    let has = |name| request.headers().contains_key(name);
    let may_send_body = matches!(request.method().as_str(), "POST" | "PUT" | "PATCH");
    let is_undeclared = request.version() >= Version::HTTP_2 && !has(CONTENT_LENGTH);
    if has(TRANSFER_ENCODING) || may_send_body && is_undeclared {
        verdict.require_length();
    }
}
