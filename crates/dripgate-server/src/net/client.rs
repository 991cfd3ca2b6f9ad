//! The other end of a connection, and whether it is keeping the server waiting.
//!
//! Requests only bump counters here, and a slow timer looks at them. That costs less than a timer
//! for each request.

use std::cell::{Cell, OnceCell};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::HeaderValue;
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;

use super::{Timeouts, streams};

/// A connection counts against the cap, and delays a drain, for as long as this lives.
pub(crate) struct Client {
    pub(crate) address: IpAddr,
    pub(crate) uses_tls: bool,
    address_header: OnceCell<HeaderValue>,
    /// Grows whenever a request begins or a response moves on.
    progress: Cell<u64>,
    open_requests: Cell<u32>,
    /// HTTP/1 responses that have more to give, once the client has read what it was sent.
    unread_responses: Cell<u32>,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    pub(super) fn new(address: IpAddr, uses_tls: bool, slot: OwnedSemaphorePermit) -> Self {
        Self {
            address: address.to_canonical(),
            uses_tls,
            address_header: OnceCell::new(),
            progress: Cell::new(0),
            open_requests: Cell::new(0),
            unread_responses: Cell::new(0),
            _slot: slot,
        }
    }

    pub(crate) fn address_header(&self) -> &HeaderValue {
        self.address_header.get_or_init(|| {
            HeaderValue::try_from(self.address.to_string()).expect("an address is plain ASCII")
        })
    }

    pub(super) fn has_open_requests(&self) -> bool {
        self.open_requests.get() > 0
    }

    /// Returns once the client has kept the server waiting for too long.
    pub(super) async fn stalled(&self, timeouts: Timeouts) {
        let tick = timeouts.client.min(timeouts.idle) / 8;
        let (mut seen, mut waited) = (0, Duration::ZERO);
        loop {
            tokio::time::sleep(tick).await;
            let progress = self.progress.get();
            waited = if progress == seen { waited + tick } else { Duration::ZERO };
            seen = progress;
            let max_wait = if progress == 0 || self.unread_responses.get() > 0 {
                timeouts.client
            } else if self.has_open_requests() {
                Duration::MAX
            } else {
                timeouts.idle
            };
            if waited >= max_wait {
                return;
            }
        }
    }
}

/// One request, from its head to the end of its response.
pub(super) struct OpenRequest {
    pub(super) client: Rc<Client>,
    unread: bool,
}

impl OpenRequest {
    pub(super) fn begin(client: Rc<Client>) -> Self {
        client.progress.update(|count| count + 1);
        client.open_requests.update(|count| count + 1);
        Self { client, unread: false }
    }

    pub(super) fn respond<B>(mut self, body: B) -> TrackedBody<B> {
        self.note_progress(true);
        TrackedBody { body, open_request: self }
    }

    fn note_progress(&mut self, unread: bool) {
        self.client.progress.update(|count| count + u64::from(unread));
        // A stream of HTTP/2 stalls alone, and must not take its connection with it.
        let unread = !streams::note_progress(unread) && unread;
        let was_unread = std::mem::replace(&mut self.unread, unread);
        let responses = &self.client.unread_responses;
        responses.update(|count| count + u32::from(unread) - u32::from(was_unread));
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.note_progress(false);
        self.client.progress.update(|count| count + 1);
        self.client.open_requests.update(|count| count - 1);
    }
}

/// A response body that reports how fast it is read.
pub(super) struct TrackedBody<B> {
    body: B,
    open_request: OpenRequest,
}

impl<B: Body + Unpin> Body for TrackedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.open_request.note_progress(frame.is_ready());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
