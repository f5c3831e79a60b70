"""The C example: a real model, trained from several processes with no Python."""

import re

import pytest

from harness import CLI, DEADLINE_SECONDS, run

pytestmark = pytest.mark.native

SHORT = ("--steps", "20")


def checksums(output):
    """Return each rank's checksum, in rank order."""
    return [checksum for _, checksum in sorted(re.findall(r"rank (\d+): .*checksum (\w+)", output))]


@pytest.fixture(scope="module")
def run_local(example):
    def output(shards, *flags):
        result = run(CLI, "local", "--shards", str(shards), "--", example, *flags)
        assert result.returncode == 0, result.stderr
        assert "lost its state" not in result.stderr
        return result.stdout

    return output


@pytest.fixture(scope="module")
def reference(run_local):
    """The checksums of a short run. With three ranks, the order of a sum shows in its bits."""
    found = checksums(run_local(1, "--trainers", "3", *SHORT))
    assert found == found[:1] * 3 != []
    return found


def test_it_learns(run_local):
    output = run_local(2, "--trainers", "2")
    losses = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]
    assert losses[-1] < losses[0] / 5
    accuracies = [float(percent) for percent in re.findall(r"rank .*accuracy (\S+)%", output)]
    assert len(accuracies) == 2
    assert min(accuracies) > 95


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("shards", [1, 2, 5])
def test_the_bits_do_not_depend_on_shards_or_transport(run_local, reference, shards, transport):
    output = run_local(shards, "--trainers", "3", "--transport", transport, *SHORT)
    assert checksums(output) == reference


def test_a_launcher_can_start_the_ranks(cluster, spawn, example, reference):
    env = {"STEPWELL_ADDRESS": cluster(2).address, "WORLD_SIZE": "3"}
    ranks = [spawn(example, *SHORT, env={**env, "RANK": str(rank)}) for rank in (2, 0, 1)]
    assert [rank.wait(DEADLINE_SECONDS) for rank in ranks] == [0, 0, 0]
    assert checksums("".join(rank.stdout.read() for rank in ranks)) == reference


def test_a_lone_trainer_gets_a_private_shard(run_local, example, reference):
    result = run(example, *SHORT)
    assert result.returncode == 0, result.stderr
    (alone,) = checksums(result.stdout)
    assert checksums(run_local(2, *SHORT)) == [alone]
    assert alone not in reference


def test_a_failure_is_reported(cluster, example):
    env = {"STEPWELL_ADDRESS": cluster().address}
    result = run(example, "--trainers", "2", "--transport", "pigeon", env=env)
    assert result.returncode == 1
    assert "pigeon" in result.stderr
