//! Sends the same random operations through the Rust engine and the Lua script, batched and not, and
//! compares both the answers and the state that is left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::claim::{Rank, UNRANKED, rank_at};
use super::{Operation, Outcome, Outcomes, Step, Turn, codec};
use crate::clock::Clock;
use crate::store::{Call, MemoryStore, RedisStore, Reply, Store, Write};
use crate::time::{Micros, system_time};
use crate::{Calendar, Key, Limit, MINUTE, ManualClock, Policy, Result};

const SCENARIOS: u64 = 300;
const ROUNDS: usize = 40;

/// The engine alone, on stored bytes.
#[derive(Clone, Default)]
struct Reference(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for Reference {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        let mut values = self.0.lock();
        let (reply, writes) =
            call.evaluate(SystemTime::now(), call.keys().map(|key| values.get(&key)))?;
        for write in writes {
            match write {
                Write::Put { key, value, .. } => values.insert(key, value),
                Write::Delete { key } => values.remove(&key),
            };
        }
        Ok(reply)
    }
}

type OwnedStep = (Policy, Key, Operation);

/// Calls that are made at one instant, with the reference's answers.
struct Round {
    now: Micros,
    calls: Vec<(Vec<OwnedStep>, Outcomes)>,
}

async fn call(store: &impl Store, clock: &ManualClock, steps: &[OwnedStep]) -> Outcomes {
    let steps =
        steps.iter().map(|(policy, key, operation)| Step { policy, key, operation: *operation });
    let (steps, clock) = (&steps.collect::<Vec<_>>(), &Clock::Manual(clock.clone()));
    store.apply(Call { steps, clock }).await.unwrap().outcomes
}

struct Generator {
    rng: Rng,
    /// The order of magnitude of sizes, and of periods.
    size: u64,
    period: Micros,
    has_calendars: bool,
    steps_back: bool,
    only_greedy: bool,
    now: Micros,
    charges: Vec<(OwnedStep, Outcome)>,
}

