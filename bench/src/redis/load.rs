//! Callers that each send their next call as soon as the last is answered.

use std::sync::{Arc, Barrier, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use super::contender::{Contender, Design};
use super::work::Work;
use crate::traffic::Shape;
use crate::worker::{self, Job, Worker};

/// Which of Tokio's runtimes the callers are on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Flavor {
    MultiThread,
    CurrentThread,
}

impl Flavor {
    pub(crate) fn runtime(self) -> &'static Runtime {
        static RUNTIMES: LazyLock<[Runtime; 2]> = LazyLock::new(|| {
            [Builder::new_multi_thread(), Builder::new_current_thread()]
                .map(|mut builder| builder.enable_all().build().expect("the runtime starts"))
        });
        &RUNTIMES[self as usize]
    }
}

const WARM_UP_TASKS: usize = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Callers {
    Tasks(usize),
    Threads(usize),
    Processes { count: usize, tasks: usize },
}

/// One design's share of a case.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Workload {
    pub(super) design: Design,
    pub(super) url: String,
    pub(super) is_cluster: bool,
    pub(super) callers: Callers,
    pub(super) keys: usize,
    pub(super) work: Work,
    pub(super) flavor: Flavor,
    pub(super) shape: Shape,
}

impl Workload {
    pub(super) fn start(self) -> Driver {
        match self.callers {
            Callers::Tasks(count) => Driver::Tasks(self.flavor.runtime(), self.prepare(count)),
            Callers::Threads(count) => Driver::Threads(self.prepare(count)),
            Callers::Processes { count, tasks } => {
                let job = Job::CallRedis(Self { callers: Callers::Tasks(tasks), ..self });
                let mut workers: Vec<_> = (0..count).map(|_| job.spawn()).collect();
                workers.iter_mut().for_each(Worker::receive::<()>);
                Driver::Processes(workers)
            }
        }
    }

    /// In a worker: says when it is ready, then runs each round that the parent asks for.
    pub(crate) fn serve_rounds(self) {
        let mut driver = self.start();
        worker::answer(&());
        while let Some(duration) = worker::next_request() {
            worker::answer(&driver.run(duration));
        }
    }

    fn prepare(&self, count: usize) -> Vec<Caller> {
        let runtime = self.flavor.runtime();
        Caller::team(
            runtime,
            runtime.block_on(Contender::connect(self)),
            count,
            self.shape,
            self.keys,
        )
    }
}

/// Callers that are connected and warm, waiting for their next round.
pub(crate) enum Driver {
    Tasks(&'static Runtime, Vec<Caller>),
    Threads(Vec<Caller>),
    Processes(Vec<Worker>),
}

impl Driver {
    pub(crate) fn tasks(
        runtime: &'static Runtime,
        contender: Contender,
        count: usize,
        shape: Shape,
        keys: usize,
    ) -> Self {
        Self::Tasks(runtime, Caller::team(runtime, contender, count, shape, keys))
    }

    pub(crate) fn run(&mut self, duration: Duration) -> Sample {
        match self {
            Self::Tasks(runtime, callers) => run_tasks(runtime, callers, duration),
            Self::Threads(callers) => run_threads(callers, duration),
            Self::Processes(workers) => {
                workers.iter_mut().for_each(|worker| worker.send(&duration));
                Sample::sum(workers.iter_mut().map(Worker::receive))
            }
        }
    }
}

fn run_tasks(runtime: &Runtime, callers: &mut Vec<Caller>, duration: Duration) -> Sample {
    let start = Instant::now();
    let call = |mut caller: Caller| async move {
        let mut tally = Tally::until(start + duration);
        while tally.record(caller.contender.try_consume(caller.keys.next()).await) {}
        (caller, tally.sample)
    };
    let tasks = async { callers.drain(..).map(call).collect::<JoinSet<_>>().join_all().await };
    let (returned, samples): (Vec<_>, Vec<_>) = runtime.block_on(tasks).into_iter().unzip();
    *callers = returned;
    Sample::over(start.elapsed(), samples)
}

fn run_threads(callers: &mut [Caller], duration: Duration) -> Sample {
    let all_started = Barrier::new(callers.len());
    let call = |Caller { contender, keys }: &mut Caller| {
        all_started.wait();
        let start = Instant::now();
        let mut tally = Tally::until(start + duration);
        while tally.record(
            contender.try_consume_blocking(keys.next(), Flavor::MultiThread.runtime().handle()),
        ) {}
        (start, tally.sample)
    };
    let (starts, samples): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let threads: Vec<_> = callers.iter_mut().map(|it| scope.spawn(move || call(it))).collect();
        threads.into_iter().map(|thread| thread.join().expect("the caller succeeds")).unzip()
    });
    Sample::over(starts.iter().min().expect("there is a caller").elapsed(), samples)
}

