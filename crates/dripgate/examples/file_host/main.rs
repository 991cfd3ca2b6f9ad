//! A small file host with every kind of limit that an application needs, each beside its route.
//!
//! ```sh
//! cargo run -p dripgate --features axum,serde --example file_host
//! curl -i 127.0.0.1:3000/api/files/report -H 'Authorization: Bearer ann-token' -o /dev/null
//!
//! cargo test -p dripgate --features axum,serde --example file_host   # on paused time
//! ```

mod accounts;
mod app;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use dripgate::RateLimiter;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let app = app::router(RateLimiter::from_env().await?)?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    tracing::info!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
