"""A dropped connection costs nothing, and a partition costs no more than the trainers beyond it."""

from itertools import groupby

import pytest

from faults.networks import Cable, Proxy, two_machines
from faults.runs import FOREVER
from harness import wait_until

# Each kind of connection to the lead, by its first bytes. A lease's is a Control call that names no
# process.
KINDS = {
    "control": lambda first_bytes: b"/Control" in first_bytes and b", pid " in first_bytes,
    "lease": lambda first_bytes: b"/Control" in first_bytes and b", pid " not in first_bytes,
    "exchange": lambda first_bytes: b"/Exchange" in first_bytes,
    "follow": lambda first_bytes: b"/Follow" in first_bytes,
    "all": lambda _: True,
}


@pytest.fixture
def proxies():
    with Proxy() as to_lead, Proxy() as to_shard:
        yield to_lead, to_shard


@pytest.mark.native
def test_no_dropped_connection_costs_a_step(transport, proxies, cluster, new_run):
    to_lead, to_shard = proxies
    started = cluster(2, start=False)
    to_lead.target = started.start_shard(0).address
    started.address = to_lead.address
    to_shard.target = started.start_shard(1, flags=["--advertise", to_shard.address]).address
    run = new_run(started, transport=transport)
    run.start_all(2)
    drops = [*((to_lead, kind) for kind in KINDS.values()), (to_shard, KINDS["exchange"])]
    for at_rest in (True, False):
        for proxy, kind in drops:
            if at_rest:
                run.halt()
            wait_until(lambda proxy=proxy, kind=kind: proxy.drop(kind))
            run.send(FOREVER)
            run.wait_for_progress()
    run.halt()
    run.check_undisturbed()


@pytest.fixture
def cable():
    with two_machines() as made:
        yield made


def start_lead(cable, cluster, *flags):
    started = cluster(2, start=False, flags=["--insecure", *flags], wrapper=cable.near)
    started.address = started.start_shard(0, f"{Cable.NEAR}:0").address
    return started


def test_a_trainer_that_is_cut_off_is_dropped_and_rejoins(transport, cable, cluster, new_run):
    started = start_lead(cable, cluster, "--lease", "2")
    started.start_shard(1, f"{Cable.NEAR}:0")
    run = new_run(started, world_size=2, min_trainers=1, transport=transport)
    run.start(0, wrapper=cable.near)
    cut_off = run.start(1, wrapper=cable.far)
    run.wait_for(0)
    run.send(FOREVER)
    run.wait_for(3)
    cable.cut()
    run.wait_for_ranks([0])
    run.wait_for_progress([0])
    assert "rank 1 was silent" in started.logs()
    cable.mend()
    cut_off.wait_for("rejoined")
    run.wait_for_progress()
    run.halt()
    assert [ranks for ranks, _ in groupby(run.check())] == [[0, 1], [0], [0, 1]]


@pytest.mark.parametrize(
    "until",
    [
        pytest.param("shard 1", id="briefly"),
        pytest.param("to come back", id="until its connections break", marks=pytest.mark.long),
    ],
)
def test_a_shard_that_is_cut_off_is_named_and_waited_for(until, transport, cable, cluster, new_run):
    started = start_lead(cable, cluster)
    started.start_shard(1, f"{Cable.FAR}:0", wrapper=cable.far)
    run = new_run(started, transport=transport)
    run.start_all(2, wrapper=cable.near)
    run.train_to(3)
    cable.cut()
    run.send(6)
    run.wait_for_job(lambda job: int(job["waiting_seconds"]) >= 1)
    assert "shard 1" in run.wait_until_waiting_for(until)["waiting_for"]
    cable.mend()
    run.wait_for(6)
    run.check_undisturbed()
