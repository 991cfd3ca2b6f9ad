//! Calls a paid API at an even pace and within a daily budget, however many instances run.
//!
//! `cargo run -p dripgate --features reqwest,calendar --example paid_api`
//!
//! With `REDIS_URL` set, instances share the pace and the budget.

use std::time::Instant;

use dripgate::outbound::Pacer;
use dripgate::{Calendar, Limit, Policy, RateLimiter, SECOND};
use reqwest_middleware::ClientBuilder;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let geocoder = Policy::new(
        "geocoder",
        [
            Limit::leaky_bucket("pace", 10, SECOND),
            // The provider bills by its own day.
            Limit::calendar_window("budget", 6, Calendar::Day, "America/Los_Angeles"),
        ],
    )?;
    let pacer = Pacer::new(RateLimiter::from_env().await?, geocoder).max_wait(2 * SECOND);
    let client =
        ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?).with(pacer).build();

    let (url, start) = (start_stand_in().await?, Instant::now());
    for call in 1..=8 {
        match client.get(&url).send().await {
            Ok(response) => println!("{call}: {} at {:.1?}", response.status(), start.elapsed()),
            Err(error) => println!("{call}: {error}"),
        }
    }
    Ok(())
}

/// A local server in place of the provider.
async fn start_stand_in() -> std::io::Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/geocode", listener.local_addr()?);
    let provider = axum::Router::new().fallback(async || "48.86, 2.35");
    tokio::spawn(axum::serve(listener, provider).into_future());
    Ok(url)
}
