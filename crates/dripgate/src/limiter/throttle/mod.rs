//! Slows streams, readers and writers down to a limit.

mod bytes;
mod credit;
mod items;
mod piece;

use futures_util::Stream;

pub use self::bytes::ThrottledBytes;
pub use self::items::Throttled;
use super::{Bucket, Buckets};

impl Bucket<'_> {
    /// Has each of a stream's items wait until it has paid one token.
    pub fn throttle<S: Stream>(self, stream: S) -> Throttled<S> {
        self.into_group().throttle(stream)
    }

    /// Has each byte of a Tokio `AsyncRead` or `AsyncWrite` wait until it has paid one token.
    pub fn throttle_bytes<T>(self, io: T) -> ThrottledBytes<T> {
        self.into_group().throttle_bytes(io)
    }
}

impl Buckets<'_> {
    /// As [`Bucket::throttle`], with every bucket paying.
    pub fn throttle<S: Stream>(self, stream: S) -> Throttled<S> {
        Throttled::new(self.into_owned(), stream)
    }

    /// As [`Bucket::throttle_bytes`], with every bucket paying.
    pub fn throttle_bytes<T>(self, io: T) -> ThrottledBytes<T> {
        ThrottledBytes::new(self.into_owned(), io)
    }
}
