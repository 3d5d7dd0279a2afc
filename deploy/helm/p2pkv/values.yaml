# Build this from the Dockerfile, and push it to a registry that the cluster can pull from.
image: p2pkv:cuda
# cuda or cpu. With cuda, a worker requests one gpuResource for each of its ranks.
device: cuda
gpuResource: nvidia.com/gpu

# A hub name, or a folder under /cache. To change the model, install a second release.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Flags for every daemon, without the leading dashes. For example: {revision: main}.
flags: {}

# The longest that a daemon may take to download and load its model.
startupSeconds: 1800
# The longest that a daemon may take to drain. A pod's grace period is 15 s more.
drainSeconds: 60

# A ReadWriteMany claim to mount at /cache, for models and compiled kernels. Without one, each new pod
# downloads the model again.
cacheClaim: ""

# In an existing Secret, the key is the variable's name, so one Secret can hold all three values.
clusterKey: # P2PKV_CLUSTER_KEY. By default, the chart generates it at install and keeps it on upgrades.
  existingSecret: ""
apiKey: # P2PKV_API_KEY. With neither, the API is open to whoever reaches its Service.
  value: ""
  existingSecret: ""
hfToken: # HF_TOKEN
  value: ""
  existingSecret: ""

service:
  type: ClusterIP
  annotations: {}

proxy:
  # Each worker's flags list every proxy, so changing this number also replaces the workers.
  replicas: 2
  flags: {}
  env: {}
  resources:
    requests: { cpu: 1, memory: 1Gi }
  annotations: {}
  # Fields of the pod's spec: affinity, nodeSelector, tolerations, topologySpreadConstraints, priorityClassName,
  # runtimeClassName, serviceAccountName, imagePullSecrets, hostIPC and hostPID.
  pod: {}

# For both roles. Any of these keys can also be set under prefill or decode.
workers:
  tensorParallelSize: 1
  # For example, {kv-offloading-size: 48} gives each worker a host tier of 48 GiB.
  flags: {}
  env: {}
  # Add the size of a host tier to the memory's request and limit. The worker takes all of it at start-up.
  resources:
    requests: { cpu: 2, memory: 4Gi }
  annotations: {}
  pod: {}
  # The size of /dev/shm, which NCCL uses between a worker's ranks.
  sharedMemory: 2Gi
  # For RDMA on a node with a low memlock limit. The container starts as root, lifts the limit and drops root.
  unlimitedMemlock: false

prefill:
  replicas: 1
decode:
  replicas: 1

# Scales the workers to the number that the load needs, in place of prefill and decode above. It needs
# a target such as proxy.flags.target-ttft-ms, and a metrics adapter; see docs/deployment.md.
autoscaling:
  enabled: false
  minWorkers: 2
  maxWorkers: 8

# For the Prometheus Operator, and Grafana's sidecar.
monitoring:
  podMonitor: false
  # --set-file monitoring.alerts=deploy/monitoring/alerts.yaml
  alerts: ""
  # --set-file monitoring.dashboard=deploy/monitoring/dashboard.json
  dashboard: ""
  # The labels by which your Prometheus selects PodMonitors and rules.
  labels: {}
