# prometheus --config.file deploy/monitoring/prometheus.yml
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: slotwise
    static_configs:
      - targets: ["127.0.0.1:8470"]
    # A server that is not bound to loopback, or that sets require_auth, needs a grant:
    # authorization:
    #   credentials_file: /etc/prometheus/slotwise.token
