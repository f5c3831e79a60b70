"""The chart's own pods, and the example Job's, run as processes through a rolling restart."""

import json

import pytest

from deploy.kubelet import Node
from deploy.manifests import example, render
from harness import CLI, DEADLINE_SECONDS, wait_until

pytestmark = pytest.mark.long

SHARDS = 3


def start_trainer(node, rank):
    """Start one rank of the example's Job, in a world of two where the example has four."""
    template = example("elastic-job")["spec"]["template"]
    (container,) = template["spec"]["containers"]
    container["env"].append({"name": "WORLD_SIZE", "value": "2"})
    container["command"] += ["--steps", str(10**9)]
    annotations = {"batch.kubernetes.io/job-completion-index": str(rank)}
    return node.start(template, {"name": f"elastic-{rank}", "annotations": annotations})


def wait_past_step(node, trainers, step):
    def look():
        assert all(each.poll() is None for each in trainers), trainers[0].log()
        result = node.execute(trainers[0], CLI, "status", "--json")
        jobs = json.loads(result.stdout)["jobs"] if result.returncode == 0 else []
        return next((job["step"] for job in jobs if job["step"] > step), None)

    return wait_until(look)


def stop(*pods):
    for pod in pods:
        pod.terminate()
    for pod in pods:
        assert pod.wait(DEADLINE_SECONDS) == 0, pod.log()


def assert_no_step_was_lost(trainers, leads):
    assert not any("rejoined" in trainer.log() for trainer in trainers)
    lines = [line for pod in leads for line in pod.log().splitlines()]
    messages = [json.loads(line)["message"] for line in lines if line.startswith("{")]
    assert any("is now at step" in message for message in messages)
    assert not any("went back" in message or "is gone" in message for message in messages)


def test_a_rolling_restart_loses_no_step(tmp_path):
    with Node(tmp_path, render(f"shards={SHARDS}")) as node:
        trainers = [start_trainer(node, rank) for rank in range(2)]
        shards = {index: node.start_shard(index) for index in reversed(range(SHARDS))}
        leads = [shards[0]]
        step = wait_past_step(node, trainers, 0)
        # A StatefulSet waits only for the probes, and not for training to go on.
        for waits_for_steps in (True, False):
            for index in reversed(range(SHARDS)):
                stop(shards[index])
                shards[index] = node.start_shard(index)
                if waits_for_steps or index == 0:
                    step = wait_past_step(node, trainers, step + 10)
            leads.append(shards[0])
        assert_no_step_was_lost(trainers, leads)


def test_with_mutual_tls_a_job_trains_is_watched_from_a_shard_and_moves_to_more(tmp_path):
    objects = render("security.mutual=true")
    with Node(tmp_path, objects) as node:
        trainers = [start_trainer(node, rank) for rank in range(2)]
        shards = [node.start_shard(index) for index in range(2)]
        step = wait_past_step(node, trainers, 0)
        shown = node.execute(shards[0], CLI, "top", "--count=1", "--interval=0.1")
        assert "Job 'elastic'" in shown.stdout, shown.stderr

        stop(*shards)
        key = "StatefulSet", "stepwell"
        objects[key] = render("security.mutual=true", "shards=3")[key]
        more = [node.start_shard(index) for index in range(3)]
        wait_past_step(node, trainers, step + 1000)
        assert_no_step_was_lost(trainers, [shards[0], more[0]])
