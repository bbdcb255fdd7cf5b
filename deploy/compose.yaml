# infermux on the CPU, with Prometheus and Grafana. Run ./make-keys, then `docker compose up -d`.
# For a GPU, add compose.intel.yaml or compose.cuda.yaml with a second -f.
name: infermux

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

services:
  infermux:
    <<: *service
    image: infermux:cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    environment:
      INFERMUX_API_KEY: ${INFERMUX_API_KEY:?run ./make-keys}
      INFERMUX_ADMIN_KEY: ${INFERMUX_ADMIN_KEY:?run ./make-keys}
      INFERMUX_METRICS_KEY: ${INFERMUX_METRICS_KEY:?run ./make-keys}
      HF_TOKEN:
    # Docker's published ports bypass the host's firewall, so the network has to be asked for.
    ports: ["${INFERMUX_BIND:-127.0.0.1}:8080:8080"]
    volumes:
      # The folder, since a mounted file would not show an edit that replaces it.
      - ./config:/etc/infermux:ro
      - models:/data
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"]
    ulimits:
      nofile: 65536
    # Longer than `server.drain_timeout`.
    stop_grace_period: 90s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [metrics_key]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-keys}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/infermux.json
      # Each of these would call out.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["${GRAFANA_BIND:-127.0.0.1}:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  metrics_key:
    environment: INFERMUX_METRICS_KEY

volumes:
  models:
  prometheus:
  grafana:
