//! The two usual ways to keep token buckets in Redis, each as lean as its design allows: packed
//! values, no write on a refusal, no timers, TCP_NODELAY, and one shared, pipelining connection.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, IntoConnectionInfo, RedisResult};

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

/// One script call per decision, with one key per limit: the design of Another Spring Rate Limiter.
#[derive(Clone)]
pub(crate) struct ScriptPerCall {
    connection: Connection,
    script: Arc<str>,
    /// Each limit's capacity and rate, as the script reads them.
    limits: Vec<[String; 2]>,
}

impl ScriptPerCall {
    pub(super) async fn new(mut connection: Connection, allowances: &[Allowance]) -> Self {
        let script = connection.load_script(include_str!("script_per_call.lua")).await;
        let encode =
            |it: &Allowance| [it.capacity.to_string(), format!("{:e}", tokens_per_microsecond(it))];
        Self { connection, script, limits: allowances.iter().map(encode).collect() }
    }

    pub(super) async fn try_consume(&mut self, key: &str) -> bool {
        let mut command = Cmd::with_capacity(12, 256);
        command.arg("EVALSHA").arg(&*self.script).arg(self.limits.len());
        for limit in 0..self.limits.len() {
            command.arg(format!("script:{{{key}}}:{limit}"));
        }
        command.arg(self.limits.as_flattened());
        let (allowed, _remaining, _wait): (bool, u64, u64) = self.connection.query(&command).await;
        allowed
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
