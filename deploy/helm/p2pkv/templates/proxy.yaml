{{- $name := include "p2pkv.name" . }}
{{- $context := dict "Values" .Values "Release" .Release "role" "proxy" "daemon" .Values.proxy -}}
# This is a StatefulSet, because workers connect to every proxy, and so each proxy needs a stable name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "p2pkv.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-control
  replicas: {{ int .Values.proxy.replicas }}
  podManagementPolicy: Parallel
  # A proxy is ready once one pair of workers has joined. Other workers may cache its old address for this long.
  minReadySeconds: 30
  selector:
    matchLabels:
      {{- include "p2pkv.labels" . | nindent 6 }}
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        {{- include "p2pkv.labels" . | nindent 8 }}
        app.kubernetes.io/component: proxy
      annotations:
        # The key is read at start, so a new one must replace the pods.
        checksum/api-key: {{ sha256sum .Values.apiKey.value | quote }}
        {{- with .Values.proxy.annotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "p2pkv.pod" $context | nindent 6 }}
      containers:
        - name: proxy
          args:
            - proxy
            - --host=0.0.0.0
            - --port=10001
            - --control-port=30001
            {{- include "p2pkv.flags" $context | nindent 12 }}
          env:
            {{- include "p2pkv.env" $context | nindent 12 }}
          ports:
            - { name: http, containerPort: 10001 }
            - { name: control, containerPort: 30001 }
          # This does not probe /ready, because that fails until workers have joined.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          {{- include "p2pkv.container" $context | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "p2pkv.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "p2pkv.labels" . | nindent 4 }}
    app.kubernetes.io/component: proxy
  ports:
    - { name: http, port: 10001, targetPort: http }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-control
  labels: {{- include "p2pkv.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A proxy is ready only once workers have joined it through this name.
  publishNotReadyAddresses: true
  selector:
    {{- include "p2pkv.labels" . | nindent 4 }}
    app.kubernetes.io/component: proxy
  ports:
    - { name: control, port: 30001, targetPort: control }
