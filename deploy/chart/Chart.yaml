apiVersion: v2
name: stepwell
description: A sharded parameter server
version: 0.1.0
appVersion: 0.1.0
# For the label from which a pod learns its index.
kubeVersion: ">=1.28.0-0"
