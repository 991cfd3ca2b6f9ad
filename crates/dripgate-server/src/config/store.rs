//! Which store a command uses.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use dripgate::RateLimiter;
use dripgate::internal::listable_memory;
use dripgate::store::{Credentials, RedisStore, RedisStoreBuilder};
use parking_lot::Mutex;

use crate::files::Files;

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreOptions {
    /// Share the buckets through this Redis, Sentinel or Cluster [default: keep them in memory]
    #[arg(long, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,

    /// Read that URL from a file, which keeps its password out of the process list. Each new
    /// connection takes its login from the file again
    #[arg(long, env = "DRIPGATE_REDIS_FILE", value_name = "FILE")]
    // Lets an empty name through to `url`, whose error says what to do.
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    redis_file: Option<PathBuf>,

    /// What every Redis key begins with
    #[arg(long, env = "DRIPGATE_REDIS_PREFIX", value_name = "TEXT")]
    redis_prefix: Option<String>,

    /// How long a call waits for Redis before its rule's `on_outage` decides
    #[arg(long, env = "DRIPGATE_REDIS_TIMEOUT", value_name = "TIME", default_value = "250ms")]
    #[arg(value_parser = dripgate::parse_period)]
    redis_timeout: Duration,

    /// The most buckets in this process: all of them in memory, or what Redis last said of each
    #[arg(long, env = "DRIPGATE_MAX_BUCKETS", value_name = "N", default_value = "1000000")]
    max_buckets: NonZeroUsize,

    /// Ask Redis about a refused caller once a second, in place of every 100 ms during a flood
    #[arg(long, env = "DRIPGATE_LOCAL_FIRST_PASS")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    local_first_pass: bool,
}

/// A limiter, and words for its store that hold no secret.
pub(crate) struct OpenStore {
    pub(crate) limiter: RateLimiter,
    pub(crate) description: String,
    pub(crate) is_shared: bool,
}

/// The file of `--redis-file`, whose login may change while the server runs.
struct UrlFile {
    path: PathBuf,
    builder: RedisStoreBuilder,
    /// The last login that it held, and whether it still did when it was last read.
    last: Mutex<(Credentials, bool)>,
}

impl UrlFile {
    /// While the file is missing or half written, the last login is the best there is.
    fn credentials(&self) -> Credentials {
        let mut last = self.last.lock();
        let url = Files::default().read(&self.path);
        match url.and_then(|url| Ok(self.builder.credentials_in(&url)?)) {
            Ok(credentials) => *last = (credentials, true),
            Err(error) if std::mem::take(&mut last.1) => {
                let (file, error) = (self.path.display(), format!("{error:#}"));
                tracing::warn!(%file, %error, "--redis-file cannot be used; keeping its last login");
            }
            Err(_) => {}
        }
        last.0.clone()
    }
}

impl StoreOptions {
    /// An empty setting is most often a secret that did not arrive. Taking it for "no Redis" would
    /// silently give each instance a whole allowance of its own.
    pub(crate) fn url(&self) -> Result<Option<String>> {
        let (setting, url) = match (&self.redis_file, &self.redis) {
            (Some(path), _) if path.to_string_lossy().trim().is_empty() => {
                ("--redis-file or DRIPGATE_REDIS_FILE".to_owned(), String::new())
            }
            (Some(path), _) => {
                (format!("{} (--redis-file)", path.display()), Files::default().read(path)?)
            }
            (None, Some(url)) => ("--redis or REDIS_URL".to_owned(), url.clone()),
            (None, None) => return Ok(None),
        };
        ensure!(
            !url.trim().is_empty(),
            "{setting} is empty: supply a URL such as redis://cache:6379, \
             or remove the setting if each server should keep its own limits in memory"
        );
        Ok(Some(url.trim().to_owned()))
    }

    /// Tries Redis once. If it is out of reach, the limiter joins it later.
    pub(crate) async fn open(&self) -> Result<OpenStore> {
        let Some(url) = self.url()? else {
            let description = "memory (limits are not shared; --redis shares them)".to_owned();
            let limiter = RateLimiter::new(listable_memory(self.max_buckets.get()));
            return Ok(OpenStore { limiter, description, is_shared: false });
        };
        let mut builder = RedisStore::builder(&url)?.deadline(self.redis_timeout);
        if let Some(prefix) = &self.redis_prefix {
            builder = builder.prefix(prefix);
        }
        // A pipe can be read only once.
        if let Some(path) = self.redis_file.clone().filter(|path| path.is_file()) {
            let last = Mutex::new((builder.credentials_in(&url)?, true));
            let file = Arc::new(UrlFile { path, builder: builder.clone(), last });
            builder = builder.credentials(move || {
                let file = Arc::clone(&file);
                tokio::task::spawn_blocking(move || file.credentials())
            });
        }
        let store = builder.connect_or_join_later().await?;
        let description = store.to_string();
        let limiter = RateLimiter::new(store).with_max_known_buckets(self.max_buckets.get());
        let limiter = if self.local_first_pass { limiter.with_local_first_pass() } else { limiter };
        Ok(OpenStore { limiter, description, is_shared: true })
    }
}
