//! One string that every instance reads and appends to, and a channel that announces each change.
//!
//! It has a connection of its own, so that a long read holds up no decision. That connection is
//! subscribed if Redis allows it, and otherwise polls.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, RedisError, Value};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::RedisStore;
use super::clock::time_of;
use super::connect::{Connection, command, describe, is_forbidden, unavailable, within};
use super::lane::HEARTBEAT;
use super::settings::Address;
use super::topology::slot_of;
use crate::error::{Error, Result};
use crate::time::{Micros, SECOND};

const SCRIPT: &str = include_str!("lua/journal/run.lua");
const MAX_REDIRECTS: usize = 8;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A connection that polls is replaced this often, in case it may subscribe by now.
const RESUBSCRIBE_AFTER: Duration = Duration::from_secs(60);

/// An offset in the journal, and the bytes just before it. Every write ends in random bytes, so a
/// journal that has them there is the same one up to there.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    offset: usize,
    mark: [u8; 8],
}

impl Place {
    pub(crate) fn is_start(self) -> bool {
        self.offset == 0
    }

    pub(crate) fn after(self, bytes: &[u8]) -> Self {
        Self { offset: self.offset + bytes.len(), mark: *bytes.last_chunk().unwrap_or(&self.mark) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    /// Appends, unless it may not announce that.
    Append,
    /// Appends what was lost, announced or not.
    Restore,
    Replace,
}

pub(crate) struct Journal {
    store: RedisStore,
    /// The name of the string and of the channel.
    key: String,
    link: Mutex<Option<Link>>,
    news: Arc<Notify>,
}

#[derive(Clone)]
struct Link {
    connection: Connection,
    /// Since when it has polled. `None` if it is subscribed.
    polls_since: Option<Instant>,
}

/// Whether the place fits, the length, the bytes that were read, and the time.
type Answer = (bool, usize, Vec<u8>, Vec<u64>);

impl Journal {
    pub(crate) fn new(store: &RedisStore, name: &str) -> Self {
        let key = format!("{}{{{name}}}", store.topology.settings.prefix);
        Self { store: store.clone(), key, link: Mutex::default(), news: Arc::default() }
    }

    /// Some of the bytes from a place on and whether they are the last, or `None` if the journal has
    /// no such place. Then Redis's time. With `asks_others`, an empty journal is announced.
    pub(crate) async fn read(
        &self,
        place: Place,
        asks_others: bool,
    ) -> Result<(Option<(Vec<u8>, bool)>, Micros)> {
        let script = self.script(if asks_others { "ask" } else { "read" }, place, &[]);
        let was_connected = self.link.lock().is_some();
        let ((fits, length, bytes, mut time), mut connection) = match self.run(&script).await {
            // The connection may have died since it was last used.
            Err(_) if was_connected && self.link.lock().is_none() => self.run(&script).await?,
            result => result?,
        };
        if time.is_empty() {
            let reply = self.ask(&mut connection, [command(&["TIME"])]).await?;
            let reply = reply.map_err(|error| describe(&connection.address, &error))?;
            time = redis::from_redis_value(reply).unwrap_or_default();
        }
        let [seconds, fraction] = time[..] else {
            return Err(unavailable(&connection.address, "its answer to TIME is not a time"));
        };
        let is_last = place.offset + bytes.len() >= length;
        Ok((fits.then_some((bytes, is_last)), time_of(seconds, fraction)))
    }

    /// False if the journal does not end at that place, and so is left as it is.
    pub(crate) async fn write(&self, write: Write, end: Place, bytes: &[u8]) -> Result<bool> {
        let verb = match write {
            Write::Append => "append",
            Write::Restore => "restore",
            Write::Replace => "replace",
        };
        self.run(&self.script(verb, end, bytes)).await.map(|((fits, ..), _)| fits)
    }

    /// Waits until the journal should be read again, after a read that went well or did not.
    pub(crate) async fn wait(&self, went_well: bool) {
        loop {
            let link = self.link.lock().clone();
            let Some(Link { mut connection, polls_since }) = link else {
                return sleep(RECONNECT_PAUSE).await;
            };
            if !went_well {
                return sleep(SECOND).await;
            }
            if let Some(since) = polls_since {
                self.link.lock().take_if(|_| since.elapsed() > RESUBSCRIBE_AFTER);
                return sleep(HEARTBEAT).await;
            }
            if timeout(HEARTBEAT, self.news.notified()).await.is_ok() {
                return;
            }
            // Even a refusal of the PING shows that an announcement would arrive.
            if self.owner().is_ok_and(|owner| owner != connection.address)
                || self.ask(&mut connection, [command(&["PING"])]).await.is_err()
            {
                return;
            }
        }
    }

    pub(crate) fn unreadable(&self) -> Error {
        Error::unreadable(format!(
            "the Redis key {:?} holds another program's value, or a newer release's",
            self.key
        ))
    }

    fn script(&self, verb: &str, place: Place, bytes: &[u8]) -> Cmd {
        let mut script = command(&["EVAL", SCRIPT, "1", &self.key, verb]);
        script.arg(place.offset).arg(&place.mark[..]).arg(bytes);
        script
    }

    fn owner(&self) -> Result<Address> {
        self.store.topology.owner_of(slot_of(&self.key))
    }

    async fn run(&self, script: &Cmd) -> Result<(Answer, Connection)> {
        let mut importer = None;
        for _ in 0..MAX_REDIRECTS {
            let (reply, connection) = match importer.take() {
                Some(address) => {
                    let mut connection = self.connect(&address).await?;
                    let commands = [command(&["ASKING"]), script.clone()];
                    (self.ask(&mut connection, commands).await?, connection)
                }
                None => {
                    let mut connection = self.connection().await?;
                    (self.ask(&mut connection, [script.clone()]).await?, connection)
                }
            };
            let address = &connection.address;
            let error = match reply.map(redis::from_redis_value) {
                Ok(Ok(answer)) => return Ok((answer, connection)),
                Ok(Err(_)) => return Err(unavailable(address, "its reply is not the script's")),
                Err(error) => error,
            };
            let target = error.detail().and_then(|details| address.redirected_to(details));
            match (error.code(), target) {
                (Some("ASK"), Some(target)) => importer = Some(target),
                (Some("MOVED"), Some(target)) => {
                    self.store.topology.redirect(&target, Some(slot_of(&self.key)));
                }
                _ => return Err(self.failure(address, &error)),
            }
        }
        Err(Error::unavailable(format!("Redis turned the call away {MAX_REDIRECTS} times")))
    }

    fn failure(&self, address: &Address, error: &RedisError) -> Error {
        let text = error.to_string();
        if text.contains("NOPUBLISH") {
            return Error::denied(format!(
                "the Redis user at {address} may not announce the change to other instances; \
                 it needs the ACL permissions {}",
                self.permissions()
            ));
        }
        if text.contains("WRONGTYPE") {
            return self.unreadable();
        }
        if text.contains("READONLY") {
            self.link.lock().take();
            self.store.topology.trouble.notify_one();
        }
        describe(address, error)
    }

    fn permissions(&self) -> String {
        format!("+publish +subscribe &{}*", self.store.topology.settings.prefix)
    }

    /// The reply to the last command. A connection that fails is given up.
    async fn ask<const N: usize>(
        &self,
        connection: &mut Connection,
        commands: [Cmd; N],
    ) -> Result<Result<Value, RedisError>> {
        let address = connection.address.clone();
        let replies = within(self.patience(), &address, connection.ask(commands)).await;
        let replies = replies.inspect_err(|_| drop(self.link.lock().take()))?;
        Ok(replies.into_iter().last().unwrap_or(Ok(Value::Nil)))
    }

    fn patience(&self) -> Duration {
        self.store.topology.settings.connect_timeout()
    }

    async fn connect(&self, address: &Address) -> Result<Connection> {
        let settings = &self.store.topology.settings;
        within(self.patience(), address, Connection::to_node(settings, address)).await
    }

    /// The connection to the node that has the journal now.
    async fn connection(&self) -> Result<Connection> {
        let (old, owner) = (self.link.lock().take(), self.owner()?);
        let link = match old.filter(|link| link.connection.address == owner) {
            Some(link) => link,
            None => self.open(&owner).await?,
        };
        Ok(self.link.lock().insert(link).connection.clone())
    }

    async fn open(&self, address: &Address) -> Result<Link> {
        if let Ok(link) = self.subscribe(address).await {
            return Ok(link);
        }
        // Only a Redis that answers here, and fails again, is one that will not have subscribers.
        let connection = self.connect(address).await?;
        self.subscribe(address).await.or_else(|cause| {
            static LOGGED: std::sync::Once = std::sync::Once::new();
            LOGGED.call_once(|| tracing::info!(%cause, "exceptions are polled for twice a second"));
            Ok(Link { connection, polls_since: Some(Instant::now()) })
        })
    }

    async fn subscribe(&self, address: &Address) -> Result<Link> {
        let topology = &self.store.topology;
        if topology.is_key_by_key() {
            return Err(unavailable(address, "it is a proxy that has no subscriptions"));
        }
        let subscribing = async {
            let news = Arc::clone(&self.news);
            let mut connection = Connection::listening(&topology.settings, address, news).await?;
            let [reply] = connection.ask([command(&["SUBSCRIBE", &self.key])]).await?;
            match reply {
                Ok(_) => Ok(Link { connection, polls_since: None }),
                _ if is_forbidden(&reply) => Err(Error::denied(format!(
                    "the Redis user at {address} lacks some of {}",
                    self.permissions()
                ))),
                Err(error) => Err(describe(address, &error)),
            }
        };
        within(self.patience(), address, subscribing).await
    }
}
