//! Rates and periods as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result, quoted};
use crate::time::{DAY, HOUR, MINUTE, SECOND};

/// A count per period.
///
/// It parses from `100/min`, `100 / Minute`, `100r/m`, `100 requests per minute`, `10,000/day`,
/// `5/15m` and the like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// How many tokens.
    pub count: u64,
    /// In how much time.
    pub period: Duration,
}

/// Each unit's length and spellings: its name first, its symbol second.
const UNITS: [(Duration, &[&str]); 6] = [
    (Duration::from_secs(7 * DAY.as_secs()), &["week", "w", "weeks", "wk"]),
    (DAY, &["day", "d", "days"]),
    (HOUR, &["hour", "h", "hours", "hr", "hrs"]),
    (MINUTE, &["minute", "m", "minutes", "min", "mins"]),
    (SECOND, &["second", "s", "seconds", "sec", "secs"]),
    (Duration::from_millis(1), &["millisecond", "ms", "milliseconds", "msec"]),
];

const NOUNS: [&str; 10] =
    ["", "r", "req", "reqs", "request", "requests", "call", "calls", "token", "tokens"];

const LONGEST_TEXT: usize = 100;

/// Text that could not be read, in parts, so that a rules file can point at the place.
pub(crate) struct Misread {
    /// The offending part of the text.
    pub(crate) word: String,
    pub(crate) problem: &'static str,
    pub(crate) advice: String,
}

impl Misread {
    fn new(problem: &'static str, word: &str, advice: &str) -> Self {
        Self { word: word.into(), problem, advice: advice.into() }
    }
}

impl From<Misread> for Error {
    fn from(Misread { word, problem, advice }: Misread) -> Self {
        Self::invalid(format!("{problem} {}; {advice}", quoted(&word)))
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(read_rate(text)?)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.count, period_name(self.period))
    }
}

/// Reads a length of time: `15m`, `15 minutes`, `1h30m`, `500ms`, or a bare unit such as `day`.
///
/// # Errors
///
/// If the text is no period or is ambiguous, as `1M` is. The message suggests a spelling.
pub fn parse_period(text: &str) -> Result<Duration> {
    Ok(read_period(text)?)
}

pub(crate) fn read_rate(text: &str) -> Result<Rate, Misread> {
    let text = tidy(text)?;
    let lowercase = text.to_ascii_lowercase();
    let divider = ["/", " per ", " a ", " an ", " every ", " each ", " in "]
        .into_iter()
        .find_map(|divider| lowercase.find(divider).map(|at| at..at + divider.len()))
        .ok_or_else(|| Misread::new("incomplete rate", &text, "write one as \"100/min\""))?;
    let count = read_count(text[..divider.start].trim())?;
    Ok(Rate { count, period: read_period(&text[divider.end..])? })
}

pub(crate) fn read_period(text: &str) -> Result<Duration, Misread> {
    let text = tidy(text)?;
    let wrong = |advice| Misread::new("invalid period", &text, advice);
    if text.contains(['.', ',']) {
        return Err(wrong("it is not whole, so use a smaller unit, as in \"90s\""));
    }
    let mut millis = 0u64;
    let mut rest = text.as_str();
    loop {
        let (digits, after) = split_while(rest, |c| c.is_ascii_digit());
        let (unit, after) = split_while(after, |c| !c.is_ascii_digit() && c != ' ');
        if unit.is_empty() {
            return Err(wrong("it needs a unit, as in \"30s\" or \"15m\""));
        }
        let unit = read_unit(unit)?.as_millis() as u64;
        let times = match digits {
            "" if rest != text || !after.is_empty() => {
                return Err(wrong("it needs a number before each unit, as in \"1h30m\""));
            }
            "" => Some(1),
            _ => digits.parse().ok(),
        };
        let sum = times.and_then(|times| millis.checked_add(unit.checked_mul(times)?));
        millis = sum.ok_or_else(|| wrong("it is too long"))?;
        if after.is_empty() {
            return Ok(Duration::from_millis(millis));
        }
        rest = after;
    }
}

/// A period as [`parse_period`] reads it: `minute`, `15m`.
pub(crate) fn period_name(period: Duration) -> String {
    let whole = |(unit, _): &&(Duration, _)| period.as_nanos().is_multiple_of(unit.as_nanos());
    match UNITS.iter().find(whole) {
        Some((unit, names)) if *unit == period => names[0].to_owned(),
        Some((unit, names)) if !period.is_zero() => {
            format!("{}{}", period.as_nanos() / unit.as_nanos(), names[1])
        }
        _ => format!("{period:?}"),
    }
}

