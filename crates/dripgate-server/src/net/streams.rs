//! Runs each stream of an HTTP/2 connection, and resets just those that the client stops reading.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Client;

tokio::task_local! {
    /// Since when this task's response has waited for the client to read on.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

/// Notes whether the calling task's response now waits for the client. False outside HTTP/2.
pub(super) fn note_progress(is_unread: bool) -> bool {
    UNREAD_SINCE.try_with(|since| since.set(is_unread.then(Instant::now))).is_ok()
}

/// hyper does not poll a body that the client has no room for, so only ending its task resets it.
#[derive(Clone)]
pub(super) struct StreamExecutor {
    pub(super) client: Rc<Client>,
    pub(super) max_wait: Duration,
}

impl<F: Future + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        if self.client.is_refusing.take() {
            // One poll resets it. As tasks, a flood of these would fill the memory before any ran.
            let _ = pin!(stream).poll(&mut Context::from_waker(Waker::noop()));
            return;
        }
        let Self { client, max_wait } = self.clone();
        tokio::task::spawn_local(UNREAD_SINCE.scope(Cell::new(None), async move {
            let mut stream = pin!(stream);
            let stream = poll_fn(|context| {
                let outcome = stream.as_mut().poll(context);
                if outcome.is_pending() {
                    client.report_growth();
                }
                outcome
            });
            tokio::select! {
                biased;
                _ = stream => {}
                () = stalled(max_wait) => {}
            }
        }));
    }
}

async fn stalled(max_wait: Duration) {
    let waited = || UNREAD_SINCE.with(Cell::get).map_or(Duration::ZERO, |since| since.elapsed());
    while let Some(left) = max_wait.checked_sub(waited()) {
        sleep(left).await;
    }
}
