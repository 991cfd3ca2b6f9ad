//! Hours of traffic, on paused time.

use std::net::SocketAddr;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::connect_info::MockConnectInfo;
use axum::http::Request;
use axum::response::Response;
use dripgate::{DAY, HOUR, ManualClock, RateLimiter, SECOND};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::app::{FILE_BYTES, router};

/// The application behind its proxy.
fn app() -> Router {
    let limiter = RateLimiter::in_memory().with_clock(ManualClock::following_tokio());
    router(limiter).unwrap().layer(MockConnectInfo(SocketAddr::from(([10, 0, 0, 1], 80))))
}

/// `caller` is a user's name, or the address of an anonymous client.
async fn send(app: &Router, caller: &str, request: &str, body: &str) -> Response {
    let (method, path) = request.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(path);
    let request = match caller.contains('.') {
        true => request.header("x-forwarded-for", caller),
        false => request.header("authorization", format!("Bearer {caller}-token")),
    };
    app.clone().oneshot(request.body(Body::from(body.to_owned())).unwrap()).await.unwrap()
}

async fn read(response: Response) -> usize {
    to_bytes(response.into_body(), usize::MAX).await.unwrap().len()
}

/// How many of six pass. The rest must get 429.
async fn passing(app: &Router, caller: &str, request: &str) -> usize {
    let mut passed = 0;
    for _ in 0..6 {
        match send(app, caller, request, "").await.status().as_u16() {
            200 => passed += 1,
            status => assert_eq!(status, 429),
        }
    }
    passed
}

#[tokio::test(start_paused = true)]
async fn each_route_counts_its_own_callers() {
    let app = app();
    assert_eq!(send(&app, "192.0.2.1", "GET /api/signup", "").await.status(), 405);
    for (caller, request, expected) in [
        ("192.0.2.1", "POST /api/signup", 2),
        ("192.0.2.2", "POST /api/signup", 2),
        ("ann", "GET /api/search", 3),
        ("bob", "GET /api/search", 3),
        ("192.0.2.1", "POST /api/hooks/git", 4),
        ("192.0.2.2", "POST /api/hooks/git", 0),
        ("192.0.2.1", "POST /api/login/ann", 3),
        ("192.0.2.2", "POST /api/login/ann", 3),
    ] {
        assert_eq!(passing(&app, caller, request).await, expected, "{caller}: {request}");
    }
    let refusal = send(&app, "192.0.2.1", "POST /api/login/ann", "").await;
    assert_eq!(refusal.headers()["retry-after"], "900");
    sleep(HOUR).await;
    assert_eq!(passing(&app, "192.0.2.1", "POST /api/signup").await, 2);
}

#[tokio::test(start_paused = true)]
async fn the_database_says_how_many_files_a_user_may_have() {
    let app = app();
    for _day in 0..2 {
        for (user, expected) in [("ann", 6), ("bob", 2), ("cy", 0)] {
            assert_eq!(passing(&app, user, "GET /api/files/a").await, expected, "{user}");
        }
        sleep(DAY).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_summary_costs_its_words() {
    let app = app();
    for (words, status) in [(2, 200), (80, 200), (10, 200), (1, 429)] {
        let response = send(&app, "ann", "POST /api/summary", &"word ".repeat(words)).await;
        assert_eq!(response.status(), status);
        read(response).await;
    }
}

#[tokio::test(start_paused = true)]
async fn downloads_share_a_users_bandwidth_and_events_keep_their_pace() {
    let (app, began) = (app(), Instant::now());
    let download = async || read(send(&app, "ann", "GET /api/files/a", "").await).await as u64;
    assert_eq!(tokio::join!(download(), download()), (FILE_BYTES, FILE_BYTES));
    assert_eq!(began.elapsed(), 19 * SECOND);

    read(send(&app, "ann", "GET /api/events", "").await).await;
    assert_eq!(began.elapsed(), 23 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn an_invitation_waits_for_the_mail_but_not_for_the_users_next_hour() {
    let (app, began) = (app(), Instant::now());
    assert_eq!(passing(&app, "ann", "POST /api/invitations").await, 5);
    assert_eq!(began.elapsed(), 4 * SECOND);
}
