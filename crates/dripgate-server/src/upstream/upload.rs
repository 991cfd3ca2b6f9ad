//! A request's body on its way to the upstream, and whose fault it is when it stops moving.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, sleep};

use super::Failure;
use crate::net::{RequestBody, Timeouts};

#[derive(Clone, Copy, PartialEq)]
enum State {
    AwaitingUpstream,
    AwaitingClient,
    Broken,
}

/// The state of an upload, and when it began. A request without a body has none.
#[derive(Clone, Default)]
pub(crate) struct Progress(Option<Rc<Cell<(State, Instant)>>>);

impl Progress {
    /// Returns once the client or the upstream has used up its time. The upstream's time starts
    /// afresh with each piece of the body, so that a long upload is never cut short.
    pub(crate) async fn stalled(&self, timeouts: Timeouts) -> Failure {
        let Some(progress) = &self.0 else {
            sleep(timeouts.upstream).await;
            return Failure::NoResponse;
        };
        loop {
            let (state, since) = progress.get();
            let (max_wait, failure) = match state {
                State::AwaitingClient => (timeouts.client, Failure::SlowUpload),
                _ => (timeouts.upstream, Failure::NoResponse),
            };
            let Some(left) = max_wait.checked_sub(since.elapsed()) else { return failure };
            sleep(left.min(timeouts.client).min(timeouts.upstream)).await;
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.0.as_ref().is_some_and(|progress| progress.get().0 == State::Broken)
    }
}

#[derive(Default)]
pub(crate) struct Upload {
    /// Boxed, since most requests have none.
    body: Option<Box<RequestBody>>,
    held_until: Option<Pin<Box<dyn Future<Output = ()>>>>,
    pub(crate) progress: Progress,
}

impl Upload {
    pub(crate) fn new(body: RequestBody) -> Self {
        if body.is_end_stream() {
            return Self::default();
        }
        let progress = Rc::new(Cell::new((State::AwaitingUpstream, Instant::now())));
        Self { body: Some(Box::new(body)), held_until: None, progress: Progress(Some(progress)) }
    }

    /// Leaves the client's body unread until `release` is over.
    pub(crate) fn hold_until(&mut self, release: impl Future<Output = ()> + 'static) {
        self.held_until = Some(Box::pin(release));
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(release) = &mut self.held_until {
            ready!(release.as_mut().poll(context));
            self.held_until = None;
        }
        let Self { body: Some(body), progress: Progress(Some(progress)), .. } = &mut *self else {
            return Poll::Ready(None);
        };
        let frame = Pin::new(&mut **body).poll_frame(context);
        let state = match frame {
            Poll::Pending => State::AwaitingClient,
            Poll::Ready(Some(Err(_))) => State::Broken,
            Poll::Ready(_) => State::AwaitingUpstream,
        };
        if frame.is_ready() || state != progress.get().0 {
            progress.set((state, Instant::now()));
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_deref().is_none_or(RequestBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_deref().map_or_else(|| SizeHint::with_exact(0), RequestBody::size_hint)
    }
}
