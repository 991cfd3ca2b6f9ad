use std::io::Read;
use std::thread::sleep;
use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use testkit::wait_until;

use crate::support::floods::{self, HEADERS, RST_STREAM};
use crate::support::{Dripgate, Launch, Upstream, Wire, assert_says, gateway, rule};

fn impatient(flags: &[&str]) -> (Dripgate, Upstream) {
    let upstream = Upstream::start();
    let launch = Launch::rules(&rule("100000/day")).in_front_of(&upstream);
    (launch.args(&["--client-timeout", "2s"]).args(flags).start(), upstream)
}

#[test]
fn oversized_headers_and_api_bodies_are_refused() {
    let (server, _upstream) = gateway(&rule("9/day"));
    for call in [server.get("/"), server.control("/healthz")] {
        assert_eq!(call.clone().header("Cookie", &"x".repeat(60_000)).send().status, 200);
        assert_eq!(call.header("Cookie", &"x".repeat(1 << 20)).send().status, 431);
    }
    let consume = server.call("consume", &json!({"rule": "all", "key": "x".repeat(1 << 20)}));
    assert_says(&consume.send().problem(413).to_string(), "64 KiB");
    let chunked = consume.clone().header("Transfer-Encoding", "chunked");
    chunked.body(format!("100000\r\n{}", " ".repeat(1 << 20))).send().problem(413);
    consume.header("Content-Length", "1000000000").body("{").send().problem(413);
}

#[test]
fn a_client_that_stalls_while_it_sends_is_cut_off() {
    let (server, _upstream) = impatient(&["--idle-timeout", "2s"]);
    let mut silent = Wire::to(server.gateway);
    let mut silent_http2 = Wire::to(server.gateway);
    silent_http2.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    let mut idle = server.get("/").begin();
    let mut half_head = Wire::to(server.gateway);
    half_head.write("GET / HTTP/1.1\r\nHost: a\r\n");
    let half_bodies = [server.get("/").method("PUT"), server.call("consume", &json!({}))]
        .map(|call| call.header("Content-Length", "9").body("{").begin());

    for mut wire in half_bodies.into_iter().chain([half_head]) {
        wire.reply().problem(408);
    }
    assert_eq!(idle.reply().status, 200);
    assert_eq!([silent.bytes_until_closed(), idle.bytes_until_closed()], [0, 0]);
    silent_http2.bytes_until_closed();
}

#[test]
fn an_upload_that_stalls_after_its_response_is_cut_off() {
    let (server, _upstream) = impatient(&[]);
    let mut http1 = server.get("/early").method("PUT").header("Content-Length", "9").begin();
    let mut http2 = Wire::to(server.gateway);
    http2.write([floods::preface(), floods::unfinished_upload(1, "/early")].concat());
    assert_eq!([(); 2].map(|()| floods::next_frame(&mut http2, 1)), [HEADERS, RST_STREAM]);
    assert_eq!(http1.reply().status, 401);
    assert_eq!(http1.bytes_until_closed(), 0);
}

#[test]
fn a_client_that_stops_reading_loses_its_connection() {
    let (server, _upstream) = impatient(&["--max-connections", "1"]);
    let mut stuck = server.get("/download?size=1073741824").begin();
    assert_eq!(stuck.head().status, 200);
    wait_until("its slot is free", || server.get("/").send().status == 200);
    assert!(stuck.bytes_until_closed() < 1 << 30);
}

#[test]
fn a_quiet_stream_and_a_steady_upload_outlast_every_timeout() {
    let (server, upstream) = impatient(&["--idle-timeout", "2s", "--upstream-timeout", "2s"]);
    let mut events = server.get("/events").begin();
    events.head();
    events.chunk();
    let mut upload = server.get("/").method("PUT").header("Content-Length", "30").begin();
    for _ in 0..30 {
        upload.write("x");
        sleep(Duration::from_millis(100));
    }
    assert_eq!(upload.reply().status, 200);
    upstream.ask("/release");
    assert_eq!(events.chunk(), "data: second\n\n");
}

#[test]
fn a_malformed_body_is_the_clients_fault_and_earns_no_refund() {
    let (server, _upstream) = gateway(&(rule("1/day") + "refund_on = ['5xx']"));
    let call = server.get("/").method("PUT").header("Transfer-Encoding", "chunked");
    assert_eq!(call.body("2\r\nhi\r\nnonsense\r\n").statuses(), [400, 429]);
}

#[test]
fn a_slow_but_steady_reader_is_not_cut_off() {
    let (server, _upstream) = impatient(&[]);
    let mut wire = server.get("/download?size=16777216").header("Connection", "close").begin();
    wire.head();
    for _ in 0..64 {
        wire.0.read_exact(&mut [0; 20 << 10]).unwrap();
        sleep(Duration::from_millis(50));
    }
    assert_eq!(wire.bytes_until_closed(), (16 << 20) - 64 * (20 << 10));
}

#[tokio::test]
async fn a_paused_http2_stream_is_reset_and_its_neighbours_go_on() {
    let (server, upstream) = impatient(&[]);
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", server.gateway)).await.unwrap();
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let mut get = |path| {
        sender.send_request(Request::get(format!("http://a{path}")).body(String::new()).unwrap())
    };
    let paused = get("/download?size=67108864").await.unwrap();
    let events = get("/events").await.unwrap();
    // Twice the client timeout, and more than the grace that a closing connection gets after it.
    tokio::time::sleep(Duration::from_secs(4)).await;
    upstream.ask("/release");
    assert!(events.collect().await.unwrap().to_bytes().ends_with(b"second\n\n"));
    assert!(paused.collect().await.is_err());
}

#[test]
fn a_quiet_stream_whose_client_has_left_is_closed() {
    let (server, _upstream) = impatient(&[]);
    let mut events = server.get("/events").begin();
    events.head();
    events.chunk();
    events.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(events.bytes_until_closed(), 0);
}
