//! Sends the same random operations through the Rust engine and the Lua scripts, batched and not, and
//! compares both the answers and the state that is left.

mod scenario;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use redis::IntoConnectionInfo;
use tokio::sync::oneshot;

use self::scenario::{Generator, OwnedStep, Round};
use super::connect::Connection;
use super::job::{Job, JobResult, Obstacle, RetryHints, Task};
use super::script::Script;
use super::{batch, plan, short};
use crate::algorithm::Kind;
use crate::clock::{Clock, ManualClock};
use crate::engine::{BucketState, Outcomes, Step, codec};
use crate::limit::Limit;
use crate::policy::Policy;
use crate::store::call::bucket_name;
use crate::store::{Call, MemoryStore, Response, Write};
use crate::time::{MINUTE, Micros, system_time};

const SCENARIOS: u64 = 300;

fn borrowed(steps: &[OwnedStep]) -> Vec<Step<'_>> {
    steps
        .iter()
        .map(|(policy, key, operation)| Step { policy, key, operation: *operation })
        .collect()
}

fn clock_at(now: Micros) -> Clock {
    Clock::Manual(ManualClock::at(system_time(now)))
}

/// The engine alone, on stored bytes.
#[derive(Default)]
struct Reference(HashMap<String, Vec<u8>>);

impl Reference {
    fn state(&self, step: &Step<'_>) -> BucketState {
        let key = bucket_name("", step);
        self.0.get(&key).map(|value| codec::decode(&key, value).unwrap()).unwrap_or_default()
    }

    fn apply(&mut self, steps: &[OwnedStep], now: Micros) -> Outcomes {
        let call = Call { steps: &borrowed(steps), clock: &clock_at(now) };
        let stored = call.keys().map(|key| self.0.get(&key));
        let (reply, writes) = call.evaluate(SystemTime::now(), stored).unwrap();
        for write in writes {
            match write {
                Write::Put { key, value, .. } => self.0.insert(key, value),
                Write::Delete { key } => self.0.remove(&key),
            };
        }
        let Response::Applied(answer) = reply.0 else { panic!("the call was split") };
        answer.outcomes
    }
}

struct OnRedis {
    redis: testkit::Redis,
    connection: Connection,
    loaded: AtomicU64,
    /// The scripts that have changed a bucket.
    used: BTreeSet<u64>,
    /// The groups that the uniform script has refused.
    refused_groups: usize,
}

impl OnRedis {
    async fn start() -> Self {
        let redis = testkit::Redis::start();
        let connection =
            Connection::open(redis.url().into_connection_info().unwrap(), &[]).await.unwrap();
        Self { redis, connection, loaded: 0.into(), used: BTreeSet::new(), refused_groups: 0 }
    }

    async fn check(&mut self, rounds: &[Round], is_batched: bool, label: &str) {
        let (mut reference, memory) = (Reference::default(), MemoryStore::new());
        for (number, Round { now, calls }) in rounds.iter().enumerate() {
            for calls in calls.chunks(if is_batched { usize::MAX } else { 1 }) {
                for (steps, outcomes) in self.apply(calls, *now).await {
                    let expected = reference.apply(steps, *now);
                    assert_eq!(outcomes, expected, "{label}, round {number}: {steps:?}");
                    let in_memory = memory.apply_all(&borrowed(steps), &clock_at(*now));
                    assert_eq!(in_memory, expected, "memory, {label}, round {number}: {steps:?}");
                    for step in &borrowed(steps) {
                        let state = memory.read(step, BucketState::clone);
                        assert_eq!(state, reference.state(step), "memory, {label}: {step:?}");
                    }
                }
            }
        }
        assert_eq!(self.redis.query::<usize>("DBSIZE"), reference.0.len(), "{label}");
        for (key, value) in &reference.0 {
            let stored: Vec<u8> = self.redis.query(&format!("GET {key}"));
            assert_eq!(codec::decode(key, &stored), codec::decode(key, value), "{label}: {key}");
            assert!(
                self.redis.query::<i64>(&format!("PTTL {key}")) > 0,
                "{label}: {key} has no TTL"
            );
        }
        self.redis.run("FLUSHALL");
    }

    /// Sends the calls as one batch, and gives their answers in the order in which Redis applied them.
    async fn apply<'a>(
        &mut self,
        calls: &'a [Vec<OwnedStep>],
        now: Micros,
    ) -> Vec<(&'a [OwnedStep], Outcomes)> {
        let mut waiting: Vec<_> =
            calls.iter().map(|steps| (steps, RetryHints::default())).collect();
        let mut applied = Vec::new();
        while !waiting.is_empty() {
            let (jobs, mut results): (Vec<_>, Vec<_>) =
                waiting.iter().map(|(steps, hints)| job(steps, hints, now)).unzip();
            let calls = plan::group(&jobs).into_iter();
            let order = calls
                .flat_map(|call| call.members.into_iter().map(move |it| (it.number, call.script)));
            let order: Vec<_> = order.collect();
            batch::send(self.connection.clone(), jobs, &self.loaded, MINUTE).await.unwrap();
            let sent = std::mem::take(&mut waiting);
            for (number, script) in order {
                let (steps, mut hints) = sent[number].clone();
                match results[number].try_recv().unwrap() {
                    JobResult::Done(answer) => {
                        self.used.extend(answer.outcomes[0].wrote.then_some(script.bit()));
                        let is_refused_group =
                            steps.len() > 1 && !crate::engine::all_pass(&answer.outcomes);
                        self.refused_groups += usize::from(is_refused_group && script.is_uniform());
                        applied.push((&steps[..], answer.outcomes));
                        continue;
                    }
                    JobResult::NotRun(Obstacle::NeedsGeneralScript) => hints.is_general = true,
                    JobResult::NotRun(Obstacle::NeedsWindow(instant)) => {
                        hints.instants.push(instant)
                    }
                    JobResult::NotRun(_) => panic!("Redis turned away {steps:?}"),
                    JobResult::Failed(error) => panic!("{error}: {steps:?}"),
                }
                waiting.push((steps, hints));
            }
        }
        applied
    }
}

fn job(
    steps: &[OwnedStep],
    hints: &RetryHints,
    now: Micros,
) -> (Job, oneshot::Receiver<JobResult>) {
    let task = |step: Step<'_>| Task {
        key: bucket_name("", &step),
        policy: step.policy.clone(),
        operation: step.operation,
    };
    let tasks: smallvec::SmallVec<_> = borrowed(steps).into_iter().map(task).collect();
    let script = if hints.is_general { Script::GENERAL } else { short::script_for(&tasks) };
    let (done, result) = oneshot::channel();
    (Job { tasks, script, clock: Some(now), slot: None, hints: hints.clone(), done }, result)
}

fn scenarios() -> u64 {
    std::env::var("DRIPGATE_SCENARIOS").map_or(SCENARIOS, |count| count.parse().unwrap())
}

#[tokio::test]
async fn rust_and_lua_agree_on_every_algorithm_and_operation() {
    let mut redis = OnRedis::start().await;
    for seed in 0..scenarios() {
        let mut generator = Generator::new(seed);
        let versions = [generator.versions("a"), generator.versions("b")];
        redis.check(&generator.rounds(&versions), seed % 3 > 0, &format!("seed {seed}")).await;
    }
}

#[tokio::test]
async fn rust_and_lua_agree_in_every_script_that_can_be_put_together() {
    let mut redis = OnRedis::start().await;
    let scripts: Vec<_> = Script::all().collect();
    for (seed, script) in (0..scenarios()).zip(scripts.iter().cycle()) {
        let mut generator = Generator::new(seed).keeping_to_usual_calls();
        let kinds = [Kind::Greedy, Kind::Fixed, Kind::Log, Kind::Counter, Kind::Leaky];
        let families =
            (0..).zip(kinds).filter(|(_, kind)| script.and(Script::of(*kind)) == *script);
        let families: Vec<u8> = families.map(|(family, _)| family).collect();
        // The second has no log if it can do without, so that it takes refunds.
        let others: Vec<_> =
            families.iter().copied().filter(|&it| it != 2 || families.len() == 1).collect();
        if *script == Script::GENERAL {
            continue;
        }
        generator.has_options = !script.is_uniform();
        let policies =
            [vec![generator.policy("a", &families)], vec![generator.policy("b", &others)]];
        redis.check(&generator.rounds(&policies), seed % 5 > 0, &format!("seed {seed}")).await;
    }
    assert_eq!(redis.used, scripts.iter().map(|script| script.bit()).collect());
}

#[tokio::test]
async fn rust_and_lua_agree_on_groups_that_share_buckets() {
    let mut redis = OnRedis::start().await;
    for seed in 0..scenarios() / 3 {
        redis.check(&Generator::new(seed).on_groups(), true, &format!("groups, seed {seed}")).await;
    }
    assert!(redis.refused_groups > 100, "{}", redis.refused_groups);
}

/// Long enough to be read in ranges, to wrap around its ring, and to grow and shrink.
#[tokio::test]
async fn rust_and_lua_agree_on_long_logs() {
    let mut redis = OnRedis::start().await;
    for seed in 0..9 {
        let logs = |long, short| {
            let long = Limit::sliding_log("long", long, Duration::from_millis(900));
            let short = Limit::sliding_log("short", short, Duration::from_millis(short * 2));
            let limits = ["2000/2s".parse().unwrap(), long, "1000/s".parse().unwrap(), short];
            let chosen = [0..4, 0..3, 1..2][seed as usize % 3].clone();
            Policy::new("a", limits[chosen].to_vec()).unwrap()
        };
        let other = Policy::new("a", ["1000/s".parse().unwrap()]).unwrap();
        let versions = [logs(300, 100), logs(150, 100), logs(300, 120)];
        let rounds = Generator::new(seed).on_a_long_log(&versions, &other);
        redis.check(&rounds, true, &format!("long logs, seed {seed}")).await;
    }
    assert!(redis.used.contains(&Script::of(Kind::Log).and(Script::of(Kind::Greedy)).bit()));
    assert!(redis.used.contains(&Script::of(Kind::Log).uniform().bit()));
    assert!(redis.redis.info("cmdstat_setrange").is_some());
}

#[tokio::test]
async fn rust_and_lua_agree_on_slots() {
    let mut redis = OnRedis::start().await;
    let rate = Policy::new("a", ["20/10s".parse().unwrap()]).unwrap();
    for seed in 0..12 {
        let rounds = Generator::new(seed).on_slots(&rate);
        redis.check(&rounds, seed % 3 > 0, &format!("slots, seed {seed}")).await;
    }
}
