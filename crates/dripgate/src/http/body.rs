//! A verdict that lives until its response's body, or its upgraded connection, ends.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::correction::Corrections;
use super::{Headers, Verdict};

pin_project! {
    /// A response's body, with the [`Verdict`] that [needs it](Verdict::needs_body), if any.
    ///
    /// Frames pass at once, but for the last, which waits until the verdict has
    /// [ended](Verdict::end). So the client's next request finds the charge settled.
    pub struct VerdictBody<B> {
        #[pin]
        inner: B,
        carried: Option<Box<Carried>>,
    }
}

#[derive(Default)]
struct Carried {
    /// `None` once it has begun to end.
    verdict: Option<Verdict>,
    /// The bytes left of a declared length. A server asks for nothing after them.
    unsent: Option<u64>,
    ending: Corrections,
    /// The end of a declared length, while trailers may follow it.
    last_data: Option<Frame<Bytes>>,
    last_frame: Option<Frame<Bytes>>,
}

impl Verdict {
    /// [Finishes](Self::finish) with the response's head, and gives the verdict to its body.
    ///
    /// If no body will be sent, as for `HEAD` or a 204, the verdict has ended when this returns.
    pub async fn carry<B: Body>(mut self, response: Response<B>) -> Response<VerdictBody<B>> {
        let (mut head, body) = response.into_parts();
        let status = head.status.as_u16();
        self.finish(status, &head.headers).await;
        let length = if status < 200 { Some(0) } else { self.body_length(status, &head.headers) };
        let may_have_trailers = status >= 200 && self.has_body(status) && !body.is_end_stream();
        // A server reads nothing after a length of 0, so that length must go if a trailer may follow.
        let is_empty = length.or(body.size_hint().exact()) == Some(0);
        if is_empty && may_have_trailers && self.awaits_trailers() {
            head.headers.remove(CONTENT_LENGTH);
            return Response::from_parts(head, self.ride(body, None));
        }
        Response::from_parts(head, self.carry_in(body, length).await)
    }

    fn has_body(&self, status: u16) -> bool {
        !(self.is_head || matches!(status, 204 | 304))
    }

    /// The bytes of the body that will be sent, if the head says.
    pub(crate) fn body_length(&self, status: u16, headers: &dyn Headers) -> Option<u64> {
        if !self.has_body(status) {
            return Some(0);
        }
        headers.last("content-length")?.parse().ok()
    }

    /// The second half of [`carry`](Self::carry).
    pub(crate) async fn carry_in<B: Body>(self, inner: B, length: Option<u64>) -> VerdictBody<B> {
        let unsent = length.or(inner.size_hint().exact());
        if !self.needs_body() || unsent == Some(0) || inner.is_end_stream() {
            self.end().await;
            return inner.into();
        }
        self.ride(inner, unsent)
    }

    fn ride<B>(self, inner: B, unsent: Option<u64>) -> VerdictBody<B> {
        let carried = Carried { verdict: Some(self), unsent, ..Carried::default() };
        VerdictBody { inner, carried: Some(Box::new(carried)) }
    }
}

/// A body with no verdict.
impl<B> From<B> for VerdictBody<B> {
    #[inline]
    fn from(inner: B) -> Self {
        Self { inner, carried: None }
    }
}

impl<B: Body<Data = Bytes>> Body for VerdictBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let Some(carried) = this.carried else { return this.inner.poll_frame(context) };
        while let Some(verdict) = &mut carried.verdict {
            let frame = match ready!(this.inner.as_mut().poll_frame(context)).transpose() {
                Ok(frame) => frame,
                // All of the body has come, and only a trailer is lost.
                Err(_) if carried.unsent == Some(0) => None,
                Err(error) => {
                    *this.carried = None;
                    return Poll::Ready(Some(Err(error)));
                }
            };
            if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
                carried.unsent = carried.unsent.map(|it| it.saturating_sub(data.len() as u64));
                verdict.read_body(data);
                let is_last = carried.unsent == Some(0) || this.inner.is_end_stream();
                if !is_last && !verdict.has_read_all() {
                    return Poll::Ready(frame.map(Ok));
                }
                let has_room = carried.last_data.is_none() || data.is_empty();
                if has_room && !this.inner.is_end_stream() && verdict.awaits_trailers() {
                    carried.last_data = carried.last_data.take().or(frame);
                    continue;
                }
            } else if let Some(trailers) = frame.as_ref().and_then(Frame::trailers_ref) {
                verdict.read_trailers(trailers);
            }
            carried.ending = verdict.begin_ending(true);
            (carried.verdict, carried.last_frame) = (None, frame);
        }
        ready!(Pin::new(&mut carried.ending).poll(context));
        if let Some(data) = carried.last_data.take() {
            return Poll::Ready(Some(Ok(data)));
        }
        Poll::Ready(this.carried.take().and_then(|it| it.last_frame).map(Ok))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.carried.is_none() && self.inner.is_end_stream()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        let Some(carried) = &self.carried else { return self.inner.size_hint() };
        if carried.unsent.is_none() {
            return SizeHint::new();
        }
        let held = carried.last_data.iter().chain(&carried.last_frame).filter_map(Frame::data_ref);
        self.inner.size_hint() + SizeHint::with_exact(held.map(|data| data.len() as u64).sum())
    }
}

impl<B: fmt::Debug> fmt::Debug for VerdictBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerdictBody").field("inner", &self.inner).finish_non_exhaustive()
    }
}

/// Keeps the [`Verdict`] of an upgraded connection, such as a WebSocket, until its last clone is
/// dropped.
///
/// The tower layer puts one in the extensions of a request whose verdict
/// [needs the body](Verdict::needs_body). Move it into the task that serves the connection. It
/// holds nothing if the response is no upgrade.
#[derive(Clone, Debug, Default)]
pub struct UpgradeGuard(Arc<OnceLock<Verdict>>);

impl UpgradeGuard {
    /// Leaves the verdict with the guard's clones, or ends it if there are none.
    pub async fn keep(self, verdict: Verdict) {
        self.0.get_or_init(|| verdict);
        if let Some(verdict) = Arc::into_inner(self.0).and_then(OnceLock::into_inner) {
            verdict.end().await;
        }
    }
}
