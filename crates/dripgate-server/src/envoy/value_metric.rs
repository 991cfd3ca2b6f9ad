//! The counts for each value, which `detailed_metric` and `value_to_metric` ask for.

use std::cell::RefCell;
use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use metrics::Counter;
use parking_lot::Mutex;

use super::messages::Descriptor;
use crate::envoy_config::ValueMetric;
use crate::identity::Identities;
use crate::key_text::masked;
use crate::logging::warn_throttled;

/// Clients choose the values, and a series lasts as long as the process.
const MAX_LABELS_PER_LIMIT: usize = 1000;

/// The labels in use, by domain and unfilled label.
type Labels = HashMap<(String, String), HashSet<String>>;

/// One for the process, as the series are, so that it outlives a reload.
static LABELS: LazyLock<Mutex<Labels>> = LazyLock::new(Mutex::default);

thread_local! {
    /// By domain, label and outcome. It spares most calls the locks that all threads share.
    static COUNTERS: RefCell<HashMap<(String, String, &'static str), Counter>> = RefCell::default();
}

pub(super) fn count(
    metric: &ValueMetric,
    descriptor: &Descriptor,
    outcome: &'static str,
    identities: &Identities,
) {
    let values = descriptor.entries.iter().map(|it| String::from_utf8_lossy(&it.value));
    let label = metric.label(values, |value| masked(value, identities));
    let mut series = (metric.domain.clone(), label, outcome);
    COUNTERS.with_borrow_mut(|counters| {
        if !counters.contains_key(&series) && !has_room(metric, &series.1) {
            series.1.clone_from(&metric.unfilled);
            warn_throttled!(
                domain = ?metric.domain,
                descriptor = metric.unfilled,
                "the metrics show {MAX_LABELS_PER_LIMIT} values of a limit, and count the others together"
            );
        }
        let counter = counters.entry(series).or_insert_with_key(|(domain, label, _)| {
            metrics::counter!(
                "dripgate_envoy_descriptors_total",
                "domain" => domain.clone(), "descriptor" => label.clone(), "outcome" => outcome
            )
        });
        counter.increment(1);
    });
}

fn has_room(metric: &ValueMetric, label: &str) -> bool {
    let mut labels = LABELS.lock();
    let known = labels.entry((metric.domain.clone(), metric.unfilled.clone())).or_default();
    known.contains(label) || known.len() < MAX_LABELS_PER_LIMIT && known.insert(label.to_owned())
}
