#!/usr/bin/env bash
# xPyD on several hosts. Run this on each, in any order, with its role and the address that the others reach it at:
#
#   export P2PKV_CLUSTER_KEY=... P2PKV_MODEL=Qwen/Qwen3-8B P2PKV_PROXY=10.0.0.1:30001    # the same everywhere
#   examples/several_hosts.sh proxy 10.0.0.1
#   examples/several_hosts.sh prefill 10.0.0.2
#   examples/several_hosts.sh decode 10.0.0.3
#
# A host gets a worker for each of its GPUs, or one on the CPU. On Linux, 127.0.0.1, .2 and .3 can play the hosts.
set -euo pipefail
role=${1:?give a role: proxy, prefill or decode} address=${2:?give the address of this host}
: "${P2PKV_CLUSTER_KEY:?make one with: openssl rand -hex 32}" "${P2PKV_MODEL:?}" "${P2PKV_PROXY:?}"

if [[ $role == proxy ]]; then
  exec p2pkv proxy --host "$address" --control-port "${P2PKV_PROXY##*:}"
fi

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
trap 'kill $(jobs -p); wait; exit 0' INT TERM # each worker drains
for ((gpu = 0; gpu == 0 || gpu < gpus; gpu++)); do
  device=$( ((gpus)) && echo "cuda:$gpu" || echo cpu)
  # Fixed ports, for a firewall and for Prometheus.
  p2pkv "$role" --advertise-host "$address" --device "$device" \
    --kv-port $((21001 + gpu)) --kv-data-port $((22001 + gpu)) --metrics-port $((9400 + gpu)) &
done
wait
