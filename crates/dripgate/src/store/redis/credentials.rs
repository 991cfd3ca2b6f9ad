//! Logins that are asked for anew for each connection.

use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::{ConnectionInfo, RedisConnectionInfo};

use super::settings::{Address, Entry, Settings};
use crate::error::{Error, Result};

/// A login to Redis, as a [provider](super::RedisStoreBuilder::credentials) gives it. `Debug` shows
/// nothing of it.
#[derive(Clone)]
pub struct Credentials {
    nodes: Login,
    sentinels: Option<Login>,
}

#[derive(Clone)]
pub(super) struct Login {
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
}

impl Credentials {
    /// An ACL user's name, and its password or token.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        let nodes = Login { username: Some(username.into()), password: Some(password.into()) };
        Self { nodes, sentinels: None }
    }

    /// The default user's password.
    pub fn password(password: impl Into<String>) -> Self {
        Self { nodes: Login { username: None, password: Some(password.into()) }, sentinels: None }
    }

    /// Adds the sentinels' login. Without it, they get the one in the URL.
    #[must_use]
    pub fn with_sentinels(self, login: Self) -> Self {
        Self { sentinels: Some(login.nodes), ..self }
    }

    pub(super) fn of(entry: &Entry, template: &ConnectionInfo) -> Self {
        let sentinels = match entry {
            Entry::Sentinels { sentinels, .. } => sentinels.first().map(Login::of),
            Entry::Seeds(_) => None,
        };
        Self { nodes: Login::of(template), sentinels }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Login {
    fn of(info: &ConnectionInfo) -> Self {
        let login = info.redis_settings();
        Self {
            username: login.username().map(Into::into),
            password: login.password().map(Into::into),
        }
    }

    pub(super) fn put_in(self, info: ConnectionInfo) -> ConnectionInfo {
        // A name or a password cannot be unset, so the rest is copied.
        let old = info.redis_settings();
        let mut new = RedisConnectionInfo::default().set_db(old.db()).set_protocol(old.protocol());
        if let Some(username) = self.username {
            new = new.set_username(username);
        }
        if let Some(password) = self.password {
            new = new.set_password(password);
        }
        info.set_redis_settings(new)
    }
}

pub(super) type Provider =
    dyn Fn() -> BoxFuture<'static, Result<Credentials, String>> + Send + Sync;

impl Settings {
    pub(super) async fn for_node(&self, address: &Address) -> Result<ConnectionInfo> {
        self.log_in(self.node(address), |credentials| Some(credentials.nodes)).await
    }

    pub(super) async fn for_sentinel(&self, info: &ConnectionInfo) -> Result<ConnectionInfo> {
        self.log_in(info.clone(), |credentials| credentials.sentinels).await
    }

    async fn log_in(
        &self,
        info: ConnectionInfo,
        choose: fn(Credentials) -> Option<Login>,
    ) -> Result<ConnectionInfo> {
        let Some(provider) = &self.provider else { return Ok(info) };
        // A panic would end the task that reconnects, for good.
        let answer = AssertUnwindSafe(async { provider().await }).catch_unwind().await;
        let credentials = answer.unwrap_or_else(|_| Err("it panicked".into())).map_err(|why| {
            Error::unavailable(format!("the provider of Redis credentials failed: {why}"))
        })?;
        Ok(match choose(credentials) {
            Some(login) => login.put_in(info),
            None => info,
        })
    }
}
