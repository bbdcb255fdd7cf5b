groups:
  - name: infermux
    rules:
      - alert: InfermuxDown
        expr: up{job="infermux"} == 0 or absent(up{job="infermux"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape the gateway. Check that it runs, and the metrics key.

      # The server's own failures, and not a client's mistakes or its leaving.
      - alert: InfermuxRequestsFailing
        expr: |
          sum by (instance, model) (rate(infermux_requests_total{outcome=~"engine_failed|internal_error|download_failed|no_device|invalid_model|disk_error|model_too_large"}[10m]))
            / sum by (instance, model) (rate(infermux_requests_total[10m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} fail. See Requests and Logs in /ui.

      - alert: InfermuxEngineRestarting
        expr: sum by (instance, model, variant) (increase(infermux_engine_restarts_total[30m])) > 1.5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}/{{ $labels.variant }} keeps dying. See its log in /ui."

      - alert: InfermuxFallingBack
        expr: sum by (instance, model, variant) (rate(infermux_fallbacks_total[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}/{{ $labels.variant }} keeps failing, and its requests are moved on."

      - alert: InfermuxQueueing
        expr: sum by (instance, model) (min_over_time(infermux_requests_waiting[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The queue for {{ $labels.model }} does not empty. Give it more slots or replicas.

      - alert: InfermuxQueueFull
        expr: |
          sum by (instance) (
            increase(infermux_requests_total{outcome="queue_full"}[10m]) > 0
            # A series begins with its first event, which `increase` does not see.
            or (infermux_requests_total{outcome="queue_full"} unless infermux_requests_total offset 10m)
               and on (instance) infermux_build_info offset 10m
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests are refused because the queue is full.

      - alert: InfermuxThrashing
        expr: sum by (instance) (increase(infermux_model_unloads_total{reason="evicted"}[15m])) > 15
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Models evict each other every minute. Shrink one, or raise server.swap_grace.

      - alert: InfermuxConfigRejected
        expr: increase(infermux_config_reloads_total{outcome="failed"}[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: An edit of the config was not taken. `infermux check` says why.

      - alert: InfermuxDeviceLost
        expr: |
          max_over_time(infermux_device_memory_bytes{kind="total"}[6h])
            unless on (instance, device) infermux_device_memory_bytes
            and on (instance) infermux_build_info
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.device }} has vanished. See the kernel's log."

      - alert: InfermuxDeviceHot
        expr: infermux_device_temperature_celsius > 90
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} is above 90 °C. Check its cooling."
