//! A limit in the words of a rules file.

use std::fmt;

use super::{Algorithm, Limit};

/// The value of a setting.
pub(crate) enum Setting {
    Text(String),
    Number(u64),
}

impl Limit {
    /// Whether its rate alone says all, its name included.
    pub(crate) fn is_bare_rate(&self) -> bool {
        self.rate.is_some_and(|rate| *self == rate.into())
    }

    /// The settings that it was given, with any rate first.
    pub(crate) fn spelled(&self) -> Vec<(&'static str, Setting)> {
        let (rate, time_zone) = match self.rate {
            #[cfg(feature = "calendar")]
            Some(rate) if let Some((unit, zone)) = &self.calendar => {
                (Some(format!("{}/{unit}", rate.count)), Some(zone.clone()))
            }
            rate => (rate.map(|rate| rate.to_string()), None),
        };
        let is_implied = self.algorithm == Algorithm::default() || time_zone.is_some();
        let word = |is_set: bool, word: &str| is_set.then(|| Setting::Text(word.to_owned()));
        let settings = [
            ("rate", rate.map(Setting::Text)),
            ("in_flight", self.slots.map(Setting::Number)),
            ("algorithm", word(!is_implied, self.algorithm.name())),
            ("time_zone", time_zone.map(Setting::Text)),
            ("capacity", self.capacity.map(Setting::Number)),
            ("refill", word(self.by_interval, "interval")),
            ("initial_tokens", self.initial_tokens.map(Setting::Number)),
            ("queue", self.queue.map(Setting::Number)),
            ("counts", word(self.counts_calls, "calls")),
        ];
        settings.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// `100/minute` for a limit that parses from that, and otherwise as `burst: 10/second, capacity 50`.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.spelled().into_iter().map(|setting| match setting {
            ("rate" | "algorithm", Setting::Text(text)) => text,
            (name, Setting::Text(text)) => format!("{name} {}", text.escape_debug()),
            (name, Setting::Number(number)) => format!("{name} {number}"),
        });
        let words = words.collect::<Vec<_>>().join(", ");
        match self.is_bare_rate() {
            true => f.pad(&words),
            false => f.pad(&format!("{}: {words}", self.name.escape_debug())),
        }
    }
}
