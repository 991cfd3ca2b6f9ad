use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::credit::Account;
use crate::limiter::Buckets;

pin_project! {
    /// A reader or a writer whose bytes wait until they have paid, from
    /// [`throttle_bytes`](crate::Bucket::throttle_bytes).
    ///
    /// Chunks of any size pass, in pieces. It reads up to 64 KiB ahead, so small reads share a call
    /// to the store. It holds back nothing that is written, so small writes need a `BufWriter`
    /// around it to do the same. Dropping it refunds the bytes that were paid for and never passed.
    ///
    /// If the store fails, the `io::Error` holds an [`Error`](crate::Error). No byte is lost, and the
    /// call may be made again.
    pub struct ThrottledBytes<T> {
        #[pin]
        io: T,
        ahead: ReadAhead,
        reads: Account,
        writes: Account,
    }
}

/// Bytes are read before they are paid for, since only then is it known how many there are.
#[derive(Default)]
struct ReadAhead {
    bytes: Vec<u8>,
    unread: Range<usize>,
    /// The end or the error that came after them.
    last: Option<io::Result<()>>,
}

impl ReadAhead {
    /// Takes all that the reader has now, up to `most`.
    fn fill(&mut self, mut reader: Pin<&mut impl AsyncRead>, cx: &mut Context<'_>, most: usize) {
        self.bytes.resize(most, 0);
        self.unread = 0..0;
        while self.unread.end < most && self.last.is_none() {
            let mut free = ReadBuf::new(&mut self.bytes[self.unread.end..]);
            match reader.as_mut().poll_read(cx, &mut free) {
                Poll::Pending => return,
                Poll::Ready(Ok(())) if !free.filled().is_empty() => {
                    self.unread.end += free.filled().len();
                }
                Poll::Ready(last) => self.last = Some(last),
            }
        }
    }
}

impl<T> ThrottledBytes<T> {
    pub(super) fn new(buckets: Buckets<'static>, io: T) -> Self {
        let buckets = Arc::new(buckets);
        let (reads, writes) = (Account::new(buckets.clone()), Account::new(buckets));
        Self { io, ahead: ReadAhead::default(), reads, writes }
    }

    /// The reader or writer inside.
    pub fn get_ref(&self) -> &T {
        &self.io
    }
}

impl<T: AsyncRead> AsyncRead for ThrottledBytes<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let this = self.project();
        let (ahead, account) = (this.ahead, this.reads);
        if ahead.unread.is_empty() {
            ahead.fill(this.io, cx, account.largest());
        }
        if ahead.unread.is_empty() {
            return ahead.last.take().map_or(Poll::Pending, Poll::Ready);
        }
        let paid = ready!(account.poll_paid(cx, ahead.unread.len())).map_err(io::Error::other)?;
        let count = paid.min(buffer.remaining());
        buffer.put_slice(&ahead.bytes[ahead.unread.start..][..count]);
        ahead.unread.start += count;
        account.spend(count);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite> AsyncWrite for ThrottledBytes<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        let paid = match bytes.len() {
            0 => 0,
            wanted => ready!(this.writes.poll_paid(cx, wanted)).map_err(io::Error::other)?,
        };
        let written = ready!(this.io.poll_write(cx, &bytes[..paid]))?;
        this.writes.spend(written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().io.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        this.writes.close();
        this.io.poll_shutdown(cx)
    }
}

impl<T: fmt::Debug> fmt::Debug for ThrottledBytes<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledBytes").field("io", &self.io).finish_non_exhaustive()
    }
}
