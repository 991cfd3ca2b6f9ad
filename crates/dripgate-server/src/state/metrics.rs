//! Prometheus metrics.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dripgate::RateLimiter;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use super::recorder::{BufferingRecorder, Buffers};

const LATENCY_BUCKETS: [f64; 12] =
    [1e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0];
/// Samples wait in memory until they are folded into their histogram.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Metrics {
    exported: PrometheusHandle,
    buffers: Arc<Buffers>,
}

impl Metrics {
    pub(crate) fn install() -> Result<Self> {
        let exporter = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.build_recorder();
        let (exported, buffers) = (exporter.handle(), Arc::<Buffers>::default());
        metrics::set_global_recorder(BufferingRecorder { exporter, buffers: buffers.clone() })?;
        describe_counter!("dripgate_requests_total", "Requests under each rule, by outcome");
        describe_counter!("dripgate_degraded_total", "Requests decided without the store");
        describe_counter!("dripgate_blocked_total", "Requests of callers who are blocked");
        describe_counter!("dripgate_rejected_total", "Requests that no rule could decide");
        describe_counter!("dripgate_cost_estimates_total", "Costs that a response did not state");
        describe_histogram!("dripgate_decision_seconds", "The time to decide a request");
        describe_gauge!("dripgate_store_degraded", "1 while the store is down or full");
        describe_counter!("dripgate_store_outages_total", "Outages of the store");
        describe_counter!("dripgate_store_failed_calls_total", "Calls that the store failed");
        describe_counter!("dripgate_evictions_total", "Live buckets dropped from a full memory");
        describe_counter!("dripgate_reloads_total", "Reloads of the rules");
        describe_gauge!("dripgate_rules_stale", "1 while the last reload has failed");
        describe_counter!("dripgate_connections_refused_total", "Connections over the cap");
        describe_counter!("dripgate_connections_shed_total", "Connections closed to make room");
        describe_counter!("dripgate_streams_refused_total", "HTTP/2 streams over the budget");
        describe_counter!("dripgate_log_lines_dropped_total", "Lines that a log could not take");
        describe_counter!("dripgate_upstream_failures_total", "Requests answered 502 or 504");
        describe_counter!("dripgate_credentials_rejected_total", "Bad or unknown credentials");
        describe_counter!(
            "dripgate_untrusted_proxy_requests_total",
            "Requests charged to a private address that forwards for others but is not trusted"
        );
        describe_counter!("dripgate_envoy_errors_total", "Calls of Envoy's answered with an error");
        describe_counter!("dripgate_envoy_descriptors_total", "Envoy's descriptors, by value");
        gauge!("dripgate_rules_stale").set(0);
        // An alert on a counter's increase misses its first step unless it starts at zero.
        counter!("dripgate_untrusted_proxy_requests_total").absolute(0);
        counter!("dripgate_envoy_errors_total").absolute(0);
        for outcome in ["ok", "failed"] {
            counter!("dripgate_reloads_total", "outcome" => outcome).absolute(0);
        }
        let (upkept, flushed) = (exported.clone(), buffers.clone());
        std::thread::Builder::new().name("metrics".to_owned()).spawn(move || {
            loop {
                std::thread::sleep(UPKEEP_INTERVAL);
                flushed.flush();
                upkept.run_upkeep();
            }
        })?;
        Ok(Self { exported, buffers })
    }

    pub(crate) fn render(&self, limiter: &RateLimiter) -> String {
        let health = limiter.health();
        gauge!("dripgate_store_degraded").set(u8::from(health.degraded));
        counter!("dripgate_store_outages_total").absolute(health.outages);
        counter!("dripgate_store_failed_calls_total").absolute(health.failed_calls);
        counter!("dripgate_evictions_total").absolute(health.evictions);
        for (log, lines) in crate::line_writer::dropped_lines() {
            counter!("dripgate_log_lines_dropped_total", "log" => log).absolute(lines);
        }
        self.buffers.flush();
        self.exported.render()
    }
}
