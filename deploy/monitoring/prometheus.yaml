# For Compose. The alerts find their targets by the "p2pkv" in a job's name.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: p2pkv-proxy
    static_configs:
      - targets: [proxy:10001]

  # A service's name resolves to all of its running replicas.
  - job_name: p2pkv-worker
    dns_sd_configs:
      - { names: [prefill, decode], type: A, port: 9400, refresh_interval: 5s }
    relabel_configs:
      - { source_labels: [__meta_dns_name, __address__], separator: /, target_label: instance }
