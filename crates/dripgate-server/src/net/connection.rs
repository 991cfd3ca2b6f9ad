//! One connection, from its first byte to its close.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::budget::Yields;
use super::client::Client;
use super::handler::{BoxError, Handler};
use super::listener::{Accepted, register};
use super::request::OpenRequest;
use super::socket::Socket;
use super::streams::StreamExecutor;
use super::{
    MAX_BUFFER_BYTES, MAX_HEAD_BYTES, RECEIVE_WINDOW_BYTES, TLS_BUFFER_BYTES, Timeouts,
    proxy_protocol,
};
use crate::logging::warn_throttled;
use crate::problem::Problem;

const MAX_STREAMS: u32 = 128;
/// How long a connection that is being closed may still send.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_LINGER: Duration = Duration::from_secs(5);

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

enum Interruption {
    Stalled,
    Draining,
}

/// The task that watches a connection. It is separate, so that requests never poll its timer.
type Watchdog = AbortOnDropHandle<Interruption>;

/// Reads a balancer's PROXY header, and passes the connection on as that of the client it names.
/// Until then the connection is an idle one of the balancer's.
pub(crate) fn read_proxy_header(
    Accepted { stream, peer, share, file, cap, .. }: Accepted,
    timeouts: Timeouts,
    draining: CancellationToken,
    serve: impl FnOnce(Accepted) + 'static,
) {
    let Ok(mut stream) = register(stream) else { return };
    let (share, began) = (Rc::new(share), Instant::now());
    let held = Rc::clone(&share);
    let task = spawn_local(async move {
        let header = proxy_protocol::read_client(&mut stream);
        let Some(header) = in_time(header, timeouts.client, &draining).await else { return };
        let Some(client) = header else {
            let detail = format!(
                "a trusted proxy must begin with a PROXY protocol header of at most {} bytes",
                proxy_protocol::MAX_HEADER_BYTES
            );
            warn_throttled!(peer = %peer.to_canonical(), "closing a connection: {detail}");
            return lingering_close(stream, Some(Problem::bad_request(detail))).await;
        };
        let Ok(stream) = stream.into_std() else { return };
        drop(held);
        cap.admit(stream, client, file, |it| serve(Accepted { waited: began.elapsed(), ..it }));
    });
    share.attach(task.abort_handle());
}

/// Runs a step that comes before any request. `None` if it fails, or outlasts `limit` or a drain.
async fn in_time<T>(
    step: impl Future<Output = io::Result<T>>,
    limit: Duration,
    draining: &CancellationToken,
) -> Option<T> {
    let drain_deadline = async {
        draining.cancelled().await;
        tokio::time::sleep(GRACE_PERIOD).await;
    };
    tokio::select! {
        outcome = timeout(limit, step) => outcome.ok()?.ok(),
        () = drain_deadline => None,
    }
}

/// Serves a connection on this thread, until it ends or has to give way.
pub(crate) fn serve(
    Accepted { stream, peer, share, file, waited, .. }: Accepted,
    tls: Option<TlsAcceptor>,
    handler: Rc<impl Handler>,
    timeouts: Timeouts,
    draining: CancellationToken,
) {
    let Ok(stream) = register(stream) else { return };
    let client = Rc::new(Client::new(peer, tls.is_some(), timeouts, share, file));
    let task = spawn_local(run(stream, Rc::clone(&client), tls, handler, waited, draining));
    client.share.attach(task.abort_handle());
}

async fn run<H: Handler>(
    stream: TcpStream,
    client: Rc<Client>,
    tls: Option<TlsAcceptor>,
    handler: Rc<H>,
    waited: Duration,
    draining: CancellationToken,
) {
    let mut watchdog = watch(Rc::clone(&client), waited, draining.clone());
    let time_left = client.timeouts.client.saturating_sub(waited);
    let Some((stream, is_http2)) = in_time(open(stream, tls, &client), time_left, &draining).await
    else {
        return;
    };
    client.is_http2.set(is_http2);
    let stream = Socket::new(stream, Arc::clone(&client.socket), is_http2);
    let service = service_fn(|request| {
        // hyper would copy so large a future twice. Allocated first, it is built where it stays.
        let place = Box::new_uninit();
        let (handler, begun) = (Rc::clone(&handler), OpenRequest::begin::<H>(&client, request));
        Box::into_pin(Box::write(place, async move {
            // This code tells the client that nothing was done, so that it may try again.
            let (open_request, request) = begun.ok_or(h2::Reason::REFUSED_STREAM)?;
            let reply = handler.answer(request, &open_request.client).await;
            Ok(reply.map(|body| open_request.respond(body)))
        }))
    });
    if is_http2 {
        Box::pin(serve_http2(stream, service, &mut watchdog, &client, H::SENDS_DATE)).await;
    } else {
        serve_http1(stream, service, &mut watchdog, &client).await;
    }
}

