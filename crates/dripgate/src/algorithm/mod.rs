//! The arithmetic of each algorithm, as pure functions of a limit, its usage and the time.
//!
//! The Redis script repeats the functions that change state, under the same names.

mod fixed_window;
mod leaky_bucket;
mod sliding_counter;
mod sliding_log;
mod slots;
mod token_bucket;

pub(crate) use sliding_log::{Log, MAX_LOG, Record};
pub(crate) use slots::{MAX_SLOTS, SLOT_LEASE, SLOT_POLL, hold};

use crate::time::Micros;

/// The largest capacity or refill.
pub(crate) const MAX_SIZE: u64 = 1_000_000_000_000;

/// Debts stop growing here, so that Lua still adds them exactly.
pub(crate) const MAX_USED: u64 = 1 << 51;

/// An algorithm, with the variants whose state reads differently told apart. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Greedy = 1,
    Interval = 2,
    Leaky = 3,
    Fixed = 4,
    Calendar = 5,
    Counter = 6,
    Log = 7,
    /// Only ever alone in a bucket of its own.
    Slots = 8,
}

impl Kind {
    /// Whether tokens arrive at a rate, rather than use being counted in a window.
    #[inline]
    pub(crate) fn refills(self) -> bool {
        matches!(self, Self::Greedy | Self::Interval | Self::Leaky)
    }
}

/// What is stored beside a limit's usage, so that a changed limit can tell what the numbers mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) kind: Kind,
    /// A digest of the limit's name and algorithm.
    pub(crate) id: u64,
    pub(crate) capacity: u64,
    /// Tokens per period.
    pub(crate) tokens: u64,
    pub(crate) period: Micros,
    /// Whether a new bucket holds less than the capacity.
    pub(crate) starts_low: bool,
}

impl Shape {
    /// How long the limit takes to fill from empty.
    pub(crate) fn fill_time(&self) -> Micros {
        match self.kind {
            Kind::Greedy | Kind::Leaky => {
                mul_div(self.capacity, self.period, self.tokens - 1, self.tokens).0
            }
            Kind::Interval => self.capacity.div_ceil(self.tokens).saturating_mul(self.period),
            Kind::Counter => 2 * self.period,
            Kind::Fixed | Kind::Calendar | Kind::Log | Kind::Slots => self.period,
        }
    }
}

/// A limit that has been checked.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) shape: Shape,
    pub(crate) initial: u64,
    pub(crate) queue: u64,
    pub(crate) counts_calls: bool,
    #[cfg(feature = "calendar")]
    pub(crate) calendar: Option<crate::calendar::Windows>,
}

/// The state of one limit in one bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// The instant that the other fields describe.
    pub(crate) at: Micros,
    /// Whole tokens in use. Above the capacity it is a debt.
    pub(crate) used: u64,
    /// Each algorithm's file says what it keeps here.
    pub(crate) extra: u64,
}

impl Spec {
    /// What a call of this cost takes from this limit.
    #[inline]
    pub(crate) fn amount(&self, cost: u64) -> u64 {
        if self.counts_calls { 1 } else { cost }
    }

    /// Whether a new bucket differs from one that has rested, so that forgetting it would show.
    pub(crate) fn remembers(&self) -> bool {
        self.shape.kind == Kind::Interval || self.shape.starts_low
    }

    /// What a new bucket starts from, before it is advanced.
    #[inline(always)]
    pub(crate) fn initial_usage(&self, now: Micros) -> Usage {
        Usage { at: now, used: self.shape.capacity - self.initial, extra: 0 }
    }

    pub(crate) fn fresh(&self, now: Micros) -> Usage {
        self.advance(self.initial_usage(now), Log::EMPTY, now)
    }

    /// The usage at `now`, which is no earlier than `usage.at`.
    #[inline(always)]
    pub(crate) fn advance(&self, usage: Usage, log: &Log, now: Micros) -> Usage {
        match self.shape.kind {
            Kind::Greedy | Kind::Interval | Kind::Leaky => token_bucket::advance(self, usage, now),
            Kind::Fixed | Kind::Calendar => fixed_window::advance(self, usage, now),
            Kind::Counter => sliding_counter::advance(self, usage, now),
            Kind::Log => log.advance(self, usage, now),
            Kind::Slots => slots::advance(log, now),
        }
    }

    /// Whole tokens that a call may take now. Below zero, not even a free call passes.
    #[inline(always)]
    pub(crate) fn room(&self, usage: Usage) -> i64 {
        match self.shape.kind {
            Kind::Leaky => leaky_bucket::room(self, usage),
            Kind::Counter => sliding_counter::room(self, usage),
            _ => self.shape.capacity as i64 - usage.used as i64,
        }
    }

    /// The first instant with room for `amount`, which is at most the capacity.
    #[inline(always)]
    pub(crate) fn ready_at(&self, usage: Usage, log: &Log, amount: u64) -> Micros {
        if self.room(usage) >= amount as i64 {
            return usage.at;
        }
        let most_used = self.shape.capacity - amount;
        match self.shape.kind {
            Kind::Greedy | Kind::Interval => token_bucket::drained_at(self, usage, most_used),
            Kind::Leaky => leaky_bucket::ready_at(self, usage),
            Kind::Fixed | Kind::Calendar => fixed_window::ready_at(usage),
            Kind::Counter => sliding_counter::ready_at(self, usage, most_used),
            Kind::Log => log.ready_at(self, usage, most_used),
            Kind::Slots => slots::ready_at(usage, log, most_used),
        }
    }

