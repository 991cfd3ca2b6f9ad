//! Follows the primary that the sentinels name.
//!
//! A demoted primary goes on acknowledging writes for about 11 seconds, so errors would come too
//! late. Each sentinel is both listened to and polled.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::{ConnectionInfo, Value};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::connect::{self, Connection, command, describe, within};
use super::settings::{Address, Settings};
use super::topology::{Layout, Topology};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(250);
/// A subscription is renewed this often, since a dead connection is as silent as a healthy one.
const SUBSCRIPTION: Duration = Duration::from_secs(60);

/// What one sentinel believes.
#[derive(Clone)]
struct View {
    /// Rises with each failover, so that a sentinel that lags behind is overruled.
    epoch: u64,
    primary: Address,
}

fn newest<'a>(views: impl DoubleEndedIterator<Item = &'a View>) -> Option<Layout> {
    views.rev().max_by_key(|view| view.epoch).map(|view| Layout::Single(view.primary.clone()))
}

pub(super) async fn find(
    settings: &Settings,
    sentinels: &[ConnectionInfo],
    service: &str,
) -> Result<Layout> {
    let ask = |sentinel| async move { ask(settings, sentinel, &mut None, service).await };
    let answers = join_all(sentinels.iter().map(ask)).await;
    newest(answers.iter().flatten()).ok_or_else(|| {
        // A wrong name or password says more than a sentinel that is down.
        let errors = answers.into_iter().filter_map(Result::err);
        let telling = errors.max_by_key(|error| error.is_invalid() || error.is_access_denied());
        telling.unwrap_or_else(|| Error::invalid("no sentinel is named"))
    })
}

pub(super) async fn watch(topology: &Topology, sentinels: &[ConnectionInfo], service: &str) {
    // Until each has answered once, one that lags behind could not be overruled.
    let settings = &*topology.settings;
    let views = &Mutex::new(vec![None; sentinels.len()]);
    let first_round = &tokio::sync::Barrier::new(sentinels.len());
    let follow = |(number, sentinel)| async move {
        let announced = Notify::new();
        let poll = async {
            let mut connection = None;
            for round in 0u64.. {
                let view = ask(settings, sentinel, &mut connection, service).await.ok();
                *views.lock().get_mut::<usize>(number).expect("each sentinel has a view") = view;
                if round == 0 {
                    first_round.wait().await;
                }
                if let Some(layout) = newest(views.lock().iter().flatten()) {
                    topology.install(&layout);
                }
                let _routine = timeout(POLL, announced.notified()).await;
            }
        };
        tokio::join!(poll, listen(sentinel, &announced));
    };
    join_all(sentinels.iter().enumerate().map(follow)).await;
}

async fn listen(sentinel: &ConnectionInfo, announced: &Notify) -> Option<()> {
    let client = connect::client(sentinel.clone()).ok()?;
    loop {
        let subscription = async {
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
            None => Connection::open(sentinel.clone()).await?,
        };
        // Mid-failover only the second names the new primary. Asked in this order, a new epoch
        // never comes with an old address.
        let questions = ["MASTER", "GET-MASTER-ADDR-BY-NAME"];
        let [state, primary] =
            connection.ask(questions.map(|what| command(&["SENTINEL", what, service]))).await?;
        *kept = Some(connection);
        let primary = primary.map_err(|error| describe(address, &error))?;
        let (host, port) = redis::from_redis_value(primary).map_err(|_| {
            Error::invalid(format!("the sentinel at {address} knows no service named {service:?}"))
        })?;
        let state = state.map_err(|error| describe(address, &error))?;
        Ok(View { epoch: epoch_of(state).unwrap_or(0), primary: Address::Tcp(host, port) })
    })
    .await
}

fn epoch_of(state: Value) -> Option<u64> {
    let fields: HashMap<String, String> = redis::from_redis_value(state).ok()?;
    fields.get("config-epoch")?.parse().ok()
}
