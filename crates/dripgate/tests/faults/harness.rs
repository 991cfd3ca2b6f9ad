//! A limiter that counts, and callers that keep it busy. The chaos tests share this file.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use dripgate::store::RedisStore;
use dripgate::{Decision, HOUR, Limit, Policy, RateLimiter, Result};
use testkit::{Cluster, Redis, wait_until};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tracing::Instrument;

/// A deadline that only a fault can reach, however busy the machine is.
pub(crate) const PATIENT: Duration = Duration::from_secs(30);
/// The default deadline.
pub(crate) const BRISK: Duration = Duration::from_millis(250);
/// A capacity that no test uses up.
pub(crate) const PLENTY: u64 = 1_000_000_000;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Nothing refills while a test runs, so what is missing from a bucket is what Redis has charged.
pub(crate) fn limit(capacity: u64) -> Limit {
    Limit::token_bucket("total").capacity(capacity).refill_greedy(1, HOUR)
}

pub(crate) fn keys(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("user-{number}")).collect()
}

/// The name in Redis of an ordinary key's bucket.
pub(crate) fn stored_name(key: &str) -> String {
    format!("rl:{{{key}}}:test")
}

pub(crate) fn slot(cluster: &Cluster, key: &str) -> u16 {
    cluster.slot_of(stored_name(key).as_bytes())
}

/// Splits keys into those that this node serves and the rest.
pub(crate) fn served_by(cluster: &Cluster, node: &Redis, keys: &[String]) -> [Vec<String>; 2] {
    let is_served = |key: &String| cluster.owner_of(slot(cluster, key)).port() == node.port();
    <(Vec<_>, Vec<_>)>::into(keys.iter().cloned().partition(is_served))
}

#[derive(Clone, Debug)]
pub(crate) struct Client {
    pub(crate) limiter: RateLimiter,
    pub(crate) policy: Policy,
}

impl Client {
    pub(crate) fn try_connect(url: &str, deadline: Duration, capacity: u64) -> Result<Self> {
        let store = RUNTIME.block_on(RedisStore::builder(url)?.deadline(deadline).connect())?;
        Ok(Self::on(store, capacity))
    }

    #[track_caller]
    pub(crate) fn connect(url: &str, deadline: Duration, capacity: u64) -> Self {
        Self::try_connect(url, deadline, capacity).unwrap()
    }

    pub(crate) fn on(store: RedisStore, capacity: u64) -> Self {
        let policy = Policy::new("test", [limit(capacity)]).unwrap();
        Self { limiter: RateLimiter::new(store), policy }
    }

    pub(crate) fn take(&self, key: &str, cost: u64) -> Result<Decision> {
        RUNTIME.block_on(self.limiter.bucket(&self.policy, key).try_consume(cost))
    }

    /// How much of a bucket Redis has charged. It waits out an outage.
    #[track_caller]
    pub(crate) fn used(&self, key: &str) -> u64 {
        let mut limits = None;
        wait_until("Redis answers", || {
            limits = RUNTIME.block_on(self.limiter.bucket(&self.policy, key).inspect()).ok();
            limits.is_some()
        });
        let limit = &limits.unwrap()[0];
        limit.capacity() - limit.remaining()
    }

    /// Starts callers that leave the machine room for other tests.
    pub(crate) fn load(&self, keys: &[String]) -> Load {
        Load::start(self, keys, 16, Duration::from_millis(2))
    }
}

/// What became of the calls on one key. A fallback's decision counts as a failure.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) admitted: u64,
    pub(crate) refused: u64,
    pub(crate) failed: u64,
    pub(crate) last_failure: Option<(Instant, String)>,
    pub(crate) slowest: Duration,
}

impl Tally {
    fn record(&mut self, result: Result<Decision>, began: Instant) {
        self.slowest = self.slowest.max(began.elapsed());
        match result {
            Ok(decision) if !decision.degraded() && decision.allowed() => self.admitted += 1,
            Ok(decision) if !decision.degraded() => self.refused += 1,
            failure => {
                self.failed += 1;
                let cause = failure.map_or_else(|error| error.to_string(), |_| "degraded".into());
                self.last_failure = Some((Instant::now(), cause));
            }
        }
    }
}

