//! Draws what each algorithm admits of the same bursty traffic.
//!
//! `cargo run -p dripgate --example algorithm_chart > docs/images/algorithms.svg`

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, SystemTime};

use dripgate::{Algorithm, Limit, ManualClock, Policy, RateLimiter, Result};

const SECONDS: usize = 70;
const ROWS: [(Algorithm, &str); 5] = [
    (Algorithm::TokenBucket, "a burst of 10, then the rate"),
    (Algorithm::FixedWindow, "20 across a boundary"),
    (Algorithm::SlidingLog, "never over 10 in 10 s"),
    (Algorithm::SlidingCounter, "close to the log"),
    (Algorithm::LeakyBucket, "bursts queue, and leave evenly"),
];

/// A burst across a window's boundary, then steady overload, then one more burst.
fn offered(second: usize) -> usize {
    match second {
        9 | 10 | 62 => 12,
        30..50 => 3,
        _ => 0,
    }
}

/// How many calls go ahead in each second.
fn admitted(algorithm: Algorithm) -> Result<[usize; SECONDS]> {
    type Call = Pin<Box<dyn Future<Output = ()>>>;
    let (clock, context) = (ManualClock::new(), &mut Context::from_waker(Waker::noop()));
    let limiter = RateLimiter::in_memory().with_clock(clock.clone());
    let policy = Policy::new("chart", [Limit::new("limit", algorithm, "10/10s".parse()?)])?;
    let bucket = limiter.buckets().and(&policy, ());
    let (mut counts, mut waiting) = ([0; SECONDS], Vec::new());
    for second in 0..SECONDS {
        for call in 0..offered(second) {
            let now = Duration::from_secs_f64(second as f64 + call as f64 / offered(second) as f64);
            clock.set(SystemTime::UNIX_EPOCH + now);
            // The calls whose turn has come leave the queue.
            waiting.retain_mut(|call: &mut Call| call.as_mut().poll(context).is_pending());
            let mut reservation = bucket.blocking().queue(1)?;
            let decision = reservation.decision();
            let mut call: Call = Box::pin(async move { reservation.wait_for_turn().await });
            if call.as_mut().poll(context).is_pending() {
                waiting.push(call);
            }
            if let Some(count) = counts.get_mut((now + decision.delay()).as_secs() as usize) {
                *count += usize::from(decision.allowed());
            }
        }
    }
    Ok(counts)
}

fn main() -> Result<()> {
    let x = |second: usize| 220 + 9 * second;
    let bar = |second, floor: usize, count: usize, colour| {
        let (x, y, height) = (x(second), floor - 5 * count, 5 * count);
        if count > 0 {
            println!(r#"<rect x="{x}" y="{y}" width="8" height="{height}" fill="{colour}"/>"#);
        }
    };
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 460" font-family="sans-serif" font-size="13">"#
    );
    println!(r#"<rect width="870" height="460" fill="white"/>"#);
    println!(
        r#"<text x="16" y="26">Calls in each second under 10 per 10 s: offered in grey, admitted in blue</text>"#
    );
    for second in (0..=SECONDS).step_by(10) {
        let x = x(second);
        println!(r#"<path d="M{x} 44V430" stroke="gainsboro"/>"#);
        println!(r#"<text x="{x}" y="447" text-anchor="middle" fill="dimgray">{second} s</text>"#);
    }
    for (row, (algorithm, remark)) in ROWS.into_iter().enumerate() {
        let floor = 114 + 78 * row;
        println!(r#"<text x="16" y="{}" font-weight="bold">{algorithm}</text>"#, floor - 26);
        println!(r#"<text x="16" y="{}" fill="dimgray">{remark}</text>"#, floor - 8);
        println!(r#"<path d="M{} {floor}H{}" stroke="gray"/>"#, x(0), x(SECONDS));
        for (second, count) in admitted(algorithm)?.into_iter().enumerate() {
            bar(second, floor, offered(second), "lightgray");
            bar(second, floor, count, "royalblue");
        }
    }
    println!("</svg>");
    Ok(())
}
