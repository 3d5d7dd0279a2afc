# Built from the Dockerfile, and pushed to where the cluster can pull it.
image: p2pkv:cuda
# cuda or cpu. With cuda, a worker requests one gpuResource for each of its ranks.
device: cuda
gpuResource: nvidia.com/gpu

# A hub name, or a folder under /cache. Another model needs another release.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Flags of every daemon, without their dashes: {revision: main}.
flags: {}

# The longest that a daemon may take to download and load, and to drain. The grace period follows from the second.
startupSeconds: 1800
drainSeconds: 60

# A ReadWriteMany claim to mount at /cache, for models and compiled kernels. Without one, each new pod downloads.
cacheClaim: ""

# An existing Secret holds its value under the variable's name, so one can serve for all three.
clusterKey: # P2PKV_CLUSTER_KEY. Otherwise it is made at install, and kept by upgrades.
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
  # Each worker names every proxy, so a change here replaces the workers too.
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
  flags: {}
  env: {}
  resources:
    requests: { cpu: 2, memory: 4Gi }
  annotations: {}
  pod: {}
  # /dev/shm, through which NCCL joins a worker's ranks.
  sharedMemory: 2Gi
  # For RDMA, where the node's limit is low. The container starts as root, lifts the limit and gives root up.
  unlimitedMemlock: false

prefill:
  replicas: 1
decode:
  replicas: 1

# For the Prometheus Operator, and Grafana's sidecar.
monitoring:
  podMonitor: false
  # --set-file monitoring.alerts=deploy/monitoring/alerts.yaml
  alerts: ""
  # --set-file monitoring.dashboard=deploy/monitoring/dashboard.json
  dashboard: ""
  # What your Prometheus selects monitors and rules by.
  labels: {}
