use std::io::Read;
use std::process::Stdio;

use serde_json::json;
use testkit::{Process, free_port, wait_for_port};

use crate::support::floods::{self, HEADERS, NEIGHBOUR, RST_STREAM, withstands};
use crate::support::{Call, Launch, Upstream, Wire, assert_says, binary, rule};

#[test]
fn silent_and_busy_connections_give_way_to_another_address() {
    for bytes in [Vec::new(), floods::unanswered_request()] {
        withstands(&floods::gateway().args(&["--max-connections", "50"]).start(), 100, &bytes);
    }
}

#[test]
fn unread_refusals_give_way() {
    let server = floods::gateway().args(&["--max-buffer-mib", "4"]).start();
    withstands(&server, 100, &floods::unread_streams("/banned"));
}

#[test]
fn unread_downloads_leave_files_for_health_checks_and_reloads() {
    let server = floods::gateway().ulimit("-n 1024").start();
    withstands(&server, 20, &floods::unread_streams("/download"));
}

#[test]
fn unread_downloads_and_unfinished_headers_are_bounded_in_total() {
    for bytes in
        [floods::unread_download, floods::unfinished_headers, floods::unfinished_http2_headers]
    {
        let server = floods::gateway().args(&["--max-buffer-mib", "4"]).start();
        withstands(&server, 100, &bytes());
        assert_says(&server.metrics(), "dripgate_connections_shed_total{listener=\"gateway\"}");
    }
}

#[test]
fn one_address_may_fill_the_cap_and_then_gives_up_idle_connections_first() {
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("100/day")).in_front_of(&upstream);
    let server = launch.args(&["--max-connections", "4"]).start();
    let stream = |mut wire: Wire| {
        wire.write(server.get("/events").to_text());
        assert_eq!(wire.head().status, 200);
        wire.chunk();
        wire
    };
    let [mut oldest, second, third] = [(); 3].map(|()| stream(Wire::to(server.gateway)));
    let mut idle = Wire::to(server.gateway);

    let first_guest = stream(Wire::from(NEIGHBOUR, server.gateway));
    assert_eq!(idle.bytes_until_closed(), 0);
    server.get("/").send().problem(503);
    assert_says(&server.metrics(), "dripgate_connections_refused_total{listener=\"gateway\"} 1");
    let second_guest = stream(Wire::from(NEIGHBOUR, server.gateway));
    assert_eq!(oldest.bytes_until_closed(), 0);
    // Both now hold as much.
    Wire::from(NEIGHBOUR, server.gateway).exchange(&server.get("/")).problem(503);

    upstream.ask("/release");
    for mut wire in [second, third, first_guest, second_guest] {
        assert_eq!(wire.chunk(), "data: second\n\n");
    }
}

#[test]
fn connections_between_requests_give_up_memory_before_any_download() {
    const SIZE: usize = 256 << 10;
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("9/day")).in_front_of(&upstream);
    let server = launch.args(&["--max-buffer-mib", "4"]).start();
    let download = |host| {
        let mut wire = Wire::from([127, 0, 1, host], server.gateway);
        wire.write(server.get(&format!("/download?size={SIZE}")).to_text());
        assert_eq!(wire.head().status, 200);
        wire.0.read_exact(&mut vec![0; SIZE]).unwrap();
        wire
    };
    let _kept: Vec<_> = (1..=150).map(download).collect();
    assert_says(&server.metrics(), "dripgate_connections_shed_total{listener=\"gateway\"}");
}

#[test]
fn an_http2_upload_keeps_its_slot_after_its_response() {
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("99/day")).in_front_of(&upstream);
    let server = launch.args(&["--max-connections", "4"]).start();
    let mut wire = Wire::to(server.gateway);
    wire.write(floods::preface());
    let answers = [1, 3, 5, 7, 9].map(|stream| {
        wire.write(floods::unfinished_upload(stream, "/early"));
        floods::next_frame(&mut wire, stream)
    });
    assert_eq!(answers, [HEADERS, HEADERS, HEADERS, HEADERS, RST_STREAM]);
    assert_eq!(Wire::from(NEIGHBOUR, server.gateway).exchange(&server.get("/")).status, 200);
}

#[test]
fn logs_that_nobody_reads_lose_lines_and_hold_up_nothing() {
    let (control, (_unread, pipe)) = (free_port(), std::io::pipe().unwrap());
    let mut command = binary();
    command.args(["serve", "--limit", "9/day", "--log-level", "debug", "--access-log", "-"]);
    command.args(["--control", &control.to_string()]);
    let mut server =
        Process::spawn(command.stdout(Stdio::from(pipe.try_clone().unwrap())).stderr(pipe));
    wait_for_port(control);

    let reset =
        Call::get(control, "/v1/reset").method("POST").header("Content-Type", "application/json");
    let reset = reset.body(json!({"rule": "default", "key": "alice"}).to_string());
    let judge = Call::get(control, "/v1/forward-auth").header("X-Forwarded-For", "192.0.2.1");
    let judge = judge.header("X-Forwarded-Method", "GET").header("X-Forwarded-Uri", "/");
    let mut wire = Wire::to(control);
    for (call, log) in [(reset, "events"), (judge, "access")] {
        for _ in 0..100 {
            wire.write(call.to_text().repeat(100));
            (0..100).for_each(|_| assert!([200, 429].contains(&wire.reply().status)));
        }
        let metrics = Call::get(control, "/metrics").send().text;
        let dropped = format!("dripgate_log_lines_dropped_total{{log=\"{log}\"}} ");
        assert!(!metrics.split_once(&dropped).unwrap().1.starts_with('0'), "{metrics}");
    }
    drop(wire);
    server.terminate();
    assert!(server.wait().success());
}
