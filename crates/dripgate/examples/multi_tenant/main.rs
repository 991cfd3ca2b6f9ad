//! A multi-tenant API whose limits hold across all of its instances.
//!
//! ```sh
//! export REDIS_URL=redis://127.0.0.1:6379 JWT_SECRET=$(openssl rand -hex 32) DEMO_PASSWORD=sesame
//! cargo run -p dripgate --features axum --example multi_tenant 127.0.0.1:3001   # and 3002, 3003
//!
//! TOKEN=$(curl -s 127.0.0.1:3001/api/login --json '{"tenant": "acme", "password": "sesame"}')
//! curl -i 127.0.0.1:3002/api/orders -H "Authorization: Bearer $TOKEN"
//! ```

mod api;

use std::env;
use std::net::SocketAddr;

use dripgate::RateLimiter;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let setting = |name| env::var(name).map_err(|_| format!("set {name}"));
    let accounts = api::Accounts::new(&setting("JWT_SECRET")?, &setting("DEMO_PASSWORD")?)?;
    let app = api::app(RateLimiter::from_env().await?, accounts)?;

    let address = env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    tracing::info!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
