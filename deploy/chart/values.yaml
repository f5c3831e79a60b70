image:
  # Where you pushed the image that deploy/Dockerfile builds. GPU shards need its CUDA variant.
  repository: stepwell
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

shards: 2

# "cpu", or "gpu" for one GPU to each shard.
device: cpu
gpuResource: nvidia.com/gpu

# For each shard. A CPU shard takes as many threads as its limit allows.
resources:
  requests: { cpu: "2", memory: 8Gi }
  limits: { cpu: "2", memory: 8Gi }

checkpoints:
  # An s3://, gs:// or azure:// URL. If it is empty, a volume is used.
  url: ""
  # A Secret whose keys become the shards' variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  volume:
    # Every shard mounts it, so with several it must be ReadWriteMany. Empty makes a claim, which
    # outlives the release.
    existingClaim: ""
    storageClass: ""
    size: 100Gi
  # 0 means never. Unless both are 0, a job is also saved when its last trainer leaves. A shard that
  # is told to stop saves in any case.
  everySteps: 0
  everySeconds: 600

# It must cover the writing of one checkpoint. A shard whose storage is failing keeps trying for nine
# tenths of it.
terminationGracePeriodSeconds: 600

security:
  # Without this there is no TLS and there are no tokens.
  enabled: true
  # A Secret with the keys tls.crt, tls.key, ca.crt, token, read-token and shard-token. If it is
  # empty, the chart makes one, and one each for trainers and for readers.
  existingSecret: ""
  # Admit only callers with a certificate too.
  mutual: false

networkPolicy:
  enabled: true
  # Who may call the shards, besides each other, as a NetworkPolicy's peers.
  callers:
    - podSelector:
        matchLabels: { stepwell/client: "true" }
  # Who may scrape their metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

# These need the Prometheus operator. It finds them by `labels`.
monitoring:
  podMonitor: false
  rules: false
  labels: {}

logJson: true

# Any other flag of stepwell-server, as its variable: { STEPWELL_MAX_JOBS: "8" }.
env: {}

serviceAccountName: ""
nodeSelector: {}
tolerations: []
