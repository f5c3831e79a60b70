{{- $name := include "stepwell.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-shards
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "stepwell.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 7470, appProtocol: tcp }
---
# This Service reaches the lead (shard 0), whose address is the only one that users give.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "stepwell.selector" . | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $name }}-0
  ports:
    - { name: grpc, port: 7470, appProtocol: tcp }
