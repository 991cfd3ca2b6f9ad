//! Tokens that a stream has paid for and is yet to use.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::piece::Pieces;
use crate::error::{Error, Result};
use crate::limiter::waiting::Depth;
use crate::limiter::{Buckets, Patience, Place, Reservation};
use crate::runtime;
use crate::time::{HORIZON, Micros};

/// Whoever skips errors must not spin while the store is down.
const PAUSE_AFTER_FAILURE: Micros = 100_000;

/// Pays for one direction of a stream. Dropping it gives back whatever is unused.
pub(super) struct Account {
    buckets: Arc<Buckets<'static>>,
    pieces: Pieces,
    credit: Option<Credit>,
    /// Never locked. The mutex only keeps a stream `Sync`.
    payment: Option<Mutex<Payment>>,
    paused_until: Micros,
}

type Payment = BoxFuture<'static, Result<(Credit, Pieces)>>;

/// The answer to a call, which is refunded as far as it is not used.
struct Credit {
    reservation: Option<Reservation>,
    used: u64,
    left: u64,
}

enum Entry {
    Answered(Box<Credit>),
    Waiting(Place),
}

impl Account {
    pub(super) fn new(buckets: Arc<Buckets<'static>>) -> Self {
        let pieces = Pieces::of(&buckets);
        Self { buckets, pieces, credit: None, payment: None, paused_until: 0 }
    }

    /// The most that one payment covers.
    pub(super) fn largest(&self) -> usize {
        self.pieces.largest as usize
    }

    /// How many of `wanted` are paid for, once any are.
    pub(super) fn poll_paid(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<Result<usize>> {
        loop {
            if let Some(credit) = self.credit.as_ref().filter(|credit| credit.left > 0) {
                return Poll::Ready(Ok(wanted.min(credit.left as usize)));
            }
            let payment = self.payment.get_or_insert_with(|| {
                let payment = pay(self.buckets.clone(), self.pieces, wanted, self.paused_until);
                Mutex::new(Box::pin(payment))
            });
            let paid = ready!(payment.get_mut().as_mut().poll(cx));
            (self.payment, self.paused_until) = (None, 0);
            match paid {
                Ok((credit, pieces)) => (self.credit, self.pieces) = (Some(credit), pieces),
                Err(error) => {
                    self.paused_until = self.buckets.limiter.clock().now() + PAUSE_AFTER_FAILURE;
                    return Poll::Ready(Err(error));
                }
            }
        }
    }

    pub(super) fn spend(&mut self, tokens: usize) {
        if let Some(Credit { used, left, .. }) = &mut self.credit {
            let tokens = (tokens as u64).min(*left);
            (*used, *left) = (*used + tokens, *left - tokens);
        }
    }

    /// Gives back what is unused, and any place in a queue.
    pub(super) fn close(&mut self) {
        (self.credit, self.payment) = (None, None);
    }
}

/// Pays for at least one of `wanted`.
async fn pay(
    buckets: Arc<Buckets<'static>>,
    mut pieces: Pieces,
    wanted: usize,
    paused_until: Micros,
) -> Result<(Credit, Pieces)> {
    let clock = buckets.limiter.clock();
    if paused_until > 0 {
        clock.sleep_until(paused_until).await;
    }
    loop {
        let cost = pieces.cost(wanted as u64);
        let max_wait = if cost > pieces.awaited { 0 } else { HORIZON };
        let entering = enter(buckets.clone(), cost, max_wait);
        let entry = match buckets.limiter.answers_at_once() {
            true => entering.await,
            // In a task, so that a charge is given back even if the stream is dropped before the answer.
            false => runtime::spawn(entering).await.map_err(Error::unavailable)?,
        };
        let credit = match entry? {
            Entry::Answered(credit) => *credit,
            Entry::Waiting(place) => {
                let outcomes = place.wait(Patience::Until(clock.now() + max_wait)).await?;
                Credit::new(buckets.reservation(outcomes), cost)
            }
        };
        let decision = credit.reservation.as_ref().expect("it is not dropped").decision();
        pieces.note(&buckets, cost, &decision);
        match decision.refusal() {
            None => return Ok((credit, pieces)),
            // It was not waited for. The next is, or is smaller.
            Some(_) if max_wait == 0 => {}
            Some(_) => return Err(Error::refused(decision)),
        }
    }
}

async fn enter(buckets: Arc<Buckets<'static>>, cost: u64, max_wait: Micros) -> Result<Entry> {
    buckets.refuse_slots()?;
    let steps = buckets.waiting_steps(cost, max_wait)?;
    // A stream that has begun cannot be turned away, and takes one place however long it is.
    Ok(match buckets.limiter.join(&steps, Depth::Any).await? {
        (_, Some(place)) => Entry::Waiting(place),
        (outcomes, None) => {
            Entry::Answered(Credit::new(buckets.reservation(outcomes), cost).into())
        }
    })
}

impl Credit {
    fn new(reservation: Reservation, cost: u64) -> Self {
        let left = if reservation.allowed() { cost } else { 0 };
        Self { reservation: Some(reservation), used: 0, left }
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        let Some(reservation) = self.reservation.take().filter(|_| self.left > 0) else { return };
        let used = Some(self.used).filter(|&used| used > 0);
        // If the store fails now the charge stays, which never admits too much.
        reservation.limiter.clone().detach(async move { _ = reservation.correct(used).await });
    }
}
