//! The keys that may sign a token: fixed, or followed at a URL.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use http::header::{ACCEPT, USER_AGENT};
use http::uri::PathAndQuery;
use http::{Request, StatusCode, Uri};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::net::Origin;

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// However many forged tokens arrive, the publisher is asked no more often than this.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_JWKS_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct VerifyingKey {
    id: Option<String>,
    pub(super) material: DecodingKey,
}

impl VerifyingKey {
    pub(super) fn may_have_signed(&self, header: &Header) -> bool {
        self.material.family() == header.alg.family()
            && (self.id.is_none() || header.kid.is_none() || self.id == header.kid)
    }
}

pub(super) struct KeySet {
    keys: ArcSwap<Vec<VerifyingKey>>,
    publisher: Option<Origin>,
    wanted: Arc<Notify>,
}

impl KeySet {
    fn new(keys: Vec<VerifyingKey>, publisher: Option<Origin>) -> Arc<Self> {
        Arc::new(Self { keys: ArcSwap::from_pointee(keys), publisher, wanted: Arc::default() })
    }

    pub(super) fn single(material: DecodingKey) -> Arc<Self> {
        Self::new(vec![VerifyingKey { id: None, material }], None)
    }

    pub(super) fn from_jwks(json: &[u8]) -> Result<Arc<Self>> {
        Ok(Self::new(parse_jwks(json)?, None))
    }

    /// Tries the publisher once, unless the `previous` keys came from it, and then keeps up with
    /// it for as long as the set lives.
    pub(super) async fn follow(publisher: Origin, previous: Option<&Arc<Self>>) -> Arc<Self> {
        let known = previous
            .filter(|set| set.publisher.as_ref().is_some_and(|it| it.url() == publisher.url()))
            .map_or_else(Vec::new, |set| set.current().to_vec());
        let set = Self::new(known, Some(publisher));
        if set.current().is_empty() {
            set.refresh().await;
        } else {
            set.ask_for_refresh();
        }
        tokio::spawn(keep_fresh(Arc::downgrade(&set), Arc::clone(&set.wanted)));
        set
    }

    pub(super) fn current(&self) -> arc_swap::Guard<Arc<Vec<VerifyingKey>>> {
        self.keys.load()
    }

    /// A publisher may add any kind of public key later.
    pub(super) fn may_fit(&self, algorithm: Algorithm) -> bool {
        match self.publisher {
            Some(_) => algorithm.family() != AlgorithmFamily::Hmac,
            None => self.current().iter().any(|key| key.material.family() == algorithm.family()),
        }
    }

    /// Called when no key verifies a token, since the publisher may have rotated its keys.
    pub(super) fn ask_for_refresh(&self) {
        self.wanted.notify_one();
    }

    async fn refresh(&self) {
        let Some(publisher) = &self.publisher else { return };
        let fetched = timeout(FETCH_TIMEOUT, fetch(publisher)).await.context("no answer in time");
        match fetched.flatten() {
            Ok(keys) => self.keys.store(Arc::new(keys)),
            Err(error) => {
                let (error, keys_kept) = (format!("{error:#}"), self.current().len());
                tracing::warn!(%publisher, error, keys_kept, "cannot fetch the JWKS");
                self.ask_for_refresh();
            }
        }
    }
}

async fn keep_fresh(set: Weak<KeySet>, wanted: Arc<Notify>) {
    loop {
        sleep(MIN_REFRESH_INTERVAL).await;
        let _due_either_way = timeout(REFRESH_INTERVAL, wanted.notified()).await;
        let Some(set) = set.upgrade() else { return };
        set.refresh().await;
    }
}

async fn fetch(publisher: &Origin) -> Result<Vec<VerifyingKey>> {
    let target: Option<PathAndQuery> = publisher.url().path_and_query().cloned();
    let request = Request::get(target.map_or_else(Uri::default, Uri::from))
        .header(ACCEPT, "application/json")
        .header(USER_AGENT, "dripgate")
        .body(String::new())?;
    let (status, body) = publisher.fetch(request, MAX_JWKS_BYTES).await?;
    ensure!(status == StatusCode::OK, "the answer was {status}");
    parse_jwks(&body)
}

/// Skips the keys that it cannot use, as RFC 7517 asks.
fn parse_jwks(json: &[u8]) -> Result<Vec<VerifyingKey>> {
    #[derive(Deserialize)]
    struct Jwks {
        keys: Vec<serde_json::Value>,
    }
    let jwks: Jwks = serde_json::from_slice(json)
        .ok()
        .context("expected a JSON Web Key Set, such as {\"keys\": [...]}")?;
    let keys: Vec<_> = (jwks.keys.iter())
        .filter_map(|jwk| Jwk::deserialize(jwk).ok())
        .filter(|jwk| matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature)))
        .filter_map(|jwk| {
            Some(VerifyingKey {
                material: DecodingKey::from_jwk(&jwk).ok()?,
                id: jwk.common.key_id,
            })
        })
        .collect();
    ensure!(!keys.is_empty(), "the key set holds no key for signatures");
    Ok(keys)
}
