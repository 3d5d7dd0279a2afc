{{/* This name becomes the scrape job's name. The alerts select jobs by "p2pkv", so it always contains that. */}}
{{- define "p2pkv.name" -}}
{{- $name := ternary .Release.Name (printf "%s-p2pkv" .Release.Name) (contains "p2pkv" .Release.Name) }}
{{- if gt (len $name) 46 }}{{ fail "the release's name is too long for the labels of the proxies' pods" }}{{ end }}
{{- $name }}
{{- end }}

{{- define "p2pkv.labels" -}}
app.kubernetes.io/name: p2pkv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The roles that workers start in. An autoscaler scales one Deployment, and the balancer gives out the roles. */}}
{{- define "p2pkv.workerRoles" -}}
{{ ternary "colocated" "prefill decode" .Values.autoscaling.enabled }}
{{- end }}

{{/* toJson keeps a large number from being printed as 1e+06. */}}
{{- define "p2pkv.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* The helpers below take the root context, with a `role`, and that role's values as `daemon`. */}}

{{- define "p2pkv.flags" -}}
- --drain-timeout={{ int .Values.drainSeconds }}
{{- range $name, $value := mergeOverwrite (deepCopy .Values.flags) .daemon.flags }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $name }}
{{- else }}
- {{ printf "--%s=%s" $name (include "p2pkv.text" $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "p2pkv.env" -}}
{{- $secrets := dict "P2PKV_CLUSTER_KEY" .Values.clusterKey "HF_TOKEN" .Values.hfToken }}
{{- if eq .role "proxy" }}{{ $_ := set $secrets "P2PKV_API_KEY" .Values.apiKey }}{{ end -}}
- name: P2PKV_MODEL
  value: {{ .Values.model | quote }}
{{- /* This is a variable instead of a flag, so that `p2pkv status` works in any pod. */}}
- name: P2PKV_PROXY
  value: >-
    {{- range until (int .Values.proxy.replicas) }}
    {{ include "p2pkv.name" $ }}-proxy-{{ . }}.{{ include "p2pkv.name" $ }}-control:30001
    {{- end }}
{{- range $name, $secret := $secrets }}
{{- if or $secret.value $secret.existingSecret (eq $name "P2PKV_CLUSTER_KEY") }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: { name: {{ $secret.existingSecret | default (include "p2pkv.name" $) | quote }}, key: {{ $name }} }
{{- end }}
{{- end }}
{{- range $name, $value := .daemon.env }}
- name: {{ $name }}
  value: {{ include "p2pkv.text" $value | quote }}
{{- end }}
{{- end }}

{{- define "p2pkv.pod" -}}
# A Service named p2pkv would set P2PKV_PORT=tcp://..., which a daemon reads as its --port.
enableServiceLinks: false
automountServiceAccountToken: false
# SIGTERM starts the drain, so no preStop hook is needed.
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .daemon.pod }}
{{ toYaml . }}
{{- end }}
volumes:
  - name: cache
    {{- with .Values.cacheClaim }}
    persistentVolumeClaim: { claimName: {{ quote . }} }
    {{- else }}
    emptyDir: {}
    {{- end }}
  - name: tmp
    emptyDir: {}
  {{- with .daemon.sharedMemory }}
  - name: shm
    emptyDir: { medium: Memory, sizeLimit: {{ quote . }} }
  {{- end }}
{{- end }}

{{- define "p2pkv.container" -}}
image: {{ .Values.image | quote }}
resources: {{- toYaml .daemon.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  {{- if .daemon.unlimitedMemlock }}
    add: [SYS_RESOURCE, SETUID]
  runAsNonRoot: false
  runAsUser: 0
# A pod spec cannot set ulimits, and an added capability takes effect only for a process that runs as root.
command: [prlimit, --memlock=unlimited, setpriv, --reuid=10001, tini, -s, --, p2pkv]
  {{- end }}
volumeMounts:
  - { name: cache, mountPath: /cache }
  - { name: tmp, mountPath: /tmp }
  {{- if .daemon.sharedMemory }}
  - { name: shm, mountPath: /dev/shm }
  {{- end }}
readinessProbe:
  httpGet: { path: /ready, port: http }
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: { path: /health, port: http }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
