//! 5,000 calls at once.

use serde_json::json;

use super::{Launch, Wire};

/// Every connection is open before any request is sent, and every request before any reply is read.
pub fn two_servers_admit_exactly_the_limit(on_redis: impl Fn(Launch) -> Launch) {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    // One burst at a time keeps the test within common limits on open files.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let servers = [(); 2].map(|()| on_redis(Launch::new(&["--limit", "1000/day"])).start());
    let calls =
        servers.each_ref().map(|it| it.call("consume", &json!({"rule": "default", "key": "a"})));
    let mut wires: Vec<_> = (0..5000).map(|index| Wire::to(servers[index % 2].control)).collect();
    for (wire, call) in wires.iter_mut().zip(calls.iter().cycle()) {
        wire.write(call.to_text());
    }
    let replies: Vec<_> = wires.iter_mut().map(Wire::reply).collect();
    let count = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!([count(200), count(429)], [1000, 4000]);
    assert!(replies.iter().all(|reply| reply.json()["degraded"] == false));
}
