# 1P1D on the two first GPUs of one machine: docker compose -f deploy/compose.yaml up
# The daemons share the host's network, so every listener stays on its loopback.
x-daemon: &daemon
  build: ..
  image: p2pkv
  network_mode: host
  restart: unless-stopped
  stop_grace_period: 70s # longer than --drain-timeout
  environment:
    P2PKV_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    HF_TOKEN:
  volumes:
    - cache:/home/p2pkv/.cache

# NCCL uses NVLink only if each worker sees both GPUs and they share memory segments.
x-worker: &worker
  <<: *daemon
  ipc: host
  ulimits:
    memlock: -1
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  proxy:
    <<: *daemon
    command: proxy
  prefill:
    <<: *worker
    command: prefill --device cuda:0
  decode:
    <<: *worker
    command: decode --device cuda:1

volumes:
  cache:
