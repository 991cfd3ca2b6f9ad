//! The routes, their limits and their handlers.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRef, Path, State};
use axum::http::request::Parts;
use axum::middleware::from_fn;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};
use dripgate::http::{ClientAddress, Quota, QuotaResult, TrueCost};
use dripgate::tower::Limits;
use dripgate::{DAY, Limit, Policy, RateLimiter, SECOND};
use futures_util::stream;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::accounts::{self, User};

pub(crate) const FILE_BYTES: u64 = 1_000_000;

#[derive(Clone, FromRef)]
struct App {
    limits: Limits,
    policies: Arc<Policies>,
}

/// Those that the handlers apply by themselves.
#[derive(Deserialize)]
struct Policies {
    logins: Policy,
    bandwidth: Policy,
    events: Policy,
    invitations: Policy,
    mail: Policy,
}

pub(crate) fn router(limiter: RateLimiter) -> Result<Router, Box<dyn std::error::Error>> {
    let limits = Limits::new(limiter).behind(["10.0.0.0/8"])?;
    let policies = Arc::new(serde_json::from_str(include_str!("limits.json"))?);
    let source = |request: &Parts| Some(request.uri.path().to_owned());
    let ok = async || "ok";

    let members = Router::new()
        .route(
            "/files/{name}",
            get(download).route_layer(limits.limit("files", "1/day").per_quota(plan)?),
        )
        .route(
            "/summary",
            post(summary).route_layer(limits.limit("words", "99/day").estimate(9).per_user()?),
        )
        .route("/events", get(events))
        .route("/invitations", post(invite))
        .route_layer(from_fn(accounts::require_user));
    let api = Router::new()
        .route("/signup", post(ok).route_layer(limits.limit("signup", "2/hour").per_address()?))
        .route("/search", get(ok).route_layer(limits.limit("search", "3/s").per_user()?))
        .route(
            "/hooks/{source}",
            post(ok).route_layer(limits.limit("hooks", "4/min").per_key(source)?),
        )
        .route("/login/{name}", post(log_in))
        .merge(members);

    Ok(Router::new()
        .nest("/api", api)
        .layer(from_fn(accounts::authenticate))
        .layer(limits.limit("site", "100/s").per_address()?)
        .with_state(App { limits, policies }))
}

async fn plan(request: Parts) -> QuotaResult {
    let Some(user) = request.extensions.get::<User>() else { return Ok(None) };
    let count = accounts::downloads_a_day(user).await?;
    Ok(Some(Quota::new(&user.0, Limit::fixed_window("day", count, DAY))))
}

async fn log_in(
    State(app): State<App>,
    client: ClientAddress,
    Path(name): Path<String>,
) -> dripgate::Result<impl IntoResponse> {
    let tries = app.limits.limiter().bucket(&app.policies.logins, (client, name));
    Ok((tries.try_consume(1).await?.require()?, "check your mail"))
}

async fn summary(cost: TrueCost, text: String) -> String {
    cost.set(text.split_whitespace().count() as u64);
    text.lines().next().unwrap_or_default().to_owned()
}

async fn download(State(app): State<App>, Extension(User(name)): Extension<User>) -> Body {
    let file = tokio::io::repeat(b'x').take(FILE_BYTES);
    let bandwidth = app.limits.limiter().bucket(&app.policies.bandwidth, name);
    Body::from_stream(ReaderStream::new(bandwidth.throttle_bytes(file)))
}

async fn events(State(app): State<App>, Extension(User(name)): Extension<User>) -> Body {
    let events = stream::iter((1..=10).map(|number| format!("event {number}\n")));
    Body::from_stream(app.limits.limiter().bucket(&app.policies.events, name).throttle(events))
}

/// Waits a little for the mail provider's pace, which all users share.
async fn invite(
    State(app): State<App>,
    Extension(User(name)): Extension<User>,
) -> dripgate::Result<&'static str> {
    let own = app.limits.limiter().bucket(&app.policies.invitations, name);
    own.and(&app.policies.mail, ()).pay(1, 10 * SECOND).await?;
    Ok("sent")
}
