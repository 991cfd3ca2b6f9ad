//! The `redis` suite: Dripgate's Redis store against the two usual designs.

mod baselines;
mod cases;
mod chart;
mod contender;
mod distant;
mod load;
mod work;

use std::cell::LazyCell;

use testkit::{Cluster, Proxy, Redis};

use self::cases::{ADDED_DELAY, Case, Topology};
use self::contender::Design;
pub(crate) use self::contender::{Contender, connect_dripgate};
use self::load::Callers;
pub(crate) use self::load::{Driver, Flavor, Workload};
pub(crate) use self::work::Dripgate;
use self::work::Work;
use crate::options::{Options, Rounds};
use crate::report::Target::AtLeast;
use crate::report::{Scorecard, Table};

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Redis",
        "Each cell reads Dripgate / script per call, and for token buckets / compare-and-swap. Ratios are Dripgate's \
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
    let (mut charted, mut in_mean) = (Vec::new(), Vec::new());

    for case in cases::all().into_iter().filter(|case| options.selects(&case.name())) {
        let nodes = match case.topology {
            Topology::Standalone | Topology::Distant => &standalone[..],
            Topology::Cluster => cluster.nodes(),
        };
        let figures = measure(&case, nodes, options);
        let cell = |figure: fn(&Figures) -> f64, decimals: usize| {
            Vec::from_iter(figures.iter().map(|it| format!("{:.decimals$}", figure(it))))
                .join(" / ")
        };
        let cells = [
            cell(|it| it.per_second / 1e3, 1),
            cell(|it| it.p50, 0),
            cell(|it| it.p99, 0),
            cell(|it| it.redis_cpu, 2),
            judge(&case, &figures, scorecard),
        ];
        table.row(&case.name(), &cells);
        charted.extend(
            case.chart_label().map(|label| (label, [0, 1, 2].map(|it| figures[it].per_second))),
        );
        in_mean.extend(
            case.is_in_mean().then(|| (figures[0].per_second / figures[1].per_second).ln()),
        );
    }
    if in_mean.len() == cases::all().iter().filter(|case| case.is_in_mean()).count() {
        let name = "Geometric mean of the five kinds of work, on 1, 100 and 100,000 keys";
        let mean = (in_mean.iter().sum::<f64>() / in_mean.len() as f64).exp();
        let mut cells = vec![String::new(); 4];
        cells.push(format!("speed {}", scorecard.hold(name, "speed", mean, AtLeast(1.5))));
        table.row(name, &cells);
    }
    distant::run(options, scorecard);
    if let Some(file) = &options.chart {
        std::fs::write(file, chart::svg(&charted)).expect("the chart can be written");
    }
}

fn measure(case: &Case, nodes: &[Redis], options: &Options) -> Vec<Figures> {
    for primary in nodes.iter().filter(|node| node.is_primary()) {
        primary.run("FLUSHALL");
    }
    let proxy = (case.topology == Topology::Distant).then(|| {
        let proxy = Proxy::start(nodes[0].address());
        proxy.set_delay(ADDED_DELAY);
        proxy
    });
    let start = |design, flavor| {
        Workload {
            design,
            url: proxy.as_ref().map_or_else(|| nodes[0].url(), Proxy::url),
            is_cluster: case.topology == Topology::Cluster,
            callers: case.callers,
            keys: options.size(case.keys),
            work: case.work,
            shape: case.shape,
            flavor,
        }
        .start()
    };
    // Each design gets the runtime on which a trial finds it fastest. Threads need one that runs itself.
    let on_best_runtime = |design| {
        if matches!(case.callers, Callers::Threads(_)) {
            return start(design, Flavor::MultiThread);
        }
        let mut drivers = [Flavor::MultiThread, Flavor::CurrentThread].map(|it| start(design, it));
        let mut speeds = [0.0; 2];
        for turn in [0, 1, 1, 0] {
            speeds[turn] += drivers[turn].run(options.duration() / 3).per_second;
        }
        let [multi_thread, current_thread] = drivers;
        if speeds[0] > speeds[1] { multi_thread } else { current_thread }
    };
    let designs = if matches!(case.work, Work::Limits(_)) { 3 } else { 2 };
    let mut drivers: Vec<_> = Design::ALL.into_iter().take(designs).map(on_best_runtime).collect();
    let rounds = options.alternate::<_, 3>(|contender| {
        let driver = drivers.get_mut(contender)?;
        let (sample, cpu) = with_cpu_time(nodes, || driver.run(options.duration()));
        case.shape.verify(sample.calls(), sample.admitted);
        Some(Figures {
            per_second: sample.per_second,
            p50: sample.percentile(50),
            p99: sample.percentile(99),
            redis_cpu: cpu / sample.calls() as f64,
        })
    });
    rounds.iter().take(designs).map(Figures::median_of).collect()
}

fn judge(case: &Case, figures: &[Figures], scorecard: &mut Scorecard) -> String {
    let (dripgate, script) = (&figures[0], &figures[1]);
    let faster =
        figures.get(2).filter(|swap| swap.per_second > script.per_second).unwrap_or(script);
    let targets = case.targets();
    let ratios = [
        ("speed", dripgate.per_second / faster.per_second, targets.speed),
        ("p50", dripgate.p50 / script.p50, targets.p50_against_script),
        ("p99", dripgate.p99 / faster.p99, targets.p99),
        ("CPU", dripgate.redis_cpu / script.redis_cpu, targets.cpu_against_script),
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
    fn median_of(rounds: &Rounds<Option<Self>>) -> Self {
        let median =
            |figure: fn(&Self) -> f64| rounds.median(|it| it.as_ref().map_or(f64::NAN, figure));
        Self {
            per_second: median(|it| it.per_second),
            p50: median(|it| it.p50),
            p99: median(|it| it.p99),
            redis_cpu: median(|it| it.redis_cpu),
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
