{{- range $role := prepend (splitList " " (include "p2pkv.workerRoles" .)) "proxy" }}
---
# Evictions take one pod of a role at a time, so a draining decode worker has a migration target.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "p2pkv.name" $ }}-{{ $role }}
  labels: {{- include "p2pkv.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "p2pkv.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
