//! A record of every charge in the last period.
//!
//! Records hold running totals, so each question is one binary search. It also means that a few
//! well-chosen records give the same answers as the whole log, and only those come from Redis.
//!
//! `extra` is the running total of the records that have aged out.

use std::collections::VecDeque;

use super::{Spec, Usage};
use crate::time::Micros;

/// The largest capacity of a log.
pub(crate) const MAX_LOG: u64 = 100_000;

/// How many of the oldest records a search tries in turn.
const NEAR: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) at: Micros,
    pub(crate) total: u64,
}

/// Records in rising order of both time and total. Slots keep their leases here too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Log(pub(crate) VecDeque<Record>);

impl Log {
    pub(crate) const EMPTY: &Self = &Self(VecDeque::new());

    /// How many records are `before` some point. That is nearly always just a few, which are in the
    /// cache, so they are tried ahead of a binary search.
    #[inline(always)]
    fn count(&self, before: impl Fn(&Record) -> bool) -> usize {
        for index in 0..NEAR {
            if !self.0.get(index).is_some_and(&before) {
                return index;
            }
        }
        std::hint::cold_path();
        self.0.partition_point(before)
    }

    #[inline(always)]
    fn aged_out(&self, spec: &Spec, now: Micros) -> usize {
        let has_aged = |record: &Record| record.at + spec.shape.period <= now;
        if self.0.back().is_none_or(has_aged) { self.0.len() } else { self.count(has_aged) }
    }

    #[inline(always)]
    pub(super) fn trim(&mut self, spec: &Spec, now: Micros) {
        while self.0.pop_front_if(|oldest| oldest.at + spec.shape.period <= now).is_some() {}
    }

    /// The running total before the record at `index`.
    #[inline(always)]
    fn total_before(&self, usage: Usage, index: usize) -> u64 {
        index.checked_sub(1).map_or(usage.extra, |previous| self.0[previous].total)
    }

    #[inline(always)]
    pub(super) fn advance(&self, spec: &Spec, usage: Usage, now: Micros) -> Usage {
        let extra = self.total_before(usage, self.aged_out(spec, now));
        let used = (usage.extra + usage.used).saturating_sub(extra);
        Usage { at: now, used, extra: if used == 0 { 0 } else { extra } }
    }

    /// The first instant at which at most `most_used` tokens are in use. More are in use now.
    #[inline(always)]
    pub(super) fn ready_at(&self, spec: &Spec, usage: Usage, most_used: u64) -> Micros {
        let must_age_out = usage.extra + usage.used - most_used;
        let newest = self.0.back().filter(|newest| newest.total == must_age_out);
        let last_to_go = match newest {
            None => self.0.get(self.count(|record| record.total < must_age_out)),
            newest => newest,
        };
        last_to_go.map_or(usage.at, |record| record.at) + spec.shape.period
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, usage: &mut Usage, amount: u64) {
        if amount == 0 {
            return;
        }
        // More than any log holds makes no difference, and would wear out the running total.
        usage.used += amount.min(MAX_LOG);
        self.0.pop_back_if(|newest| newest.at == usage.at);
        self.0.push_back(Record { at: usage.at, total: usage.extra + usage.used });
    }

    pub(super) fn give_back(&mut self, usage: &mut Usage, amount: u64) {
        usage.used = usage.used.saturating_sub(amount);
        let total = usage.extra + usage.used;
        let kept = self.0.partition_point(|record| record.total < total);
        self.0.truncate(kept + 1);
        if let Some(newest) = self.0.back_mut() {
            newest.total = total;
        }
        self.restart_if_unused(usage);
    }

    pub(super) fn refund(&mut self, usage: &mut Usage, amount: u64, paid_at: Micros) {
        let index = self.0.partition_point(|record| record.at < paid_at);
        let Some(paid) = self.0.get(index).filter(|record| record.at == paid_at) else { return };
        let held = paid.total - self.total_before(*usage, index);
        let amount = amount.min(held);
        usage.used -= amount;
        self.0.range_mut(index..).for_each(|record| record.total -= amount);
        if amount == held {
            self.0.remove(index);
        }
        self.restart_if_unused(usage);
    }

    fn restart_if_unused(&mut self, usage: &mut Usage) {
        if usage.used == 0 {
            self.0.clear();
            usage.extra = 0;
        }
    }
}
