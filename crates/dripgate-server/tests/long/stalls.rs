//! A spent and a banned caller get nothing, whatever holds Redis or the server up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;
use testkit::{Redis, wait_until};

use crate::support::{Dripgate, Launch, Wire, assert_says};

const RULES: &str = "
[[rule]]
name = 'spent'
limits.day = '100/30d'

[[rule]]
name = 'banned'
limits.second = '1/s'
ban = '1h'

[[rule]]
name = 'others'
limits.second = '1,000,000/s'
";

/// Runs `fault` while both callers keep trying on two servers with default settings.
fn nothing_passes_during(fault: impl FnOnce(&Redis, &[Dripgate; 2])) -> [Dripgate; 2] {
    let redis = Redis::start();
    let servers = [(); 2].map(|()| Launch::rules(RULES).args(&["--redis", &redis.url()]).start());
    let call = |rule, cost| json!({"rule": rule, "key": "alice", "cost": cost});
    assert_eq!(servers[0].api("consume", call("spent", 100)).status, 200);
    assert_eq!(servers[0].call("consume", &call("banned", 1)).statuses(), [200, 429]);
    let tries = servers.iter().flat_map(|it| ["spent", "banned"].map(|rule| (it, call(rule, 1))));
    let tries: Vec<_> = tries.collect();
    tries
        .iter()
        .for_each(|(server, call)| assert_eq!(server.api("consume", call.clone()).status, 429));

    let is_over = AtomicBool::new(false);
    let statuses: Vec<u16> = scope(|scope| {
        let callers = tries.iter().map(|(server, call)| {
            let (mut wire, call) = (Wire::to(server.control), server.call("consume", call));
            let is_over = &is_over;
            scope.spawn(move || {
                let next = || (!is_over.load(Relaxed)).then(|| wire.exchange(&call).status);
                std::iter::from_fn(next)
                    .inspect(|_| sleep(Duration::from_millis(1)))
                    .collect::<Vec<_>>()
            })
        });
        let callers: Vec<_> = callers.collect();
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| fault(&redis, &servers)));
        sleep(Duration::from_secs(1));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    println!("    {} calls were refused", statuses.len());
    assert!(statuses.iter().all(|&status| status == 429));
    servers
}

#[test]
fn a_stall_of_redis_pardons_nobody() {
    nothing_passes_during(|redis, servers| {
        for (outages, stall) in [(1, 600), (2, 3000)] {
            redis.freeze();
            sleep(Duration::from_millis(stall));
            redis.thaw();
            for server in servers {
                wait_until("the outage is over", || server.metrics().contains("store_degraded 0"));
                assert_says(&server.metrics(), &format!("store_outages_total {outages}"));
            }
        }
    });
}

#[test]
fn a_pause_of_the_server_is_no_outage() {
    let servers = nothing_passes_during(|_, [server, _]| {
        let is_over = AtomicBool::new(false);
        scope(|scope| {
            // These keep calls in flight, so that each pause catches some.
            for key in 0..8 {
                let call =
                    server.call("consume", &json!({"rule": "others", "key": key.to_string()}));
                let (mut wire, is_over) = (Wire::to(server.control), &is_over);
                scope.spawn(move || {
                    while !is_over.load(Relaxed) {
                        assert_eq!(wire.exchange(&call).json()["degraded"], false);
                    }
                });
            }
            for pause in [1000, 260, 240, 500, 1000] {
                sleep(Duration::from_millis(200));
                server.process.freeze();
                sleep(Duration::from_millis(pause));
                server.process.thaw();
            }
            is_over.store(true, Relaxed);
        });
    });
    assert_says(&servers[0].metrics(), "store_outages_total 0");
}

#[test]
fn nine_thousand_busy_connections_are_no_outage() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let servers = nothing_passes_during(|_, [server, _]| {
        let mut wires: Vec<_> = (0..9000).map(|_| Wire::to(server.control)).collect();
        let call =
            |key: usize| server.call("consume", &json!({"rule": "others", "key": key.to_string()}));
        for (key, wire) in wires.iter_mut().enumerate() {
            wire.write(call(key).to_text().repeat(8));
        }
        for wire in &mut wires {
            (0..8).for_each(|_| assert_eq!(wire.reply().status, 200));
        }
    });
    assert_says(&servers[0].metrics(), "store_outages_total 0");
}
