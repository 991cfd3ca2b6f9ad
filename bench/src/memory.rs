//! The `memory` suite: Dripgate's memory store against governor's keyed limiter.

use std::hash::Hash;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use dripgate::{HOUR, Policy, RateLimiter};
use governor::{DefaultKeyedRateLimiter, Quota};
use serde::{Deserialize, Serialize};

use crate::options::Options;
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Scorecard, Table, counted};
use crate::traffic::{self, Shape};
use crate::worker::Job;

/// The clock is read once for this many calls.
const BURST: usize = 256;

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    compare_speed(options, scorecard);
    time_policies(options);
    compare_size(options, scorecard);
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum KeyKind {
    Strings,
    Addresses,
}

impl KeyKind {
    const ALL: [Self; 2] = [Self::Strings, Self::Addresses];

    fn name(self) -> &'static str {
        match self {
            Self::Strings => "Strings",
            Self::Addresses => "Addresses",
        }
    }
}

pub(crate) fn addresses(count: usize) -> Vec<IpAddr> {
    // An odd multiplier scatters the addresses and repeats none.
    let address = |index: u32| Ipv4Addr::from_bits(index.wrapping_mul(0x9e37_79b1)).into();
    (0..count as u32).map(address).collect()
}

/// A type of key that both contenders take as it is.
pub(crate) trait SharedKey: Clone + Eq + Hash + Send + Sync {
    fn for_dripgate(&self) -> dripgate::Key;
}

impl SharedKey for String {
    fn for_dripgate(&self) -> dripgate::Key {
        self.as_str().into()
    }
}

impl SharedKey for IpAddr {
    fn for_dripgate(&self) -> dripgate::Key {
        (*self).into()
    }
}

/// Dripgate's keyed check, under this policy.
pub(crate) fn dripgate<K: SharedKey>(policy: Policy) -> impl Fn(&K) -> bool + Sync {
    let limiter = RateLimiter::in_memory();
    move |key| {
        let decision = limiter.bucket(&policy, key.for_dripgate()).blocking().try_consume(1);
        decision.expect("the memory store answers").allowed()
    }
}

/// Both contenders, enforcing the same limit, each with its default settings.
fn contenders<K: SharedKey>(
    shape: Shape,
) -> (impl Fn(&K) -> bool + Sync, impl Fn(&K) -> bool + Sync) {
    let allowances = shape.allowances(1);
    let traffic::Allowance { capacity, refill, period } = allowances[0];
    let burst = NonZeroU32::new(capacity as u32).expect("the capacity is not 0");
    let quota = Quota::with_period(period / refill as u32).expect("the period is not 0");
    let governor = DefaultKeyedRateLimiter::<K>::keyed(quota.allow_burst(burst));
    (dripgate(traffic::policy(&allowances)), move |key: &K| governor.check_key(key).is_ok())
}

fn compare_speed(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Memory",
        "Millions of decisions a second, over all threads.",
        &["Dripgate", "governor", "Ratio (target)"],
    );
    let mut cases = Vec::new();
    for kind in KeyKind::ALL {
        for keys in [1, 1_000, 1_000_000] {
            cases.extend([1, 2].map(|threads| (kind, keys, threads, Shape::Plain)));
        }
    }
    cases.extend([
        (KeyKind::Strings, 100_000, 2, Shape::Zipf),
        (KeyKind::Addresses, 1_000, 2, Shape::MostlyRefused),
        (KeyKind::Strings, 30_000, 1, Shape::VariedLengths),
    ]);

    let mut ratios = Vec::new();
    for &(kind, keys, threads, shape) in &cases {
        let sizes = [counted(keys, "key"), counted(threads, "thread")].join(", ");
        let name = format!("{}, {sizes}{}", kind.name(), shape.suffix());
        if !options.selects(&name) {
            continue;
        }
        let keys = options.size(keys);
        let [ours, theirs] = match kind {
            KeyKind::Strings => race(&shape.keys(keys), threads, shape, options),
            KeyKind::Addresses => race(&addresses(keys), threads, shape, options),
        };
        ratios.push(ours / theirs);
        let ratio = scorecard.hold(&name, "speed", ours / theirs, AtLeast(1.0));
        table.row(&name, &[format!("{:.1}", ours / 1e6), format!("{:.1}", theirs / 1e6), ratio]);
    }
    if ratios.len() == cases.len() {
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        let ratio = scorecard.hold("Memory", "geometric mean", mean, AtLeast(1.3));
        table.row("Geometric mean", &[String::new(), String::new(), ratio]);
    }
}

/// Decisions a second, of Dripgate and of governor.
fn race<K: SharedKey>(keys: &[K], threads: usize, shape: Shape, options: &Options) -> [f64; 2] {
    let (dripgate, governor) = contenders(shape);
    for key in keys {
        for _ in 0..shape.warm_up_calls() {
            black_box((dripgate(key), governor(key)));
        }
    }
    let calls = in_order(keys, shape);
    let rounds = options.alternate(|contender| {
        let pace = match contender {
            0 => Pace::of(&dripgate, &calls, threads, options.duration()),
            _ => Pace::of(&governor, &calls, threads, options.duration()),
        };
        shape.verify(pace.calls, pace.admitted);
        pace.per_second
    });
    rounds.map(|rounds| rounds.median(|&per_second| per_second))
}

