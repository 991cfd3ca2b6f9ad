//! A verdict that travels in its response's body.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Waker};

use bytes::Bytes;
use dripgate::http::{Client, Gate, Request, VerdictBody};
use dripgate::store::RedisStore;
use dripgate::{MINUTE, RateLimiter};
use futures_util::stream;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Empty, StreamBody};
use pollster::block_on;
use testkit::{Redis, wait_until};

use crate::servers::on_both;

fn gate_on(redis: &Redis, settings: &str) -> Gate {
    let store = block_on(RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect());
    let rule =
        "[[rule]]\nname = 'all'\nmatch = '/**'\nkey = []\nlimits.a = '1000/day'\ncost = 10\n";
    Gate::new(RateLimiter::new(store.unwrap()), format!("{rule}{settings}").parse().unwrap())
}

fn used(gate: &Gate) -> u64 {
    let rule = gate.rules().get("all").unwrap().clone();
    let bucket = gate.limiter().bucket(rule.base_policy(), rule.key(&[""]));
    1000 - block_on(bucket.estimate(0)).unwrap().remaining()
}

/// The body of a response to an allowed request. That it is `Sync` lets users box it.
fn carried(
    gate: &Gate,
    frames: Vec<Frame<Bytes>>,
) -> VerdictBody<impl Body<Data = Bytes, Error = Infallible> + Unpin> {
    let verdict = block_on(gate.check(&Request::new("GET", "/", Client::Unknown)));
    let body = StreamBody::new(stream::iter(frames.into_iter().map(Ok)));
    let body = block_on(verdict.carry(Response::new(body))).into_body();
    let _: &(dyn Send + Sync) = &body;
    body
}

fn is_ready(body: &mut (impl Body + Unpin)) -> bool {
    Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn hello_costing(cost: &str) -> Vec<Frame<Bytes>> {
    let trailers = HeaderMap::from_iter([("x-used".parse().unwrap(), cost.parse().unwrap())]);
    vec![Frame::data("hello".into()), Frame::trailers(trailers)]
}

#[test]
fn only_the_last_frame_waits_for_the_settlement() {
    let redis = Redis::start();
    let gate = gate_on(&redis, "cost_header = 'x-used'");
    let mut body = carried(&gate, hello_costing("90"));
    redis.freeze();
    assert_eq!([is_ready(&mut body), is_ready(&mut body)], [true, false]);
    assert!(!body.is_end_stream());
    redis.thaw();
    assert!(block_on(body.frame()).unwrap().unwrap().is_trailers());
    assert_eq!(used(&gate), 90);
}

#[test]
fn trailers_count_before_the_end_of_a_declared_length() {
    let redis = Redis::start();
    let gate = gate_on(&redis, "cost_header = 'x-used'");
    let verdict = block_on(gate.check(&Request::new("GET", "/", Client::Unknown)));
    let mut frames = hello_costing("90");
    frames.insert(1, Frame::data(Bytes::new()));
    let body = StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>)));
    let response = Response::builder().header("content-length", 5).body(body).unwrap();
    let mut body = block_on(verdict.carry(response)).into_body();
    let mut next = || block_on(body.frame()).map(Result::unwrap);
    assert_eq!(next().unwrap().into_data().unwrap(), "hello");
    assert_eq!(used(&gate), 90);
    assert!(next().unwrap().is_trailers() && next().is_none());
}

#[test]
fn a_trailer_counts_after_a_length_of_zero() {
    assert_a_trailer_counts_after(Response::builder().header("content-length", 0));
    assert_a_trailer_counts_after(Response::builder());
}

fn assert_a_trailer_counts_after(head: http::response::Builder) {
    let redis = Redis::start();
    let gate = gate_on(&redis, "cost_header = 'x-used'");
    let verdict = block_on(gate.check(&Request::new("GET", "/", Client::Unknown)));
    let trailers = hello_costing("90").pop().unwrap().into_trailers().unwrap();
    let body = Empty::<Bytes>::new().with_trailers(std::future::ready(Some(Ok(trailers))));
    let response = block_on(verdict.carry(head.body(body).unwrap()));
    // With either length, a server would not ask for the trailer.
    assert!(response.headers().is_empty() && response.body().size_hint().exact().is_none());
    assert!(block_on(response.into_body().collect()).unwrap().trailers().is_some());
    assert_eq!(used(&gate), 90);
}

#[test]
fn a_settlement_goes_on_after_the_client_has_left() {
    let redis = Redis::start();
    let gate = gate_on(&redis, "cost_header = 'x-used'");
    let mut verdict = block_on(gate.check(&Request::new("GET", "/", Client::Unknown)));
    block_on(verdict.finish(200, &[("", ""); 0]));
    verdict.read_trailers(&[("x-used", "90")]);
    drop(verdict);
    wait_until("the charge is settled", || used(&gate) == 90);
}

#[test]
fn a_slot_is_held_until_the_body_ends_or_is_dropped() {
    let redis = Redis::start();
    let gate = gate_on(&redis, "limits.open = { in_flight = 2 }");
    let is_refused =
        || block_on(gate.check(&Request::new("GET", "/", Client::Unknown))).rejection().is_some();
    let [read, dropped] = [(); 2].map(|()| carried(&gate, hello_costing("")));
    assert!(is_refused());
    block_on(read.collect()).unwrap();
    let _next = carried(&gate, hello_costing(""));
    assert!(is_refused());
    drop(dropped);
    // Each of these verdicts is dropped just before the next is asked for.
    assert!((0..50).all(|_| !is_refused()));
}

#[test]
fn the_middleware_frees_a_slot_with_each_response() {
    on_both("[[rule]]\nname = 'all'\nmatch = '/**'\nlimits.in_flight = 1", |server| {
        assert_eq!(server.repeat(3, "GET /", &[]), [200; 3]);
        let peer = Client::Peer(server.address.ip());
        let _holder = block_on(server.gate.check(&Request::new("GET", "/", peer)));
        assert_eq!(server.send("GET /", &[]).status, 429);
    });
}

#[test]
fn a_verdict_holds_its_slot_from_its_turn_until_it_is_dropped() {
    let clock = dripgate::ManualClock::new();
    let rules = "[[rule]]\nname = 'all'\nmatch = '/**'\nkey = []\nlimits.in_flight = 1\n\
                 limits.pace = { rate = '5/s', algorithm = 'leaky-bucket' }";
    let gate =
        Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules.parse().unwrap());
    let check = || block_on(gate.check(&Request::new("GET", "/", Client::Unknown)));
    drop(check());
    let mut queued = check();
    assert!(!queued.delay().is_zero());
    clock.advance(MINUTE);
    block_on(queued.wait_or_reject());
    clock.advance(MINUTE);
    assert!(check().rejection().is_some());
    drop(queued);
    assert!(check().rejection().is_none());
}
