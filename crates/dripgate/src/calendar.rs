//! Days, weeks and months in a time zone.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use parking_lot::RwLock;

use crate::time::{HORIZON, Micros};

/// The length of a [calendar window](crate::Limit::calendar_window).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Calendar {
    /// From midnight to midnight, which is 23 or 25 hours when the clocks change.
    Day,
    /// From Monday to Monday.
    Week,
    /// From the first of a month to the first of the next.
    Month,
}

impl Calendar {
    /// The period that stands for this window where one length is needed.
    pub(crate) fn nominal_days(self) -> u32 {
        match self {
            Self::Day => 1,
            Self::Week => 7,
            Self::Month => 31,
        }
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Windows {
    unit: Calendar,
    zone: TimeZone,
    /// The window that was found last, since finding one takes longer than a decision.
    last: Arc<RwLock<Range<Micros>>>,
}

impl Windows {
    /// `None` if the zone is unknown.
    pub(crate) fn new(unit: Calendar, zone: &str) -> Option<Self> {
        let zone = TimeZone::get(zone).ok().filter(|zone| !zone.is_unknown())?;
        Some(Self { unit, zone, last: Arc::default() })
    }

    pub(crate) fn around(&self, instant: Micros) -> Range<Micros> {
        let last = self.last.read().clone();
        if last.contains(&instant) {
            return last;
        }
        let window = self.find(instant.min(HORIZON));
        let window = window.expect("jiff covers every instant up to the horizon");
        self.last.write().clone_from(&window);
        window
    }

    fn find(&self, instant: Micros) -> Result<Range<Micros>, jiff::Error> {
        let today = self.zone.to_datetime(Timestamp::from_microsecond(instant as i64)?).date();
        let (mut first, length) = match self.unit {
            Calendar::Day => (today, Span::new().days(1)),
            Calendar::Week => {
                let since_monday = Span::new().days(today.weekday().to_monday_zero_offset());
                (today.checked_sub(since_monday)?, Span::new().weeks(1))
            }
            Calendar::Month => (today.first_of_month(), Span::new().months(1)),
        };
        // Where clocks go back across midnight, an instant's date is that of a window already over.
        loop {
            let next = first.checked_add(length)?;
            let window = self.midnight(first)?..self.midnight(next)?;
            if instant < window.end {
                return Ok(window.start.min(instant)..window.end);
            }
            first = next;
        }
    }

    fn midnight(&self, date: Date) -> Result<Micros, jiff::Error> {
        Ok(self.zone.to_timestamp(date.into())?.as_microsecond().max(0) as Micros)
    }
}