/// Calls that governor has no like for.
fn time_policies(options: &Options) {
    let mut table = Table::new(
        "Policies in memory",
        "One thread on 1,000 keys.",
        &["Nanoseconds per decision"],
    );
    let calls = in_order(&Shape::Plain.keys(options.size(1_000)), Shape::Plain);
    let mut row = |name: &str, shape: Shape, check: &(dyn Fn(&String) -> bool + Sync)| {
        if options.selects(name) {
            // Each key comes about a hundred times, which is enough to earn a ban.
            black_box(calls.iter().filter(|&key| check(key)).count());
            let [rounds] = options.alternate(|_| {
                let pace = Pace::of(&check, &calls, 1, options.duration());
                shape.verify(pace.calls, pace.admitted);
                1e9 / pace.per_second
            });
            table.row(name, &[format!("{:.0}", rounds.median(|&nanoseconds| nanoseconds))]);
        }
    };
    let policy = |shape: Shape, limits| traffic::policy(&shape.allowances(limits));
    let (plain, refused) = (Shape::Plain, Shape::MostlyRefused);
    row("Two limits", plain, &dripgate(policy(plain, 2)));
    row("Two limits, mostly refused", refused, &dripgate(policy(refused, 2)));

    let banning = Policy::builder("bench", policy(refused, 1).limits().to_vec()).ban(HOUR);
    row("Banned callers", refused, &dripgate(banning.build().expect("the ban is valid")));

    let (limiter, policy) = (RateLimiter::in_memory(), policy(plain, 1));
    row("Two buckets", plain, &|key| {
        let buckets = limiter.bucket(&policy, key).and(&policy, "tenant");
        buckets.blocking().try_consume(1).expect("the memory store answers").allowed()
    });
}

/// The key of each call. They are laid out in calling order because a service has its key at
/// hand: fetching it from a cold table would add the same cache misses to both contenders.
pub(crate) fn in_order<K: Clone>(keys: &[K], shape: Shape) -> Vec<K> {
    let order = shape.order(keys.len());
    let length = order.len().next_multiple_of(2 * BURST);
    order.iter().cycle().take(length).map(|&index| keys[index as usize].clone()).collect()
}

/// What threads did in one round of calling as fast as they can.
#[derive(Default)]
pub(crate) struct Pace {
    pub(crate) per_second: f64,
    pub(crate) calls: usize,
    pub(crate) admitted: usize,
}

impl Pace {
    pub(crate) fn of<K: Sync>(
        check: &(impl Fn(&K) -> bool + Sync),
        calls: &[K],
        threads: usize,
        duration: Duration,
    ) -> Self {
        let start = Instant::now();
        let call = |share: &[K]| {
            let mut pace = Self::default();
            for burst in share.chunks(BURST).cycle() {
                pace.calls += burst.len();
                pace.admitted += burst.iter().filter(|&key| check(black_box(key))).count();
                if start.elapsed() >= duration {
                    break;
                }
            }
            pace
        };
        let mut total = Self::default();
        thread::scope(|scope| {
            let shares = calls.chunks(calls.len() / threads);
            for thread in shares.map(|it| scope.spawn(move || call(it))).collect::<Vec<_>>() {
                let pace = thread.join().expect("the caller succeeds");
                total.calls += pace.calls;
                total.admitted += pace.admitted;
            }
        });
        Self { per_second: total.calls as f64 / start.elapsed().as_secs_f64(), ..total }
    }
}

fn compare_size(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Memory per key",
        "Bytes by which a new process's resident memory grows for each key.",
        &["Dripgate", "governor", "Ratio (target)"],
    );
    for kind in KeyKind::ALL {
        for keys in [300_000, 1_000_000] {
            let name = format!("{}, {}, size", kind.name(), counted(keys, "key"));
            if !options.selects(&name) {
                continue;
            }
            let [ours, theirs] = [true, false].map(|is_dripgate| {
                let weighing = Weighing { is_dripgate, kind, keys: options.size(keys) };
                Job::WeighKeys(weighing).spawn().receive::<f64>()
            });
            let ratio = scorecard.hold(&name, "bytes per key", ours / theirs, AtMost(1.0));
            table.row(&name, &[format!("{ours:.0}"), format!("{theirs:.0}"), ratio]);
        }
    }
}

/// Fills one contender with keys. It needs a process whose heap has no freed memory to reuse.
#[derive(Serialize, Deserialize)]
pub(crate) struct Weighing {
    is_dripgate: bool,
    kind: KeyKind,
    keys: usize,
}

impl Weighing {
    pub(crate) fn bytes_per_key(&self) -> f64 {
        match self.kind {
            KeyKind::Strings => self.fill(&Shape::Plain.keys(self.keys)),
            KeyKind::Addresses => self.fill(&addresses(self.keys)),
        }
    }

    fn fill<K: SharedKey>(&self, keys: &[K]) -> f64 {
        let mut filled = None;
        let growth = growth_during(|| {
            let (dripgate, governor) = filled.insert(contenders(Shape::Plain));
            for key in keys {
                assert!(if self.is_dripgate { dripgate(key) } else { governor(key) });
            }
        });
        growth / keys.len() as f64
    }
}

/// The bytes by which this process's resident memory grows.
pub(crate) fn growth_during(work: impl FnOnce()) -> f64 {
    let resident = || memory_stats::memory_stats().expect("the system reports memory use");
    let before = resident().physical_mem;
    work();
    resident().physical_mem.saturating_sub(before) as f64
}
