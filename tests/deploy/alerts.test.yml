rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - { series: 'up{job="infermux", instance="a"}', values: 1 0 1 1 0 0 0 0 }
    alert_rule_test:
      - { eval_time: 1m, alertname: InfermuxDown }
      - eval_time: 7m
        alertname: InfermuxDown
        exp_alerts:
          - exp_labels: { severity: critical, job: infermux, instance: a }
            exp_annotations: &down
              summary: Prometheus cannot scrape the gateway. Check that it runs, and the metrics key.

  - name: no target at all
    interval: 1m
    alert_rule_test:
      - eval_time: 5m
        alertname: InfermuxDown
        exp_alerts:
          - { exp_labels: { severity: critical, job: infermux }, exp_annotations: *down }

  - name: only the server's failures count
    interval: 1m
    input_series:
      - { series: 'infermux_requests_total{model="frail", outcome="ok"}', values: 0+90x30 }
      - { series: 'infermux_requests_total{model="frail", outcome="engine_failed"}', values: 0+10x30 }
      - { series: 'infermux_requests_total{model="sound", outcome="ok"}', values: 0+90x30 }
      - { series: 'infermux_requests_total{model="sound", outcome="engine_failed"}', values: 0+1x30 }
      - { series: 'infermux_requests_total{model="misused", outcome="cancelled"}', values: 0+50x30 }
      - { series: 'infermux_requests_total{model="misused", outcome="invalid_request"}', values: 0+50x30 }
    alert_rule_test:
      - { eval_time: 5m, alertname: InfermuxRequestsFailing }
      - eval_time: 20m
        alertname: InfermuxRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical, model: frail }
            exp_annotations:
              summary: Over 5% of the requests for frail fail. See Requests and Logs in /ui.

  - name: restarts and fallbacks
    interval: 1m
    input_series:
      - { series: 'infermux_engine_restarts_total{model="m", variant="v"}', values: 1+0x9 2+0x9 3+0x60 }
      - { series: 'infermux_fallbacks_total{model="m", variant="v"}', values: 0+1x30 }
      - { series: 'infermux_fallbacks_total{model="once", variant="v"}', values: 0+0x9 1+0x20 }
    alert_rule_test:
      - { eval_time: 15m, alertname: InfermuxEngineRestarting }
      - eval_time: 22m
        alertname: InfermuxEngineRestarting
        exp_alerts:
          - exp_labels: { severity: warning, model: m, variant: v }
            exp_annotations: { summary: m/v keeps dying. See its log in /ui. }
      - { eval_time: 60m, alertname: InfermuxEngineRestarting }
      - { eval_time: 10m, alertname: InfermuxFallingBack }
      - eval_time: 18m
        alertname: InfermuxFallingBack
        exp_alerts:
          - exp_labels: { severity: warning, model: m, variant: v }
            exp_annotations: { summary: "m/v keeps failing, and its requests are moved on." }

  - name: a queue that never empties
    interval: 1m
    input_series:
      - { series: 'infermux_requests_waiting{model="stuck"}', values: 3+0x20 }
      - { series: 'infermux_requests_waiting{model="bursty"}', values: 9 9 9 9 9 9 0 9 9 9 9 9 9 9 0 9 9 }
    alert_rule_test:
      - { eval_time: 5m, alertname: InfermuxQueueing }
      - eval_time: 16m
        alertname: InfermuxQueueing
        exp_alerts:
          - exp_labels: { severity: warning, model: stuck }
            exp_annotations:
              summary: The queue for stuck does not empty. Give it more slots or replicas.

  - name: the first refusals, and later ones
    interval: 1m
    input_series:
      - { series: 'infermux_build_info{instance="a"}', values: 1+0x60 }
      - { series: 'infermux_requests_total{instance="a", outcome="queue_full"}', values: _x20 4+0x19 9+0x20 }
    alert_rule_test:
      - { eval_time: 15m, alertname: InfermuxQueueFull }
      - eval_time: 22m
        alertname: InfermuxQueueFull
        exp_alerts: &full
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: Requests are refused because the queue is full. }
      - { eval_time: 35m, alertname: InfermuxQueueFull }
      - { eval_time: 42m, alertname: InfermuxQueueFull, exp_alerts: *full }

  - name: evictions, and not timeouts
    interval: 1m
    input_series:
      - { series: 'infermux_model_unloads_total{instance="a", reason="evicted"}', values: 0+2x40 }
      - { series: 'infermux_model_unloads_total{instance="b", reason="idle"}', values: 0+2x40 }
    alert_rule_test:
      - { eval_time: 12m, alertname: InfermuxThrashing }
      - eval_time: 30m
        alertname: InfermuxThrashing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Models evict each other every minute. Shrink one, or raise server.swap_grace.

  - name: a broken edit
    interval: 1m
    input_series:
      - { series: 'infermux_config_reloads_total{outcome="ok"}', values: 0+1x20 }
      - { series: 'infermux_config_reloads_total{outcome="failed"}', values: 0+0x9 1+0x10 }
    alert_rule_test:
      - { eval_time: 8m, alertname: InfermuxConfigRejected }
      - eval_time: 12m
        alertname: InfermuxConfigRejected
        exp_alerts:
          - exp_labels: { severity: info, outcome: failed }
            exp_annotations: { summary: "An edit of the config was not taken. `infermux check` says why." }

  - name: a lost card, and not a lost gateway
    interval: 1m
    input_series:
      - { series: 'infermux_build_info{instance="a"}', values: 1+0x20 }
      - { series: 'infermux_device_memory_bytes{instance="a", device="cpu", kind="total"}', values: 9+0x20 }
      - { series: 'infermux_device_memory_bytes{instance="a", device="cuda:0", kind="total"}', values: 9+0x9 stale }
      - { series: 'infermux_build_info{instance="b"}', values: 1+0x9 stale }
      - { series: 'infermux_device_memory_bytes{instance="b", device="cpu", kind="total"}', values: 9+0x9 stale }
    alert_rule_test:
      - { eval_time: 9m, alertname: InfermuxDeviceLost }
      - eval_time: 15m
        alertname: InfermuxDeviceLost
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, device: "cuda:0", kind: total }
            exp_annotations: { summary: "cuda:0 has vanished. See the kernel's log." }

  - name: heat
    interval: 1m
    input_series:
      - { series: 'infermux_device_temperature_celsius{device="cuda:0"}', values: 93+0x15 }
      - { series: 'infermux_device_temperature_celsius{device="cuda:1"}', values: 80+0x15 }
    alert_rule_test:
      - { eval_time: 5m, alertname: InfermuxDeviceHot }
      - eval_time: 12m
        alertname: InfermuxDeviceHot
        exp_alerts:
          - exp_labels: { severity: warning, device: "cuda:0" }
            exp_annotations: { summary: "cuda:0 is above 90 °C. Check its cooling." }
