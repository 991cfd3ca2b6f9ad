//! A request's body on its way to the upstream, and whose fault it is when it stops moving.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use dripgate::http::{BufferedBody, ByteCount};
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::Failure;
use crate::net::{Client, RequestBody};

#[derive(Clone, Copy, PartialEq)]
enum State {
    AwaitingUpstream,
    AwaitingClient,
    Broken,
}

/// Whether the upstream expects the body. If not, it would read it as further requests.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Consent {
    Given,
    /// The body may go for as long as the response lasts.
    Unclear,
    Refused,
}

struct Shared {
    /// With when it began.
    state: Cell<(State, Instant)>,
    consent: Cell<Consent>,
    has_response_ended: Cell<bool>,
    /// Wakes the task that sends the body.
    waker: Cell<Option<Waker>>,
}

impl Shared {
    fn wake(&self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// How an upload stands. A request without a body has none.
#[derive(Clone, Default)]
pub(crate) struct Progress(Option<Rc<Shared>>);

impl Progress {
    /// Returns once the client or the upstream has used up its time. The upstream's time starts
    /// afresh with each piece of the body, so that a long upload is never cut short.
    pub(crate) async fn stalled(&self, client: &Client) -> Failure {
        let Client { timeouts, timer, .. } = client;
        let Some(progress) = &self.0 else {
            timer.sleep(timeouts.upstream).await;
            return Failure::NoResponse;
        };
        loop {
            let (state, since) = progress.state.get();
            let (max_wait, failure) = match state {
                State::AwaitingClient => (timeouts.client, Failure::SlowUpload),
                _ => (timeouts.upstream, Failure::NoResponse),
            };
            let Some(left) = max_wait.checked_sub(since.elapsed()) else { return failure };
            timer.sleep(left.min(timeouts.client).min(timeouts.upstream)).await;
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.0.as_ref().is_some_and(|progress| progress.state.get().0 == State::Broken)
    }

    pub(crate) fn set_consent(&self, consent: Consent) {
        let Some(progress) = &self.0 else { return };
        progress.consent.set(consent);
        // An upload that waits for its client must start timing the refusal.
        if consent == Consent::Refused {
            progress.wake();
        }
    }

    /// Whether the upstream agrees on where the next request would begin.
    pub(super) fn has_consent(&self) -> bool {
        self.0.as_ref().is_none_or(|progress| progress.consent.get() == Consent::Given)
    }

    pub(super) fn note_end_of_response(&self) {
        let Some(progress) = &self.0 else { return };
        progress.has_response_ended.set(true);
        progress.wake();
    }
}

#[derive(Default)]
pub(crate) struct Upload {
    /// Boxed, since most requests have none.
    body: Option<Box<BufferedBody<RequestBody>>>,
    held_until: Option<Pin<Box<dyn Future<Output = ()>>>>,
    max_pause: Duration,
    /// Times a pause after the response, when nobody waits in `Progress::stalled` any more.
    pause: Option<Pin<Box<Sleep>>>,
    count: Option<ByteCount>,
    pub(crate) progress: Progress,
}

impl Upload {
    pub(crate) fn new(
        body: BufferedBody<RequestBody>,
        max_pause: Duration,
        count: Option<ByteCount>,
    ) -> Self {
        if body.is_end_stream() {
            return Self::default();
        }
        let progress = Progress(Some(Rc::new(Shared {
            state: Cell::new((State::AwaitingUpstream, Instant::now())),
            consent: Cell::new(Consent::Given),
            has_response_ended: Cell::new(false),
            waker: Cell::new(None),
        })));
        Self { body: Some(Box::new(body)), max_pause, count, progress, ..Self::default() }
    }

    /// Leaves the client's body unread until `release` is over.
    pub(crate) fn hold_until(&mut self, release: impl Future<Output = ()> + 'static) {
        self.held_until = Some(Box::pin(release));
    }

    fn poll_pause(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.pause.get_or_insert_with(|| Box::pin(sleep(self.max_pause))).as_mut().poll(context)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = &mut *self;
        let (Some(body), Some(progress)) = (&mut this.body, &this.progress.0) else {
            return Poll::Ready(None);
        };
        progress.waker.set(Some(context.waker().clone()));
        // An error closes the upstream's connection, so it must wait for the response's end.
        match (progress.consent.get(), progress.has_response_ended.get()) {
            (Consent::Given, _) | (Consent::Unclear, false) => {}
            (Consent::Refused, false) => {
                // An upstream that ignores `Expect` may wait for the body before it ends its response.
                ready!(this.poll_pause(context));
                return Poll::Ready(Some(Err("the refusal did not end".into())));
            }
            (_, true) => return Poll::Ready(Some(Err("the body was not asked for".into()))),
        }
        if let Some(release) = &mut this.held_until {
            ready!(release.as_mut().poll(context));
            this.held_until = None;
        }
        let frame = Pin::new(&mut **body).poll_frame(context);
        if let (Some(count), Poll::Ready(Some(Ok(frame)))) = (&this.count, &frame) {
            count.add(frame.data_ref().map_or(0, Bytes::len));
        }
        let state = match frame {
            Poll::Pending => State::AwaitingClient,
            Poll::Ready(Some(Err(_))) => State::Broken,
            Poll::Ready(_) => State::AwaitingUpstream,
        };
        if frame.is_ready() || state != progress.state.get().0 {
            progress.state.set((state, Instant::now()));
            this.pause = None;
        }
        if frame.is_pending() && progress.has_response_ended.get() {
            ready!(this.poll_pause(context));
            return Poll::Ready(Some(Err("the body stopped arriving".into())));
        }
        frame.map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_deref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_deref().map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}
