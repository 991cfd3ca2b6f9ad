//! Metrics and log events.

use dripgate::http::Gate;
use dripgate::{ManualClock, RateLimiter, SECOND};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use crate::gate::{check, gate, request, rule};
use crate::log::Log;

#[test]
fn requests_are_counted_by_rule_and_outcome_and_never_by_key() {
    let named = |name, limit, more| rule(more).replace("test", name).replace("1/min", limit);
    let gate = gate(
        &[
            named("tight", "2/min", "match = '/**'\nban = '1m'"),
            named("loose", "9/min", "match = '/**'"),
            named("trial", "1/min", "match = '/**'\nshadow = true"),
        ]
        .concat(),
    );
    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, || {
        (0..66).for_each(|_| drop(check(&gate, request("GET", "/"))));
    });

    let (mut counts, mut timed) = (Vec::new(), 0);
    for (metric, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> = metric.key().labels().map(|label| label.value()).collect();
        match (metric.key().name(), value) {
            ("dripgate_requests_total", DebugValue::Counter(count)) => {
                counts.push(format!("{} {count}", labels.join(" ")));
            }
            ("dripgate_decision_seconds", DebugValue::Histogram(samples)) => {
                timed += usize::from(labels.len() == 1 && !samples.is_empty());
            }
            other => panic!("{other:?}"),
        }
    }
    counts.sort();
    let expected = [
        "loose allowed 2",
        "loose spared 64",
        "tight allowed 2",
        "tight banned 63",
        "tight refused 1",
        "trial allowed 1",
        "trial spared 64",
        "trial would_refuse 1",
    ];
    assert_eq!((counts, timed), (expected.map(String::from).to_vec(), 3));
}

#[test]
fn a_flood_logs_a_few_events_and_then_how_many_were_left_out() {
    let log = Log::start();
    let clock = ManualClock::new();
    let rules = rule("match = '/**'").replace("test", "flooded").parse().unwrap();
    let gate = Gate::new(RateLimiter::in_memory().with_clock(clock.clone()), rules);
    (0..1001).for_each(|_| drop(check(&gate, request("GET", "/?token=hush"))));
    clock.advance(10 * SECOND);
    drop(check(&gate, request("GET", "/")));

    let events = log.lines_with("flooded");
    assert_eq!(events.len(), 11);
    let fields = "rule=\"flooded\" limit=\"minute\" key=192.0.2.1 outcome=\"refused\" \
                  retry_after_ms=50000 suppressed=990";
    assert!(events[10].ends_with(fields), "{}", events[10]);
    assert!(log.lines_with("hush").is_empty());
}
