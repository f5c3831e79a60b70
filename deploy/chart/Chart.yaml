apiVersion: v2
name: stepwell
description: A sharded parameter server
version: 0.1.0
appVersion: 0.1.0
# A shard learns its index from the pod-index label, which Kubernetes sets from 1.28 on.
kubeVersion: ">=1.28.0-0"
