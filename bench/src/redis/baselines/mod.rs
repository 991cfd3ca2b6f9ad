//! The two usual ways to keep limits in Redis, each as lean as its design allows: packed
//! values, no write on a refusal, no timers, TCP_NODELAY, and one shared, pipelining connection.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, IntoConnectionInfo, RedisResult};

use super::work::{ACTUAL, ESTIMATE, LOG_SIZE, PLENTY, WINDOW, Work, log_period};
use crate::traffic::Allowance;

/// How long a bucket outlives the moment at which it is full again.
const TTL_MARGIN_MILLIS: u64 = 10_000;

#[derive(Clone)]
pub(crate) enum Connection {
    Standalone(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn open(url: &str, is_cluster: bool) -> RedisResult<Self> {
        let tcp = TcpSettings::default().set_nodelay(true);
        Ok(if is_cluster {
            let client = ClusterClient::builder([url]).tcp_settings(tcp).build()?;
            Self::Cluster(client.get_async_connection().await?)
        } else {
            let client = Client::open(url.into_connection_info()?.set_tcp_settings(tcp))?;
            let config = AsyncConnectionConfig::new().set_response_timeout(None);
            Self::Standalone(client.get_multiplexed_async_connection_with_config(&config).await?)
        })
    }

    async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> T {
        let reply = match self {
            Self::Standalone(connection) => connection.req_packed_command(command).await,
            Self::Cluster(connection) => connection.req_packed_command(command).await,
        };
        let reply = reply.and_then(redis::Value::extract_error).expect("Redis answers");
        T::from_redis_value(reply).expect("the reply has the expected type")
    }

    async fn load_script(&mut self, source: &str) -> Arc<str> {
        self.query::<String>(redis::cmd("SCRIPT").arg("LOAD").arg(source)).await.into()
    }
}

fn tokens_per_microsecond(allowance: &Allowance) -> f64 {
    allowance.refill as f64 / allowance.period.as_micros() as f64
}

/// One script call for each bucket, with one key for each limit: the design of Another Spring Rate
/// Limiter.
#[derive(Clone)]
pub(crate) struct ScriptPerCall {
    work: Work,
    /// The digests of the work's script and of the one that settles.
    scripts: [Arc<str>; 2],
    /// Each token bucket's capacity and rate, as the scripts read them.
    limits: Vec<[String; 2]>,
    log_period_millis: u64,
}

impl ScriptPerCall {
    pub(super) async fn new(
        connection: &mut Connection,
        work: Work,
        allowances: &[Allowance],
        keys: usize,
    ) -> Self {
        let source = match work {
            Work::FixedWindow => include_str!("fixed_window.lua").into(),
            Work::SlidingCounter => include_str!("sliding_counter.lua").into(),
            Work::SlidingLog => include_str!("sliding_log.lua").into(),
            Work::Quota => include_str!("quota.lua").into(),
            Work::Settle => {
                format!("local cost = {ESTIMATE}\n{}", include_str!("token_bucket.lua"))
            }
            _ => format!("local cost = 1\n{}", include_str!("token_bucket.lua")),
        };
        let scripts = [
            connection.load_script(&source).await,
            connection.load_script(include_str!("settle.lua")).await,
        ];
        let encode =
            |it: &Allowance| [it.capacity.to_string(), format!("{:e}", tokens_per_microsecond(it))];
        let (limits, log_period_millis) =
            (allowances.iter().map(encode).collect(), log_period(keys).as_millis() as u64);
        Self { work, scripts, limits, log_period_millis }
    }

    /// A call of a script, up to its arguments.
    fn command(&self, script: usize, key: &str, names: Range<usize>) -> Cmd {
        let mut command = Cmd::with_capacity(12, 256);
        command.arg("EVALSHA").arg(&*self.scripts[script]).arg(names.len());
        for name in names {
            command.arg(format!("script:{{{key}}}:{name}"));
        }
        command
    }

    async fn take_tokens(&self, connection: &mut Connection, key: &str, first_name: usize) -> bool {
        let mut command = self.command(0, key, first_name..first_name + self.limits.len());
        let (allowed, _remaining, _wait): (bool, u64, u64) =
            connection.query(command.arg(self.limits.as_flattened())).await;
        allowed
    }