/// Runs a connection, and reports to the budget each time that it has done what it can.
fn drive(mut connection: impl Future + Unpin, client: &Client) -> impl Future<Output = ()> {
    let mut yields = Yields::default();
    poll_fn(move |context| {
        if client.share.must_yield(&mut yields) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let is_over = Pin::new(&mut connection).poll(context).is_ready();
        client.report();
        if is_over || client.has_given_up() { Poll::Ready(()) } else { Poll::Pending }
    })
}

fn watch(client: Rc<Client>, waited: Duration, draining: CancellationToken) -> Watchdog {
    AbortOnDropHandle::new(spawn_local(async move {
        let stalled = draining.run_until_cancelled(client.stalled(waited)).await;
        stalled.map_or(Interruption::Draining, |()| Interruption::Stalled)
    }))
}

/// Does any TLS handshake, and tells whether the client speaks HTTP/2.
async fn open(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    client: &Client,
) -> io::Result<(Stream, bool)> {
    let mut start = [0; 4];
    stream.peek(&mut start).await?;
    if proxy_protocol::is_start_of_header(start) {
        warn_throttled!(
            peer = %client.address,
            "refusing a PROXY protocol header: the gateway takes one only with --proxy-protocol, \
             and from a trusted proxy"
        );
    }
    if let Some(tls) = tls {
        client.socket.read_buffer.store(TLS_BUFFER_BYTES, Relaxed);
        client.report();
        let stream = Box::new(Box::pin(tls.accept(stream)).await?);
        client.socket.read_buffer.store(0, Relaxed);
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok((Either::Right(stream), is_http2));
    }
    Ok((Either::Left(stream), &start == b"PRI "))
}

async fn serve_http1<S, B>(
    stream: Socket<Stream>,
    service: S,
    watchdog: &mut Watchdog,
    client: &Client,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = h2::Error> + Unpin,
    B: Body<Error: Into<BoxError>> + 'static,
{
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    client.waker.get_or_init(|| waker);
    let mut connection = http1::Builder::new()
        .half_close(true)
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES)
        .writev(false)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let interruption = tokio::select! {
        biased;
        () = drive(&mut connection, client) => None,
        interruption = watchdog => interruption.ok(),
    };
    let stalled = matches!(interruption, Some(Interruption::Stalled));
    let is_busy = client.has_open_requests() || client.socket.is_blocked.load(Relaxed);
    if stalled && is_busy || client.has_given_up() {
        return;
    }
    if let Some(Interruption::Draining) = interruption {
        Pin::new(&mut connection).graceful_shutdown();
        drive(&mut connection, client).await;
    }
    let Some(http1::Parts { io, read_buf, .. }) = connection.into_parts() else { return };
    let problem = (stalled && !read_buf.is_empty())
        .then(|| Problem::new(StatusCode::REQUEST_TIMEOUT, "the headers took too long to arrive"));
    lingering_close(io.into_inner(), problem).await;
}

async fn serve_http2<S, B>(
    stream: Socket<Stream>,
    service: S,
    watchdog: &mut Watchdog,
    client: &Rc<Client>,
    sends_date: bool,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = h2::Error>,
    S::Future: 'static,
    B: Body<Error: Into<BoxError>> + 'static,
{
    let mut connection = pin!(
        http2::Builder::new(StreamExecutor(Rc::clone(client)))
            .auto_date_header(sends_date)
            .initial_connection_window_size(RECEIVE_WINDOW_BYTES as u32)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    );
    let interruption = tokio::select! {
        biased;
        () = drive(&mut connection, client) => return,
        interruption = watchdog => interruption,
    };
    connection.as_mut().graceful_shutdown();
    if let Ok(Interruption::Draining) = interruption {
        drive(connection, client).await;
    } else {
        let _closed = timeout(GRACE_PERIOD, drive(connection, client)).await;
    }
}

/// Discards what the client is still sending, then closes. To close with unread input resets the
/// connection, and a client in the middle of an upload would never see why it was refused.
pub(super) async fn lingering_close(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    problem: Option<Problem>,
) {
    let linger = async {
        if let Some(problem) = problem {
            stream.write_all(&problem.to_wire()).await?;
        }
        // Fails if the write side is closed already, which is no reason to stop reading.
        let _ = stream.shutdown().await;
        let mut discarded = Vec::with_capacity(16 * 1024);
        while timeout(GRACE_PERIOD / 2, stream.read_buf(&mut discarded)).await?? > 0 {
            discarded.clear();
        }
        io::Result::Ok(())
    };
    let _ = timeout(MAX_LINGER, linger).await;
}
