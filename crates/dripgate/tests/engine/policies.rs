use std::time::Duration;

use dripgate::{Calendar, DAY, Limit, MINUTE, OnOutage, Policy, SECOND};

use crate::fixture::*;

#[test]
fn a_wrong_limit_is_an_error_that_names_the_value() {
    let bucket = || Limit::token_bucket("burst").refill_greedy(10, SECOND);
    for (limits, cause) in [
        (vec![], "no limits"),
        (vec![bucket(), bucket().named("BURST")], "two limits are named \"BURST\""),
        (vec![Limit::token_bucket("burst").capacity(5)], "needs a refill"),
        (vec![bucket().capacity(0)], "limit \"burst\": capacity is 0"),
        (vec![bucket().capacity(1_000_000_000_001)], "capacity is 1000000000001"),
        (vec![bucket().refill_greedy(0, SECOND)], "count per period is 0"),
        (vec![bucket().refill_greedy(1, Duration::ZERO)], "period is 0ns"),
        (vec![bucket().refill_greedy(1, 999 * MICROSECOND)], "period is 999µs"),
        (vec![bucket().refill_intervally(1, DAY * 367)], "period is 367d"),
        (vec![bucket().refill_greedy(1, Duration::MAX)], "from 1 ms to 366 days"),
        (vec![bucket().refill_greedy(1, SECOND / 3)], "whole microseconds"),
        (vec![bucket().initial_tokens(11)], "initial_tokens is 11, but must be from 0 to 10"),
        (vec![bucket().queue(5)], "queue is a setting of a leaky-bucket"),
        (vec![bucket().named("")], "name \"\""),
        (vec![bucket().named("a\r\nb")], "name \"a\\r\\nb\""),
        (vec![Limit::fixed_window("w", 0, MINUTE)], "count per period is 0"),
        (vec![Limit::fixed_window("w", 5, MINUTE).capacity(9)], "capacity is a setting of a token"),
        (vec![Limit::sliding_log("log", 100_001, DAY)], "use a sliding-counter"),
        (vec![Limit::calendar_window("c", 1, Calendar::Day, "Mars/Base")], "zone \"Mars/Base\""),
        ((0..33).map(|n| bucket().named(n.to_string())).collect(), "more than 32 limits"),
    ] {
        let error = Policy::new("api", limits).unwrap_err();
        assert!(error.is_invalid() && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_wrong_policy_setting_is_an_error_that_names_the_value() {
    let builder = |name| Policy::builder(name, [rate("1/s")]);
    for (builder, cause) in [
        (builder(""), "policy name \"\""),
        (builder("api").ban(Duration::ZERO), "ban is 0ns"),
        (builder("api").on_outage(OnOutage::Local { instances: 0 }), "instances is 0"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!("0/min".parse::<Limit>().unwrap_err().to_string().contains("\"0/min\""));
}

#[test]
fn the_most_extreme_limits_work() {
    const MOST: u64 = 1_000_000_000_000;
    on_every_store(|f| {
        let slowest = f.bucket([rate("1/366d").capacity(MOST)]);
        slowest.take(MOST).leaves(0);
        slowest.take(1).waits(DAY * 366);
        assert!(!slowest.blocking().consume(MOST, Duration::MAX).unwrap().allowed());

        let fastest = f.bucket([Limit::token_bucket("t").refill_greedy(MOST, SECOND / 1000)]);
        fastest.take(MOST).leaves(0);
        f.clock.advance(MICROSECOND);
        fastest.take(1).leaves(MOST / 1000 - 1);
    });
}
