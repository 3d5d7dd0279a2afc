# Added to compose.yaml, this gives each worker a GPU from PREFILL_GPUS or DECODE_GPUS.
x-worker: &worker
  image: p2pkv:cuda
  # Compose gives all replicas the same settings. So each replica takes the first entry of GPUS whose lock file is
  # free, and holds that lock until it exits.
  entrypoint:
    - sh
    - -c
    - |
      entry=0
      for gpu in $$(echo "$$GPUS" | tr , ' '); do
        exec 9> "$$HOME/$$1-$$((entry += 1)).lock"
        flock -n 9 && exec p2pkv "$$@" --advertise-host "$$(hostname -i)" --device "cuda:$$gpu"
      done
      echo "error: there are more $$1 workers than GPUs in their list, $$GPUS" >&2
      exit 1
    - worker
  # CUDA IPC and NVLink work only between processes that see each other, their GPUs and one /dev/shm.
  pid: host
  ipc: host
  init: false
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
  ulimits:
    memlock: -1

x-nccl: &nccl
  NCCL_HOSTID: p2pkv # without it, NCCL treats each container as a separate machine and uses sockets
  NCCL_CUMEM_ENABLE: 0 # NCCL cannot share cuMem allocations across network namespaces

services:
  proxy:
    image: p2pkv:cuda
    build:
      target: cuda
      args: { EXTRA: "${EXTRA:-cuda13}" }

  prefill:
    <<: *worker
    environment: { <<: *nccl, GPUS: "${PREFILL_GPUS:-0}" }

  decode:
    <<: *worker
    environment: { <<: *nccl, GPUS: "${DECODE_GPUS:-1}" }
