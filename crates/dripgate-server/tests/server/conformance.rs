//! The corners of HTTP that a proxy must get right.

use std::io::Read;
use std::net::{Shutdown, TcpListener};
use std::thread::sleep;
use std::time::Duration;

use testkit::wait_until;

use crate::support::{Dripgate, Launch, Wire, gateway, rule};

const HIDDEN_REQUEST: &str = "GET /inner HTTP/1.1\r\nHost: a\r\n\r\n";

/// A gateway with one pool, whose upstream the test plays.
fn scripted() -> (Dripgate, TcpListener) {
    scripted_with(&[])
}

fn scripted_with(arguments: &[&str]) -> (Dripgate, TcpListener) {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", upstream.local_addr().unwrap());
    let launch = Launch::rules(&rule("999/day")).listening().env("DRIPGATE_THREADS", "1");
    (launch.args(&["--upstream", &url]).args(arguments).start(), upstream)
}

/// Sends a body without waiting to be asked. Returns the client's end and the upstream's.
fn expecting(server: &Dripgate, upstream: &TcpListener) -> (Wire, Wire) {
    let call = server.get("/").method("POST").header("Expect", "100-continue");
    let client = call.body(HIDDEN_REQUEST).begin();
    let mut served = Wire::over(upstream.accept().unwrap().0);
    served.skip_request_head();
    (client, served)
}

#[test]
fn a_transfer_coding_is_never_passed_on_unlabelled() {
    let (server, upstream) = gateway(&rule("9/day"));
    let upload = server.get("/").method("PUT").header("Transfer-Encoding", "gzip, chunked");
    upload.body("2\r\nhi\r\n0\r\n\r\n").send().problem(501);
    assert_eq!(upstream.ask("/seen"), serde_json::json!([]));
    server.get("/coded").send().problem(502);
}

#[test]
fn a_client_that_half_closes_gets_its_response() {
    let (server, upstream) = gateway(&rule("9/day"));
    let [mut upload, mut held] = [server.get("/").method("PUT").body("hi"), server.get("/hold")]
        .map(|call| {
            let wire = call.begin();
            wire.0.get_ref().shutdown(Shutdown::Write).unwrap();
            wire
        });
    assert_eq!(upload.reply().json()["body"], "hi");
    upstream.ask("/await_hold");
    upstream.ask("/release");
    assert_eq!(held.reply().json(), "released");
    assert_eq!(held.bytes_until_closed(), 0);
}

#[test]
fn a_client_that_hangs_up_in_a_queue_gives_its_place_up() {
    let leaky = "{ rate = '1/h', algorithm = 'leaky-bucket', queue = 1 }";
    let (server, _upstream) = gateway(&rule("?").replace("'?'", leaky));
    assert_eq!(server.get("/").send().status, 200);
    // A full queue would answer 429.
    for _ in 0..3 {
        wait_until("the queue has room", || {
            let mut wire = server.get("/").begin();
            wire.0.get_ref().shutdown(Shutdown::Write).unwrap();
            wire.bytes_until_closed() == 0
        });
    }
}

#[test]
fn an_upstream_can_refuse_a_body_before_it_is_sent() {
    let (server, _upstream) = gateway(&rule("999/day"));
    let call = server.get("/refuse").method("PUT").header("Expect", "100-continue");
    let call = call.header("Content-Length", "2");
    // A starved upstream may miss the second for which the gateway waits.
    wait_until("the refusal comes first", || call.begin().head().status == 413);
}

#[test]
fn a_refused_body_never_reaches_the_upstream() {
    let (server, upstream) = scripted();
    // The second refusal outlasts the gateway's wait for a 100.
    for pause in [Duration::ZERO, Duration::from_millis(1500)] {
        wait_until("the refusal comes first", || {
            let (mut client, mut served) = expecting(&server, &upstream);
            served.write("HTTP/1.1 401 No\r\nTransfer-Encoding: chunked\r\n\r\n");
            let head = client.head();
            if head.status == 100 {
                return false;
            }
            assert_eq!((head.status, head.header("connection")), (401, Some("close")));
            sleep(pause);
            served.write("2\r\nno\r\n0\r\n\r\n");
            assert_eq!([client.chunk(), client.chunk()], ["no", ""]);
            served.bytes_until_closed() == 0
        });
    }
}

