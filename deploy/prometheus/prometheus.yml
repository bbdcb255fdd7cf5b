global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # InfermuxDown looks for this name.
  - job_name: infermux
    authorization:
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: ["infermux:8080"]
