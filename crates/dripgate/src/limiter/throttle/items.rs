use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use pin_project_lite::pin_project;

use super::credit::Account;
use crate::engine::Refusal;
use crate::error::Result;
use crate::limiter::Buckets;

pin_project! {
    /// A stream whose items each wait until they have paid, from [`throttle`](crate::Bucket::throttle).
    ///
    /// If the store fails it yields an error, and keeps the item for the next poll. After an error
    /// that trying again cannot mend, it ends.
    #[must_use = "streams do nothing unless polled"]
    pub struct Throttled<S: Stream> {
        #[pin]
        stream: S,
        // Taken before it is paid for, so that the stream's end costs nothing.
        item: Option<S::Item>,
        account: Account,
        has_ended: bool,
    }
}

impl<S: Stream> Throttled<S> {
    pub(super) fn new(buckets: Buckets<'static>, stream: S) -> Self {
        Self { stream, item: None, account: Account::new(buckets.into()), has_ended: false }
    }
}

impl<S: Stream> Stream for Throttled<S> {
    type Item = Result<S::Item>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.project();
        if this.item.is_none() && !*this.has_ended {
            *this.item = ready!(this.stream.poll_next(cx));
            *this.has_ended = this.item.is_none();
        }
        if *this.has_ended {
            return Poll::Ready(None);
        }
        if let Err(error) = ready!(this.account.poll_paid(cx, 1)) {
            let may_pass =
                error.is_unavailable() || error.refusal() == Some(Refusal::StoreUnavailable);
            *this.has_ended = !may_pass;
            return Poll::Ready(Some(Err(error)));
        }
        this.account.spend(1);
        Poll::Ready(this.item.take().map(Ok))
    }
}

impl<S: Stream> fmt::Debug for Throttled<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttled").finish_non_exhaustive()
    }
}
