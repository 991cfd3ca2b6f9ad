//! The `algorithms` suite: what each algorithm costs on each store.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use dripgate::{Algorithm, Limit, ManualClock, Policy, RateLimiter};
use testkit::Redis;

use crate::memory::{self, Pace};
use crate::options::Options;
use crate::redis::{Contender, Dripgate, Driver, Flavor, connect_dripgate, with_cpu_time};
use crate::report::Target::AtMost;
use crate::report::{Scorecard, Table};
use crate::traffic::Shape;

const ALGORITHMS: [(&str, Algorithm); 5] = [
    ("Token bucket", Algorithm::TokenBucket),
    ("Fixed window", Algorithm::FixedWindow),
    ("Sliding log", Algorithm::SlidingLog),
    ("Sliding counter", Algorithm::SlidingCounter),
    ("Leaky bucket", Algorithm::LeakyBucket),
];
const KEYS: usize = 1_000;
/// The target for a sliding log in memory.
const LOG_NANOSECONDS: f64 = 100.0;

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let redis = LazyCell::new(|| [Redis::start()]);
    let mut table = Table::new(
        "Algorithms",
        "1,000 keys at 100,000/s each: one thread in memory, 100 callers on standalone Redis.",
        &[
            "Memory, ns per decision",
            "Redis, thousand decisions/s",
            "Redis CPU, µs per decision",
            "Admitted in memory / on Redis",
        ],
    );
    for (name, algorithm) in ALGORITHMS.into_iter().filter(|(name, _)| options.selects(name)) {
        table.row(name, &time_algorithm(algorithm, &*redis, options, scorecard));
    }

    let mut table = Table::new(
        "A long sliding log",
        "One caller on a full log, where each call drops one entry and adds one.",
        &["10 entries", "10,000 entries", "Ratio (target)"],
    );
    let mut row = |name: &str, [short, long]: [f64; 2]| {
        let ratio = scorecard.hold(name, "10,000 entries against 10", long / short, AtMost(3.0));
        table.row(name, &[format!("{short:.2} µs"), format!("{long:.2} µs"), ratio]);
    };
    if options.selects("Long log, memory") {
        row("Long log, memory", time_logs(&RateLimiter::in_memory(), &[], options).0);
    }
    if options.selects("Long log, Redis") {
        let limiter = Flavor::MultiThread.runtime().block_on(connect_dripgate(&redis[0].url()));
        let (latency, cpu) = time_logs(&limiter, &*redis, options);
        row("Long log, Redis", latency);
        row("Long log, Redis, its CPU", cpu);
    }
}

fn time_algorithm(
    algorithm: Algorithm,
    redis: &[Redis],
    options: &Options,
    scorecard: &mut Scorecard,
) -> [String; 4] {
    let limit = Limit::new("limit", algorithm, "100000/s".parse().expect("the rate is valid"));
    let policy = Policy::new("bench", [limit]).expect("the limit is valid");
    let keys = options.size(KEYS);

    let check = memory::dripgate(policy.clone());
    let calls = memory::in_order(&Shape::Plain.keys(keys), Shape::Plain);
    let [in_memory] = options.alternate(|_| Pace::of(&check, &calls, 1, options.duration()));

    redis[0].run("FLUSHALL");
    let runtime = Flavor::CurrentThread.runtime();
    let limiter = runtime.block_on(connect_dripgate(&redis[0].url()));
    let contender = Contender::Dripgate(Dripgate::under(limiter, policy));
    let mut driver = Driver::tasks(runtime, contender, 100, Shape::Plain, keys);
    let [on_redis] = options.alternate(|_| with_cpu_time(redis, || driver.run(options.duration())));

    let nanoseconds = in_memory.median(|pace| 1e9 / pace.per_second);
    let mut time = format!("{nanoseconds:.0}");
    if algorithm == Algorithm::SlidingLog {
        let figure = format!("time against {LOG_NANOSECONDS} ns");
        let ratio = nanoseconds / LOG_NANOSECONDS;
        let cell = scorecard.hold("Sliding log, memory", &figure, ratio, AtMost(1.0));
        time = format!("{time}; {cell} of {LOG_NANOSECONDS}");
    }
    [
        time,
        format!("{:.1}", on_redis.median(|(sample, _)| sample.per_second / 1e3)),
        format!("{:.2}", on_redis.median(|(sample, cpu)| cpu / sample.calls() as f64)),
        format!(
            "{:.0}% / {:.0}%",
            in_memory.median(|pace| 100.0 * pace.admitted as f64 / pace.calls as f64),
            on_redis.median(|(sample, _)| 100.0 * sample.admitted as f64 / sample.calls() as f64),
        ),
    ]
}

/// Microseconds a call on the short and the long log: as the caller sees it, and of Redis's CPU.
fn time_logs(limiter: &RateLimiter, redis: &[Redis], options: &Options) -> ([f64; 2], [f64; 2]) {
    let logs = [10, options.size(10_000)].map(|entries| FullLog::new(limiter, entries as u32));
    let rounds = options.alternate::<_, 2>(|log| {
        let ((calls, elapsed), cpu) = with_cpu_time(redis, || {
            let (start, mut calls) = (Instant::now(), 0.0);
            while start.elapsed() < options.duration() {
                logs[log].call(100);
                calls += 100.0;
            }
            (calls, start.elapsed())
        });
        (elapsed.as_secs_f64() * 1e6 / calls, cpu / calls)
    });
    (rounds.each_ref().map(|it| it.median(|it| it.0)), rounds.map(|it| it.median(|it| it.1)))
}

/// A sliding log that a manual clock keeps at exactly its size.
struct FullLog {
    limiter: RateLimiter,
    policy: Policy,
    clock: ManualClock,
}

impl FullLog {
    const STEP: Duration = Duration::from_millis(10);

    fn new(limiter: &RateLimiter, entries: u32) -> Self {
        let limit = Limit::sliding_log("log", entries.into(), Self::STEP * entries);
        let policy = Policy::new(format!("log-{entries}"), [limit]).expect("the limit is valid");
        let clock = ManualClock::new();
        let log = Self { limiter: limiter.clone().with_clock(clock.clone()), policy, clock };
        log.call(entries);
        log
    }

    fn call(&self, times: u32) {
        Flavor::MultiThread.runtime().block_on(async {
            for _ in 0..times {
                self.clock.advance(Self::STEP);
                let decision = self.limiter.bucket(&self.policy, "key").try_consume(1).await;
                assert!(decision.expect("the store answers").allowed());
            }
        });
    }
}
