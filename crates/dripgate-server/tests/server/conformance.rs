//! The corners of HTTP that a proxy must get right.

use std::net::Shutdown;

use testkit::wait_until;

use crate::support::{gateway, rule};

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
fn a_grpc_web_refusal_has_the_type_of_its_call() {
    let (server, _upstream) = gateway(&rule("1/day"));
    server.get("/").send();
    for kind in ["application/grpc-web+proto", "application/grpc-web-text"] {
        let refusal = server.get("/").method("POST").header("Content-Type", kind).send();
        assert_eq!(refusal.header("content-type"), Some(kind));
        assert_eq!(refusal.header("grpc-status"), Some("8"));
    }
}
