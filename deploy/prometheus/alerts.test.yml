# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a spike fires, whether or not the rule had refused before
    interval: 1m
    input_series:
      - series: dripgate_requests_total{job="gate", rule="api", outcome="refused"}
        values: 0+60x120 7800+600x30
      - series: dripgate_requests_total{job="gate", rule="login", outcome="banned"}
        values: _x120 0+180x30
    alert_rule_test:
      - { eval_time: 120m, alertname: DripgateRefusalSpike, exp_alerts: [] }
      - eval_time: 135m
        alertname: DripgateRefusalSpike
        exp_alerts:
          - exp_labels: { job: gate, rule: api, severity: warning }
            exp_annotations:
              summary: Rule api is refusing 10 requests a second.
              description: &spike That is over five times its usual rate. The status page shows who is refused.
          - exp_labels: { job: gate, rule: login, severity: warning }
            exp_annotations:
              summary: Rule login is refusing 3 requests a second.
              description: *spike

  - name: steady refusals, a trickle and a shadow rule stay quiet
    interval: 1m
    input_series:
      - series: dripgate_requests_total{job="gate", rule="steady", outcome="refused"}
        values: 0+6000x150
      - series: dripgate_requests_total{job="gate", rule="trickle", outcome="refused"}
        values: 0x120 0+30x30
      - series: dripgate_requests_total{job="gate", rule="shadow", outcome="would_refuse"}
        values: 0x120 0+6000x30
    alert_rule_test:
      - { eval_time: 135m, alertname: DripgateRefusalSpike, exp_alerts: [] }

  - name: an outage fires after a minute, and ends with it
    interval: 1m
    input_series:
      - series: dripgate_store_degraded{instance="a"}
        values: 0 1 0 1 1 1 0
    alert_rule_test:
      - { eval_time: 1m, alertname: DripgateStoreDegraded, exp_alerts: [] }
      - eval_time: 4m
        alertname: DripgateStoreDegraded
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a finds Redis down or full.
              description: Each rule's on_outage decides meanwhile, so limits are not shared.
      - { eval_time: 6m, alertname: DripgateStoreDegraded, exp_alerts: [] }

  - name: repeated outages and a failed reload fire
    interval: 1m
    input_series:
      - series: dripgate_store_outages_total{instance="a"}
        values: 0x15 1 1 2 2 3 3
      - series: dripgate_rules_stale{instance="a"}
        values: 0x19 1x40 0
    alert_rule_test:
      - { eval_time: 19m, alertname: DripgateStoreFlapping, exp_alerts: [] }
      - { eval_time: 19m, alertname: DripgateReloadFailed, exp_alerts: [] }
      - eval_time: 21m
        alertname: DripgateStoreFlapping
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a keeps losing Redis.
              description: It has had three outages or more in 15 minutes.
      - { eval_time: 61m, alertname: DripgateReloadFailed, exp_alerts: [] }
      - eval_time: 60m
        alertname: DripgateReloadFailed
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a could not reload its rules.
              description: It kept the old ones. Its log names the line at fault.

  - name: an untrusted proxy fires if it keeps forwarding, and not after a few calls
    interval: 1m
    input_series:
      - series: dripgate_untrusted_proxy_requests_total{instance="a"}
        values: 0+1x15
      - series: dripgate_untrusted_proxy_requests_total{instance="b"}
        values: 0 3x14
    alert_rule_test:
      - { eval_time: 4m, alertname: DripgateUntrustedProxy, exp_alerts: [] }
      - eval_time: 12m
        alertname: DripgateUntrustedProxy
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a counts all the clients of a proxy as one.
              description: The status page names the proxy. If it is yours, add it to the trusted proxies.
