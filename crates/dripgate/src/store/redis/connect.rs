//! Asks questions on a connection, and describes its failures.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, ErrorKind, RedisError, Value};

use super::clock::NodeClock;
use super::settings::Address;
use crate::error::{Error, Result};
use crate::runtime::Deadline;

/// A connection to one server.
#[derive(Clone)]
pub(super) struct Connection {
    inner: MultiplexedConnection,
    pub(super) address: Address,
    /// Each connection has its own, since the same address may lead to another server next time.
    pub(super) clock: Arc<NodeClock>,
}

/// Gives up on a server that takes longer than `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    address: &Address,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    Deadline::new(limit).wait_for(work).await.ok_or_else(|| silent(address, limit))?
}

/// The first answer from any server, or else the most telling error.
pub(super) async fn first_answer<T>(
    questions: impl Iterator<Item = impl Future<Output = Result<T>>>,
) -> Result<T> {
    let mut pending: FuturesUnordered<_> = questions.collect();
    let mut errors = Vec::new();
    while let Some(result) = pending.next().await {
        match result {
            Ok(answer) => return Ok(answer),
            Err(error) => errors.push(error),
        }
    }
    Err(most_telling(errors))
}

/// A wrong setting or password says more than a server that is down.
pub(super) fn most_telling(errors: Vec<Error>) -> Error {
    let telling = errors.into_iter().max_by_key(is_lasting);
    telling.unwrap_or_else(|| Error::invalid("no Redis server is named"))
}

/// Whether waiting for Redis cannot help.
pub(super) fn is_lasting(error: &Error) -> bool {
    error.is_access_denied() || !error.is_unavailable()
}

/// Once the store has started, whatever keeps it from Redis is an outage to calls.
pub(super) fn as_outage(error: Error) -> Error {
    if error.is_unavailable() { error } else { Error::unavailable(error) }
}

pub(super) fn silent(address: &Address, limit: Duration) -> Error {
    unavailable(address, format!("no answer within {limit:?}"))
}

pub(super) fn unavailable(address: &Address, cause: impl Display) -> Error {
    Error::unavailable(format!("Redis at {address}: {cause}"))
}

pub(super) fn describe(address: &Address, error: &RedisError) -> Error {
    let denied = |why: &dyn Display| Error::denied(format!("Redis at {address} {why}"));
    match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) | (_, Some("WRONGPASS")) => {
            denied(&"rejects the user name or password")
        }
        (_, Some("NOAUTH")) => needs_password(address),
        (_, Some("NOPERM")) => denied(&format!("denies a permission: {error}")),
        (_, Some("CLUSTERDOWN")) => unavailable(
            address,
            "it answers CLUSTERDOWN, as every node does while any shard has no primary, \
             unless cluster-require-full-coverage is no",
        ),
        _ => network_failure(address, error).unwrap_or_else(|| unavailable(address, error)),
    }
}

/// A common failure in words of our own, so that the system's can be its source and not repeat them.
fn network_failure(address: &Address, error: &RedisError) -> Option<Error> {
    use std::io::ErrorKind::{
        BrokenPipe, ConnectionAborted, ConnectionRefused, ConnectionReset, HostUnreachable,
        NetworkUnreachable, UnexpectedEof,
    };
    // The `redis` crate gives the `Arc` around its cause as the source.
    let shared = std::error::Error::source(error)?;
    let shared: &Arc<dyn std::error::Error + Send + Sync> = shared.downcast_ref()?;
    let cause: &std::io::Error = shared.downcast_ref()?;
    let words = match cause.kind() {
        ConnectionRefused => "nothing accepts connections there",
        BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => {
            "the connection is lost"
        }
        HostUnreachable | NetworkUnreachable => "it cannot be reached from this machine",
        _ => return None,
    };
    let copy = match cause.raw_os_error() {
        Some(code) => std::io::Error::from_raw_os_error(code),
        None => std::io::Error::new(cause.kind(), cause.to_string()),
    };
    Some(unavailable(address, words).with_source(copy))
}

/// The codes with which a server turns a command away before it changes anything.
const REFUSALS: [&str; 8] =
    ["OOM", "READONLY", "MISCONF", "NOREPLICAS", "LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN"];

/// The code, if the server takes no writes for now. From a script, Redis 6.2 has it only in the text.
pub(super) fn refusal_code(error: &RedisError) -> Option<&'static str> {
    let text = error.detail().unwrap_or_default();
    // Under cluster-allow-reads-when-down a script starts, and its first write fails with a plain ERR.
    if text.contains("while the cluster is down") {
        return Some("CLUSTERDOWN");
    }
    REFUSALS
        .into_iter()
        .find(|code| error.code() == Some(code) || text.contains(&format!("-{code} ")))
}

/// Whether the server lacks a command, or something that a script uses. The code cannot tell: a proxy
/// whose server is down says ERR too.
pub(super) fn is_unsupported(error: &RedisError) -> bool {
    const SIGNS: [&str; 6] =
        ["script", "unknown command", "unsupported", "not supported", "not allowed", "disabled"];
    let text = error.detail().unwrap_or_default().to_ascii_lowercase();
    error.code() == Some("ERR")
        && refusal_code(error).is_none()
        && SIGNS.iter().any(|sign| text.contains(sign))
}

pub(super) fn needs_password(address: &Address) -> Error {
    Error::denied(format!("Redis at {address} needs a password"))
}

impl Connection {
    pub(super) fn new(inner: MultiplexedConnection, address: Address) -> Self {
        Self { inner, address, clock: Arc::default() }
    }

    /// Sends a pipeline once. An error reply stays in its place, beside the good ones.
    pub(super) async fn send(&mut self, pipeline: &redis::Pipeline) -> Result<Vec<Value>> {
        let replies = self.inner.send_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.map_err(|error| describe(&self.address, &error))
    }

    /// Sets the connection's clock by the node's.
    pub(super) async fn read_clock(&mut self) -> Result<()> {
        let asked = Instant::now();
        let [reply] = self.ask([command(&["TIME"])]).await?;
        let address = &self.address;
        match reply {
            Ok(time) if self.clock.correct(&time, asked) => Ok(()),
            Ok(_) => Err(unavailable(address, "its answer to TIME is not a time")),
            Err(error) if error.code() == Some("NOPERM") => Err(lacks_permission(address, "+time")),
            Err(error) if is_unsupported(&error) => Err(Error::invalid(format!(
                "Redis at {address} lets neither scripts nor clients call TIME, \
                 and limits need its clock: {error}"
            ))),
            Err(error) => Err(describe(address, &error)),
        }
    }

    /// Each command's reply. It fails if the connection does, or if the server wants a password.
    pub(super) async fn ask<const N: usize>(
        &mut self,
        commands: [Cmd; N],
    ) -> Result<[Result<Value, RedisError>; N]> {
        let mut pipeline = redis::pipe();
        for command in commands {
            pipeline.add_command(command);
        }
        let mut replies = self.send(&pipeline).await?.into_iter().map(Value::extract_error);
        let replies: [_; N] = std::array::from_fn(|_| replies.next().unwrap_or(Ok(Value::Nil)));
        if replies.iter().any(|reply| has_code(reply, "NOAUTH")) {
            return Err(needs_password(&self.address));
        }
        Ok(replies)
    }
}

pub(super) fn command(words: &[&str]) -> Cmd {
    let mut command = Cmd::new();
    command.arg(words);
    command
}

/// One field of a reply that is a map, as those to HELLO and CONFIG GET are.
pub(super) fn field(reply: Value, name: &str) -> Option<String> {
    let mut fields: HashMap<String, Value> = redis::from_redis_value(reply).ok()?;
    redis::from_redis_value(fields.remove(name)?).ok()
}

pub(super) fn is_forbidden(reply: &Result<Value, RedisError>) -> bool {
    has_code(reply, "NOPERM")
}

pub(super) fn has_code(reply: &Result<Value, RedisError>, code: &str) -> bool {
    reply.as_ref().is_err_and(|error| error.code() == Some(code))
}

pub(super) fn lacks_permission(address: &Address, permission: &str) -> Error {
    Error::denied(format!("the Redis user at {address} lacks the ACL permission {permission}"))
}
