# Two shards on one machine, for trainers on that machine:
#
#   docker compose --file deploy/compose.yaml up --build --detach
#   STEPWELL_ADDRESS=127.0.0.1:7470 torchrun --nproc-per-node 2 examples/gpt.py
#
# The shards use the host's network and listen on its loopback, so they need no credentials and can
# share memory with the trainers.
name: stepwell

x-shard: &shard
  build: { context: .., dockerfile: deploy/Dockerfile }
  network_mode: host
  restart: unless-stopped
  # A shard saves every job when it is stopped, so this must cover the writing of one checkpoint.
  stop_grace_period: 10m
  volumes: ["checkpoints:/var/lib/stepwell"]
  environment:
    STEPWELL_SHARDS: "2"
    STEPWELL_LEAD: 127.0.0.1:7470
    STEPWELL_CHECKPOINT_STORAGE: /var/lib/stepwell
    STEPWELL_STOP_SECONDS: "540"

services:
  lead:
    <<: *shard
    command: [--shard=0, --listen=127.0.0.1:7470]
  shard-1:
    <<: *shard
    command: [--shard=1, --listen=127.0.0.1:7471]

volumes:
  checkpoints:
