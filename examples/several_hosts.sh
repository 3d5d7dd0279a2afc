#!/usr/bin/env bash
# Runs a fleet on several hosts. Start this on each host, in any order. Give it the host's role, and the address
# at which the other hosts reach it:
#
#   export P2PKV_CLUSTER_KEY=... P2PKV_MODEL=Qwen/Qwen3-8B P2PKV_PROXY=10.0.0.1:30001    # the same everywhere
#   examples/several_hosts.sh proxy 10.0.0.1
#   examples/several_hosts.sh prefill 10.0.0.2
#   examples/several_hosts.sh decode 10.0.0.3
#
# A host runs one worker for each of its GPUs, or one worker on the CPU if it has none.
# To try this on a single Linux machine, use the addresses 127.0.0.1, 127.0.0.2 and 127.0.0.3.
set -euo pipefail
role=${1:?give a role: proxy, prefill or decode}
address=${2:?give the address of this host}
: "${P2PKV_CLUSTER_KEY:?make one with: openssl rand -hex 32}" "${P2PKV_MODEL:?}" "${P2PKV_PROXY:?}"

if [[ $role == proxy ]]; then
  exec p2pkv proxy --host "$address" --control-port "${P2PKV_PROXY##*:}"
fi

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
trap 'kill $(jobs -p); wait; exit 0' INT TERM # SIGTERM makes each worker drain
for ((gpu = 0; gpu == 0 || gpu < gpus; gpu++)); do
  if ((gpus > 0)); then
    device=cuda:$gpu
  else
    device=cpu
  fi
  # The ports are fixed, so that a firewall and Prometheus can be configured for them.
  p2pkv "$role" --advertise-host "$address" --device "$device" \
    --kv-port $((21001 + gpu)) --kv-data-port $((22001 + gpu)) --metrics-port $((9400 + gpu)) &
done
wait
