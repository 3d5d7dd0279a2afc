{{- $name := include "p2pkv.name" . }}
{{- $labels := merge (include "p2pkv.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "p2pkv.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 5s
      relabelings:
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance }
        - { action: replace, replacement: {{ .Release.Name | quote }}, targetLabel: release }
{{- end }}
{{- with .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- nindent 2 . }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  p2pkv.json: {{ toJson . }}
{{- end }}