pub(crate) struct Caller {
    contender: Contender,
    keys: KeyCycle,
}

impl Caller {
    /// Calls every key, so that all are stored, and spreads `count` callers over the traffic.
    fn team(
        runtime: &Runtime,
        contender: Contender,
        count: usize,
        shape: Shape,
        keys: usize,
    ) -> Vec<Self> {
        let (order, keys): (Arc<[_]>, Arc<[_]>) =
            (shape.order(keys).into(), shape.keys(keys).into());
        let warm_up = |first| {
            let (mut contender, keys) = (contender.clone(), Arc::clone(&keys));
            async move {
                for key in keys.iter().skip(first).step_by(WARM_UP_TASKS) {
                    for _ in 0..shape.warm_up_calls() {
                        contender.try_consume(key).await;
                    }
                }
            }
        };
        runtime.block_on(async {
            JoinSet::from_iter((0..WARM_UP_TASKS).map(warm_up)).join_all().await
        });

        let caller = |index| {
            let position = index * order.len() / count;
            let keys = KeyCycle { keys: Arc::clone(&keys), order: Arc::clone(&order), position };
            Self { contender: contender.clone(), keys }
        };
        (0..count).map(caller).collect()
    }
}

struct KeyCycle {
    keys: Arc<[String]>,
    order: Arc<[u32]>,
    position: usize,
}

impl KeyCycle {
    fn next(&mut self) -> &str {
        self.position = (self.position + 1) % self.order.len();
        &self.keys[self.order[self.position] as usize]
    }
}

/// One caller's round. Each call starts when the last one ends, so the clock is read once a call.
struct Tally {
    sample: Sample,
    last: Instant,
    end: Instant,
}

impl Tally {
    fn until(end: Instant) -> Self {
        Self { sample: Sample::default(), last: Instant::now(), end }
    }

    /// Counts a call, and says whether there is time for another.
    fn record(&mut self, admitted: bool) -> bool {
        let now = Instant::now();
        self.sample.latencies.push((now - self.last).as_secs_f32() * 1e6);
        self.sample.admitted += usize::from(admitted);
        self.last = now;
        now < self.end
    }
}

/// What callers did in one round.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) per_second: f64,
    pub(crate) admitted: usize,
    /// In microseconds, one for each call.
    latencies: Vec<f32>,
}

impl Sample {
    fn over(elapsed: Duration, samples: Vec<Self>) -> Self {
        let sum = Self::sum(samples);
        Self { per_second: sum.calls() as f64 / elapsed.as_secs_f64(), ..sum }
    }

    fn sum(samples: impl IntoIterator<Item = Self>) -> Self {
        let mut sum = Self::default();
        for sample in samples {
            sum.per_second += sample.per_second;
            sum.admitted += sample.admitted;
            sum.latencies.extend(sample.latencies);
        }
        sum.latencies.sort_unstable_by(f32::total_cmp);
        sum
    }

    pub(crate) fn calls(&self) -> usize {
        self.latencies.len()
    }

    /// In microseconds.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        self.latencies[(self.calls() * percent).div_ceil(100) - 1].into()
    }
}
