# Four trainers of examples/elastic.py, for a release named stepwell in the same namespace. An
# Indexed Job replaces a lost pod under the same rank, and leaves the other pods training.
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 100
  template:
    metadata:
      labels: { stepwell/client: "true" }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: trainer
          image: trainer # your image, with PyTorch, the stepwell package and the script
          command: [python, examples/elastic.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
            - { name: WORLD_SIZE, value: "4" }
            - { name: STEPWELL_ADDRESS, value: "stepwell:7470" }
            - { name: STEPWELL_JOB, value: elastic }
            - { name: STEPWELL_TLS_CA, value: /etc/stepwell/ca.crt }
            - { name: STEPWELL_TOKEN_FILE, value: /etc/stepwell/token }
            # The certificate and its key are needed only with security.mutual.
            - { name: STEPWELL_TLS_CERT, value: /etc/stepwell/tls.crt }
            - { name: STEPWELL_TLS_KEY, value: /etc/stepwell/tls.key }
            # PyTorch looks up the user's name, and the image may have no name for user 65532.
            - { name: USER, value: trainer }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: credentials, mountPath: /etc/stepwell, readOnly: true }
      volumes:
        - name: credentials
          secret: { secretName: stepwell-trainer, defaultMode: 0440 }
