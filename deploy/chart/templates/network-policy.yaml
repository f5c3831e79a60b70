{{- if .Values.networkPolicy.enabled }}
# The kubelet's probes need no rule: a node may always reach its own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "stepwell.name" . | quote }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "stepwell.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 7470 }]
      from:
        - podSelector:
            matchLabels: {{- include "stepwell.selector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.callers | nindent 8 }}
    - ports: [{ port: 7472 }]
      from: {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
{{- end }}