/// Turns every run of white space, no-break spaces included, into one space.
fn tidy(text: &str) -> Result<String, Misread> {
    if text.len() > LONGEST_TEXT {
        return Err(Misread::new(
            "overlong text",
            text,
            &format!("the most is {LONGEST_TEXT} bytes"),
        ));
    }
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    let (head, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
    (head, rest.trim_start())
}

fn read_count(text: &str) -> Result<u64, Misread> {
    let wrong = |advice| Misread::new("invalid count", text, advice);
    let (number, noun) = split_while(text, |c| !c.is_alphabetic());
    let groups: Vec<_> = number.trim().split([',', '_', '\'', '’', ' ']).collect();
    let digits = groups.concat();
    let in_thousands = match groups.as_slice() {
        [first, rest @ ..] if !rest.is_empty() => {
            (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && rest.iter().all(|group| group.len() == 3)
        }
        _ => true,
    };
    if number.contains('.') || !in_thousands {
        return Err(wrong(
            "it may be a fraction or thousands, so write it as in \"1/2s\" or \"1000/day\"",
        ));
    }
    let is_noun = NOUNS.iter().any(|known| known.eq_ignore_ascii_case(noun));
    if digits.is_empty() || !digits.bytes().all(|b| b.is_ascii_digit()) || !is_noun {
        return Err(wrong("it is not a whole number, as in \"100/min\""));
    }
    digits.parse().map_err(|_| wrong("it is too large"))
}

fn read_unit(text: &str) -> Result<Duration, Misread> {
    let lowercase = text.to_lowercase();
    let advice = match UNITS.iter().find(|(_, names)| names.contains(&lowercase.as_str())) {
        _ if text == "M" => "write \"min\" for minutes, or \"30d\" for a month".to_owned(),
        Some((length, _)) => return Ok(*length),
        None if ["mo", "month", "months", "y", "year", "years"].contains(&lowercase.as_str()) => {
            "its length varies, so write days, as in \"30d\", or use a calendar window".to_owned()
        }
        None => UNITS
            .iter()
            .map(|(_, names)| (strsim::damerau_levenshtein(&lowercase, names[0]), names[0]))
            .filter(|&(distance, name)| distance <= name.len() / 3)
            .min()
            .map_or("the units are ms, s, min, hour, day and week".to_owned(), |(_, name)| {
                format!("did you mean {name:?}?")
            }),
    };
    Err(Misread::new("unknown period", text, &advice))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_people_type_them() {
        for (text, count, millis) in [
            ("100/min", 100, 60_000),
            (" 100 / Minute ", 100, 60_000),
            ("100r/m", 100, 60_000),
            ("100 Requests PER minute", 100, 60_000),
            ("100 a minute", 100, 60_000),
            ("10,000/day", 10_000, 86_400_000),
            ("1\u{a0}000\u{202f}000/h", 1_000_000, 3_600_000),
            ("5/15m", 5, 900_000),
            ("5 per 15 minutes", 5, 900_000),
            ("1/1h 30m", 1, 5_400_000),
            ("3/500ms", 3, 500),
            ("1/66d 3ms", 1, 5_702_400_003),
        ] {
            let rate = Rate { count, period: Duration::from_millis(millis) };
            assert_eq!(text.parse(), Ok(rate), "{text}");
            assert_eq!(rate.to_string().parse(), Ok(rate));
        }
    }

    #[test]
    fn a_wrong_or_ambiguous_rate_is_refused_with_the_cause() {
        for (text, cause) in [
            ("", "incomplete rate"),
            ("100", "incomplete rate"),
            ("100/", "needs a unit"),
            ("100/60", "needs a unit"),
            ("100/mnute", "did you mean \"minute\"?"),
            ("100/M", "write \"min\""),
            ("100/month", "calendar window"),
            ("1.000/day", "fraction or thousands"),
            ("1,5/s", "fraction or thousands"),
            ("0,500/s", "fraction or thousands"),
            ("10/1.5h", "is not whole"),
            ("10/min s", "needs a number"),
            ("-1/s", "not a whole number"),
            ("10k/s", "not a whole number"),
            ("99999999999999999999/s", "too large"),
            ("1/9999999999999d", "too long"),
        ] {
            let error = text.parse::<Rate>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