impl Generator {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            size: [3, 10, 10, 200, 1_000_000, 1_000_000_000_000][rng.usize(..6)],
            period: [2_000, 1_000_000, 86_400_000_000, 31_622_400_000_000][rng.usize(..4)],
            has_calendars: rng.u8(..4) == 0,
            steps_back: rng.u8(..4) == 0,
            only_greedy: rng.u8(..4) == 0,
            now: 1_800_000_000_000_000 + rng.u64(..1_000_000_000_000),
            charges: Vec::new(),
            rng,
        }
    }

    /// The name and the algorithm follow from `family`, so that versions of a policy overlap.
    fn limit(&mut self, family: u8) -> Limit {
        let (rng, name) = (&mut self.rng, format!("limit-{family}"));
        let (count, capacity) = (rng.u64(1..=self.size), rng.u64(1..=self.size));
        let period = if rng.bool() { self.period } else { rng.u64(self.period / 2..=self.period) };
        let period = Duration::from_micros(period);
        let bucket = Limit::token_bucket(&name).capacity(capacity).refill_greedy(count, period);
        let limit = match (family % 5, rng.u8(..4)) {
            _ if self.only_greedy => return bucket,
            (0, 0) => bucket.refill_intervally(count, period),
            (0, 1) => bucket.initial_tokens(rng.u64(..=capacity)),
            (0, _) => bucket,
            (1, variant @ 0..3) if self.has_calendars => {
                let unit = [Calendar::Day, Calendar::Week, Calendar::Month][usize::from(variant)];
                Limit::calendar_window(name, count, unit, "America/New_York")
            }
            (1, _) => Limit::fixed_window(name, count, period),
            (2, _) => Limit::sliding_log(name, count.min(100_000), period),
            (3, _) => Limit::sliding_counter(name, count, period),
            _ => Limit::leaky_bucket(name, count, period).queue(rng.u64(..=self.size)),
        };
        if rng.u8(..8) == 0 { limit.counts_calls() } else { limit }
    }

    fn versions(&mut self, name: &str) -> Vec<Policy> {
        let mut families: Vec<u8> = (0..10).collect();
        self.rng.shuffle(&mut families);
        let count = self.rng.usize(1..=3);
        let version = |_| {
            let chosen = &families[self.rng.usize(..8) / 7..][..count];
            let limits: Vec<_> = chosen.iter().map(|&family| self.limit(family)).collect();
            let ban = (self.rng.u8(..6) == 0).then(|| Duration::from_micros(self.period / 2));
            ban.into_iter().fold(Policy::builder(name, limits), |policy, ban| policy.ban(ban))
        };
        let versions: Vec<_> = (0..3).map(version).map(|policy| policy.build().unwrap()).collect();
        versions[..self.rng.usize(1..=3)].to_vec()
    }

    fn cost(&mut self) -> u64 {
        match self.rng.u8(..20) {
            0 => 0,
            1 => u64::MAX,
            2..6 => self.rng.u64(..=self.size / 2),
            6..9 => self.rng.u64(..=self.size / 20) + 1,
            _ => 1,
        }
    }

    fn decision(&mut self) -> Operation {
        let cost = self.cost();
        match self.rng.u8(..12) {
            0 => Operation::Estimate { cost },
            1 => Operation::TakeUpTo { most: cost.min(self.size) },
            2 | 5 => Operation::Queue { cost },
            6 => Operation::Forgo { cost, queues: self.rng.bool() },
            3 | 4 | 7 => {
                let late = if self.rng.bool() { 0 } else { self.rng.u64(..self.period) };
                let turn =
                    Turn { rank: self.rank(), late, claims: self.rng.bool(), shows_places: false };
                Operation::Turn { cost, turn }
            }
            _ => Operation::Take { cost },
        }
    }

    fn rank(&mut self) -> Rank {
        if self.rng.u8(..4) == 0 { UNRANKED } else { rank_at(self.now) - self.rng.u64(..1000) }
    }

    fn steps(&mut self, policies: &[Policy; 2]) -> Vec<OwnedStep> {
        let key = Key::from(self.rng.u8(..2));
        let operation = match self.rng.u8(..60) {
            0 => Operation::Reset,
            1 => Operation::HoldOff { duration: self.rng.u64(..self.period / 4) + 1 },
            2..4 => Operation::Add { tokens: self.cost() },
            4..6 => Operation::Surcharge { cost: self.cost() },
            6..12 if !self.charges.is_empty() => {
                let recent = self.charges.len().saturating_sub(self.rng.usize(1..30));
                let ((policy, key, _), paid) = self.charges.remove(recent);
                let cost = self.rng.u64(..=paid.taken);
                let refund = Operation::Refund { cost, at: paid.at };
                return vec![(
                    policy,
                    key,
                    if self.rng.bool() { refund } else { paid.cancellation() },
                )];
            }
            18 => Operation::Withdraw { rank: self.rank() },
            19 => Operation::Repay { limit: self.rng.u8(..2), amount: self.cost() },
            12..18 => {
                let operation = self.decision();
                return policies.iter().map(|p| (p.clone(), key.clone(), operation)).collect();
            }
            _ => self.decision(),
        };
        vec![(policies[usize::from(self.rng.u8(..5) == 0)].clone(), key, operation)]
    }

    fn pass_time(&mut self) {
        let reach = self.period / [1, 4, 50, 50, 500, 500][self.rng.usize(..6)];
        match self.rng.u8(..10) {
            0 if self.steps_back => self.now -= self.rng.u64(..reach),
            1 => {}
            _ => self.now += self.rng.u64(..=reach),
        }
    }

    async fn scenario(&mut self, reference: &Reference) -> Vec<Round> {
        let clock = ManualClock::new();
        let versions = [self.versions("a"), self.versions("b")];
        let mut current = [0, 1].map(|policy| versions[policy][0].clone());
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            self.pass_time();
            clock.set(system_time(self.now));
            let mut round = Round { now: self.now, calls: Vec::new() };
            let mut steps = self.steps(&current);
            for _ in 0..self.rng.usize(1..8) {
                let outcomes = call(reference, &clock, &steps).await;
                let paid = steps.iter().cloned().zip(outcomes.clone()).filter(|(_, o)| o.taken > 0);
                self.charges.extend(paid);
                round.calls.push((steps.clone(), outcomes));
                if self.rng.u8(..12) == 0 {
                    current = [0, 1].map(|n| self.rng.choice(&versions[n]).unwrap().clone());
                }
                if self.rng.bool() {
                    steps = self.steps(&current);
                }
            }
            rounds.push(round);
        }
        rounds
    }
}

