# Prometheus alerts for Dripgate. List this file under `rule_files`.
groups:
  - name: dripgate
    rules:
      # A rule that always refuses a few scrapers stays quiet, and so does one with little traffic.
      # The hour before counts as zero for a rule that had refused no one, and so had no series.
      - alert: DripgateRefusalSpike
        expr: |
          sum by (job, rule) (rate(dripgate_requests_total{outcome=~"refused|banned"}[5m])) > 1
          unless
          sum by (job, rule) (rate(dripgate_requests_total{outcome=~"refused|banned"}[5m]))
            <= 5 * sum by (job, rule) (rate(dripgate_requests_total{outcome=~"refused|banned"}[1h] offset 30m))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Rule {{ $labels.rule }} is refusing {{ $value | printf "%.0f" }} requests a second.
          description: That is over five times its usual rate. The status page shows who is refused.

      - alert: DripgateStoreDegraded
        expr: dripgate_store_degraded == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} finds Redis down or full."
          description: Each rule's on_outage decides meanwhile, so limits are not shared.

      # Outages that are too short for the alert above.
      - alert: DripgateStoreFlapping
        expr: increase(dripgate_store_outages_total[15m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps losing Redis."
          description: It has had three outages or more in 15 minutes.

      # An instance that still runs old rules would fail to start if it were restarted.
      - alert: DripgateReloadFailed
        expr: dripgate_rules_stale == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload its rules."
          description: It kept the old ones. Its log names the line at fault.

      - alert: DripgateUntrustedProxy
        expr: rate(dripgate_untrusted_proxy_requests_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} counts all the clients of a proxy as one."
          description: The status page names the proxy. If it is yours, add it to the trusted proxies.
