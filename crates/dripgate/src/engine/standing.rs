//! One limit of a bucket at one instant: its usage, and the turns that it has promised.

use crate::algorithm::{Kind, Log, Spec, Usage};
use crate::time::Micros;

/// The last turn that a limit has promised, while that is still to come. No call goes before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Booking {
    pub(crate) turn: Micros,
    /// Tokens that count as used only because another limit put that turn off.
    pub(crate) padding: u64,
}

impl Booking {
    /// The booking, unless its turn has come by `now`.
    #[inline]
    pub(super) fn as_of(self, now: Micros) -> Self {
        if self.turn > now { self } else { Self::default() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Standing<'a> {
    pub(super) spec: &'a Spec,
    pub(super) usage: Usage,
    pub(super) booking: Booking,
    pub(super) log: &'a Log,
}

impl Standing<'_> {
    /// Whole tokens that a call may take now. Below zero, not even a free call passes.
    #[inline(always)]
    pub(super) fn room(&self) -> i64 {
        if self.booking.turn > 0 { -1 } else { self.spec.room(self.usage) }
    }

    /// The first instant with room for `amount`.
    #[inline(always)]
    pub(super) fn ready_at(&self, amount: u64) -> Micros {
        self.spec.ready_at(self.usage, self.log, amount).max(self.booking.turn)
    }

    /// How many more calls may join a leaky bucket's queue. Other limits have none.
    #[inline(always)]
    pub(super) fn places(&self) -> Option<u64> {
        let Self { spec, usage, booking, .. } = self;
        // One token of `used` is the call that left last.
        let behind_all = (spec.queue + 1).saturating_sub(usage.used);
        // Nobody waits, however much that call cost; or they wait for another limit.
        let is_empty = booking.turn == 0 || booking.padding > 0;
        let at_least = if is_empty { spec.queue.min(1) } else { 0 };
        (spec.shape.kind == Kind::Leaky).then_some(behind_all.max(at_least))
    }

    /// The first instant at which a full queue has a place.
    pub(super) fn place_at(&self) -> Micros {
        let drained = self.spec.drained_at(self.usage, self.spec.queue);
        if self.spec.queue == 0 { drained } else { drained.min(self.booking.turn) }
    }
}

/// One limit of a bucket that is being written.
pub(super) struct Change<'a> {
    pub(super) spec: &'a Spec,
    pub(super) usage: &'a mut Usage,
    pub(super) booking: &'a mut Booking,
    pub(super) log: &'a mut Log,
}

impl Change<'_> {
    pub(super) fn charge(&mut self, amount: u64) {
        self.spec.charge(self.usage, self.log, amount);
    }

    /// Charges a refilling limit as of the later instant `turn`.
    pub(super) fn book(&mut self, amount: u64, turn: Micros) {
        let is_cause = self.spec.ready_at(*self.usage, self.log, amount) >= turn;
        let padding = self.spec.hold_until(self.usage, turn);
        *self.booking = Booking { turn, padding: if is_cause { 0 } else { padding } };
        self.charge(amount);
    }

    /// Withdraws the booking for `turn` if it is the last, which makes `previous` the last again.
    pub(super) fn unbook(&mut self, turn: Micros, previous: Micros) {
        if self.booking.turn == turn {
            self.spec.give_back(self.usage, self.log, self.booking.padding);
            *self.booking = Booking { turn: previous, padding: 0 }.as_of(self.usage.at);
        }
    }

    /// Takes back part of a charge that was made at `at`, for `turn`.
    pub(super) fn refund(&mut self, amount: u64, at: Micros, turn: Micros) {
        // The waiters behind it were spaced on the assumption that it was spent.
        if self.booking.turn <= turn {
            let paid_at = if self.spec.shape.kind.refills() { turn } else { at };
            self.spec.refund(self.usage, self.log, amount, paid_at);
        }
    }
}
