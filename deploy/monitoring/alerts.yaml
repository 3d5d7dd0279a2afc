# The two latency limits suit chat on a GPU. Set them to your own.
groups:
  - name: p2pkv
    rules:
      - alert: P2pkvNoProxy
        expr: absent(p2pkv_paths)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No proxy answers Prometheus.

      - alert: P2pkvNoPath
        expr: p2pkv_paths == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses every request. Its /ready says what is missing."

      - alert: P2pkvRequestsFail
        expr: >
          sum by (job) (rate(p2pkv_requests_total{outcome="error"}[5m]))
          / sum by (job) (rate(p2pkv_requests_total[5m])) > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The proxy's log gives each cause."

      - alert: P2pkvDamagedKv
        expr: >
          increase(p2pkv_worker_checksum_mismatches_total[15m])
          + increase(p2pkv_worker_copy_violations_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} caught damaged KV or a copy out of bounds. Drain it, and check its GPU."

      - alert: P2pkvRoleFallback
        expr: p2pkv_role_fallback == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} lacks a role or every link, so its workers do both phases."

      - alert: P2pkvDaemonDown
        expr: up{job=~".*p2pkv.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      # A dead worker may leave service discovery too, and then has no `up` to be 0.
      - alert: P2pkvWorkerLost
        expr: max by (job) (increase(p2pkv_workers_lost_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A worker died or froze, and its requests failed over. The proxy's log names it.

      # Only a link that is wanted has a series. It is 0 while the link opens, which takes seconds.
      - alert: P2pkvLinkDown
        expr: p2pkv_link_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot open its link to {{ $labels.peer }}. /status gives the reason."

      - alert: P2pkvSlowTransport
        expr: p2pkv_link_info{transport="tcp"} and on (job, instance) p2pkv_worker_info{device=~"cuda.*"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sends KV from its GPU over tcp. /status gives the reason."

      - alert: P2pkvOverloaded
        expr: sum by (job) (rate(p2pkv_refusals_total{status="429"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests get a 429, since --max-requests are in flight, or too many large bodies or new grammars.

      - alert: P2pkvPoolFull
        expr: rate(p2pkv_worker_preemptions_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Add a decode worker."

      - alert: P2pkvSlowFirstToken
        expr: histogram_quantile(0.99, sum by (job, le) (rate(p2pkv_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 time to the first token is {{ $value | humanizeDuration }}. See which stage is long."

      - alert: P2pkvSlowTokens
        expr: histogram_quantile(0.99, sum by (job, le) (rate(p2pkv_inter_token_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 gap between tokens is {{ $value | humanizeDuration }}. Add a decode worker."
