//! Lists a policy's buckets with SCAN, one primary after another, on a connection of its own.

use std::time::Duration;

use redis::{Cmd, FromRedisValue, RedisResult, Value};
use sha2::{Digest, Sha256};

use super::RedisStore;
use super::clock::time_in;
use super::connect::{
    Connection, command, describe, is_unsupported, lacks_permission, unavailable, within,
};
use super::settings::Address;
use crate::engine::codec;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;
use crate::store::call::key_in_name;
use crate::store::listing::{KEYS_PER_STEP, Position, Progress, Visit};
use crate::time::Micros;

/// Every value is first read this far, which is the whole of any but a log.
const HEAD_BYTES: usize = 512;
/// Longer values are read this much at a time, or alone, with a pause before each read.
const BYTES_PER_READ: usize = 256 * 1024;
const PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Listing {
    store: RedisStore,
    connection: Option<Connection>,
}

/// A key's name in Redis, and the caller whose bucket it is.
type Named = (String, Key);

impl Listing {
    pub(crate) fn new(store: RedisStore) -> Self {
        Self { store, connection: None }
    }

    pub(crate) async fn step(
        &mut self,
        policy: &Policy,
        position: &mut Position,
        visit: Visit<'_>,
    ) -> Result<Progress> {
        let primaries = self.primaries(position)?;
        let Some(address) = primaries.get(position.shard) else {
            return Ok(Progress::at(*position, primaries.len(), 0.0));
        };
        let settings = &self.store.topology.settings;
        let timeout = settings.connect_timeout();
        let connection = match self.connection.take().filter(|it| it.address == *address) {
            Some(connection) => connection,
            None => within(timeout, address, Connection::to_node(settings, address)).await?,
        };
        let mut reader = Reader { connection: self.connection.insert(connection), timeout };
        let (cursor, named) = reader.scan(&settings.prefix, policy, position.cursor).await?;
        let skipped = reader.read(named, visit).await?;
        position.move_to(cursor);
        // A cursor counts from its high bit down. On a Cluster it may also hold a slot's number.
        let counted = if self.store.topology.is_cluster() { 0 } else { cursor.reverse_bits() };
        let share = counted as f64 / u64::MAX as f64;
        Ok(Progress { skipped, ..Progress::at(*position, primaries.len(), share) })
    }

    /// In an order that every instance agrees on. One server's cursor means nothing to another, so
    /// it fails if they are not those that the listing began with.
    fn primaries(&self, position: &mut Position) -> Result<Vec<Address>> {
        let topology = &self.store.topology;
        if topology.is_key_by_key() {
            let proxy = &topology.settings.entry;
            return Err(Error::invalid(format!(
                "{proxy} is a proxy that has no SCAN, so its keys cannot be listed"
            )));
        }
        let mut primaries = topology.primaries()?;
        primaries.sort_by_cached_key(Address::to_string);
        let digest = Sha256::digest(format!("{primaries:?}"));
        let layout = u64::from(u32::from_le_bytes(digest.as_chunks().0[0])) + 1;
        if ![0, layout].contains(&std::mem::replace(&mut position.layout, layout)) {
            return Err(Error::unavailable("Redis changed its primaries meanwhile; start again"));
        }
        Ok(primaries)
    }
}

struct Reader<'a> {
    connection: &'a mut Connection,
    timeout: Duration,
}

