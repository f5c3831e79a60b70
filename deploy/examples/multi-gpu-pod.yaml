# Four GPU trainers of examples/gpt.py, for a release named stepwell in the same namespace. The
# trainers share one pod, so they sum their gradients by NCCL, and only one model's worth of
# gradients leaves the pod in each step.
apiVersion: v1
kind: Pod
metadata:
  name: multi-gpu
  labels: { stepwell/client: "true" }
spec:
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    fsGroup: 65532
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: trainers
      image: trainer # your image, with PyTorch, the stepwell package and the script
      command: [torchrun, --standalone, --nproc-per-node=4, examples/gpt.py]
      env:
        - { name: STEPWELL_ADDRESS, value: "stepwell:7470" }
        - { name: STEPWELL_JOB, value: gpt }
        - { name: STEPWELL_RESUME, value: "1" }
        - { name: STEPWELL_TLS_CA, value: /etc/stepwell/ca.crt }
        - { name: STEPWELL_TOKEN_FILE, value: /etc/stepwell/token }
        # The certificate and its key are needed only with security.mutual.
        - { name: STEPWELL_TLS_CERT, value: /etc/stepwell/tls.crt }
        - { name: STEPWELL_TLS_KEY, value: /etc/stepwell/tls.key }
        # PyTorch looks up the user's name, and the image may have no name for user 65532.
        - { name: USER, value: trainer }
      resources:
        limits: { nvidia.com/gpu: 4 }
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: credentials, mountPath: /etc/stepwell, readOnly: true }
        - { name: shared-memory, mountPath: /dev/shm }
  volumes:
    - name: credentials
      secret: { secretName: stepwell-trainer, defaultMode: 0440 }
    # NCCL needs room in /dev/shm. Stepwell's own shared memory does not use that folder.
    - name: shared-memory
      emptyDir: { medium: Memory }
