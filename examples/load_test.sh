#!/usr/bin/env bash
# A small load test with a canary. It exits 1 if a request fails or the canary's answer is garbled.
#
#   p2pkv serve
#   examples/load_test.sh [FLAG...]    # a later flag wins: --port 10002 --num-prompts 300 --save-result
exec p2pkv bench serve --canary \
  --dataset-name random --random-input-len 128 --random-output-len 32 \
  --num-prompts 20 --request-rate 1 --seed "$(date +%s)" \
  --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 90,99 "$@"
