//! Runs scenarios with known answers against memory and a real Redis.
//!
//! Each line of a `.jsonl` file has a bucket's limits, and steps of the form
//! `[time, verb, cost, allowed, remaining, retry]` in microseconds. `DRIPGATE_VECTORS` names another
//! folder of such files.
#![cfg(feature = "redis")]

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use dripgate::store::RedisStore;
use dripgate::{Limit, MINUTE, ManualClock, Policy, RateLimiter};
use serde_json::{Value, json};

#[test]
fn memory_gives_every_known_answer() {
    run_all(RateLimiter::in_memory());
}

#[test]
fn redis_gives_every_known_answer() {
    let redis = testkit::Redis::start();
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect_blocking();
    run_all(RateLimiter::new(store.unwrap()));
}

fn run_all(limiter: RateLimiter) {
    let own = || [env!("CARGO_MANIFEST_DIR"), "tests", "vectors"].iter().collect();
    let folder = std::env::var_os("DRIPGATE_VECTORS").map_or_else(own, PathBuf::from);
    let clock = ManualClock::new();
    let limiter = limiter.with_clock(clock.clone());
    let mut scenarios = 0;
    for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "jsonl") {
            for line in std::fs::read_to_string(file).unwrap().lines().filter(|l| !l.is_empty()) {
                scenarios += 1;
                run(&limiter, &clock, scenarios, &serde_json::from_str(line).unwrap());
            }
        }
    }
    assert!(scenarios > 0, "{} holds no scenario", folder.display());
}

fn run(limiter: &RateLimiter, clock: &ManualClock, key: u32, scenario: &Value) {
    let limits = scenario["limits"].as_array().unwrap().iter().map(limit);
    let policy = Policy::new("vectors", limits).unwrap();
    let bucket = limiter.bucket(&policy, key);
    let bucket = bucket.blocking();
    for (number, step) in scenario["steps"].as_array().unwrap().iter().enumerate() {
        clock.set(SystemTime::UNIX_EPOCH + Duration::from_micros(step[0].as_u64().unwrap()));
        let cost = step[2].as_u64().unwrap_or(0);
        let decision = match step[1].as_str().unwrap() {
            "consume" => bucket.try_consume(cost).map(Some),
            "estimate" => bucket.estimate(cost).map(Some),
            "add" => bucket.add_tokens(cost).map(|()| None),
            "reset" => bucket.reset().map(|()| None),
            verb => panic!("unknown verb {verb}"),
        };
        if let Some(decision) = decision.unwrap() {
            let retry = decision.retry_after().map(|wait| wait.as_micros() as u64);
            let (allowed, remaining) = (decision.allowed(), decision.remaining());
            let answer = json!([step[0], step[1], cost, allowed, remaining, retry]);
            assert_eq!(answer, *step, "step {number} of {}", scenario["name"]);
        }
    }
}

fn limit(limit: &Value) -> Limit {
    let number = |field: &str| limit[field].as_u64().unwrap();
    let (name, capacity) = (limit["name"].as_str().unwrap(), number("capacity"));
    let period = Duration::from_micros(number("period_us"));
    match limit["algorithm"].as_str().unwrap() {
        "token-bucket" => {
            let bucket = Limit::token_bucket(name).capacity(capacity);
            match limit["refill"].as_str().unwrap() {
                "greedy" => bucket.refill_greedy(number("tokens"), period),
                _ => bucket.refill_intervally(number("tokens"), period),
            }
            .initial_tokens(number("initial"))
        }
        "fixed-window" => Limit::fixed_window(name, capacity, period),
        "sliding-log" => Limit::sliding_log(name, capacity, period),
        "sliding-counter" => Limit::sliding_counter(name, capacity, period),
        "leaky-bucket" => Limit::leaky_bucket(name, capacity, period),
        algorithm => panic!("unknown algorithm {algorithm}"),
    }
}