/// Concurrent callers, each taking one token from every key in turn.
pub(crate) struct Load {
    client: Client,
    shared: Arc<Shared>,
    callers: JoinSet<()>,
}

struct Shared {
    keys: Vec<String>,
    tallies: Mutex<Vec<Tally>>,
    stopped: AtomicBool,
}

impl Load {
    pub(crate) fn start(client: &Client, keys: &[String], callers: usize, pause: Duration) -> Self {
        let tallies = Mutex::new(vec![Tally::default(); keys.len()]);
        let shared = Arc::new(Shared { keys: keys.to_vec(), tallies, stopped: false.into() });
        let _runtime = RUNTIME.enter();
        let caller = |first| call(client.clone(), shared.clone(), first, pause).in_current_span();
        Self { callers: (0..callers).map(caller).collect(), client: client.clone(), shared }
    }

    pub(crate) fn tallies(&self) -> Vec<Tally> {
        self.shared.tallies.lock().unwrap().clone()
    }

    /// Waits until Redis has decided several more calls on every key.
    #[track_caller]
    pub(crate) fn wait_for_decisions(&self) {
        self.wait_for_more("Redis decides calls", |tally| tally.admitted + tally.refused);
    }

    /// Waits until several more calls on every key have failed, and gives the last error.
    #[track_caller]
    pub(crate) fn wait_for_failures(&self) -> String {
        self.wait_for_more("calls fail", |tally| tally.failed);
        self.tallies().swap_remove(0).last_failure.unwrap().1
    }

    #[track_caller]
    pub(crate) fn wait_for_more(&self, what: &str, count: fn(&Tally) -> u64) {
        // Calls that are under way now say nothing about what comes next.
        let enough = 2 + self.callers.len().div_ceil(self.shared.keys.len()) as u64;
        let before = self.tallies();
        wait_until(what, || {
            self.tallies().iter().zip(&before).all(|(now, then)| count(now) >= count(then) + enough)
        });
    }

    pub(crate) fn stop(self) -> Outcome {
        self.shared.stopped.store(true, Relaxed);
        RUNTIME.block_on(self.callers.join_all());
        let tallies = self.shared.tallies.lock().unwrap().clone();
        Outcome { client: self.client, keys: self.shared.keys.clone(), tallies }
    }
}

async fn call(client: Client, shared: Arc<Shared>, first: usize, pause: Duration) {
    for (index, key) in shared.keys.iter().enumerate().cycle().skip(first) {
        if shared.stopped.load(Relaxed) {
            return;
        }
        let began = Instant::now();
        let result = client.limiter.bucket(&client.policy, key).try_consume(1).await;
        shared.tallies.lock().unwrap()[index].record(result, began);
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}

/// What a load did, to hold against what Redis has recorded.
pub(crate) struct Outcome {
    client: Client,
    keys: Vec<String>,
    pub(crate) tallies: Vec<Tally>,
}

impl Outcome {
    /// No call failed, and each that passed was charged once.
    #[track_caller]
    pub(crate) fn assert_exact(&self) {
        for tally in &self.tallies {
            assert_eq!(tally.failed, 0, "{tally:?}");
        }
        self.assert_charged_once();
    }

    /// Each call that passed was charged once, and each that failed once at most.
    #[track_caller]
    pub(crate) fn assert_charged_once(&self) {
        self.assert_charged(|tally| tally.admitted);
    }

    /// No call was charged twice. Redis may have lost charges with its data.
    #[track_caller]
    pub(crate) fn assert_never_overcharged(&self) {
        self.assert_charged(|_| 0);
    }

    #[track_caller]
    fn assert_charged(&self, at_least: fn(&Tally) -> u64) {
        for (key, tally) in self.keys.iter().zip(&self.tallies) {
            let (used, asked) = (self.client.used(key), tally.admitted + tally.failed);
            assert!((at_least(tally)..=asked).contains(&used), "{key} used {used}: {tally:?}");
        }
    }
}
