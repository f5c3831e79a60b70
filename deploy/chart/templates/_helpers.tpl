{{/* The release's name, cut short so that it fits in a StatefulSet's revision label. */}}
{{- define "stepwell.name" -}}
{{ .Release.Name | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "stepwell.selector" -}}
app.kubernetes.io/name: stepwell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stepwell.labels" -}}
{{ include "stepwell.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "stepwell.leadHost" -}}
{{ include "stepwell.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "stepwell.shardsDomain" -}}
{{ include "stepwell.name" . }}-shards.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The shards' environment variables. The chart's `env` value may override each of them. */}}
{{- define "stepwell.settings" -}}
STEPWELL_LISTEN: 0.0.0.0:7470
STEPWELL_PROBE_LISTEN: 0.0.0.0:7471
STEPWELL_METRICS_LISTEN: 0.0.0.0:7472
STEPWELL_ADVERTISE: $(POD_NAME).{{ include "stepwell.shardsDomain" . }}:7470
STEPWELL_LEAD: {{ include "stepwell.leadHost" . }}:7470
STEPWELL_SHARDS: {{ .Values.shards | int | quote }}
STEPWELL_DEVICE: {{ eq .Values.device "gpu" | ternary "cuda:0" "cpu" }}
STEPWELL_LOG_JSON: {{ .Values.logJson | quote }}
{{- with .Values.checkpoints }}
STEPWELL_CHECKPOINT_STORAGE: {{ .url | default "/var/lib/stepwell" | replace "$" "$$" | quote }}
{{- with int .everySteps }}
STEPWELL_CHECKPOINT_EVERY_STEPS: {{ quote . }}
{{- end }}
STEPWELL_CHECKPOINT_EVERY_SECONDS: {{ .everySeconds | int | quote }}
{{- end }}
{{- /* A tenth of the grace period is left for the last attempt at a save to end, and for the shard to log why it failed. */}}
STEPWELL_STOP_SECONDS: {{ div (mul (int .Values.terminationGracePeriodSeconds) 9) 10 | min 86400 | quote }}
{{- if .Values.security.enabled }}
STEPWELL_TLS_CERT: /etc/stepwell/tls.crt
STEPWELL_TLS_KEY: /etc/stepwell/tls.key
STEPWELL_TLS_CA: /etc/stepwell/ca.crt
STEPWELL_TLS_MUTUAL: {{ .Values.security.mutual | quote }}
STEPWELL_TOKEN_FILE: /etc/stepwell/token
STEPWELL_READ_TOKEN_FILE: /etc/stepwell/read-token
STEPWELL_SHARD_TOKEN_FILE: /etc/stepwell/shard-token
{{- else }}
STEPWELL_INSECURE: "true"
{{- end }}
{{- end }}
