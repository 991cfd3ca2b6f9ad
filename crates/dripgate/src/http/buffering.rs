//! Reads a request's body for the rules, and gives it to the service as it came.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select;
use http_body::{Body, Frame, SizeHint};

use super::body_key::{MAX_BYTES, MediaType};
use super::{Content, Headers};
use crate::runtime;

const MAX_WAIT: Duration = Duration::from_secs(30);
/// No more than a body in transit may take up, so that a shadow rule exhausts nobody's memory.
const MAX_SHADOW_BYTES: usize = 256 * 1024;
/// A client may wait for the response before it ends its body.
const MAX_SHADOW_WAIT: Duration = Duration::from_secs(1);
/// The body goes on in copies of this size, so that a slow reader keeps no more than one alive.
const PIECE_BYTES: usize = 32 * 1024;

/// How much of one request's body to read for the rules, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct ContentLimits {
    max_bytes: usize,
    max_wait: Duration,
    is_enforced: bool,
    announced_bytes: u64,
}

impl ContentLimits {
    pub(super) fn new(headers: &dyn Headers, is_enforced: bool) -> Self {
        let is_readable = MediaType::of(headers).is_some();
        let (max_bytes, max_wait) = match (is_enforced, is_readable) {
            (true, true) => (MAX_BYTES, MAX_WAIT),
            // Only an empty one will do.
            (true, false) => (0, MAX_WAIT),
            // To read would tell the client to continue, which is for the service to say.
            (false, true) if headers.last("expect").is_none() => {
                (MAX_SHADOW_BYTES, MAX_SHADOW_WAIT)
            }
            (false, _) => (0, Duration::ZERO),
        };
        let announced_bytes = headers.last("content-length").and_then(|it| it.parse().ok());
        Self { max_bytes, max_wait, is_enforced, announced_bytes: announced_bytes.unwrap_or(0) }
    }

    /// A longer body is [`Content::TooLarge`].
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// A body that takes longer in all is [`Content::TooSlow`]. If this is zero, leave it unread.
    pub fn max_wait(&self) -> Duration {
        self.max_wait
    }

    /// Gives the body this long, in place of 30 s. Shadow rules alone never wait for over 1 s.
    #[must_use]
    pub fn with_max_wait(self, wait: Duration) -> Self {
        Self { max_wait: if self.is_enforced { wait } else { wait.min(self.max_wait) }, ..self }
    }

    /// Reads a body until it ends or passes a limit. Nothing of it is lost either way.
    pub async fn read<B: Body<Data = Bytes> + Unpin>(self, mut body: B) -> BufferedBody<B> {
        let mut head = Head { bytes: Vec::new(), sent: 0, last: None, stop: Content::TooSlow };
        if body.is_end_stream() {
            head.stop = END;
        } else if self.announced_bytes > self.max_bytes as u64 {
            head.stop = Content::TooLarge;
        } else if !self.max_wait.is_zero() {
            // In a block, so that no timer is made for a body that came with its headers.
            let timer = pin!(async { runtime::sleep(self.max_wait).await });
            select(pin!(head.fill(&mut body, self.max_bytes)), timer).await;
        }
        BufferedBody { head: Some(Box::new(head)), rest: body }
    }
}

/// Reading stopped at the body's end.
const END: Content<'static> = Content::Whole(&[]);

/// What has been read of a body.
struct Head<E> {
    /// In one block, since each tiny frame could keep a whole read buffer alive.
    bytes: Vec<u8>,
    sent: usize,
    /// The trailers or the error that followed.
    last: Option<Result<Frame<Bytes>, E>>,
    /// Why reading stopped.
    stop: Content<'static>,
}

impl<E> Head<E> {
    async fn fill(&mut self, body: &mut (impl Body<Data = Bytes, Error = E> + Unpin), most: usize) {
        self.stop = loop {
            let Some(frame) = poll_fn(|context| Pin::new(&mut *body).poll_frame(context)).await
            else {
                break END;
            };
            let Some(data) = frame.as_ref().ok().and_then(Frame::data_ref) else {
                break if self.last.insert(frame).is_ok() { END } else { Content::Broken };
            };
            self.bytes.extend_from_slice(data);
            if self.bytes.len() > most {
                break Content::TooLarge;
            }
        };
    }

    fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    fn has_it_all(&self) -> bool {
        matches!(self.stop, Content::Whole(_) | Content::Broken)
    }
}

/// A request's body, of which the start or the whole may have been read for the rules. It yields
/// the same bytes and trailers as the original.
pub struct BufferedBody<B: Body> {
    head: Option<Box<Head<B::Error>>>,
    rest: B,
}

impl<B: Body> BufferedBody<B> {
    /// What to give to [`Request::with_content`](super::Request::with_content).
    #[inline]
    pub fn content(&self) -> Content<'_> {
        match self.head.as_deref() {
            None => Content::Unread,
            Some(Head { stop: Content::Whole(_), bytes, .. }) => Content::Whole(bytes),
            Some(head) => head.stop,
        }
    }
}

/// A body of which nothing is read.
impl<B: Body> From<B> for BufferedBody<B> {
    fn from(rest: B) -> Self {
        Self { head: None, rest }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for BufferedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if let Some(head) = &mut self.head {
            if let Some(piece) = head.unsent().chunks(PIECE_BYTES).next() {
                let piece = Bytes::copy_from_slice(piece);
                head.sent += piece.len();
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            if head.has_it_all() {
                return Poll::Ready(head.last.take());
            }
            self.head = None;
        }
        Pin::new(&mut self.rest).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        match &self.head {
            Some(head) if !head.unsent().is_empty() || head.last.is_some() => false,
            Some(head) if head.has_it_all() => true,
            _ => self.rest.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let unsent = self.head.as_ref().map_or(0, |head| head.unsent().len());
        self.rest.size_hint() + SizeHint::with_exact(unsent as u64)
    }
}

impl<B: Body> fmt::Debug for BufferedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferedBody").field("content", &self.content()).finish_non_exhaustive()
    }
}
