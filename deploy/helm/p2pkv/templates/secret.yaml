{{- $name := include "p2pkv.name" . }}
{{- $data := dict }}
{{- if not .Values.clusterKey.existingSecret }}
{{- /* Daemons with different keys cannot connect, so an upgrade must keep the key that is in use. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "P2PKV_CLUSTER_KEY" "" }}
{{- $_ := set $data "P2PKV_CLUSTER_KEY" ($installed | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- range $variable, $secret := dict "P2PKV_API_KEY" .Values.apiKey "HF_TOKEN" .Values.hfToken }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "%s has both a value and an existingSecret" $variable) }}
{{- else if $secret.value }}
{{- $_ := set $data $variable (b64enc $secret.value) }}
{{- end }}
{{- end }}
{{- with $data -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "p2pkv.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
