{{- if .Values.autoscaling.enabled }}
{{- $name := include "p2pkv.name" . }}
{{- if not (pick .Values.proxy.flags "target-ttft-ms" "target-tpot-ms" "target-itl-ms") }}
{{- fail "autoscaling needs proxy.flags.target-ttft-ms, target-tpot-ms or target-itl-ms" }}
{{- end }}
{{- if gt (int .Values.autoscaling.minWorkers) (int .Values.autoscaling.maxWorkers) }}
{{- fail "autoscaling.minWorkers exceeds autoscaling.maxWorkers" }}
{{- end }}
{{- range list .Values.prefill .Values.decode }}
{{- if ne (toJson .) "{\"replicas\":1}" }}
{{- fail "with autoscaling the balancer gives out the roles, so set workers in place of prefill and decode" }}
{{- end }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-colocated
  labels: {{- include "p2pkv.labels" . | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-colocated }
  minReplicas: {{ int .Values.autoscaling.minWorkers }}
  maxReplicas: {{ int .Values.autoscaling.maxWorkers }}
  metrics:
    # With a target of 1 for each pod, the metric is the number of pods.
    - type: External
      external:
        metric:
          name: p2pkv_workers_needed
          selector:
            matchLabels: { release: {{ .Release.Name | quote }} }
        target: { type: AverageValue, averageValue: "1" }
  behavior:
    scaleDown:
      # One at a time, so that its streams find room to migrate.
      policies:
        - { type: Pods, value: 1, periodSeconds: {{ min 1800 (add .Values.drainSeconds 15) }} }
{{- end }}
