//! Guards a login by address and by account, and counts only the failures.
//!
//! `cargo run -p dripgate --example login_guard`

use std::net::Ipv6Addr;

use dripgate::{HOUR, Limit, MINUTE, Policy, RateLimiter};

#[tokio::main]
async fn main() -> dripgate::Result<()> {
    let limiter = RateLimiter::in_memory();
    let failures = [Limit::sliding_log("failures", 3, MINUTE)];
    let per_address = Policy::builder("login-address", failures).ban(15 * MINUTE).build()?;
    let per_account = Policy::new("login-account", [Limit::sliding_log("failures", 20, HOUR)])?;

    let passwords = ["right", "right", "right", "right", "wrong", "wrong", "wrong", "right"];
    for (host, password) in (1..).zip(passwords) {
        // Each attempt comes from another address, but one /64 is one key.
        let address = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host);
        // Charged before the password is checked, so that parallel guesses cannot slip through.
        let buckets = limiter.bucket(&per_address, address).and(&per_account, "alice@example.com");
        let attempt = buckets.reserve(1).await?;
        let decision = attempt.decision();
        if !decision.allowed() {
            println!("{password}: locked out for {:?}", decision.retry_after().unwrap_or_default());
        } else if password == "right" {
            attempt.cancel().await?;
            println!("{password}: signed in");
        } else {
            println!("{password}: {} more failures allowed", decision.remaining());
        }
    }
    Ok(())
}
