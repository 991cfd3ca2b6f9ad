//! Reads one limit: a bare rate, a number of calls in flight, or a table of settings.

use super::field::{Field, Text, parse};
use super::{Result, RulesError};
use crate::rate::read_rate;
use crate::{Algorithm, Limit, LimitSettings, Rate};

const FIELDS: [&str; 9] = [
    "rate",
    "algorithm",
    "capacity",
    "refill",
    "initial_tokens",
    "queue",
    "counts",
    "time_zone",
    "in_flight",
];

/// What a tier or an override inherits of a limit: all but the sizes. Usage is kept by algorithm, so
/// a caller who changes tier keeps its history.
#[derive(Default)]
struct Kind {
    algorithm: Algorithm,
    refills_by_interval: bool,
    counts_calls: bool,
    time_zone: Option<Text>,
}

impl Kind {
    fn of(settings: LimitSettings) -> Self {
        Self {
            algorithm: settings.algorithm,
            refills_by_interval: settings.refills_by_interval,
            counts_calls: settings.counts_calls,
            #[cfg(feature = "calendar")]
            time_zone: settings.calendar.map(|(_, zone)| super::field::unplaced(zone)),
            #[cfg(not(feature = "calendar"))]
            time_zone: None,
        }
    }
}

pub(super) fn read(field: &Field<'_>, replaced: Option<&Limit>) -> Result<Limit> {
    let settings = if field.is_table() { field.fields("")? } else { Vec::new() };
    let named = |name| settings.iter().find(|setting| setting.name == name);
    // A tier may give just the number, and `limits.in_flight = 5` can mean nothing else.
    let takes_slots = replaced.map_or(field.name == "in_flight", |it| it.slots().is_some());
    let bare_number = Some(field).filter(|it| takes_slots && it.number::<u64>().is_ok());
    if let Some(slots) = named("in_flight").or(bare_number) {
        return read_in_flight(field.name, slots, &settings);
    }
    let mut kind = replaced.and_then(Limit::settings).map(Kind::of).unwrap_or_default();
    if let Some(algorithm) = named("algorithm") {
        let algorithm = algorithm.choice(&Algorithm::ALL.map(|choice| (choice.name(), choice)))?;
        if algorithm != kind.algorithm {
            kind = Kind { algorithm, counts_calls: kind.counts_calls, ..Kind::default() };
        }
    }
    for setting in &settings {
        match setting.name {
            "refill" => {
                kind.refills_by_interval =
                    setting.choice(&[("greedy", false), ("interval", true)])?;
            }
            "counts" => kind.counts_calls = setting.choice(&[("cost", false), ("calls", true)])?,
            "time_zone" => kind.time_zone = Some(setting.text()?),
            name if FIELDS.contains(&name) => {}
            _ => return Err(setting.unknown(&FIELDS)),
        }
    }
    if kind.time_zone.is_some() {
        if let Some(algorithm) =
            named("algorithm").filter(|_| kind.algorithm != Algorithm::FixedWindow)
        {
            return Err(RulesError::at(algorithm.span(), "only a fixed-window has a time_zone"));
        }
        kind.algorithm = Algorithm::FixedWindow;
    }
    let rate = match named("rate") {
        Some(rate) => rate.text()?,
        None if field.is_table() => {
            return Err(RulesError::at(field.name_span.clone(), "the limit has no rate")
                .with_help("add one, as in rate = \"100/min\""));
        }
        None => field.text()?,
    };

    #[cfg(feature = "calendar")]
    if let Some(zone) = &kind.time_zone {
        check(
            &Limit::calendar_window(field.name, 1, crate::Calendar::Day, zone.get_ref()),
            zone.span(),
        )?;
    }
    let mut limit = parse(&rate, |rate| of_kind(field.name, rate, &kind))?;
    check(&limit, rate.span())?;
    // In this order each is checked against those before it, and an error points at its cause.
    let sizes = [
        ("capacity", Limit::capacity as fn(Limit, u64) -> Limit),
        ("initial_tokens", Limit::initial_tokens),
        ("queue", Limit::queue),
    ];
    for (name, set) in sizes {
        if let Some(size) = named(name) {
            limit = set(limit, size.number()?.into_inner());
            check(&limit, size.span())?;
        }
    }
    Ok(limit)
}

fn read_in_flight(name: &str, slots: &Field<'_>, settings: &[Field<'_>]) -> Result<Limit> {
    if let Some(other) = settings.iter().find(|setting| setting.name != "in_flight") {
        let message = format!("a limit with in_flight cannot have {:?} too", other.name);
        return Err(RulesError::at(other.name_span.clone(), message)
            .with_help("give a rate a limit of its own, beside this one"));
    }
    let limit = Limit::in_flight(name, slots.number()?.into_inner());
    check(&limit, slots.span())?;
    Ok(limit)
}

fn check(limit: &Limit, span: std::ops::Range<usize>) -> Result<()> {
    limit.check().map(drop).map_err(|error| RulesError::of_limit(error).spanning(span))
}

fn of_kind(name: &str, rate: &str, kind: &Kind) -> Result<Limit> {
    let limit = match &kind.time_zone {
        Some(zone) => calendar_window(name, rate, zone.get_ref())?,
        None => Limit::new(name, kind.algorithm, parse_rate(rate)?),
    };
    let limit = match limit.settings() {
        Some(settings) if kind.refills_by_interval => {
            limit.refill_intervally(settings.rate.count, settings.rate.period)
        }
        _ => limit,
    };
    Ok(if kind.counts_calls { limit.counts_calls() } else { limit })
}

fn parse_rate(text: &str) -> Result<Rate> {
    read_rate(text).map_err(RulesError::misread).map_err(|error| match without_month(text) {
        Some(_) => {
            error.with_help("write \"30d\", or give the limit a time_zone for calendar months")
        }
        None => error,
    })
}

/// What stands before the word "month", if the rate ends in it.
fn without_month(rate: &str) -> Option<&str> {
    let (head, unit) = rate.split_at_checked(rate.len().checked_sub("month".len())?)?;
    unit.eq_ignore_ascii_case("month").then_some(head)
}

#[cfg(feature = "calendar")]
fn calendar_window(name: &str, rate: &str, zone: &str) -> Result<Limit> {
    use crate::{Calendar, DAY};

    // A month is no period, so a day stands in for it while the count is read.
    let month = without_month(rate).map(|head| format!("{head}day"));
    let Rate { count, period } = parse_rate(month.as_deref().unwrap_or(rate))?;
    let unit = match month {
        Some(_) if period == DAY => Calendar::Month,
        None if period == DAY => Calendar::Day,
        None if period == 7 * DAY => Calendar::Week,
        _ => return Err(RulesError::new("a limit with a time_zone is per day, week or month")),
    };
    Ok(Limit::calendar_window(name, count, unit, zone))
}

#[cfg(not(feature = "calendar"))]
fn calendar_window(_: &str, _: &str, _: &str) -> Result<Limit> {
    Err(RulesError::new("this build has no time zones")
        .with_help("turn on the `calendar` feature of dripgate"))
}
