{{- $name := include "stepwell.name" . }}
{{- /* Shards that disagree on the number of shards cannot form a cluster, so a rollout that changed it would never end. */}}
{{- with (lookup "apps/v1" "StatefulSet" .Release.Namespace $name).spec }}
{{- if and .replicas (ne (int .replicas) (int $.Values.shards)) }}
{{- fail (printf "%d shards are running, and their number cannot change by a rolling restart; keep shards=%d, or first run: kubectl delete statefulset %s --namespace %s --cascade=foreground" (int .replicas) (int .replicas) $name $.Release.Namespace) }}
{{- end }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if eq .Values.device "gpu" }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name | quote }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ $name }}-shards
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "stepwell.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stepwell.labels" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      automountServiceAccountToken: false
      # A Service named stepwell would otherwise set STEPWELL_* variables of its own.
      enableServiceLinks: false
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # Spread the shards over the nodes, so that they do not share one node's network link.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "stepwell.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: shard
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [stepwell-server]
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: STEPWELL_SHARD
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
            {{- range $key, $value := merge (deepCopy .Values.env) (include "stepwell.settings" . | fromYaml) }}
            - name: {{ quote $key }}
              value: {{ quote $value }}
            {{- end }}
          {{- with .Values.checkpoints.credentialsSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          ports:
            - { name: grpc, containerPort: 7470 }
            - { name: probes, containerPort: 7471 }
            - { name: metrics, containerPort: 7472 }
          # A shard is healthy once it serves, whatever state the other shards are in, so no shard's
          # start waits for another's.
          startupProbe: { grpc: { port: 7471 }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { grpc: { port: 7471 }, timeoutSeconds: 10, failureThreshold: 6 }
          # Killing a shard costs every job the steps since its last checkpoint, so this probe waits
          # a long time before it gives up.
          livenessProbe: { grpc: { port: 7471 }, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 10 }
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
            {{- if .Values.security.enabled }}
            - { name: credentials, mountPath: /etc/stepwell, readOnly: true }
            {{- end }}
            {{- if not .Values.checkpoints.url }}
            - { name: checkpoints, mountPath: /var/lib/stepwell }
            {{- end }}
      volumes:
        - { name: scratch, emptyDir: {} }
        {{- if .Values.security.enabled }}
        - name: credentials
          secret:
            secretName: {{ .Values.security.existingSecret | default (print $name "-shard") | quote }}
            defaultMode: 0440
        {{- end }}
        {{- if not .Values.checkpoints.url }}
        - name: checkpoints
          persistentVolumeClaim:
            claimName: {{ .Values.checkpoints.volume.existingClaim | default (print $name "-checkpoints") | quote }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name | quote }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "stepwell.selector" . | nindent 6 }}
