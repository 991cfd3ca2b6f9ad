//! One open request and its two bodies, which keep their client's counters up to date.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http::Request;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio_util::either::Either;

use super::{Client, Handler, MAX_BUFFER_BYTES, streams};

/// What waits on the upstream's side when a body stops moving: a full buffer, and a piece of it.
const BACKLOG_BYTES: usize = 2 * MAX_BUFFER_BYTES;
/// An ordinary request's head is within this, and is not counted.
const USUAL_HEAD_BYTES: usize = 8 * 1024;
/// What a field takes in a `HeaderMap`, beside its text.
const FIELD_BYTES: usize = 128;
/// What h2 keeps for a piece of a body that has yet to go out.
const CHUNK_BYTES: usize = 512;

/// Adds to one of a client's totals for as long as it lives. It does not hold the client, since a
/// stuck upstream can keep a request's body after its connection has closed.
struct Count {
    total: Rc<Cell<usize>>,
    amount: usize,
}

impl Count {
    fn new(total: &Rc<Cell<usize>>, amount: usize) -> Self {
        total.update(|total| total + amount);
        Self { total: Rc::clone(total), amount }
    }

    fn set(&mut self, amount: usize) {
        let before = std::mem::replace(&mut self.amount, amount);
        self.total.update(|total| total + amount - before);
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// A request's part of the budget.
struct Slot {
    _open: Count,
    _memory: Count,
}

/// One request, from its head to the end of its response.
pub(super) struct OpenRequest {
    _slot: Either<Slot, Rc<Slot>>,
    pub(super) client: Rc<Client>,
}

impl OpenRequest {
    /// `None` if the budget has no room for it. The first on a connection always has room.
    pub(super) fn begin<H: Handler>(
        client: &Rc<Client>,
        request: Request<Incoming>,
    ) -> Option<(Self, Request<RequestBody>)> {
        let is_first = !client.has_open_requests();
        // The head may be held three times: as it came, for a retry, and on its way upstream.
        let head = 3 * head_bytes(client, &request).saturating_sub(USUAL_HEAD_BYTES);
        let memory =
            Count::new(&client.request_bytes, head + if is_first { 0 } else { H::REQUEST_BYTES });
        let open = Count::new(&client.open_requests, 1);
        client.share.set_idle(false);
        let streams = client.open_requests.get() + client.refused_streams.get();
        client.most_streams.update(|most| most.max(streams));
        if !is_first && !client.share.ask(client.holdings()) {
            let listener = client.share.listener();
            metrics::counter!("dripgate_streams_refused_total", "listener" => listener)
                .increment(1);
            client.is_refusing.set(true);
            client.refused_streams.update(|count| count + 1);
            return None;
        }
        client.progress.update(|count| count + 1);
        client.socket.is_serving.store(!client.is_http2.get(), Relaxed);
        let slot = Slot { _open: open, _memory: memory };
        // An upload can outlast its response, and keeps a connection to the upstream meanwhile.
        // Under HTTP/1 the client's connection has no other request until it ends.
        let has_body = !request.body().is_end_stream();
        let (slot, shared) = if client.is_http2.get() && has_body {
            let slot = Rc::new(slot);
            (Either::Right(Rc::clone(&slot)), Some(slot))
        } else {
            (Either::Left(slot), None)
        };
        let request = request.map(|body| RequestBody {
            _slot: shared,
            unread: Count::new(&client.unread_bodies, has_body.into()),
            memory: Count::new(&client.request_bytes, 0),
            read_bytes: 0,
            kept_bytes: if H::KEEPS_BODIES { BACKLOG_BYTES } else { 0 },
            body,
        });
        Some((Self { _slot: slot, client: Rc::clone(client) }, request))
    }

    pub(super) fn respond<B: Body>(self, body: B) -> ResponseBody<B> {
        let client = &self.client;
        let mut response = ResponseBody {
            body,
            unread: Count::new(&client.unread_responses, 0),
            largest_piece: 0,
            backlog: Count::new(&client.request_bytes, 0),
            _open: Count::new(&client.open_responses, 1),
            request: self,
        };
        response.note_progress(true);
        response
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let client = &self.client;
        client.progress.update(|count| count + 1);
        client.socket.is_serving.store(false, Relaxed);
        client.ends_on_hangup.set(false);
    }
}

fn head_bytes(client: &Client, request: &Request<Incoming>) -> usize {
    // Under HTTP/1 a large head shows in the buffer that it came through.
    if !client.is_http2.get() && client.socket.read_buffer.load(Relaxed) <= 2 * USUAL_HEAD_BYTES {
        return 0;
    }
    let target = request.uri().path_and_query().map_or(0, |it| it.as_str().len());
    let fields = request.headers().iter();
    target + fields.map(|(name, it)| FIELD_BYTES + name.as_str().len() + it.len()).sum::<usize>()
}

/// A request's body, which counts the memory that it may be taking up.
pub(crate) struct RequestBody {
    body: Incoming,
    read_bytes: usize,
    /// How much of it stays in memory once it has been read.
    kept_bytes: usize,
    unread: Count,
    memory: Count,
    _slot: Option<Rc<Slot>>,
}

impl RequestBody {
    /// Counts up to `bytes` of what is read, for as long as the body lives.
    pub(crate) fn keeping(self, bytes: usize) -> Self {
        Self { kept_bytes: bytes, ..self }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        let frame = Pin::new(&mut this.body).poll_frame(context);
        if let Poll::Ready(Some(Ok(frame))) = &frame {
            this.read_bytes =
                this.read_bytes.saturating_add(frame.data_ref().map_or(0, Bytes::len));
        }
        // A reader that takes a piece and does not come back is backed up.
        let is_backed_up = matches!(frame, Poll::Ready(Some(_)));
        this.unread.set(is_backed_up.into());
        let most = this.kept_bytes.max(if is_backed_up { BACKLOG_BYTES } else { 0 });
        this.memory.set(this.read_bytes.min(most));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A response's body, which reports how fast it is read.
pub(super) struct ResponseBody<B> {
    body: B,
    unread: Count,
    backlog: Count,
    largest_piece: usize,
    _open: Count,
    request: OpenRequest,
}

impl<B: Body> ResponseBody<B> {
    fn note_progress(&mut self, is_unread: bool) {
        self.request.client.progress.update(|count| count + u64::from(is_unread));
        // A stream of HTTP/2 stalls alone, and must not take its connection with it.
        self.unread.set(usize::from(!streams::note_progress(is_unread) && is_unread));
        // hyper reads ahead from the upstream, in pieces that double.
        let ahead = if is_unread { BACKLOG_BYTES } else { 4 * self.largest_piece };
        let left = self.body.size_hint().upper().unwrap_or(ahead as u64);
        self.backlog.set(left.min(BACKLOG_BYTES as u64) as usize);
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for ResponseBody<B> {
    type Data = Chunk;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.note_progress(frame.is_ready());
        let counted = |bytes: Bytes| {
            self.largest_piece = self.largest_piece.max(bytes.len());
            let memory = Count::new(&self.request.client.request_bytes, CHUNK_BYTES + bytes.len());
            Chunk { bytes, _memory: memory }
        };
        frame.map_ok(|frame| frame.map_data(counted))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A piece of a response. Under HTTP/2 it can wait for the client long after its request has ended.
pub(super) struct Chunk {
    bytes: Bytes,
    _memory: Count,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
