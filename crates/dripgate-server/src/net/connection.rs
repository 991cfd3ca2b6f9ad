//! One connection, from its first byte to its close.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::client::{Client, OpenRequest};
use super::listener::{Accepted, register};
use super::streams::StreamExecutor;
use super::{MAX_BUFFER_BYTES, MAX_HEAD_BYTES, Timeouts};
use crate::problem::Problem;

const MAX_STREAMS: u32 = 128;
/// How long a connection that is being closed may still send.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_LINGER: Duration = Duration::from_secs(5);

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// What answers the requests of a listener.
pub(crate) trait Handler: 'static {
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Unpin;

    async fn answer(&self, request: Request<Incoming>, client: &Rc<Client>)
    -> Response<Self::Body>;
}

enum Interruption {
    Stalled,
    Draining,
}

/// The task that watches a connection. It is separate, so that requests never poll its timer.
type Watchdog = AbortOnDropHandle<Interruption>;

pub(crate) async fn serve(
    Accepted { stream, peer, slot }: Accepted,
    tls: Option<TlsAcceptor>,
    handler: Rc<impl Handler>,
    timeouts: Timeouts,
    draining: CancellationToken,
) {
    let Ok(stream) = register(stream) else { return };
    let client = Rc::new(Client::new(peer.ip(), tls.is_some(), slot));
    let mut watchdog = watch(Rc::clone(&client), timeouts, draining.clone());
    let drain_deadline = async {
        draining.cancelled().await;
        tokio::time::sleep(GRACE_PERIOD).await;
    };
    let (stream, is_http2) = tokio::select! {
        opened = timeout(timeouts.client, open(stream, tls)) => match opened {
            Ok(Ok(opened)) => opened,
            _ => return,
        },
        () = drain_deadline => return,
    };
    let service = service_fn(|request| {
        let (handler, open_request) = (Rc::clone(&handler), OpenRequest::begin(Rc::clone(&client)));
        async move {
            let reply = handler.answer(request, &open_request.client).await;
            Ok(reply.map(|body| open_request.respond(body)))
        }
    });
    if is_http2 {
        Box::pin(serve_http2(stream, service, &mut watchdog, timeouts.client)).await;
    } else {
        serve_http1(stream, service, &mut watchdog, &client).await;
    }
}

fn watch(client: Rc<Client>, timeouts: Timeouts, draining: CancellationToken) -> Watchdog {
    AbortOnDropHandle::new(tokio::task::spawn_local(async move {
        let stalled = draining.run_until_cancelled(client.stalled(timeouts)).await;
        stalled.map_or(Interruption::Draining, |()| Interruption::Stalled)
    }))
}

/// Does any TLS handshake, and tells whether the client speaks HTTP/2.
async fn open(stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<(Stream, bool)> {
    if let Some(tls) = tls {
        let stream = Box::new(Box::pin(tls.accept(stream)).await?);
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok((Either::Right(stream), is_http2));
    }
    let mut start = [0; 4];
    stream.peek(&mut start).await?;
    Ok((Either::Left(stream), &start == b"PRI "))
}

async fn serve_http1<S, B>(stream: Stream, service: S, watchdog: &mut Watchdog, client: &Client)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible> + Unpin,
    B: Body<Data = Bytes, Error: Into<BoxError>> + 'static,
{
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES)
        .writev(false)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let interruption = tokio::select! {
        biased;
        _ = &mut connection => None,
        interruption = watchdog => interruption.ok(),
    };
    let stalled = matches!(interruption, Some(Interruption::Stalled));
    if stalled && client.has_open_requests() {
        return;
    }
    if let Some(Interruption::Draining) = interruption {
        Pin::new(&mut connection).graceful_shutdown();
        let _closed = (&mut connection).await;
    }
    let Some(http1::Parts { io, read_buf, .. }) = connection.into_parts() else { return };
    let problem = (stalled && !read_buf.is_empty())
        .then(|| Problem::new(StatusCode::REQUEST_TIMEOUT, "the headers took too long to arrive"));
    lingering_close(io.into_inner(), problem).await;
}

async fn serve_http2<S, B>(stream: Stream, service: S, watchdog: &mut Watchdog, max_wait: Duration)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S::Future: 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + 'static,
{
    let mut connection = pin!(
        http2::Builder::new(StreamExecutor { max_wait })
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    );
    let interruption = tokio::select! {
        biased;
        _ = &mut connection => return,
        interruption = watchdog => interruption,
    };
    connection.as_mut().graceful_shutdown();
    if let Ok(Interruption::Draining) = interruption {
        let _closed = connection.await;
    } else {
        let _closed = timeout(GRACE_PERIOD, connection).await;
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