    pub(super) async fn decide(&self, connection: &mut Connection, key: &str) -> bool {
        static MEMBERS: AtomicU64 = AtomicU64::new(0);
        let window_millis = WINDOW.as_millis() as u64;
        let mut command = match self.work {
            Work::Limits(_) => return self.take_tokens(connection, key, 0).await,
            // The two calls go at once, and nothing is refunded.
            Work::TwoRules | Work::SharedRule => {
                let (other, key_2) =
                    (&mut connection.clone(), if self.work == Work::TwoRules { key } else { "*" });
                let (first, second) = tokio::join!(
                    self.take_tokens(connection, key, 0),
                    self.take_tokens(other, key_2, 1)
                );
                return first && second;
            }
            Work::Settle => {
                let allowed = self.take_tokens(connection, key, 0).await;
                let mut settle = self.command(1, key, 0..1);
                return connection
                    .query(settle.arg(&self.limits[0][0]).arg(ESTIMATE - ACTUAL))
                    .await
                    && allowed;
            }
            Work::Quota => self.command(0, key, 0..2),
            _ => self.command(0, key, 0..1),
        };
        match self.work {
            Work::FixedWindow => command.arg(window_millis),
            Work::SlidingCounter => command.arg((PLENTY, window_millis * 1000, 2 * window_millis)),
            Work::SlidingLog => {
                command.arg((LOG_SIZE, self.log_period_millis, MEMBERS.fetch_add(1, Relaxed)))
            }
            _ => command.arg(&self.limits[0]).arg(PLENTY),
        };
        let (passed_or_count, _): (u64, i64) = connection.query(&command).await;
        (1..=PLENTY).contains(&passed_or_count)
    }
}

/// GET, compute here, then write only if nothing changed, and start over if something did: the
/// design of Bucket4j. A value is the time of its last write and then each limit's tokens.
#[derive(Clone)]
pub(crate) struct CompareAndSwap {
    connection: Connection,
    script: Arc<str>,
    allowances: Vec<Allowance>,
}

const SWAP_SCRIPT: &str = "
    if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
    return 1";

impl CompareAndSwap {
    pub(super) async fn new(mut connection: Connection, allowances: &[Allowance]) -> Self {
        let script = connection.load_script(SWAP_SCRIPT).await;
        Self { connection, script, allowances: allowances.to_vec() }
    }

    pub(super) async fn try_consume(&mut self, key: &str) -> bool {
        let key = format!("swap:{key}");
        loop {
            let mut read = Cmd::with_capacity(2, 64);
            let old: Option<Vec<u8>> = self.connection.query(read.arg("GET").arg(&key)).await;
            let Some((new, ttl)) = self.take_token(old.as_deref()) else { return false };
            let mut write = Cmd::with_capacity(7, 256);
            match &old {
                None => write.arg("SET").arg(&key).arg(new).arg("NX").arg("PX"),
                Some(old) => {
                    write.arg("EVALSHA").arg(&*self.script).arg(1).arg(&key).arg(old).arg(new)
                }
            };
            if self.connection.query(write.arg(ttl)).await {
                return true;
            }
        }
    }

    /// The value after taking a token, and its TTL in milliseconds; `None` if there is no token.
    fn take_token(&self, old: Option<&[u8]>) -> Option<(Vec<u8>, u64)> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_micros() as f64;
        let stored = old.map(|bytes| bytes.as_chunks().0);
        let mut new = Vec::with_capacity(8 * (1 + self.allowances.len()));
        new.extend(now.to_le_bytes());
        let mut until_full = 0f64;
        for (index, allowance) in self.allowances.iter().enumerate() {
            let (capacity, rate) = (allowance.capacity as f64, tokens_per_microsecond(allowance));
            let balance = stored.map_or(capacity, |numbers| {
                let [updated, tokens] = [0, index + 1].map(|at| f64::from_le_bytes(numbers[at]));
                capacity.min(tokens + (now - updated).max(0.0) * rate)
            }) - 1.0;
            if balance < 0.0 {
                return None;
            }
            new.extend(balance.to_le_bytes());
            until_full = until_full.max((capacity - balance) / rate);
        }
        Some((new, until_full as u64 / 1000 + TTL_MARGIN_MILLIS))
    }
}
