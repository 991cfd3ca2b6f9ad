//! Runs each stream of an HTTP/2 connection, and resets just those that the client stops reading.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tokio::time::sleep;

use super::Client;

tokio::task_local! {
    /// Whether this task's response waits for the client to read on, if it has moved during this poll.
    static PROGRESS: Cell<Option<bool>>;
}

/// Notes whether the calling task's response now waits for the client. False outside HTTP/2.
pub(super) fn note_progress(is_unread: bool) -> bool {
    PROGRESS.try_with(|progress| progress.set(Some(is_unread))).is_ok()
}

/// hyper does not poll a body that the client has no room for, so only ending its task resets it.
#[derive(Clone)]
pub(super) struct StreamExecutor(pub(super) Rc<Client>);

impl<F: Future + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let client = Rc::clone(&self.0);
        if client.is_refusing.take() {
            // One poll resets it. As tasks, a flood of these would fill the memory before any ran.
            let _ = pin!(stream).poll(&mut Context::from_waker(Waker::noop()));
            return;
        }
        // Boxed, since a task is copied several times on its way in and out.
        let (mut stream, mut timer) = (Box::pin(stream), None);
        let task = poll_fn(move |context| {
            if stream.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            client.report_growth();
            if let Some(is_unread) = PROGRESS.with(Cell::take) {
                timer = is_unread.then(|| Box::pin(sleep(client.timeouts.client)));
            }
            timer.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(context))
        });
        tokio::task::spawn_local(PROGRESS.scope(Cell::new(None), task));
    }
}
