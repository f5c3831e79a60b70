"""Muon and Adafactor on real shards: their bits, their memory, and life during a long update."""

import re

import numpy as np
import pytest

from gpu import c_api, whole_tensors
from gpu.reference_state import State, Tensor, assert_same, state_at
from gpu.whole_tensors import LARGE_MODEL, MATRICES
from harness import wait_until


def test_the_bits_depend_on_no_shards_threads_or_transport(cluster, new_trainers):
    clusters = [
        cluster(shards, flags=["--threads", str(threads)])
        for shards, threads in [(1, 3), (2, 2), (5, 1)]
    ]
    for rule in ("muon", "adafactor"):
        results = [
            whole_tensors.train(
                new_trainers, shards, rule, job=f"{rule}-{path}", transport=path, model=LARGE_MODEL
            )
            for shards in clusters
            for path in ("auto", "grpc")
        ]
        whole_tensors.assert_same_bits(results)
        whole_tensors.assert_right(rule, results[0], 1e-5, LARGE_MODEL)


def test_a_checkpoint_is_placed_anew_on_another_number_of_shards(saving_cluster, new_trainers):
    rules = ("muon", "adafactor")
    for step, count in enumerate([1, 3, 3]):
        shards = saving_cluster(count)
        for rule in rules:
            group = whole_tensors.join(new_trainers, shards, rule, job=rule, resume=True)
            assert group.step_count() == step
            group.apply_to_all(whole_tensors.clip_and_step)
            if step + 1 == whole_tensors.STEPS:
                unbroken = whole_tensors.train(new_trainers, shards, rule, job=f"unbroken-{rule}")
                whole_tensors.assert_same_bits([unbroken, group.weights()])
            group.close()
        shards.stop()


def restore_with_momentum(rank):
    arrays = {("wide", "momentum_buffer"): np.ones(24 * 1500, np.float32)}
    state = State(0, {"wide": 1}, arrays)
    rank.trainer.restore(rank.arrays(), rank.describe(state))


def test_a_load_that_needs_a_striped_tensor_whole_is_refused(cluster, new_trainers):
    shards = cluster(2)
    striped = whole_tensors.join(new_trainers, shards, "sgd", job="striped")
    striped.apply_to_all(whole_tensors.choose_rule, "muon", {})
    with pytest.raises(c_api.Error, match=r"muon needs 'wide' whole .* start a new job"):
        striped.apply_to_all(restore_with_momentum)
    anew = whole_tensors.join(new_trainers, shards, "muon", job="anew")
    anew.apply_to_all(restore_with_momentum)
    assert (anew.consolidate().arrays["wide", "momentum_buffer"] == 1).all()


def restore_with_no_state(rank):
    state = State(0, {}, {})
    rank.trainer.restore(rank.arrays(), rank.describe(state))


def test_early_weights_are_right_after_a_change_to_a_rule_with_longer_moments(
    cluster, new_trainers
):
    model = [Tensor("matrix", (512, 2048), group=MATRICES)]
    results = []
    for early in ("none", "weights"):
        shard = cluster(flags=[f"--early={early}"])
        group = whole_tensors.join(new_trainers, shard, "adafactor", model, transport="grpc")
        group.train(2)
        group.apply_to_all(whole_tensors.choose_rule, "adam", {})
        group.apply_to_all(restore_with_no_state)
        group.train(2)
        results.append(group.weights())
    whole_tensors.assert_same_bits(results)


def test_status_and_another_job_go_on_during_a_long_update(cluster, new_trainers):
    shard = cluster(flags=["--threads", "1"])
    # This step would take minutes.
    model = [Tensor("matrix", (3072, 3072), group=MATRICES)]
    slow = whole_tensors.join(
        new_trainers, shard, "muon", model, {"ns_steps": 99}, trainers=1, job="slow"
    )
    slow.start()

    def is_updating():
        return shard.job("slow")["waiting_for"].endswith("to finish updating the weights")

    wait_until(is_updating)
    other = new_trainers(shard, trainers=2, job="other")
    other.train(3)
    assert_same(other.consolidate(), state_at(3))
    assert is_updating()

    deleted = shard.cli("delete", "--job", "slow", "--force")
    assert deleted.returncode == 0, deleted.stderr
    with pytest.raises(c_api.Error, match="deleted"):
        slow.stop()
    other.train(1)


def step_and_keep_error(rank):
    with pytest.raises(c_api.Error) as raised:
        rank.step()
    rank.lines.append(f"code {raised.value.args[0]}: {raised.value.args[1]}")


def test_a_matrix_that_does_not_fit_is_refused_with_a_remedy_that_works(cluster, new_trainers):
    shards = cluster(2, flags=["--max-memory-mib", "14"])
    model = [Tensor("small", (8, 8), group=MATRICES), Tensor("big", (16, 2**16), group=MATRICES)]
    trainers = whole_tensors.join(new_trainers, shards, "muon", model)
    trainers.apply_to_all(step_and_keep_error)
    for rank in range(whole_tensors.RANKS):
        message = trainers.log(rank).splitlines()[-1]
        assert message.startswith(f"code {c_api.EXHAUSTED}")
        assert re.search(r"8\.\d MiB is needed, but only 6\.0 MiB is left", message)
        assert re.search(r"'big' alone needs 16\.\d MiB, as muon needs it whole", message)
        assert "such as adamw" in message
    trainers.close()
    whole_tensors.join(new_trainers, shards, "adamw", model, job="divided").train(1)
