//! The three designs behind one call.

use std::time::Duration;

use dripgate::RateLimiter;
use dripgate::store::RedisStore;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::Workload;
use super::baselines::{CompareAndSwap, Connection, ScriptPerCall};
use super::work::Dripgate;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Design {
    Dripgate,
    ScriptPerCall,
    CompareAndSwap,
}

impl Design {
    pub(super) const ALL: [Self; 3] = [Self::Dripgate, Self::ScriptPerCall, Self::CompareAndSwap];
}

/// One caller's handle. Clones share their connections.
#[derive(Clone)]
pub(crate) enum Contender {
    Dripgate(Dripgate),
    ScriptPerCall(Connection, ScriptPerCall),
    CompareAndSwap(CompareAndSwap),
}

impl Contender {
    pub(super) async fn connect(workload: &Workload) -> Self {
        let &Workload { ref url, is_cluster, work, shape, keys, .. } = workload;
        let allowances = shape.allowances(work.token_buckets());
        let open = async || Connection::open(url, is_cluster).await.expect("Redis is up");
        match workload.design {
            Design::Dripgate => {
                Self::Dripgate(Dripgate::new(connect_dripgate(url).await, work, shape, keys))
            }
            Design::ScriptPerCall => {
                let mut connection = open().await;
                let baseline = ScriptPerCall::new(&mut connection, work, &allowances, keys).await;
                Self::ScriptPerCall(connection, baseline)
            }
            Design::CompareAndSwap => {
                Self::CompareAndSwap(CompareAndSwap::new(open().await, &allowances).await)
            }
        }
    }

    pub(super) async fn try_consume(&mut self, key: &str) -> bool {
        match self {
            Self::Dripgate(dripgate) => dripgate.decide(key).await,
            Self::ScriptPerCall(connection, baseline) => baseline.decide(connection, key).await,
            Self::CompareAndSwap(baseline) => baseline.try_consume(key).await,
        }
    }

    /// A baseline's threads share its connection, as they do in the Java originals.
    pub(super) fn try_consume_blocking(&mut self, key: &str, runtime: &Handle) -> bool {
        match self {
            Self::Dripgate(dripgate) => dripgate.decide_blocking(key),
            baseline => runtime.block_on(baseline.try_consume(key)),
        }
    }
}

/// A limiter with default settings, but for a deadline that a pause of the machine cannot reach.
pub(crate) async fn connect_dripgate(url: &str) -> RateLimiter {
    let builder = RedisStore::builder(url).expect("the URL is valid");
    RateLimiter::new(
        builder.deadline(Duration::from_secs(10)).connect().await.expect("Redis is up"),
    )
}
