{{- range $role := splitList " " (include "p2pkv.workerRoles" .) }}
{{- $worker := mergeOverwrite (deepCopy $.Values.workers) (get $.Values $role | default dict) }}
{{- if eq $.Values.device "cuda" }}
{{- if hasKey ($worker.resources.limits | default dict) $.Values.gpuResource }}
{{- fail "tensorParallelSize sets the number of GPUs; leave it out of resources" }}
{{- end }}
{{- $_ := merge $worker.resources (dict "limits" (dict $.Values.gpuResource $worker.tensorParallelSize)) }}
{{- end }}
{{- /* A volume would hide the host's /dev/shm. */}}
{{- if $worker.pod.hostIPC }}{{ $_ := unset $worker "sharedMemory" }}{{ end }}
{{- $context := dict "Values" $.Values "Release" $.Release "role" $role "daemon" $worker }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "p2pkv.name" $ }}-{{ $role }}
  labels: {{- include "p2pkv.labels" $ | nindent 4 }}
spec:
  {{- with $worker.replicas }}
  replicas: {{ int . }}
  {{- end }}
  strategy:
    {{- if gt (int ($worker.replicas | default $.Values.autoscaling.minWorkers)) 1 }}
    # One worker at a time gives its GPUs to its successor.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
    {{- else }}
    # A role's only worker stays until its successor is ready.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
    {{- end }}
  # A worker is ready once it is registered, which is before its standing links are open.
  minReadySeconds: 15
  progressDeadlineSeconds: {{ add $.Values.startupSeconds $.Values.drainSeconds 30 }}
  selector:
    matchLabels:
      {{- include "p2pkv.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels:
        {{- include "p2pkv.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations: {{- toYaml $worker.annotations | nindent 8 }}
    spec:
      {{- include "p2pkv.pod" $context | nindent 6 }}
      containers:
        - name: {{ $role }}
          args:
            - {{ $role }}
            - --device={{ $.Values.device }}
            - --tensor-parallel-size={{ int $worker.tensorParallelSize }}
            - --advertise-host=$(POD_IP)
            - --kv-port=21001
            - --kv-data-port=22001
            - --metrics-port=9400
            {{- include "p2pkv.flags" $context | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            {{- include "p2pkv.env" $context | nindent 12 }}
          ports:
            - { name: http, containerPort: 9400 }
            - { name: kv, containerPort: 21001 }
            - { name: kv-data, containerPort: 22001 }
          # This does not probe /health, which answers before the weights have loaded and would miss a hang there.
          startupProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            failureThreshold: {{ div $.Values.startupSeconds 5 }}
          {{- include "p2pkv.container" $context | nindent 10 }}
{{- end }}
