//! A rate is refused with a clear error, or means what it says.

#![no_main]

use std::time::Duration;

use dripgate::{DAY, Limit, ManualClock, Policy, Rate, RateLimiter, parse_period};
use fuzz::assert_fit_to_print;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = parse_period(text) {
        assert_fit_to_print(&error);
    }
    match text.parse() {
        Ok(rate) => check(text, rate),
        Err(error) => assert_fit_to_print(&error),
    }
});

fn check(text: &str, rate: Rate) {
    assert_eq!(text.to_ascii_lowercase().parse(), Ok(rate));
    let digits: String = text.chars().filter(char::is_ascii_digit).collect();
    let count = rate.count.to_string();
    assert!(rate.count == 0 || digits.trim_start_matches('0').starts_with(&count));

    let is_in_range = (1..=1_000_000_000_000).contains(&rate.count)
        && (Duration::from_millis(1)..=DAY * 366).contains(&rate.period);
    let policy = text.parse::<Limit>().and_then(|limit| Policy::new("api", [limit]));
    assert_eq!(policy.is_ok(), is_in_range, "{policy:?}");
    let Ok(policy) = policy else { return };
    assert_eq!(rate.to_string().parse(), Ok(rate));

    let limiter = RateLimiter::in_memory().with_clock(ManualClock::new());
    let take_all = || limiter.bucket(&policy, "key").blocking().try_consume(rate.count).unwrap();
    assert!(take_all().allowed());
    assert_eq!(take_all().retry_after(), Some(rate.period));
}
