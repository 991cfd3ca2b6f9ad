//! The counts for each value, which `detailed_metric` and `value_to_metric` ask for.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::messages::Descriptor;
use crate::envoy_config::ValueMetric;
use crate::logging::warn_throttled;

/// Clients choose the values, and a series lasts as long as the process.
const MAX_LABELS_PER_LIMIT: usize = 1000;

/// The labels in use, by domain and unfilled label.
type Labels = HashMap<(String, String), HashSet<String>>;

/// One for the process, as the series are, so that it outlives a reload.
static LABELS: LazyLock<Mutex<Labels>> = LazyLock::new(Mutex::default);

pub(super) fn count(metric: &ValueMetric, descriptor: &Descriptor, outcome: &'static str) {
    let values = descriptor.entries.iter().map(|it| String::from_utf8_lossy(&it.value));
    let (domain, mut label) = (metric.domain.clone(), metric.label(values));
    let has_room = {
        let mut labels = LABELS.lock();
        let known = labels.entry((domain.clone(), metric.unfilled.clone())).or_default();
        known.contains(&label) || known.len() < MAX_LABELS_PER_LIMIT && known.insert(label.clone())
    };
    if !has_room {
        label.clone_from(&metric.unfilled);
        warn_throttled!(
            ?domain,
            descriptor = label,
            "the metrics show {MAX_LABELS_PER_LIMIT} values of a limit, and count the others together"
        );
    }
    metrics::counter!(
        "dripgate_envoy_descriptors_total",
        "domain" => domain, "descriptor" => label, "outcome" => outcome
    )
    .increment(1);
}
