image:
  # Where you pushed the image that deploy/Dockerfile builds. GPU shards need the CUDA variant.
  repository: stepwell
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

shards: 2

# "cpu", or "gpu" to give each shard one GPU.
device: cpu
gpuResource: nvidia.com/gpu

# The resources of each shard. A CPU shard uses as many threads as its CPU limit allows.
resources:
  requests: { cpu: "2", memory: 8Gi }
  limits: { cpu: "2", memory: 8Gi }

checkpoints:
  # An s3://, gs:// or azure:// URL. If it is empty, a volume is used.
  url: ""
  # A Secret whose keys become the shards' environment variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  volume:
    # Every shard mounts this claim, so with several shards it must be ReadWriteMany. If the name is
    # empty, the chart makes a claim, which is kept when the release is uninstalled.
    existingClaim: ""
    storageClass: ""
    size: 100Gi
  # How often each job is saved; 0 means never. Unless both values are 0, a job is also saved when
  # its last trainer leaves. A shard that is told to stop has every job saved in any case.
  everySteps: 0
  everySeconds: 600

# A shard saves every job when it is stopped, so this period must cover the writing of one
# checkpoint. If the storage is failing, the shard keeps trying for nine tenths of the period.
terminationGracePeriodSeconds: 600

security:
  # If this is false, the shards use neither TLS nor tokens.
  enabled: true
  # A Secret with the keys tls.crt, tls.key, ca.crt, token, read-token and shard-token. If the name
  # is empty, the chart makes three Secrets: for the shards, for trainers and for readers.
  existingSecret: ""
  # Require mutual TLS: a caller must present a certificate as well as a token.
  mutual: false

networkPolicy:
  enabled: true
  # Who may call the shards, as a list of NetworkPolicy peers. Shards may always call each other.
  callers:
    - podSelector:
        matchLabels: { stepwell/client: "true" }
  # Who may scrape the shards' metrics, in the same form.
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

# The PodMonitor and the alert rules need the Prometheus operator, which selects them by `labels`.
monitoring:
  podMonitor: false
  rules: false
  labels: {}

logJson: true

# Any other flag of stepwell-server, as its environment variable: { STEPWELL_MAX_JOBS: "8" }.
env: {}

serviceAccountName: ""
nodeSelector: {}
tolerations: []