#[test]
fn a_refusal_that_waits_for_the_body_is_cut_off() {
    let (server, upstream) = scripted_with(&["--client-timeout", "2s"]);
    wait_until("the refusal comes first", || {
        let (mut client, mut served) = expecting(&server, &upstream);
        served.write("HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\n");
        client.head().status == 403 && served.bytes_until_closed() == 0
    });
}

#[test]
fn a_late_refusal_that_waits_for_the_body_is_cut_off() {
    let (server, upstream) = scripted_with(&["--client-timeout", "3s"]);
    let call = server.get("/").method("POST").header("Expect", "100-continue");
    let mut client = call.header("Content-Length", "9").begin();
    let mut served = Wire::over(upstream.accept().unwrap().0);
    served.skip_request_head();
    assert_eq!(client.head().status, 100);
    served.write("HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\n");
    assert_eq!((client.head().status, served.bytes_until_closed()), (403, 0));
}

#[test]
fn a_connection_that_refused_a_body_too_late_is_not_used_again() {
    let (server, upstream) = scripted();
    let (mut client, mut served) = expecting(&server, &upstream);
    served.0.read_exact(&mut [0; HIDDEN_REQUEST.len()]).unwrap();
    served.write("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!([client.head().status, client.head().status], [100, 401]);
    let _next = server.get("/").begin();
    assert_eq!(served.bytes_until_closed(), 0);
}

#[test]
fn an_upstream_that_answers_as_it_reads_gets_the_body_without_asking() {
    let (server, upstream) = scripted();
    let (mut client, mut served) = expecting(&server, &upstream);
    served.write("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n");
    served.0.read_exact(&mut [0; HIDDEN_REQUEST.len()]).unwrap();
    served.write("ok");
    let reply = std::iter::repeat_with(|| client.reply()).find(|it| it.status != 100);
    assert_eq!(reply.unwrap().text, "ok");
}

#[test]
fn an_upstream_that_ignores_expect_still_gets_the_body() {
    let (server, _upstream) = gateway(&rule("9/day"));
    let call = server.get("/deaf").method("PUT").header("Expect", "100-continue");
    let mut wire = call.header("Content-Length", "2").begin();
    assert_eq!(wire.head().status, 100);
    wire.write("hi");
    assert_eq!(wire.reply().json()["body"], "hi");
}

#[test]
fn early_hints_arrive_ahead_of_their_response() {
    let (server, upstream) = gateway(&rule("9/day"));
    let mut wire = server.get("/hints").begin();
    let hints = wire.head();
    assert_eq!((hints.status, hints.header("link")), (103, Some("</a.css>; rel=preload")));
    upstream.ask("/release");
    assert_eq!(wire.reply().json(), "released");

    wire.write("GET /hints HTTP/1.0\r\n\r\n");
    assert_eq!(wire.head().status, 200);
}

#[test]
fn a_request_that_is_sent_again_still_gets_its_early_hints() {
    let (server, _upstream) = gateway(&rule("9/day"));
    let mut wire = Wire::to(server.gateway);
    wire.exchange(&server.get("/doom"));
    wire.write(server.get("/hints").to_text());
    assert_eq!(wire.head().status, 103);
}

#[test]
fn a_grpc_web_refusal_has_the_type_of_its_call() {
    let (server, _upstream) = gateway(&rule("1/day"));
    server.get("/").send();
    for kind in ["application/grpc-web+proto", "application/grpc-web-text"] {
        let refusal = server.get("/").method("POST").header("Content-Type", kind).send();
        assert_eq!(refusal.header("content-type"), Some(kind));
        assert_eq!(refusal.header("grpc-status"), Some("8"));
    }
}
