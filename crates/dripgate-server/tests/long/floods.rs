//! Full-size floods and files, against default settings and under a memory cap.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::floods::{self, withstands};
use crate::support::{Launch, Upstream, Wire, rule};

/// One GiB of writable memory, past which the server would abort.
const CAP: &str = "-d 1048576";

fn stays_under(max_megabytes: u64, connections: usize, bytes: &[u8]) {
    let peak = withstands(&floods::gateway().ulimit(CAP).start(), connections, bytes);
    println!("    peak: {peak} MB");
    assert!(peak < max_megabytes);
}

#[test]
fn twelve_thousand_silent_connections() {
    stays_under(300, 12_000, b"");
}

#[test]
fn ten_thousand_requests_that_wait_for_their_upstream() {
    stays_under(600, 10_100, &floods::unanswered_request());
}

#[test]
fn a_quarter_million_unread_refusals() {
    stays_under(300, 2000, &floods::unread_streams("/banned"));
}

#[test]
fn sixty_thousand_unread_http2_downloads() {
    stays_under(300, 470, &floods::unread_streams("/download"));
}

#[test]
fn five_thousand_unread_http1_downloads() {
    stays_under(450, 5000, &floods::unread_download());
}

#[test]
fn ten_thousand_unfinished_headers() {
    stays_under(400, 10_000, &floods::unfinished_headers());
    stays_under(400, 10_000, &floods::unfinished_http2_headers());
}

#[test]
fn half_a_million_overrides_load_and_reload() {
    let rules = |size: u64| {
        let overrides = (0..500_000).map(|n| format!("u{n}.main='{}/day'\n", size + n % 9));
        rule("1/day") + "key = 'identity.user'\n[rule.overrides]\n" + &String::from_iter(overrides)
    };
    let server = Launch::rules(&rules(10)).ulimit(CAP).start();
    println!("    peak after loading: {} MB", server.peak_megabytes());
    for reload in 1..=2 {
        fs::write(server.path("limits.toml"), rules(10 + reload)).unwrap();
        server.wait_for_log("reloaded rules=", reload as usize);
        let inspected = server.api("inspect", json!({"rule": "all", "key": "u499999"})).json();
        assert_eq!(inspected["remaining"], 14 + reload);
    }
    println!("    peak after reloading: {} MB", server.peak_megabytes());
    assert!(server.peak_megabytes() < 200);
}

#[test]
fn a_busy_connection_to_a_name_is_replaced_so_that_dns_is_asked_again() {
    let upstream = Upstream::start();
    let url = format!("http://localhost:{}", upstream.port);
    let server = Launch::rules(&rule("1000/s")).listening().args(&["--upstream", &url]).start();
    let mut wire = Wire::to(server.gateway);
    let mut connection = || wire.exchange(&server.get("/")).json()["connection"].clone();
    let (first, deadline) = (connection(), Instant::now() + Duration::from_secs(60));
    assert_eq!(connection(), first);
    while connection() == first {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(100));
    }
}
