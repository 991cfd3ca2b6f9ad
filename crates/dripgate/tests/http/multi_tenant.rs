//! The multi-tenant example, as three instances that share nothing but one Redis.

#[path = "../../examples/multi_tenant/api.rs"]
mod api;

use std::net::{SocketAddr, TcpStream};
use std::thread;

use dripgate::store::RedisStore;
use dripgate::{MINUTE, ManualClock, RateLimiter};
use testkit::Redis;

use crate::adapters::serve;
use crate::client::{Reply, exchange, send};

fn log_in(instance: SocketAddr, tenant: &str, password: &str) -> Reply {
    let body = serde_json::json!({ "tenant": tenant, "password": password }).to_string();
    let headers = ["Content-Type: application/json", &format!("Content-Length: {}", body.len())];
    exchange(TcpStream::connect(instance).unwrap(), "POST /api/login", &headers, &body)
}

#[test]
fn each_limit_holds_across_three_instances() {
    let redis = Redis::start();
    // Time stands still, so that no token arrives while the requests are sent.
    let clock = ManualClock::new();
    let instance = |secret| {
        let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect();
        let limiter =
            RateLimiter::new(pollster::block_on(store).unwrap()).with_clock(clock.clone());
        serve(api::app(limiter, api::Accounts::new(secret, "sesame").unwrap()).unwrap())
    };
    let instances = [(); 3].map(|()| instance("the secret that all instances share"));
    let addresses = instances.each_ref().map(|(_, address)| *address);
    let passing = |each: usize, request: &str, token: &str| -> usize {
        let header = format!("Authorization: Bearer {token}");
        let passes = |address| {
            (0..each).filter(|_| send(address, request, &[&header]).status != 429).count()
        };
        thread::scope(|scope| {
            let callers = addresses.map(|address| scope.spawn(move || passes(address)));
            callers.into_iter().map(|caller| caller.join().unwrap()).sum()
        })
    };

    let (_forger, forger) = instance("a secret that somebody else made up");
    let forged = log_in(forger, "acme", "sesame").body;
    let free = log_in(addresses[0], "hobbyist", "sesame").body;
    let premium = log_in(addresses[1], "acme", "sesame").body;
    assert_eq!(addresses.map(|address| log_in(address, "acme", "guess").status), [401, 401, 429]);

    assert_eq!(passing(40, "GET /api/orders", &free), 100);
    assert_eq!(passing(40, "GET /api/orders", &forged), 100);
    assert_eq!(passing(350, "GET /api/orders", &premium), 1000);
    assert_eq!(passing(40, "GET /api/health", &free), 120);
}
