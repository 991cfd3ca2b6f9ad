//! Follows the primary that the sentinels name.
//!
//! A demoted primary goes on acknowledging writes for about 11 seconds, so errors would come too
//! late. Each sentinel is both listened to and polled.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::ConnectionInfo;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::connect::{Connection, command, describe, field, most_telling, within};
use super::open;
use super::settings::{Address, Settings};
use super::topology::{Layout, Topology};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(250);
/// A subscription is renewed this often, since a dead connection is as silent as a healthy one.
const SUBSCRIPTION: Duration = Duration::from_secs(60);
/// For this long a sentinel that fails keeps its say, if the primary is well. Otherwise one that lags
/// behind could send calls back to the old primary.
const LAST_SAY: Duration = Duration::from_secs(30);

/// What one sentinel believes.
#[derive(Clone)]
struct View {
    /// Rises with each failover, so that a sentinel that lags behind is overruled.
    epoch: u64,
    primary: Address,
}

/// The sentinels of one service, and what each last said.
pub(super) struct Sentinels<'a> {
    sentinels: &'a [ConnectionInfo],
    service: &'a str,
    views: Mutex<Vec<Option<View>>>,
}

impl<'a> Sentinels<'a> {
    pub(super) fn new(sentinels: &'a [ConnectionInfo], service: &'a str) -> Self {
        Self { sentinels, service, views: Mutex::new(vec![None; sentinels.len()]) }
    }

    /// Asks every sentinel. Once one has named a primary, it waits only briefly for the others.
    pub(super) async fn find(&mut self, settings: &Settings) -> Result<Layout> {
        self.views.get_mut().fill(None);
        let this = &*self;
        let consult =
            |number| async move { this.consult(settings, number, &mut None, || false).await };
        let mut pending: FuturesUnordered<_> = (0..self.sentinels.len()).map(consult).collect();
        let mut errors = Vec::new();
        while let Some(Err(error)) = pending.next().await {
            errors.push(error);
        }
        let _stragglers = timeout(POLL, pending.count()).await;
        self.newest().ok_or_else(|| most_telling(errors))
    }

    pub(super) async fn watch(&self, topology: &Topology) {
        let settings = &*topology.settings;
        let follow = |(number, sentinel)| async move {
            let announced = Notify::new();
            let poll = async {
                let (mut connection, mut answered) = (None, Instant::now());
                loop {
                    // The other sentinels, or the last primary named, stand in for one that fails.
                    let keeps_say =
                        || answered.elapsed() < LAST_SAY && topology.check_nodes().is_ok();
                    if self.consult(settings, number, &mut connection, keeps_say).await.is_ok() {
                        answered = Instant::now();
                    }
                    if let Some(layout) = self.newest() {
                        topology.install(&layout);
                    }
                    let _routine = timeout(POLL, announced.notified()).await;
                }
            };
            tokio::join!(poll, listen(settings, sentinel, &announced));
        };
        join_all(self.sentinels.iter().enumerate().map(follow)).await;
    }

    async fn consult(
        &self,
        settings: &Settings,
        number: usize,
        kept: &mut Option<Connection>,
        keeps_say: impl FnOnce() -> bool,
    ) -> Result<()> {
        let view = ask(settings, &self.sentinels[number], kept, self.service).await;
        if view.is_ok() || !keeps_say() {
            self.views.lock()[number] = view.clone().ok();
        }
        match view {
            Err(error) if error.is_access_denied() => Err(Error::denied(format!(
                "{error}; it is a sentinel, whose login is sentinel_username and sentinel_password"
            ))),
            view => view.map(drop),
        }
    }

    fn newest(&self) -> Option<Layout> {
        let views = self.views.lock();
        let newest = views.iter().flatten().rev().max_by_key(|view| view.epoch)?;
        Some(Layout::Single(newest.primary.clone()))
    }
}

async fn listen(settings: &Settings, sentinel: &ConnectionInfo, announced: &Notify) {
    loop {
        let subscription = async {
            let client = open::client(settings.for_sentinel(sentinel).await.ok()?).ok()?;
            let mut channel = client.get_async_pubsub().await.ok()?;
            channel.subscribe("+switch-master").await.ok()?;
            channel.into_on_message().for_each(|_| async { announced.notify_one() }).await;
            Some(())
        };
        if timeout(SUBSCRIPTION, subscription).await.is_ok() {
            sleep(4 * POLL).await;
        }
    }
}

/// Asks on the kept connection, or a new one, and keeps it if it worked.
async fn ask(
    settings: &Settings,
    sentinel: &ConnectionInfo,
    kept: &mut Option<Connection>,
    service: &str,
) -> Result<View> {
    let address = &Address::of(sentinel);
    within(settings.connect_timeout(), address, async {
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => Connection::open(settings.for_sentinel(sentinel).await?, &[]).await?,
        };
        // Mid-failover only the second names the new primary. Asked in this order, a new epoch
        // never comes with an old address.
        let questions = ["MASTER", "GET-MASTER-ADDR-BY-NAME"];
        let [state, primary] =
            connection.ask(questions.map(|what| command(&["SENTINEL", what, service]))).await?;
        *kept = Some(connection);
        let primary = primary.map_err(|error| match error.detail() {
            Some(why) if why.starts_with("unknown command") => {
                Error::invalid(format!("Redis at {address} is not a Sentinel; use redis://"))
            }
            _ => describe(address, &error),
        })?;
        let (host, port) = redis::from_redis_value(primary).map_err(|_| {
            Error::invalid(format!("the sentinel at {address} knows no service named {service:?}"))
        })?;
        let state = state.map_err(|error| describe(address, &error))?;
        let epoch = field(state, "config-epoch").and_then(|epoch| epoch.parse().ok());
        Ok(View { epoch: epoch.unwrap_or(0), primary: Address::Tcp(host, port) })
    })
    .await
}
