//! The other end of a connection: what it holds, and whether it is keeping the server waiting.
//!
//! Requests only bump counters here. The connection's task reports them to the budget, and a slow
//! timer looks for stalls. That costs less than a timer for each request.

use std::cell::{Cell, OnceCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use http::HeaderValue;
use tokio::sync::OwnedSemaphorePermit;

use super::budget::{Amounts, Resource, Share};
use super::socket::{InterimSender, SocketState};
use super::timer::Timer;
use super::{RECEIVE_WINDOW_BYTES, TLS_BUFFER_BYTES, Timeouts};

/// Each buffer of an ordinary connection is within this, and is not counted.
const USUAL_BUFFER_BYTES: usize = 16 * 1024;
/// Memory is reported in these steps, so that small changes touch nothing that threads share.
const STEP_BYTES: usize = 4 * 1024;
/// The most that h2 keeps out of sight: one request's decoded headers, or the heads of a response
/// on every stream.
const HIDDEN_HTTP2_BYTES: usize = 256 * 1024;
/// A stream's entries in h2's tables, which never shrink.
const STREAM_BYTES: usize = 1024;

/// A connection counts against the budget, and delays a drain, for as long as this lives.
pub(crate) struct Client {
    pub(crate) address: IpAddr,
    pub(crate) uses_tls: bool,
    pub(crate) timeouts: Timeouts,
    pub(crate) timer: Timer,
    address_header: OnceCell<HeaderValue>,
    pub(super) is_http2: Cell<bool>,
    pub(super) socket: Arc<SocketState>,
    /// Wakes the task of an HTTP/1 connection.
    pub(super) waker: OnceCell<Waker>,
    /// Grows whenever a request begins or a response moves on.
    pub(super) progress: Cell<u64>,
    pub(super) open_requests: Rc<Cell<usize>>,
    /// Open requests whose response has begun.
    pub(super) open_responses: Rc<Cell<usize>>,
    /// HTTP/1 responses that have more to give, once the client has read what it was sent.
    pub(super) unread_responses: Rc<Cell<usize>>,
    /// Request bodies of which more may have arrived than has been read.
    pub(super) unread_bodies: Rc<Cell<usize>>,
    /// The memory of its requests, and of the pieces of their responses.
    pub(super) request_bytes: Rc<Cell<usize>>,
    /// Whether the HTTP/2 stream that has just arrived is to be refused.
    pub(super) is_refusing: Cell<bool>,
    /// How many were refused since the last report.
    pub(super) refused_streams: Cell<usize>,
    /// The most streams that there have been at once.
    pub(super) most_streams: Cell<usize>,
    /// Whether the open HTTP/1 request is given up if the client closes its side.
    pub(super) ends_on_hangup: Cell<bool>,
    is_tunnel: Cell<bool>,
    pub(super) share: Share,
    _file: OwnedSemaphorePermit,
}

impl Client {
    pub(super) fn new(
        address: IpAddr,
        uses_tls: bool,
        timeouts: Timeouts,
        share: Share,
        file: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            address: address.to_canonical(),
            uses_tls,
            timeouts,
            timer: Timer::default(),
            address_header: OnceCell::new(),
            is_http2: Cell::new(false),
            socket: Arc::default(),
            waker: OnceCell::new(),
            progress: Cell::new(0),
            open_requests: Rc::default(),
            open_responses: Rc::default(),
            unread_responses: Rc::default(),
            unread_bodies: Rc::default(),
            request_bytes: Rc::default(),
            is_refusing: Cell::new(false),
            refused_streams: Cell::new(0),
            most_streams: Cell::new(0),
            ends_on_hangup: Cell::new(false),
            is_tunnel: Cell::new(false),
            share,
            _file: file,
        }
    }

    pub(crate) fn address_header(&self) -> &HeaderValue {
        self.address_header.get_or_init(|| {
            HeaderValue::try_from(self.address.to_string()).expect("an address is plain ASCII")
        })
    }

    /// `None` under HTTP/2, where hyper has no way to send them.
    pub(crate) fn interim_sender(&self) -> Option<InterimSender> {
        let connection = self.waker.get()?.clone();
        Some(InterimSender { state: Arc::clone(&self.socket), connection })
    }

    /// Runs what the connection does after an upgrade.
    pub(crate) fn spawn_tunnel(self: &Rc<Self>, tunnel: impl Future<Output = ()> + 'static) {
        self.is_tunnel.set(true);
        let client = Rc::clone(self);
        let task = tokio::task::spawn_local(async move {
            tunnel.await;
            drop(client);
        });
        self.share.attach(task.abort_handle());
    }

    /// Runs a wait during which a client that hangs up gives its request up. A close looks just like
    /// a half-close, and those who have left must not hold up a queue.
    pub(crate) async fn unless_hung_up<T>(&self, wait: impl Future<Output = T>) -> T {
        self.ends_on_hangup.set(true);
        let outcome = wait.await;
        self.ends_on_hangup.set(false);
        outcome
    }

    /// As [`unless_hung_up`](Self::unless_hung_up), from now until the end of the response.
    pub(crate) fn end_request_on_hangup(&self) {
        self.ends_on_hangup.set(true);
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.ends_on_hangup.get() && self.socket.has_hung_up.load(Relaxed)
    }

    pub(super) fn has_open_requests(&self) -> bool {
        self.open_requests.get() > 0
    }

    pub(super) fn holdings(&self) -> Amounts {
        let socket = &*self.socket;
        let buffers = if self.is_http2.get() {
            let hidden = usize::from(socket.is_blocked.load(Relaxed))
                + usize::from(socket.has_unfinished_headers.load(Relaxed));
            hidden * HIDDEN_HTTP2_BYTES
                + self.most_streams.get() * STREAM_BYTES
                + socket.body_bytes.load(Relaxed).min(RECEIVE_WINDOW_BYTES)
        } else {
            // A buffer grows by doubling.
            let counted =
                |bytes: usize| bytes.next_power_of_two().saturating_sub(USUAL_BUFFER_BYTES);
            counted(socket.read_buffer.load(Relaxed)) + counted(socket.write_buffer.load(Relaxed))
        };
        let unsent =
            usize::from(self.uses_tls && socket.is_blocked.load(Relaxed)) * TLS_BUFFER_BYTES;
        let bytes = (buffers + unsent + self.request_bytes.get()) / STEP_BYTES * STEP_BYTES;
        Amounts { slots: self.open_requests.get().max(1), bytes }
    }

    /// Tells the budget how things stand, once the connection's task has done all that it can.
    pub(super) fn report(&self) {
        self.refused_streams.set(0);
        if self.unread_bodies.get() == 0 {
            self.socket.body_bytes.store(0, Relaxed);
        }
        let is_sending = self.request_bytes.get() > 0 || self.socket.is_blocked.load(Relaxed);
        let is_idle = !(self.has_open_requests() || is_sending || self.is_tunnel.get());
        let is_starting =
            self.progress.get() == 0 || self.socket.has_unfinished_headers.load(Relaxed);
        self.share.set_idle(is_idle);
        self.share.set_resting(is_idle && !is_starting);
        self.share.hold(self.holdings());
    }

    /// For a stream's task, whose changes need not wake that of the connection.
    pub(super) fn report_growth(&self) {
        let holdings = self.holdings();
        if holdings.bytes > self.share.held(Resource::Bytes) {
            self.share.hold(holdings);
        }
    }

    /// Returns once the client has kept the server waiting for too long.
    pub(super) async fn stalled(&self, mut waited: Duration) {
        let tick = self.timeouts.client.min(self.timeouts.idle) / 8;
        let mut seen = 0;
        loop {
            tokio::time::sleep(tick).await;
            self.report();
            let progress = self.progress.get();
            waited = if progress == seen { waited + tick } else { Duration::ZERO };
            seen = progress;
            let max_wait = if progress == 0 || self.is_in_doubt() {
                self.timeouts.client
            } else if self.has_open_requests() {
                Duration::MAX
            } else {
                self.timeouts.idle
            };
            if waited >= max_wait {
                return;
            }
        }
    }

    /// Whether a response is under way that the client may have stopped reading, or left behind.
    fn is_in_doubt(&self) -> bool {
        self.unread_responses.get() > 0
            || !self.is_http2.get() && self.socket.is_blocked.load(Relaxed)
            || self.open_responses.get() > 0 && self.socket.has_hung_up.load(Relaxed)
    }
}
