//! One timer for all the requests of a connection.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// To put a running timer off takes one atomic write. To start and stop one locks the runtime's wheel twice.
#[derive(Default)]
pub(crate) struct Timer(Cell<Option<Pin<Box<Sleep>>>>);

impl Timer {
    /// A wait that begins while another is under way gets a timer of its own.
    pub(crate) fn sleep(&self, duration: Duration) -> Wait<'_> {
        let sleep = match (self.0.take(), Instant::now().checked_add(duration)) {
            (Some(mut sleep), Some(deadline)) => {
                sleep.as_mut().reset(deadline);
                sleep
            }
            _ => Box::pin(tokio::time::sleep(duration)),
        };
        Wait { sleep: Some(sleep), timer: self }
    }
}

pub(crate) struct Wait<'a> {
    /// Goes back to the timer, still running, when this is dropped.
    sleep: Option<Pin<Box<Sleep>>>,
    timer: &'a Timer,
}

impl Future for Wait<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.sleep.as_mut().map_or(Poll::Pending, |sleep| sleep.as_mut().poll(context))
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.timer.0.set(self.sleep.take());
    }
}
