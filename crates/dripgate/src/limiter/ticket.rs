//! Reservations as text, to be settled by any instance, once.
//!
//! A ticket carries its own receipts and a random number. The store holds only a mark under the
//! ticket's digest, so a ticket that was altered or guessed has none, and removing it is atomic.

use std::time::Duration;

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
        let mark = Operation::HoldOff { duration: micros(lifetime) };
        self.limiter.on_mark(&bytes, is_local, mark).await?;
        Ok(hex::encode(bytes))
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
        let bytes = hex::decode(ticket).unwrap_or_default();
        let Some([is_local, receipts @ ..]) = bytes.get(RANDOM_BYTES..) else { return Ok(None) };
        if self.on_mark(&bytes, *is_local == 1, Operation::Reset).await?.taken == 0 {
            return Ok(None);
        }
        let mut reader = Reader(receipts);
        let note = read_text(&mut reader).and_then(|note| str::from_utf8(note).ok()).unwrap_or("");
        let receipts = (0..).map_while(|index| {
            read_receipt(&mut reader, |policy, key| {
                policy_for(&TicketedBucket { note, index, policy, key })
            })
        });
        Ok(Some(Reservation::new(self, receipts.flatten())))
    }

    async fn on_mark(
        &self,
        ticket: &[u8],
        is_local: bool,
        operation: Operation,
    ) -> Result<Outcome> {
        let mut key = Key::global();
        key.push_secret(ticket);
        let step = Step { policy: &HOUSEKEEPING, key: &key, operation };
        if is_local { Ok(self.run_locally(step)) } else { self.run_one(step).await }
    }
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
    // The format has room for a turn after the charge, and a call is charged at its turn.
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
