//! Reads the response of an upstream that closes in the middle of an upload, as with a 413.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::rt::{Read, ReadBufCursor, Write};
use tokio::sync::OwnedSemaphorePermit;

/// hyper gives up at a failed write, even with the answer waiting to be read. Here a write to a
/// closed connection goes nowhere, and the next read tells how the exchange ended.
pub(super) struct EarlyAnswer<S> {
    pub(super) stream: S,
    /// Kept with the socket, which outlives its HTTP connection after an upgrade.
    pub(super) _permit: OwnedSemaphorePermit,
}

fn unless_closed<T>(written: io::Result<T>, pretended: T) -> io::Result<T> {
    written.or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(pretended),
        _ => Err(error),
    })
}

impl<S: Read + Unpin> Read for EarlyAnswer<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: Write + Unpin> Write for EarlyAnswer<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream)
            .poll_write(context, bytes)
            .map(|it| unless_closed(it, bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context).map(|it| unless_closed(it, ()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
