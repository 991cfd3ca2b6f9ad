//! The routes, and the tokens that say which tenant is calling on which plan.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{get, post};
use axum::{Json, Router};
use dripgate::RateLimiter;
use dripgate::http::Identity;
use dripgate::rules::RulesError;
use dripgate::tower::RateLimitLayer;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};

pub(crate) fn app(limiter: RateLimiter, accounts: Accounts) -> Result<Router, RulesError> {
    let accounts = Arc::new(accounts);
    let verifier = Arc::clone(&accounts);
    let limits = RateLimitLayer::new(limiter, include_str!("limits.toml").parse()?).identify(
        move |request| {
            let claims = verifier.verify(&request.headers)?;
            Some(Identity::new().with("tenant", claims.sub).with_tier(claims.plan))
        },
    );
    Ok(Router::new()
        .route("/api/health", get(async || "ok"))
        .route("/api/login", post(login))
        .route("/api/orders", get(orders))
        .layer(limits)
        .with_state(accounts))
}

/// Stands in for a database: two tenants, who share a password.
pub(crate) struct Accounts {
    signing_key: EncodingKey,
    verifying_key: DecodingKey,
    password: String,
}

#[derive(Clone, Deserialize, Serialize)]
struct Claims {
    sub: String,
    plan: String,
    exp: u64,
}

impl Accounts {
    pub(crate) fn new(secret: &str, password: &str) -> jsonwebtoken::errors::Result<Self> {
        Ok(Self {
            signing_key: EncodingKey::from_secret(secret.as_bytes())?,
            verifying_key: DecodingKey::from_secret(secret.as_bytes())?,
            password: password.to_owned(),
        })
    }

    fn issue(&self, Login { tenant, password }: Login) -> Option<String> {
        let plan = match tenant.as_str() {
            "acme" if password == self.password => "premium",
            "hobbyist" if password == self.password => "free",
            _ => return None,
        };
        let exp = jsonwebtoken::get_current_timestamp() + 3600;
        let claims = Claims { sub: tenant, plan: plan.to_owned(), exp };
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing_key).ok()
    }

    fn verify(&self, headers: &HeaderMap) -> Option<Claims> {
        let token = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")?;
        let validation = Validation::new(Algorithm::HS256);
        jsonwebtoken::decode(token, &self.verifying_key, &validation).ok().map(|token| token.claims)
    }
}

#[derive(Deserialize)]
struct Login {
    tenant: String,
    password: String,
}

async fn login(
    State(accounts): State<Arc<Accounts>>,
    Json(login): Json<Login>,
) -> Result<String, StatusCode> {
    accounts.issue(login).ok_or(StatusCode::UNAUTHORIZED)
}

async fn orders(
    State(accounts): State<Arc<Accounts>>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    let claims = accounts.verify(&headers).ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(format!("no orders yet for {}\n", claims.sub))
}
