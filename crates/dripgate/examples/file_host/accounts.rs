//! Stands in for the application's database and its authentication.

use std::io;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use dripgate::http::Identity;

#[derive(Clone)]
pub(crate) struct User(pub(crate) Arc<str>);

/// Lets a request with no valid token through as anonymous, so that it still meets the limits.
pub(crate) async fn authenticate(mut request: Request, next: Next) -> Response {
    let token = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let name = match token {
        Some("Bearer ann-token") => "ann",
        Some("Bearer bob-token") => "bob",
        Some("Bearer cy-token") => "cy",
        _ => return next.run(request).await,
    };
    request.extensions_mut().insert(Identity::new().with("user", name));
    request.extensions_mut().insert(User(name.into()));
    next.run(request).await
}

pub(crate) async fn require_user(request: Request, next: Next) -> Result<Response, StatusCode> {
    request.extensions().get::<User>().ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(next.run(request).await)
}

pub(crate) async fn downloads_a_day(User(name): &User) -> io::Result<u64> {
    Ok(match &**name {
        "ann" => 1000,
        "bob" => 2,
        _ => 0,
    })
}
