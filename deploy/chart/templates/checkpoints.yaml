{{- with .Values.checkpoints }}
{{- if not (or .url .volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "stepwell.name" $ }}-checkpoints
  labels: {{- include "stepwell.labels" $ | nindent 4 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [{{ gt (int $.Values.shards) 1 | ternary "ReadWriteMany" "ReadWriteOnce" }}]
  {{- with .volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .volume.size }} }
{{- end }}
{{- end }}
