"""A shard that is stopped costs nothing, and one that is killed costs what was not saved."""

import pytest

from faults.runs import FOREVER
from gpu import c_api
from harness import DEADLINE_SECONDS
from pytorch import namespace

LEAD = "lead.stepwell.test:7471"  # in a private network, so the port is free
LEASE_SECONDS = 2


class PrivateCluster:
    """Two shards on a private machine, each replaced at an IP address that none has had."""

    def __init__(self, cluster, hosts, wrapper):
        self.cluster, self.wrapper, self._hosts, self._shards = cluster, wrapper, hosts, {}
        cluster.address = LEAD
        self.replace([0, 1])

    def replace(self, indices):
        for index in indices:
            host = f"127.0.1.{len(self.cluster.processes) + 1}"
            if index == 0:
                # Give both address families, or each look-up would wait for a name server.
                name = LEAD.partition(":")[0]
                self._hosts.write_text(f"{host} {name}\n::ffff:{host} {name}\n")
            self._shards[index] = self.cluster.start_shard(index, f"{host}:7471")
            assert self._shards[index].address == f"{host}:7471"

    def stop(self, indices):
        for index in indices:
            self._shards[index].terminate()
        for index in indices:
            assert self._shards[index].wait(DEADLINE_SECONDS) == 0

    def kill(self, index):
        self._shards[index].kill()


@pytest.fixture
def private_cluster(cluster, tmp_path):
    """`private_cluster(*flags)` starts a PrivateCluster."""
    hosts, resolver = tmp_path / "hosts", tmp_path / "resolv.conf"
    hosts.write_text("")
    resolver.write_text("nameserver 127.0.0.1\n")
    mounts = [f"mount --bind '{file}' /etc/{file.name}" for file in (hosts, resolver)]
    with namespace.private_machine(*mounts) as machine:
        wrapper = namespace.wrapper(machine)

        def start(*flags):
            flags = ["--lease", str(LEASE_SECONDS), *flags]
            return PrivateCluster(
                cluster(2, start=False, flags=flags, wrapper=wrapper), hosts, wrapper
            )

        yield start


def start_two(shards, new_run, **options):
    run = new_run(shards.cluster, **options)
    run.start_all(2, wrapper=shards.wrapper)
    return run


WHO_STOPS = ([1], [0], [0, 1])


@pytest.mark.native
@pytest.mark.parametrize(("transport", "min_trainers"), [("auto", 1), ("grpc", 0)])
def test_restarts_under_training_cost_nothing(
    transport, min_trainers, private_cluster, storage, new_run
):
    shards = private_cluster(*storage)
    run = start_two(shards, new_run, transport=transport, min_trainers=min_trainers)
    run.send(FOREVER)
    for indices in WHO_STOPS:
        run.wait_for_progress()
        shards.stop(indices)
        shards.replace(indices)
    run.wait_for_progress()
    run.halt()
    run.check_undisturbed()


@pytest.mark.parametrize(("transport", "min_trainers"), [("auto", 0), ("grpc", 1)])
def test_restarts_cost_nothing_while_a_trainer_is_busy_for_longer_than_a_lease(
    transport, min_trainers, private_cluster, storage, new_run
):
    shards = private_cluster(*storage)
    run = start_two(shards, new_run, transport=transport, min_trainers=min_trainers)
    run.train_to(1)
    for step, indices in enumerate(WHO_STOPS, 2):
        run.send(step, [0])
        run.wait_until_waiting_for("rank 1")
        shards.stop(indices)
        shards.replace(indices)
        run.wait_for_job(lambda job: int(job["waiting_seconds"]) > LEASE_SECONDS)
        run.train_to(step)
    run.check_undisturbed()


def test_a_cluster_that_is_stopped_after_its_last_trainer_keeps_the_state(
    transport, private_cluster, storage, new_run
):
    shards = private_cluster(*storage)
    run = start_two(shards, new_run, transport=transport)
    run.train_to(3)
    for trainer in run.trainers.values():
        trainer.leave()
    run.wait_for_job(lambda job: job["phase"] == "PHASE_IDLE")
    shards.stop([0, 1])
    shards.replace([0, 1])
    run.start_all(1, wrapper=shards.wrapper, resume=c_api.RESUME_YES)
    run.train_to(5)
    assert run.check() == [[0, 1]] * 3 + [[0]] * 2


@pytest.mark.native
def test_after_each_kill_all_go_back_to_the_checkpoint(
    transport, private_cluster, storage, new_run
):
    shards = private_cluster(*storage)
    run = start_two(shards, new_run, transport=transport)
    run.train_to(3)
    run.send("save", [0])
    run.trainers[0].wait_for("saved")
    run.send(FOREVER)
    epochs = {run.job()["epoch"]}
    for kills, index in enumerate((1, 0), 1):
        run.wait_for_progress()
        shards.kill(index)
        shards.replace([index])
        for trainer in run.trainers.values():
            assert trainer.wait_for("rejoined", kills) == [3] * kills
        epochs.add(run.job()["epoch"])
    run.halt()
    assert len(epochs) == 3
    assert {tuple(ranks) for ranks in run.check()} == {(0, 1)}


@pytest.mark.parametrize("index", [1, 0], ids=["shard", "lead"])
@pytest.mark.parametrize(("transport", "has_storage"), [("auto", False), ("grpc", True)])
def test_a_kill_with_no_checkpoint_is_data_loss_and_says_why(
    index, transport, has_storage, private_cluster, storage, new_run
):
    shards = private_cluster(*storage * has_storage)
    run = start_two(shards, new_run, transport=transport)
    run.send(FOREVER)
    run.wait_for_progress()
    shards.kill(index)
    shards.replace([index])
    for trainer in run.trainers.values():
        code, message = trainer.failure()
        assert (code, "no checkpoint" in message) == (c_api.DATA_LOSS, True), message
        assert ("shard 1" if index else "the lead") in message


def test_a_replacement_with_the_wrong_storage_is_named_and_loses_nothing(
    cluster, storage, new_run, tmp_path
):
    started = cluster(2, flags=storage)

    def restart(*flags):
        started.processes[-1].terminate()
        assert started.processes[-1].wait(DEADLINE_SECONDS) == 0
        started.start_shard(1, flags=flags)

    run = new_run(started)
    run.start_all(1)
    run.train_to(3)
    restart("--checkpoint-storage", str(tmp_path / "elsewhere"))
    assert started.processes[-1].wait(DEADLINE_SECONDS) == 1
    assert "has another checkpoint storage than the lead's" in started.processes.pop().log()
    started.start_shard(1)
    run.train_to(6)
    assert not run.trainers[0].events("rejoined")


def test_only_a_shard_with_no_storage_warns_that_a_restart_loses_state(cluster, storage):
    for flags, warns in (([], True), (storage, False)):
        started = cluster(flags=flags)
        started.status()
        assert ("a restart of any shard loses" in started.logs()) == warns
