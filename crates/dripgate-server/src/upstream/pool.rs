//! One thread's connections to one upstream.

use std::cell::{Cell, RefCell};
use std::mem::{replace, take};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::{TrySendError, http1};
use tokio::task::spawn_local;

use super::early_answer::EarlyAnswer;
use super::multiplex::{Http2Pool, Streams};
use super::upload::{Progress, Upload};
use super::{Failure, Quota};
use crate::net::{MAX_BUFFER_BYTES, MAX_HEAD_BYTES, Origin, Protocol};

/// An idle connection lives for one to two of these: less than the five seconds after which Node
/// and Apache close theirs, so that a request seldom meets a closing connection.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A connection to a name takes no more requests after 30 s, so that a change in DNS is followed.
const MAX_SWEEPS: u64 = 15;

struct Connection {
    sender: http1::SendRequest<Upload>,
    /// The count of sweeps when it opened, which spares each request a look at the clock.
    opened: u64,
}

struct Idle {
    connection: Connection,
    swept_before: bool,
}

pub(crate) struct Pool {
    origin: Arc<Origin>,
    /// A copy of the origin's, since a clone would touch a count that all threads share.
    pub(crate) host_header: HeaderValue,
    quota: Quota,
    sweeps: Cell<u64>,
    idle: RefCell<Vec<Idle>>,
    http2: Http2Pool,
}

impl Pool {
    pub(crate) fn new(origin: Arc<Origin>, quota: Quota) -> Rc<Self> {
        let host_header = HeaderValue::from_bytes(origin.host_header().as_bytes());
        let pool = Rc::new(Self {
            host_header: host_header.expect("it was a header's value already"),
            origin,
            quota,
            sweeps: Cell::new(0),
            idle: RefCell::default(),
            http2: Http2Pool::default(),
        });
        spawn_local(sweep(Rc::downgrade(&pool)));
        pool
    }

    /// Takes the request from its place, so that the futures on the way hold no copies of it.
    /// `finish` has the last look at it before each attempt.
    pub(crate) async fn send_http1(
        self: &Rc<Self>,
        request: &mut Request<Upload>,
        finish: impl Fn(&mut Request<Upload>),
    ) -> Result<Response<Download>, Failure> {
        let upload = request.body().progress.clone();
        let lend = |response: Response<Incoming>, connection| {
            response.map(|body| Download {
                body,
                lease: Some((Rc::clone(self), connection)),
                upload,
                _slot: None,
            })
        };
        if let Some(mut connection) = self.take_idle() {
            let is_repeatable = is_repeatable(request);
            let copy = if is_repeatable { without_body(request) } else { Request::default() };
            finish(request);
            match connection.sender.try_send_request(replace(request, copy)).await {
                Ok(response) => return Ok(lend(response, connection)),
                Err(error) => {
                    *request = request_to_retry(error, is_repeatable.then(|| take(request)))?;
                }
            }
        }
        finish(request);
        // Boxed, because a handshake's state would make every request's future much larger.
        let (response, connection) = Box::pin(self.send_on_new_connection(request)).await?;
        Ok(lend(response, connection))
    }

    async fn send_on_new_connection(
        &self,
        request: &mut Request<Upload>,
    ) -> Result<(Response<Incoming>, Connection), Failure> {
        let mut connection = self.connect_http1().await?;
        let response = connection.sender.send_request(take(request)).await;
        Ok((response.map_err(Failure::Broken)?, connection))
    }

    pub(crate) async fn send_http2(
        &self,
        request: Request<Upload>,
    ) -> Result<Response<Download>, Failure> {
        let copy = is_repeatable(&request).then(|| without_body(&request));
        let upload = request.body().progress.clone();
        let acquire = || self.http2.acquire_stream(&self.origin, &self.quota, self.sweeps.get());
        let (mut sender, mut slot) = acquire().await?;
        let response = match sender.try_send_request(request).await {
            Ok(response) => response,
            Err(error) => {
                let request = request_to_retry(error, copy)?;
                (sender, slot) = acquire().await?;
                sender.send_request(request).await.map_err(Failure::Broken)?
            }
        };
        Ok(response.map(|body| Download { body, lease: None, upload, _slot: Some(slot) }))
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        std::iter::from_fn(|| idle.pop())
            .map(|idle| idle.connection)
            .find(|it| it.sender.is_ready())
    }

    fn keep(&self, connection: Connection) {
        if !self.is_too_old(connection.opened) && !self.quota.is_scarce() {
            self.idle.borrow_mut().push(Idle { connection, swept_before: false });
        }
    }

    fn is_too_old(&self, opened: u64) -> bool {
        self.sweeps.get() - opened >= MAX_SWEEPS && self.origin.can_move()
    }

    async fn connect_http1(&self) -> Result<Connection, Failure> {
        let permit = self.quota.acquire().await?;
        let stream = self.origin.connect(Protocol::Http1).await.map_err(Failure::Unreachable)?;
        let (sender, connection) = http1::Builder::new()
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_BUFFER_BYTES)
            .writev(false)
            .handshake(EarlyAnswer { stream, _permit: permit })
            .await
            .map_err(Failure::Broken)?;
        spawn_local(connection.with_upgrades());
        Ok(Connection { sender, opened: self.sweeps.get() })
    }
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.sweeps.update(|sweeps| sweeps + 1);
        pool.http2.sweep(|opened| pool.is_too_old(opened));
        pool.idle.borrow_mut().retain_mut(|idle| !replace(&mut idle.swept_before, true));
    }
}

/// Whether a request does no harm if it arrives twice.
fn is_repeatable(request: &Request<Upload>) -> bool {
    request.method().is_idempotent() && request.body().is_end_stream()
}

fn without_body(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::default();
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// An upstream may close a kept connection just as a request is sent on it. The request goes
/// again if it never left, or if it is safe to repeat.
fn request_to_retry(
    mut error: TrySendError<Request<Upload>>,
    copy: Option<Request<Upload>>,
) -> Result<Request<Upload>, Failure> {
    error.take_message().or(copy).ok_or_else(|| Failure::Broken(error.into_error()))
}

/// A response's body on its way from the upstream. Its connection returns to the pool afterwards.
pub(crate) struct Download {
    body: Incoming,
    lease: Option<(Rc<Pool>, Connection)>,
    upload: Progress,
    _slot: Option<Rc<Streams>>,
}

impl Drop for Download {
    fn drop(&mut self) {
        self.upload.note_end_of_response();
        let lease = self.lease.take().filter(|_| self.upload.has_consent());
        let Some((pool, mut connection)) = lease else { return };
        if connection.sender.is_ready() {
            pool.keep(connection);
        } else if !connection.sender.is_closed() {
            // hyper is still finishing the exchange, or is about to give the connection up.
            spawn_local(async move {
                if connection.sender.ready().await.is_ok() {
                    pool.keep(connection);
                }
            });
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
