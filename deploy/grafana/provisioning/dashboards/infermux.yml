apiVersion: 1
providers:
  - name: infermux
    type: file
    options:
      path: /etc/grafana/dashboards