async fn replay(store: &impl Store, rounds: &[Round], batched: bool, label: &str) {
    let clock = ManualClock::new();
    for (number, round) in rounds.iter().enumerate() {
        clock.set(system_time(round.now));
        for calls in round.calls.chunks(if batched { usize::MAX } else { 1 }) {
            let answers = join_all(calls.iter().map(|(steps, _)| call(store, &clock, steps))).await;
            for ((steps, expected), answer) in calls.iter().zip(answers) {
                assert_eq!(answer, *expected, "{label}, round {number}: {steps:?}");
            }
        }
    }
}

fn assert_same_state(redis: &testkit::Redis, reference: &Reference, label: &str) {
    let expected = reference.0.lock();
    assert_eq!(redis.query::<usize>("DBSIZE"), expected.len(), "{label}");
    for (key, value) in expected.iter() {
        let stored: Vec<u8> = redis.query(&format!("GET rl:{key}"));
        assert_eq!(codec::decode(key, &stored), codec::decode(key, value), "{label}: {key}");
        assert!(redis.query::<i64>(&format!("PTTL rl:{key}")) > 0, "{label}: {key} has no TTL");
    }
    redis.run("FLUSHALL");
}

async fn connect(redis: &testkit::Redis) -> RedisStore {
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE);
    store.connect().await.unwrap()
}

#[tokio::test]
async fn rust_and_lua_agree_on_every_algorithm_and_operation() {
    let redis = testkit::Redis::start();
    let on_redis = connect(&redis).await;
    let scenarios = std::env::var("DRIPGATE_SCENARIOS").map_or(SCENARIOS, |n| n.parse().unwrap());
    for seed in 0..scenarios {
        let (mut generator, reference) = (Generator::new(seed), Reference::default());
        let rounds = generator.scenario(&reference).await;
        replay(&MemoryStore::new(), &rounds, false, &format!("memory, seed {seed}")).await;
        // A call that lacks a calendar's window is sent again, after the others of its batch.
        let keeps_order = !(generator.has_calendars && generator.steps_back);
        let batched = keeps_order && seed % 3 > 0;
        let label = &format!("Redis, seed {seed}, batched: {batched}");
        replay(&on_redis, &rounds, batched, label).await;
        assert_same_state(&redis, &reference, label);
    }
}

/// Long enough to be read in ranges, to wrap around its ring, and to grow and shrink.
#[tokio::test]
async fn rust_and_lua_agree_on_long_logs() {
    let redis = testkit::Redis::start();
    let on_redis = connect(&redis).await;
    for seed in 0..6 {
        let mut generator = Generator { size: 20, period: 20_000, ..Generator::new(seed) };
        let logs = |long, short| {
            let long = Limit::sliding_log("long", long, Duration::from_millis(900));
            let short = Limit::sliding_log("short", short, Duration::from_millis(short * 2));
            Policy::new("a", [long, "1000/s".parse().unwrap(), short]).unwrap()
        };
        let versions = [logs(300, 100), logs(150, 100), logs(300, 120)];
        let other = Policy::new("a", ["1000/s".parse().unwrap()]).unwrap();
        let (reference, clock) = (Reference::default(), ManualClock::new());
        let mut rounds = Vec::new();
        for number in 0..1200 {
            generator.now += generator.rng.u64(..if number % 600 > 560 { 60_000 } else { 4000 });
            clock.set(system_time(generator.now));
            let policy = if number % 250 == 249 { &other } else { &versions[number / 170 % 3] };
            let mut steps = generator.steps(&[policy.clone(), policy.clone()]);
            steps.truncate(1);
            steps[0].1 = 0.into();
            if steps[0].2 == Operation::Reset || steps[0].2 == (Operation::Add { tokens: u64::MAX })
            {
                continue;
            }
            let outcomes = call(&reference, &clock, &steps).await;
            generator
                .charges
                .extend((outcomes[0].taken > 0).then(|| (steps[0].clone(), outcomes[0])));
            rounds.push(Round { now: generator.now, calls: vec![(steps, outcomes)] });
        }
        let label = &format!("long logs, seed {seed}");
        replay(&MemoryStore::new(), &rounds, false, label).await;
        replay(&on_redis, &rounds, false, label).await;
        assert_same_state(&redis, &reference, label);
    }
    assert!(redis.query::<String>("INFO commandstats").contains("cmdstat_setrange:calls="));
}
