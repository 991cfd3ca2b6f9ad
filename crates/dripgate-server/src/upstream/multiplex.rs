//! One thread's HTTP/2 connections to one upstream.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;

use hyper::client::conn::http2;
use hyper_util::rt::tokio::TokioLocalExecutor;
use tokio::sync::{Mutex, OwnedSemaphorePermit};
use tokio::time::timeout;

use super::upload::Upload;
use super::{Failure, Quota};
use crate::net::{CONNECT_TIMEOUT, MAX_BUFFER_BYTES, MAX_HEAD_BYTES, Origin, Protocol};

/// What RFC 9113 advises every server to allow.
const USUAL_MAX_STREAMS: usize = 100;

/// Each `Rc` of it but the pool's counts as one open stream of a connection. It lives until the
/// pool and the last stream have let the connection go.
pub(super) struct Streams {
    max: Cell<usize>,
    _permit: OwnedSemaphorePermit,
}

struct Connection {
    sender: http2::SendRequest<Upload>,
    streams: Rc<Streams>,
    opened: u64,
}

impl Connection {
    fn open_streams(&self) -> usize {
        Rc::strong_count(&self.streams) - 1
    }
}

#[derive(Default)]
pub(super) struct Http2Pool(Mutex<Vec<Connection>>);

impl Http2Pool {
    /// Opens another connection when all are full, or long streams would hold up every later call.
    pub(super) async fn acquire_stream(
        &self,
        origin: &Origin,
        quota: &Quota,
        now: u64,
    ) -> Result<(http2::SendRequest<Upload>, Rc<Streams>), Failure> {
        // The lock makes a burst share the first connection, rather than open one for each call.
        let locked = timeout(CONNECT_TIMEOUT, self.0.lock()).await;
        let mut connections = locked.map_err(|elapsed| Failure::Unreachable(elapsed.into()))?;
        connections.retain(|it| !it.sender.is_closed());
        let with_room = connections.iter().position(|it| it.open_streams() < it.streams.max.get());
        let index = with_room.unwrap_or(connections.len());
        if with_room.is_none() {
            connections.push(connect(origin, quota, now).await?);
        }
        Ok((connections[index].sender.clone(), Rc::clone(&connections[index].streams)))
    }

    /// Closes the connections that carry nothing, but for the first. One that is too old closes
    /// when its streams have ended.
    pub(super) fn sweep(&self, is_too_old: impl Fn(u64) -> bool) {
        let Ok(mut connections) = self.0.try_lock() else { return };
        connections.retain(|it| !is_too_old(it.opened));
        let mut is_first = true;
        connections.retain(|it| std::mem::take(&mut is_first) || it.open_streams() > 0);
    }
}

async fn connect(origin: &Origin, quota: &Quota, opened: u64) -> Result<Connection, Failure> {
    let permit = quota.acquire().await?;
    let stream = origin.connect(Protocol::Http2).await.map_err(Failure::Unreachable)?;
    let (sender, mut connection) = http2::Builder::new(TokioLocalExecutor::new())
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_BUFFER_BYTES)
        // Clients share this connection. Its window has room for those of all its streams, so that
        // a client who reads slowly holds up no other.
        .initial_stream_window_size(2 * MAX_BUFFER_BYTES as u32)
        .initial_connection_window_size((4 * MAX_BUFFER_BYTES * USUAL_MAX_STREAMS) as u32)
        .handshake(stream)
        .await
        .map_err(Failure::Broken)?;
    let streams = Rc::new(Streams { max: Cell::new(USUAL_MAX_STREAMS), _permit: permit });
    let weak = Rc::downgrade(&streams);
    tokio::task::spawn_local(poll_fn(move |context| {
        if let Some(streams) = weak.upgrade() {
            streams.max.set(connection.current_max_send_streams().clamp(1, USUAL_MAX_STREAMS));
        }
        Pin::new(&mut connection).poll(context)
    }));
    Ok(Connection { sender, streams, opened })
}
