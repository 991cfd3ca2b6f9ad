//! Keeps the metrics that every request moves on each thread, until somebody reads them.
//!
//! The exporter's own counter is one atomic, which all workers would pass from core to core.

use std::sync::Arc;

use indexmap::IndexMap;
use metrics::{
    Counter, CounterFn, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use metrics_exporter_prometheus::PrometheusRecorder;
use parking_lot::Mutex;

use super::per_thread::PerThread;

/// Their handles are made once for a rule. Others are looked up at each use, which takes a lock here.
const BUFFERED_COUNTERS: [&str; 2] = ["dripgate_requests_total", "dripgate_degraded_total"];

/// Stands before the exporter's recorder.
pub(super) struct BufferingRecorder {
    pub(super) exporter: PrometheusRecorder,
    pub(super) buffers: Arc<Buffers>,
}

#[derive(Default)]
pub(super) struct Buffers {
    exported: Mutex<Exported>,
    pending: PerThread<Pending>,
}

#[derive(Default)]
struct Exported {
    counters: IndexMap<Key, Counter>,
    histograms: IndexMap<Key, Histogram>,
}

/// By the positions of the metrics in [`Exported`].
#[derive(Default)]
struct Pending {
    counts: Vec<u64>,
    samples: Vec<(usize, f64)>,
}

impl Buffers {
    /// Returns once the exporter has all that was recorded before the call.
    pub(super) fn flush(&self) {
        let exported = self.exported.lock();
        for Pending { counts, samples } in
            self.pending.each().map(|mut it| std::mem::take(&mut *it))
        {
            exported.counters.values().zip(counts).for_each(|(it, count)| it.increment(count));
            samples.into_iter().for_each(|(at, sample)| exported.histograms[at].record(sample));
        }
    }
}

struct Handle {
    buffers: Arc<Buffers>,
    position: usize,
}

impl CounterFn for Handle {
    fn increment(&self, count: u64) {
        let counts = &mut self.buffers.pending.own().counts;
        if counts.len() <= self.position {
            counts.resize(self.position + 1, 0);
        }
        counts[self.position] += count;
    }

    fn absolute(&self, count: u64) {
        self.buffers.flush();
        self.buffers.exported.lock().counters[self.position].absolute(count);
    }
}

impl HistogramFn for Handle {
    fn record(&self, sample: f64) {
        self.buffers.pending.own().samples.push((self.position, sample));
    }
}

impl BufferingRecorder {
    fn handle(&self, position: usize) -> Arc<Handle> {
        Arc::new(Handle { buffers: Arc::clone(&self.buffers), position })
    }
}

impl Recorder for BufferingRecorder {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.exporter.describe_counter(name, unit, help);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.exporter.describe_gauge(name, unit, help);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.exporter.describe_histogram(name, unit, help);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        let counter = self.exporter.register_counter(key, metadata);
        if !BUFFERED_COUNTERS.contains(&key.name()) {
            return counter;
        }
        let (position, _) = self.buffers.exported.lock().counters.insert_full(key.clone(), counter);
        Counter::from_arc(self.handle(position))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.exporter.register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        let histogram = self.exporter.register_histogram(key, metadata);
        let histograms = &mut self.buffers.exported.lock().histograms;
        Histogram::from_arc(self.handle(histograms.insert_full(key.clone(), histogram).0))
    }
}

#[cfg(test)]
mod tests {
    use metrics::{counter, histogram, with_local_recorder};
    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::*;

    #[test]
    fn what_threads_record_between_flushes_is_exported_once() {
        let exporter = PrometheusBuilder::new().build_recorder();
        let (exported, buffers) = (exporter.handle(), Arc::<Buffers>::default());
        let recorder = BufferingRecorder { exporter, buffers: Arc::clone(&buffers) };
        let record = |rule: &'static str| {
            for _ in 0..100 {
                counter!("dripgate_requests_total", "rule" => rule).increment(2);
                histogram!("seconds", "rule" => rule).record(0.5);
                buffers.flush();
            }
        };
        std::thread::scope(|scope| {
            for rule in ["api", "login", "api"] {
                let recorder = &recorder;
                scope.spawn(move || with_local_recorder(recorder, || record(rule)));
            }
        });
        let text = exported.render();
        for line in [
            r#"dripgate_requests_total{rule="api"} 400"#,
            r#"dripgate_requests_total{rule="login"} 200"#,
            r#"seconds_sum{rule="api"} 100"#,
            r#"seconds_count{rule="login"} 100"#,
        ] {
            assert!(text.lines().any(|it| it == line), "no {line} in {text}");
        }
    }
}
