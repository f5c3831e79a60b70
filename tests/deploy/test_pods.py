"""The chart's own pods, and the example Job's, run as processes through a rolling restart."""

import json

import pytest

from deploy.kubelet import Node
from deploy.manifests import example, render
from harness import CLI, DEADLINE_SECONDS, wait_until

pytestmark = pytest.mark.long

SHARDS = 3


def start_trainer(node, rank):
    """Of the example's four, two are enough."""
    template = example("elastic-job")["spec"]["template"]
    (container,) = template["spec"]["containers"]
    container["env"].append({"name": "WORLD_SIZE", "value": "2"})
    container["command"] += ["--steps", str(10**9)]
    annotations = {"batch.kubernetes.io/job-completion-index": str(rank)}
    return node.start(template, {"name": f"elastic-{rank}", "annotations": annotations})


def test_a_rolling_restart_loses_no_step(tmp_path):
    with Node(tmp_path, render(f"shards={SHARDS}")) as node:
        trainers = [start_trainer(node, rank) for rank in range(2)]
        shards = {index: node.start_shard(index) for index in reversed(range(SHARDS))}
        stopped = []

        def step_past(step):
            assert all(each.poll() is None for each in trainers), trainers[0].log()
            result = node.execute(trainers[0], CLI, "status", "--json")
            jobs = json.loads(result.stdout)["jobs"] if result.returncode == 0 else []
            return next((job["step"] for job in jobs if job["step"] > step), None)

        step = wait_until(lambda: step_past(0))
        for index in reversed(range(SHARDS)):
            stopped.append(shards[index])
            shards[index].terminate()
            assert shards[index].wait(DEADLINE_SECONDS) == 0, shards[index].log()
            shards[index] = node.start_shard(index)
            step = wait_until(lambda step=step: step_past(step + 10))

        assert not any("rejoined" in trainer.log() for trainer in trainers)
        lines = [line for pod in (stopped[-1], shards[0]) for line in pod.log().splitlines()]
        messages = [json.loads(line)["message"] for line in lines if line.startswith("{")]
        assert any("is now at step" in message for message in messages)
        assert not any("went back" in message or "is gone" in message for message in messages)