    #[inline(always)]
    pub(crate) fn full_at(&self, usage: Usage, log: &Log) -> Micros {
        self.ready_at(usage, log, self.shape.capacity)
    }

    /// Drops the records that `advance` counted out. It comes before any change.
    #[inline(always)]
    pub(crate) fn trim(&self, usage: Usage, log: &mut Log) {
        match self.shape.kind {
            // An entry that has expired starts anew, whatever the times of its records.
            Kind::Log | Kind::Slots if usage.used == 0 => log.0.clear(),
            Kind::Log => log.trim(self, usage.at),
            Kind::Slots => drop(log.0.drain(..slots::lapsed(log, usage.at))),
            _ => {}
        }
    }

    /// Charges a call. A call on slots has no cost, and gives its holder's number there.
    #[inline]
    pub(crate) fn take(&self, usage: &mut Usage, log: &mut Log, cost: u64) {
        match self.shape.kind {
            Kind::Slots => hold(usage, log, cost, self.shape.period),
            _ => self.charge(usage, log, self.amount(cost)),
        }
    }

    /// Takes back a whole call, as [`take`](Self::take) charged it at `paid_at`.
    pub(crate) fn cancel(&self, usage: &mut Usage, log: &mut Log, cost: u64, paid_at: Micros) {
        match self.shape.kind {
            Kind::Slots => slots::release(usage, log, cost),
            _ => self.refund(usage, log, self.amount(cost), paid_at),
        }
    }

    #[inline(always)]
    pub(crate) fn charge(&self, usage: &mut Usage, log: &mut Log, amount: u64) {
        match self.shape.kind {
            Kind::Log => log.charge(usage, amount),
            Kind::Slots => {}
            _ => usage.used = (usage.used + amount).min(MAX_USED),
        }
    }

    /// Takes back the newest use, down to none.
    pub(crate) fn give_back(&self, usage: &mut Usage, log: &mut Log, amount: u64) {
        match self.shape.kind {
            Kind::Greedy | Kind::Interval | Kind::Leaky => {
                token_bucket::give_back(self, usage, amount);
            }
            Kind::Fixed | Kind::Calendar => usage.used = usage.used.saturating_sub(amount),
            Kind::Counter => sliding_counter::give_back(usage, amount),
            Kind::Log => log.give_back(usage, amount),
            Kind::Slots => {}
        }
    }

    /// Takes back use that was charged at `paid_at`, if it still weighs on the bucket.
    pub(crate) fn refund(&self, usage: &mut Usage, log: &mut Log, amount: u64, paid_at: Micros) {
        let still_counts = match self.shape.kind {
            Kind::Greedy | Kind::Interval | Kind::Leaky => {
                usage.at < paid_at.saturating_add(self.shape.fill_time())
            }
            Kind::Fixed | Kind::Calendar => fixed_window::window(self, usage.at).contains(&paid_at),
            Kind::Counter => return sliding_counter::refund(self, usage, amount, paid_at),
            Kind::Log => return log.refund(usage, amount, paid_at),
            Kind::Slots => false,
        };
        if still_counts {
            self.give_back(usage, log, amount);
        }
    }

    /// Reads usage that was recorded under another size, period or variant of this algorithm.
    pub(crate) fn adopt(&self, from: Shape, usage: Usage) -> Usage {
        let same_footing = from.kind == self.shape.kind && from.period == self.shape.period;
        match self.shape.kind {
            Kind::Counter | Kind::Log => usage,
            kind if kind.refills() && same_footing => usage,
            _ => Usage { extra: 0, ..usage },
        }
    }

    /// The fixed or calendar window around an instant.
    #[cfg(feature = "redis")]
    pub(crate) fn window(&self, instant: Micros) -> std::ops::Range<Micros> {
        fixed_window::window(self, instant)
    }

    /// The tokens that weigh on the limit.
    pub(crate) fn load(&self, usage: Usage) -> u64 {
        match self.shape.kind {
            Kind::Counter => self.shape.capacity.saturating_sub_signed(self.room(usage)),
            _ => usage.used,
        }
    }

    /// The first instant at which a refilling limit has at most `most_used` tokens in use.
    pub(crate) fn drained_at(&self, usage: Usage, most_used: u64) -> Micros {
        if usage.used > most_used {
            token_bucket::drained_at(self, usage, most_used)
        } else {
            usage.at
        }
    }
}

/// `(a * b + plus) / divisor` and its remainder. The quotient saturates.
#[inline(always)]
fn mul_div(a: u64, b: u64, plus: u64, divisor: u64) -> (u64, u64) {
    let wide = u128::from(a) * u128::from(b) + u128::from(plus);
    match u64::try_from(wide) {
        Ok(narrow) if narrow < divisor => (0, narrow),
        Ok(narrow) => (narrow / divisor, narrow % divisor),
        Err(_) => {
            std::hint::cold_path();
            let divisor = u128::from(divisor);
            (u64::try_from(wide / divisor).unwrap_or(u64::MAX), (wide % divisor) as u64)
        }
    }
}
