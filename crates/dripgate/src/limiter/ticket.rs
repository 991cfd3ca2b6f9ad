//! Reservations as text, to be settled by any instance, once.
//!
//! A ticket carries its own receipts and a random number. The store holds only a mark under the
//! ticket's digest: an empty bucket that a hold-off keeps in existence. A ticket that was altered or
//! guessed has none, and whoever removes the mark has spent the ticket.

use std::time::Duration;

use super::buckets::MAX_BUCKETS;
use super::reservation::{Receipt, Reservation};
use super::{HOUSEKEEPING, RateLimiter};
use crate::engine::codec::{Reader, put};
use crate::engine::{Operation, Outcome, Source, Step};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::limit::check_period;
use crate::policy::Policy;
use crate::time::micros;

const RANDOM_BYTES: usize = 16;
const SOURCES: [Source; 3] = [Source::Store, Source::Local, Source::Blanket];

/// One of the buckets in a ticket that is being [redeemed](RateLimiter::redeem).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TicketedBucket<'a> {
    /// The note that the ticket was made with, such as the caller's tier.
    pub note: &'a str,
    /// The bucket's place in the reservation.
    pub index: usize,
    /// The name of its policy.
    pub policy: &'a str,
    /// Its key.
    pub key: &'a Key,
}

impl Reservation {
    /// Turns the reservation into unguessable text that [`RateLimiter::redeem`] accepts once, within
    /// `lifetime`, on any instance. It holds the keys and `note`, unencrypted but safe from change.
    /// If a fallback decided the call, only this instance can redeem it.
    ///
    /// # Errors
    ///
    /// If the call was refused, the lifetime is not from 1 ms to 366 days, or the store fails. The
    /// charge stays.
    pub async fn into_ticket(mut self, lifetime: Duration, note: &str) -> Result<String> {
        self.wait_for_turn().await;
        if !self.allowed {
            return Err(Error::invalid("a refused call has no reservation to hand on"));
        }
        check_period("a ticket's lifetime", lifetime).map_err(Error::invalid)?;
        let mut bytes = vec![0; RANDOM_BYTES];
        getrandom::fill(&mut bytes).map_err(Error::unavailable)?;
        let is_local = self.decision().degraded();
        bytes.push(is_local.into());
        write_text(&mut bytes, note.as_bytes());
        self.receipts.iter().for_each(|receipt| write_receipt(&mut bytes, receipt));
        let ticket = Ticket::new(bytes, is_local);
        ticket.apply(&self.limiter, Operation::HoldOff { duration: micros(lifetime) }).await?;
        Ok(hex::encode(ticket.bytes))
    }
}

impl RateLimiter {
    /// Spends a [ticket](Reservation::into_ticket) and gives its reservation back. `None` if the
    /// ticket is unknown, expired or spent.
    ///
    /// Limits never travel in a ticket: `policy_for` finds each bucket's policy. A bucket whose
    /// policy is gone keeps its charge.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn redeem(
        &self,
        ticket: &str,
        policy_for: impl Fn(&TicketedBucket<'_>) -> Option<Policy>,
    ) -> Result<Option<Reservation>> {
        let Some(ticket) = Ticket::parse(ticket) else { return Ok(None) };
        Ok(ticket.spend(self).await?.then(|| ticket.reservation(self, policy_for)))
    }
}

pub(super) struct Ticket {
    bytes: Vec<u8>,
    /// Whether its mark is in this process's memory.
    pub(super) is_local: bool,
    pub(super) mark: Key,
}

impl Ticket {
    fn new(bytes: Vec<u8>, is_local: bool) -> Self {
        let mut mark = Key::global();
        mark.push_secret(&bytes);
        Self { bytes, is_local, mark }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text).ok()?;
        let is_local = *bytes.get(RANDOM_BYTES)? == 1;
        Some(Self::new(bytes, is_local))
    }

    /// Removes the mark, and says whether it was there.
    pub(super) async fn spend(&self, limiter: &RateLimiter) -> Result<bool> {
        Ok(self.apply(limiter, Operation::Reset).await?.existed)
    }

    async fn apply(&self, limiter: &RateLimiter, operation: Operation) -> Result<Outcome> {
        let step = on_mark(&self.mark, operation);
        if self.is_local { Ok(limiter.run_locally(step)) } else { limiter.run_one(step).await }
    }

    /// What the ticket says. Only its mark shows that this is true.
    pub(super) fn reservation(
        &self,
        limiter: &RateLimiter,
        policy_for: impl Fn(&TicketedBucket<'_>) -> Option<Policy>,
    ) -> Reservation {
        let mut reader = Reader(&self.bytes[RANDOM_BYTES + 1..]);
        let note = read_text(&mut reader).and_then(|note| str::from_utf8(note).ok()).unwrap_or("");
        let receipts = (0..MAX_BUCKETS).map_while(|index| {
            read_receipt(&mut reader, |policy, key| {
                policy_for(&TicketedBucket { note, index, policy, key })
            })
        });
        Reservation::new(limiter, receipts.flatten())
    }
}

pub(super) fn on_mark(key: &Key, operation: Operation) -> Step<'_> {
    Step { policy: &HOUSEKEEPING, key, operation }
}

fn write_text(out: &mut Vec<u8>, text: &[u8]) {
    put(out, text.len() as u64, 4);
    out.extend_from_slice(text);
}

fn read_text<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    reader.number(4).and_then(|length| reader.bytes(length as usize))
}

fn write_receipt(out: &mut Vec<u8>, Receipt { policy, key, outcome, is_estimate }: &Receipt) {
    write_text(out, policy.name().as_bytes());
    write_text(out, key.as_bytes());
    out.extend([outcome.source as u8, u8::from(*is_estimate)]);
    // The format has a field for the time of the call's turn. A call is charged at its turn.
    for number in [outcome.taken, outcome.at, outcome.at] {
        put(out, number, 8);
    }
}

/// `None` at the end, and `Some(None)` for a receipt whose policy is gone.
fn read_receipt(
    reader: &mut Reader<'_>,
    policy_for: impl Fn(&str, &Key) -> Option<Policy>,
) -> Option<Option<Receipt>> {
    let name = str::from_utf8(read_text(reader)?).ok()?;
    let key = Key::from_bytes(read_text(reader)?);
    let source = *SOURCES.get(reader.number(1)? as usize)?;
    let is_estimate = reader.number(1)? == 1;
    let (taken, at, _turn) = (reader.number(8)?, reader.number(8)?, reader.number(8)?);
    let outcome = Outcome { source, taken, ..Outcome::blank(at) };
    Some(policy_for(name, &key).map(|policy| Receipt { policy, key, outcome, is_estimate }))
}
