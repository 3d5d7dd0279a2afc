# PREFILL prefill workers, DECODE decode workers, a proxy, Prometheus and Grafana, on the CPU.
# compose.gpu.yaml puts the workers on GPUs. Settings go in .env, beside this file: see docs/deployment.md.
name: p2pkv

x-environment: &environment
  P2PKV_CLUSTER_KEY: ${P2PKV_CLUSTER_KEY:?put one in deploy/.env, from `openssl rand -hex 32`}
  P2PKV_MODEL: ${P2PKV_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  P2PKV_PROXY: proxy:30001
  P2PKV_DRAIN_TIMEOUT: ${P2PKV_DRAIN_TIMEOUT:-60}
  P2PKV_API_KEY:
  HF_TOKEN:

x-daemon: &daemon
  image: p2pkv:cpu
  env_file: [{ path: .env, required: false }]
  volumes: [cache:/cache]
  restart: unless-stopped
  stop_grace_period: ${P2PKV_DRAIN_TIMEOUT:-60}s15s # Compose reads "60s15s" as 75 s
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-healthcheck: &healthcheck
  start_period: 30m # long enough to download a model
  interval: 5s

x-worker: &worker
  <<: *daemon
  pull_policy: never # the proxy's build makes the image
  depends_on: [proxy] # workers then stop before the proxy, which they need in order to drain
  init: true
  entrypoint: [sh, -c, 'exec p2pkv "$$@" --advertise-host "$$(hostname -i)"', worker]
  environment:
    <<: *environment
    P2PKV_KV_PORT: 21001
    P2PKV_KV_DATA_PORT: 22001
    P2PKV_METRICS_PORT: 9400
    TMPDIR: /cache # CPU workers divide the cores through a lock file there
  healthcheck:
    <<: *healthcheck
    test: python -c "import urllib.request as r; r.urlopen('http://$$(hostname -i):9400/ready')"

services:
  proxy:
    <<: *daemon
    build: { context: .., target: cpu }
    command: proxy --host 0.0.0.0 --port 10001 --control-port 30001
    environment: *environment
    ports: ["${API_ADDRESS:-127.0.0.1:10001}:10001"]
    healthcheck:
      <<: *healthcheck
      test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:10001/ready')"

  prefill:
    <<: *worker
    command: prefill
    scale: ${PREFILL:-1}

  decode:
    <<: *worker
    command: decode
    scale: ${DECODE:-1}

  prometheus:
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/p2pkv/prometheus.yaml --storage.tsdb.path=/prometheus
    volumes: [./monitoring:/etc/p2pkv:ro, prometheus:/prometheus]
    ports: ["${PROMETHEUS_ADDRESS:-127.0.0.1:9090}:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # Anyone who can reach the port may view the dashboard. There is no account, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/p2pkv/dashboard.json
    volumes:
      - ./monitoring:/etc/p2pkv:ro
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/p2pkv.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/p2pkv.yaml:ro
    ports: ["${GRAFANA_ADDRESS:-127.0.0.1:3000}:3000"]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
