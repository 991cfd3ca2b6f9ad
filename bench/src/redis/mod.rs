//! The `redis` suite: Dripgate's Redis store against the two usual designs.

mod baselines;
mod cases;
mod chart;
mod contender;
mod load;

use std::cell::LazyCell;

use testkit::{Cluster, Proxy, Redis};

use self::cases::{ADDED_DELAY, Case, Topology};
use self::contender::Design;
pub(crate) use self::contender::{Contender, connect_dripgate};
pub(crate) use self::load::{Caller, Callers, Driver, RUNTIME, Workload};
use crate::options::{Options, Rounds};
use crate::report::{Scorecard, Table};

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Redis",
        "Each cell reads Dripgate / script per call / compare-and-swap. Ratios are Dripgate's \
         figure over the faster baseline's. Redis CPU is summed over all nodes.",
        &[
            "Thousand decisions/s",
            "p50, µs",
            "p99, µs",
            "Redis CPU, µs per decision",
            "Ratio (target)",
        ],
    );
    let standalone = LazyCell::new(|| [Redis::start()]);
    let cluster = LazyCell::new(Cluster::start);
    let mut charted = Vec::new();

    for case in cases::all().into_iter().filter(|case| options.selects(&case.name())) {
        let nodes = match case.topology {
            Topology::Standalone | Topology::Distant => &standalone[..],
            Topology::Cluster => cluster.nodes(),
        };
        let figures = measure(&case, nodes, options).map(|rounds| Figures::median_of(&rounds));
        let cell = |figure: fn(&Figures) -> f64, decimals: usize| {
            figures.each_ref().map(|it| format!("{:.decimals$}", figure(it))).join(" / ")
        };
        let cells = [
            cell(|it| it.per_second / 1e3, 1),
            cell(|it| it.p50, 0),
            cell(|it| it.p99, 0),
            cell(|it| it.redis_cpu, 2),
            judge(&case, &figures, scorecard),
        ];
        table.row(&case.name(), &cells);
        charted.extend(case.chart_label().map(|label| (label, figures.map(|it| it.per_second))));
    }
    if let Some(file) = &options.chart {
        std::fs::write(file, chart::svg(&charted)).expect("the chart can be written");
    }
}

fn measure(case: &Case, nodes: &[Redis], options: &Options) -> [Rounds<Figures>; 3] {
    for primary in nodes.iter().filter(|node| node.is_primary()) {
        primary.run("FLUSHALL");
    }
    let proxy = (case.topology == Topology::Distant).then(|| {
        let proxy = Proxy::start(nodes[0].address());
        proxy.set_delay(ADDED_DELAY);
        proxy
    });
    let mut drivers = Design::ALL.map(|design| {
        Workload {
            design,
            url: proxy.as_ref().map_or_else(|| nodes[0].url(), Proxy::url),
            is_cluster: case.topology == Topology::Cluster,
            callers: case.callers,
            keys: options.size(case.keys),
            limits: case.limits,
            shape: case.shape,
        }
        .start()
    });
    options.alternate(|contender| {
        let (sample, cpu) = with_cpu_time(nodes, || drivers[contender].run(options.duration()));
        case.shape.verify(sample.calls(), sample.admitted);
        Figures {
            per_second: sample.per_second,
            p50: sample.percentile(50),
            p99: sample.percentile(99),
            redis_cpu: cpu / sample.calls() as f64,
        }
    })
}

fn judge(case: &Case, figures: &[Figures; 3], scorecard: &mut Scorecard) -> String {
    let [dripgate, script, swap] = figures;
    let faster = if script.per_second >= swap.per_second { script } else { swap };
    let targets = case.targets();
    let ratios = [
        ("speed", dripgate.per_second / faster.per_second, targets.speed),
        ("p50", dripgate.p50 / script.p50, targets.p50_against_script),
        ("p99", dripgate.p99 / faster.p99, targets.p99),
    ];
    let held = ratios.into_iter().filter_map(|(figure, ratio, target)| {
        Some(format!("{figure} {}", scorecard.hold(&case.name(), figure, ratio, target?)))
    });
    held.collect::<Vec<_>>().join("; ")
}

/// What one contender did. Times are in microseconds.
struct Figures {
    per_second: f64,
    p50: f64,
    p99: f64,
    redis_cpu: f64,
}

impl Figures {
    fn median_of(rounds: &Rounds<Self>) -> Self {
        Self {
            per_second: rounds.median(|it| it.per_second),
            p50: rounds.median(|it| it.p50),
            p99: rounds.median(|it| it.p99),
            redis_cpu: rounds.median(|it| it.redis_cpu),
        }
    }
}

/// The result of `work`, and the microseconds of CPU that these servers used meanwhile.
pub(crate) fn with_cpu_time<T>(nodes: &[Redis], work: impl FnOnce() -> T) -> (T, f64) {
    let used = |node: &Redis| {
        let info: ::redis::InfoDict = node.query("INFO cpu");
        let seconds = |field| info.get::<f64>(field).expect("INFO reports CPU time");
        (seconds("used_cpu_sys") + seconds("used_cpu_user")) * 1e6
    };
    let before: f64 = nodes.iter().map(used).sum();
    let result = work();
    (result, nodes.iter().map(used).sum::<f64>() - before)
}
