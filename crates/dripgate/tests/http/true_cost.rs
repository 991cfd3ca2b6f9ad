//! A handler that reports what its request cost.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use actix_web::{App, test as actix, web};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use dripgate::http::TrueCost;
use dripgate::rules::Rule;
use dripgate::tower::RateLimitLayer;
use dripgate::{ManualClock, Policy, RateLimiter};
use futures_util::{FutureExt, StreamExt, stream};
use testkit::Redis;

use crate::route_limits::{actix_call, call, limiter, limits, on_redis};

const ANN: &[&str] = &["X-Verified: ann"];

fn tokens(limiter: &RateLimiter) -> RateLimitLayer {
    limits(limiter.clone()).limit("tokens", "1000/day").estimate(100).per_user().unwrap()
}

async fn used(limiter: &RateLimiter, name: &str, key: &str) -> u64 {
    let policy = Policy::new(name, ["1000/day".parse().unwrap()]).unwrap();
    1000 - limiter.bucket(&policy, key).estimate(0).await.unwrap().remaining()
}

async fn report(cost: TrueCost, Path(tokens): Path<u64>) -> &'static str {
    cost.set(tokens);
    "ok"
}

async fn read(app: &Router, path: &str) -> u16 {
    let response = call(app, path, ANN).await;
    let status = response.status().as_u16();
    to_bytes(response.into_body(), usize::MAX).await.unwrap();
    status
}

#[tokio::test]
async fn the_next_request_on_any_instance_finds_the_reported_cost() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let (one, two) = (on_redis(&redis, &clock).await, on_redis(&redis, &clock).await);
    let app = Router::new()
        .route("/{tokens}", get(report))
        .route("/silent", get(async |_: TrueCost| ()))
        .layer(tokens(&one));
    for (path, status, total) in [
        ("/7", 200, 7),
        ("/0", 200, 7),
        ("/silent", 200, 107),
        ("/850", 200, 957),
        ("/1", 429, 957),
    ] {
        assert_eq!((read(&app, path).await, used(&two, "tokens", "ann").await), (status, total));
    }
}

#[tokio::test]
async fn every_limit_with_an_estimate_hears_it_and_no_other() {
    let limiter = limiter();
    let limits = limits(limiter.clone());
    let app = Router::new()
        .route("/{tokens}", get(report))
        .layer(tokens(&limiter))
        .layer(limits.limit("calls", "1000/day").per_user().unwrap())
        .layer(limits.limit("budget", "1000/day").estimate(50).per_user().unwrap());
    read(&app, "/7").await;
    for (name, key, expected) in [("tokens", "ann", 7), ("calls", "ann", 1), ("budget", "ann", 7)] {
        assert_eq!(used(&limiter, name, key).await, expected, "{name}");
    }
}

#[tokio::test]
async fn a_stream_is_charged_its_last_report_also_if_the_caller_hangs_up() {
    let limiter = limiter();
    let handler = async |cost: TrueCost| {
        Body::from_stream(stream::iter(1..=3).map(move |piece| {
            cost.set(piece * 200);
            Ok::<_, Infallible>("piece")
        }))
    };
    let app = Router::new().route("/", get(handler)).layer(tokens(&limiter));
    let mut pieces = call(&app, "/", ANN).await.into_body().into_data_stream();
    pieces.next().await;
    drop(pieces);
    assert_eq!(used(&limiter, "tokens", "ann").await, 200);
    read(&app, "/").await;
    assert_eq!(used(&limiter, "tokens", "ann").await, 800);
}

#[tokio::test]
async fn work_that_outlives_its_request_is_charged_when_it_is_over() {
    let (limiter, kept) = (limiter(), Arc::new(Mutex::new(Vec::new())));
    let keep = |hangs: bool| {
        let kept = Arc::clone(&kept);
        get(async move |cost: TrueCost| {
            kept.lock().unwrap().push(cost);
            if hangs {
                std::future::pending().await
            }
        })
    };
    let app = Router::new().route("/slow", keep(true)).route("/accepted", keep(false));
    let app = app.layer(tokens(&limiter));
    assert!(call(&app, "/slow", ANN).now_or_never().is_none());
    read(&app, "/accepted").await;
    assert_eq!(used(&limiter, "tokens", "ann").await, 200);
    kept.lock().unwrap().drain(..).for_each(|cost| cost.set(300));
    assert_eq!(used(&limiter, "tokens", "ann").await, 600);
}

#[tokio::test]
async fn a_report_outranks_a_refund_and_an_exempt_caller_may_report_too() {
    let limiter = limiter();
    let rule = Rule::builder("tokens").limit("1000/day".parse().unwrap());
    let rule = rule.refund_on(["5xx"]).allow(["identity.user=root"]);
    let fail = async |cost: TrueCost| (cost.set(9), StatusCode::BAD_GATEWAY).1;
    let app = Router::new()
        .route("/early", get(async || StatusCode::BAD_GATEWAY))
        .route("/late", get(fail))
        .layer(limits(limiter.clone()).rule(rule).estimate(100).per_user().unwrap());
    assert_eq!([read(&app, "/early").await, read(&app, "/late").await], [502, 502]);
    assert_eq!(used(&limiter, "tokens", "ann").await, 9);
    assert_eq!(call(&app, "/late", &["X-Verified: root"]).await.status(), 502);
}

#[tokio::test]
async fn a_report_that_no_limit_would_hear_is_an_error_that_names_the_fix() {
    let calls = limits(limiter()).limit("calls", "9/day").per_user().unwrap();
    let response = call(&Router::new().route("/{n}", get(report)).layer(calls), "/7", ANN).await;
    assert_eq!(response.status(), 500);
    let body = to_bytes(response.into_body(), 999).await.unwrap();
    assert!(String::from_utf8_lossy(&body).contains("Call estimate"));
}

#[test]
fn an_actix_web_handler_reports_its_cost_even_as_it_fails() {
    actix_web::rt::System::new().block_on(async {
        let limiter = limiter();
        let limits = dripgate::actix::Limits::new(limiter.clone());
        let tokens = limits.limit("tokens", "1000/day").estimate(100).per_address().unwrap();
        let handler = async |cost: TrueCost, tokens: web::Path<u64>| {
            cost.set(*tokens);
            if *tokens < 9 { Ok("ok") } else { Err(actix_web::error::ErrorBadGateway("no")) }
        };
        let app = App::new().route("/{tokens}", web::get().to(handler).wrap(tokens));
        let app = actix::init_service(app).await;
        for (path, total) in [("/7", 7), ("/300", 307)] {
            actix::call_and_read_body(&app, actix_call(path, &[]).to_request()).await;
            assert_eq!(used(&limiter, "tokens", "10.0.0.1").await, total);
        }
    });
}
