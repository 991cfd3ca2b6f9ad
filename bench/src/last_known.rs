//! The `local` suite: what the last-known state costs, and how much of a flood it keeps off Redis.

use std::cell::LazyCell;

use dripgate::{HOUR, Limit, OnOutage, Policy};
use serde::{Deserialize, Serialize};
use testkit::Redis;

use crate::options::Options;
use crate::redis::{Contender, Dripgate, Driver, Flavor, connect_dripgate};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Scorecard, Table, counted};
use crate::traffic::{self, Shape};
use crate::worker::Job;

const CALLERS: usize = 100;
const LOCAL: OnOutage = OnOutage::Local { instances: 1 };

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let redis: LazyCell<Redis> = LazyCell::new(Redis::start);
    time_remembering(&redis, options, scorecard);
    time_floods(&redis, options, scorecard);
    weigh(&redis, options);
}

fn policy(limits: &[Limit], on_outage: OnOutage) -> Policy {
    Policy::builder("bench", limits.to_vec())
        .on_outage(on_outage)
        .build()
        .expect("the limits are valid")
}

/// Callers on a limiter of their own, with the first pass or without.
fn driver(url: &str, policy: Policy, has_first_pass: bool, shape: Shape, keys: usize) -> Driver {
    let runtime = Flavor::CurrentThread.runtime();
    let limiter = runtime.block_on(connect_dripgate(url));
    let limiter = if has_first_pass { limiter.with_local_first_pass() } else { limiter };
    Driver::tasks(
        runtime,
        Contender::Dripgate(Dripgate::under(limiter, policy)),
        CALLERS,
        shape,
        keys,
    )
}

fn time_remembering(redis: &LazyCell<Redis>, options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Remembering",
        "100 callers on standalone Redis, whose calls pass. Thousands of decisions a second.",
        &["Remembered", "Not remembered", "Ratio (target)"],
    );
    for keys in [1, 100, 100_000] {
        let name = format!("Remembering, {}", counted(keys, "key"));
        if !options.selects(&name) {
            continue;
        }
        redis.run("FLUSHALL");
        let limits = traffic::policy(&Shape::Plain.allowances(1));
        let mut drivers = [LOCAL, OnOutage::Error].map(|on_outage| {
            driver(
                &redis.url(),
                policy(limits.limits(), on_outage),
                false,
                Shape::Plain,
                options.size(keys),
            )
        });
        let rounds = options.alternate::<_, 2>(|it| drivers[it].run(options.duration()).per_second);
        let [on, off] = rounds.map(|rounds| rounds.median(|speed| *speed));
        let ratio = scorecard.hold(&name, "speed", on / off, AtLeast(0.95));
        table.row(&name, &[format!("{:.0}", on / 1e3), format!("{:.0}", off / 1e3), ratio]);
    }
}

fn time_floods(redis: &LazyCell<Redis>, options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Floods",
        "100 callers on exhausted keys and standalone Redis. Each cell reads default / first pass.",
        &[
            "Thousand decisions/s",
            "Script calls per million decisions",
            "Calls per decision (target)",
        ],
    );
    for keys in [100, 5_000] {
        let name = format!("Flood, {}", counted(keys, "key"));
        if !options.selects(&name) {
            continue;
        }
        redis.run("FLUSHALL");
        let (shape, keys) = (Shape::MostlyRefused, options.size(keys));
        let policy = traffic::policy(&shape.allowances(1));
        let mut drivers =
            [false, true].map(|it| driver(&redis.url(), policy.clone(), it, shape, keys));
        // The first pass asks once a second, so a shorter round would flatter it.
        let duration = options.duration() * if options.smoke { 1 } else { 7 };
        let rounds = options.alternate::<_, 2>(|contender| {
            let before = script_calls(redis);
            let sample = drivers[contender].run(duration);
            shape.verify(sample.calls(), sample.admitted);
            (sample.per_second, (script_calls(redis) - before) * 1e6 / sample.calls() as f64)
        });
        let [usual, first_pass] = rounds.map(|it| (it.median(|it| it.0), it.median(|it| it.1)));
        let cells = [
            format!("{:.0} / {:.0}", usual.0 / 1e3, first_pass.0 / 1e3),
            format!("{:.0} / {:.0}", usual.1, first_pass.1),
            scorecard.hold(&name, "Redis calls", usual.1 / 1e6, AtMost(0.001)),
        ];
        table.row(&name, &cells);
    }
}

fn script_calls(redis: &Redis) -> f64 {
    let stats = redis.info("cmdstat_evalsha").unwrap_or_default();
    stats.split(['=', ',']).nth(1).map_or(0.0, |calls| calls.parse().expect("it is a count"))
}

fn weigh(redis: &LazyCell<Redis>, options: &Options) {
    let mut table = Table::new(
        "Memory of the last-known state",
        "Bytes by which a new process's resident memory grows for each of 300,000 buckets.",
        &["Bytes"],
    );
    for (name, limits, is_log) in
        [("1 limit", 1, false), ("3 limits", 3, false), ("A log of 5", 1, true)]
    {
        if options.selects(&format!("{name}, size")) {
            redis.run("FLUSHALL");
            let weighing =
                Weighing { url: redis.url(), limits, is_log, keys: options.size(300_000) };
            table.row(
                name,
                &[format!("{:.0}", Job::WeighKnownBuckets(weighing).spawn().receive::<f64>())],
            );
        }
    }
}

/// It needs a process whose heap has no freed memory to reuse.
#[derive(Serialize, Deserialize)]
pub(crate) struct Weighing {
    url: String,
    limits: usize,
    is_log: bool,
    keys: usize,
}

impl Weighing {
    pub(crate) fn bytes_per_key(&self) -> f64 {
        let runtime = Flavor::CurrentThread.runtime();
        let limiter = runtime.block_on(connect_dripgate(&self.url));
        let (limits, calls) = match self.is_log {
            true => (vec![Limit::sliding_log("log", 5, HOUR)], 5),
            false => (vec![Limit::fixed_window("", 5, HOUR); self.limits], 1),
        };
        let limits = Vec::from_iter(
            limits.into_iter().zip(["a", "b", "c"]).map(|(it, name)| it.named(name)),
        );
        let policy = policy(&limits, LOCAL);
        let fill = async |first| {
            for key in (first..self.keys).step_by(CALLERS).flat_map(|key| vec![key; calls]) {
                assert!(
                    limiter
                        .bucket(&policy, key)
                        .try_consume(1)
                        .await
                        .expect("Redis answers")
                        .allowed()
                );
            }
        };
        let fill_all = || runtime.block_on(futures_util::future::join_all((0..CALLERS).map(fill)));
        crate::memory::growth_during(|| drop(fill_all())) / self.keys as f64
    }
}
