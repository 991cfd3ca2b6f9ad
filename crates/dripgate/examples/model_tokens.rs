//! Meters a language model: 60 requests and 100,000 model tokens a minute for each user.
//!
//! `cargo run -p dripgate --example model_tokens`

use dripgate::{Limit, MINUTE, Policy, RateLimiter};

#[tokio::main]
async fn main() -> dripgate::Result<()> {
    let limiter = RateLimiter::in_memory();
    let model = Policy::new(
        "model",
        [
            Limit::token_bucket("requests").refill_greedy(60, MINUTE).counts_calls(),
            Limit::token_bucket("tokens").refill_greedy(100_000, MINUTE),
        ],
    )?;
    let bucket = limiter.bucket(&model, "alice");

    // The true cost of a completion is known only once it is over.
    for (estimate, actual) in [(40_000, 12_000), (40_000, 95_000), (1_000, 1_000)] {
        let hold = bucket.reserve(estimate).await?;
        if !hold.allowed() {
            let wait = hold.decision().retry_after().unwrap_or_default();
            println!("{estimate} tokens refused: the debt is paid off and they fit in {wait:.1?}");
            continue;
        }
        hold.settle(actual).await?;
        println!("{estimate} tokens reserved, {actual} used");
        for limit in bucket.inspect().await? {
            println!("  {} {} left", limit.remaining(), limit.name());
        }
    }
    Ok(())
}
