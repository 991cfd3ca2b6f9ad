use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::ConnectionInfo;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::connect::is_lasting;
use super::credentials::{Credentials, Provider};
use super::settings::{Address, Entry, Settings};
use super::topology::Topology;
use super::{RedisStore, url, watcher};
use crate::error::{Error, Result, quoted};
use crate::limit::check_period;
use crate::runtime;
use crate::store::DEFAULT_DEADLINE;

/// The settings of a [`RedisStore`], before it connects.
#[derive(Clone)]
#[must_use]
pub struct RedisStoreBuilder(Settings);

impl RedisStore {
    /// Starts from a URL.
    ///
    /// | URL | Names |
    /// |---|---|
    /// | `redis://user:password@host:6379/0` | One server, or any node of a Cluster |
    /// | `redis://a:6379,b:6379` | Several nodes of a Cluster |
    /// | `rediss://host?ca_cert=FILE&client_cert=FILE&client_key=FILE` | TLS; each file is optional |
    /// | `redis+sentinel://user:password@s1,s2:26379/service/0` | A service under Sentinel |
    /// | `unix:///run/redis.sock?user=NAME&pass=PASSWORD&db=0` | A Unix socket |
    ///
    /// In a Sentinel URL the login is that of the data nodes, and `sentinel_username` and
    /// `sentinel_password` are options. `rediss+sentinel://` uses TLS for both kinds of server,
    /// unless `sentinel_tls` says otherwise.
    ///
    /// # Errors
    ///
    /// If the URL is not one of these, or a file cannot be read.
    pub fn builder(url: &str) -> Result<RedisStoreBuilder> {
        let (entry, template) = url::parse(url)?;
        Ok(RedisStoreBuilder::new(entry, template))
    }

    /// Starts from the application's own client, with its address, login and TLS settings. The
    /// server may be part of a Cluster. The store opens connections of its own.
    pub fn from_client(client: &redis::Client) -> RedisStoreBuilder {
        let info = client.get_connection_info();
        RedisStoreBuilder::new(Entry::Seeds(vec![Address::of(info)]), info.clone())
    }

    /// Starts from the application's own Sentinel settings. `primary` has the login and TLS
    /// settings for the data nodes; its host and port are not used.
    pub fn from_sentinels(
        sentinels: impl IntoIterator<Item = ConnectionInfo>,
        service: &str,
        primary: ConnectionInfo,
    ) -> RedisStoreBuilder {
        let sentinels = sentinels.into_iter().collect();
        RedisStoreBuilder::new(Entry::Sentinels { sentinels, service: service.into() }, primary)
    }
}

impl RedisStoreBuilder {
    fn new(entry: Entry, template: ConnectionInfo) -> Self {
        let prefix = "rl:".into();
        Self(Settings { entry, template, provider: None, prefix, deadline: DEFAULT_DEADLINE })
    }

    /// What every key starts with: `rl:` by default. It may not contain braces.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self(Settings { prefix: prefix.into(), ..self.0 })
    }

    /// How long a call may take in all, before it counts as an outage: 250 ms by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self(Settings { deadline, ..self.0 })
    }

    /// Asks `provider` for the login of each new connection, in place of the URL's. That suits tokens
    /// that expire, and passwords that are rotated.
    ///
    /// During an outage it is asked about ten times a second for each node, so it should keep a token
    /// that is costly to get. If it fails, the node is unavailable until it succeeds. Its error is
    /// logged, and so must hold no secret.
    ///
    /// ```no_run
    /// # use dripgate::store::{Credentials, RedisStore};
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// # async fn example() -> dripgate::Result<()> {
    /// let store = RedisStore::builder("rediss://cache.example.com")?
    ///     .credentials(|| async { fetch_token().await.map(|token| Credentials::new("app", token)) })
    ///     .connect()
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials<F, E>(self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: fmt::Display,
    {
        let provider: Arc<Provider> = Arc::new(move || {
            let asking = provider();
            Box::pin(async move { asking.await.map_err(|error| error.to_string()) })
        });
        Self(Settings { provider: Some(provider), ..self.0 })
    }

    /// The logins in a newer version of this builder's URL, for a [provider](Self::credentials) to give.
    ///
    /// # Errors
    ///
    /// If the URL is not valid, or names other hosts, whose password these must not be sent.
    pub fn credentials_in(&self, url: &str) -> Result<Credentials> {
        let (entry, template) = url::parse(url)?;
        let hosts = |entry: &Entry| HashSet::<Address>::from_iter(entry.addresses());
        if hosts(&entry) != hosts(&self.0.entry) {
            return Err(Error::invalid("the Redis URL names other hosts than it did at the start"));
        }
        Ok(Credentials::of(&entry, &template))
    }

    /// Connects, checks the user's permissions, and tries the scripts.
    ///
    /// Each Tokio runtime that calls the store often gets connections of its own. The library's thread
    /// does the I/O of other calls.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, Redis cannot be reached, or it denies access.
    pub async fn connect(self) -> Result<RedisStore> {
        let (store, first_attempt) = self.start().await?;
        first_attempt.map(|()| store)
    }

    /// [`connect`](Self::connect) without async.
    ///
    /// # Errors
    ///
    /// As `connect`.
    pub fn connect_blocking(self) -> Result<RedisStore> {
        runtime::block_on(self.connect())
    }

    /// As [`connect`](Self::connect), but if Redis cannot be reached it gives a store that keeps
    /// trying. Until that succeeds, calls meet an outage.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, or Redis denies access.
    pub async fn connect_or_join_later(self) -> Result<RedisStore> {
        match self.start().await? {
            (_, Err(error)) if is_lasting(&error) => Err(error),
            (store, _) => Ok(store),
        }
    }

    /// The store, and the result of its first attempt to join.
    async fn start(self) -> Result<(RedisStore, Result<()>)> {
        check_period("the deadline", self.0.deadline).map_err(Error::invalid)?;
        if self.0.prefix.contains(|c: char| c == '{' || c == '}' || c.is_control()) {
            return Err(Error::invalid(format!(
                "the key prefix {} may not contain braces or control characters",
                quoted(&self.0.prefix)
            )));
        }
        let topology = Arc::new(Topology::new(self.0));
        let (report, first_attempt) = oneshot::channel();
        let mut watching = JoinSet::new();
        watching.spawn_on(watcher::run(topology.clone(), report), runtime::background());
        let store = RedisStore { topology, _watcher: Arc::new(watching) };
        Ok((store, first_attempt.await.map_err(Error::unavailable)?))
    }
}

impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStoreBuilder")
            .field("servers", &self.0.entry.to_string())
            .field("prefix", &self.0.prefix)
            .field("deadline", &self.0.deadline)
            .finish()
    }
}