impl Reader<'_> {
    /// The next cursor, and the policy's buckets among the keys before it.
    async fn scan(&mut self, prefix: &str, of: &Policy, cursor: u64) -> Result<(u64, Vec<Named>)> {
        let pattern = format!("{}{{*:{}*", literal(prefix), literal(&of.prepared().escaped_name));
        let (cursor, count) = (cursor.to_string(), KEYS_PER_STEP.to_string());
        let scan = command(&["SCAN", &cursor, "MATCH", &pattern, "COUNT", &count]);
        let (reply, address) = (self.ask(scan).await?, &self.connection.address);
        let reply = reply.map_err(|error| match error.code() {
            Some("NOPERM") => lacks_permission(address, "+scan, which only usage needs"),
            _ if is_unsupported(&error) => Error::invalid(format!(
                "Redis at {address} does not run SCAN, so its keys cannot be listed: {error}"
            )),
            _ => describe(address, &error),
        })?;
        let (cursor, names) = redis::from_redis_value::<(u64, Vec<Vec<u8>>)>(reply)
            .map_err(|_| unavailable(address, "its answer to SCAN is not a list of keys"))?;
        let names = names.into_iter().filter_map(|name| String::from_utf8(name).ok());
        let named = names.filter_map(|name| key_in_name(prefix, of, &name).map(|key| (name, key)));
        Ok((cursor, named.collect()))
    }

    /// Visits the buckets, and returns how many could not be read.
    async fn read(&mut self, named: Vec<Named>, visit: Visit<'_>) -> Result<u64> {
        let Some((name, _)) = named.first() else { return Ok(0) };
        let (mut skipped, mut long, now) = (0, Vec::new(), self.time(name).await?);
        let mut decode = |(name, key): Named, value: Option<Vec<u8>>| {
            match value.map(|value| (value.is_empty(), codec::decode(&name, &value))) {
                Some((_, Ok(state))) => visit(Some(key), &state, now),
                // It has expired since the scan.
                Some((true, _)) => {}
                _ => skipped += 1,
            }
        };
        let last = (HEAD_BYTES - 1).to_string();
        let heads: Vec<Option<Vec<u8>>> = self.each("GETRANGE", &named, &["0", &last]).await?;
        for (named, head) in named.into_iter().zip(heads) {
            match head {
                Some(head) if head.len() == HEAD_BYTES && codec::is_ours(&head) => long.push(named),
                head => decode(named, head),
            }
        }
        let mut sizes: Vec<Option<usize>> = self.each("STRLEN", &long, &[]).await?;
        while !long.is_empty() {
            let (mut group, mut bytes) = (Vec::new(), 0);
            while let Some(named) = long.pop_if(|_| bytes < BYTES_PER_READ) {
                bytes += sizes.pop().flatten().unwrap_or(0);
                group.push(named);
            }
            runtime::sleep(PAUSE).await;
            let values = self.each("GETRANGE", &group, &["0", "-1"]).await?;
            group.into_iter().zip(values).for_each(|(named, value)| decode(named, value));
        }
        Ok(skipped)
    }

    /// One command on each key. `None` for a key that is of another type, or has left this node.
    async fn each<T: FromRedisValue>(
        &mut self,
        verb: &str,
        named: &[Named],
        arguments: &[&str],
    ) -> Result<Vec<Option<T>>> {
        if named.is_empty() {
            return Ok(Vec::new());
        }
        let mut pipeline = redis::pipe();
        for (name, _) in named {
            pipeline.cmd(verb).arg(name).arg(arguments);
        }
        let address = &self.connection.address.clone();
        let replies = within(self.timeout, address, self.connection.send(&pipeline)).await?;
        let read = |reply: Value| match reply.extract_error() {
            Ok(value) => Ok(redis::from_redis_value(value).ok()),
            Err(error) if matches!(error.code(), Some("WRONGTYPE" | "MOVED" | "ASK")) => Ok(None),
            Err(error) => Err(describe(address, &error)),
        };
        replies.into_iter().map(read).collect()
    }

    /// The clock of the node that holds this key. Some services give it only to scripts.
    async fn time(&mut self, key: &str) -> Result<Micros> {
        let mut reply = self.ask(command(&["TIME"])).await?;
        if reply.is_err() {
            reply = self.ask(command(&["EVAL", "return redis.call('TIME')", "1", key])).await?;
        }
        let address = &self.connection.address;
        let reply = reply.map_err(|error| describe(address, &error))?;
        time_in(&reply).ok_or_else(|| unavailable(address, "its answer to TIME is not a time"))
    }

    async fn ask(&mut self, command: Cmd) -> Result<RedisResult<Value>> {
        let address = self.connection.address.clone();
        let [reply] = within(self.timeout, &address, self.connection.ask([command])).await?;
        Ok(reply)
    }
}

/// A pattern that matches only this text.
fn literal(text: &str) -> String {
    let escaped = |it: char| "*?[]\\".contains(it).then_some('\\').into_iter().chain([it]);
    text.chars().flat_map(escaped).collect()
}
