"""Trainers cope with the machine as they find it: late servers, moving names, a small /dev/shm."""

import select
import socket
from functools import partial

import pytest

import stepwell
from harness import DEADLINE_SECONDS
from pytorch import namespace
from pytorch.processes import pause
from pytorch.recipes import Recipe, assert_all_match, assert_matches, reference, tensors, train

PORT = 7471  # in a private network, so it is free


def test_trainers_may_start_before_the_cluster(cluster, processes):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
        ranks = processes.start_ranks(2, train, Recipe(), address=address)
        placeholder.settimeout(DEADLINE_SECONDS)
        placeholder.accept()[0].close()
    cluster(2, listen=address)
    assert_all_match([rank.result() for rank in ranks], Recipe())


def test_giving_up_on_a_cluster_names_its_endpoint():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        with pytest.raises((stepwell.Timeout, stepwell.Unavailable), match=address):
            train(Recipe(), address=address, timeout=0.5)


def answer_no_such_name(name_server):
    """Answer one DNS query with "no such name"."""
    query, asker = name_server.recvfrom(512)
    name_server.sendto(query[:2] + b"\x81\x83" + query[4:], asker)


def move_the_name(hosts):
    """Point the name nowhere, at the wrong machine, then at the right one, as each is tried."""
    with (
        socket.socket(type=socket.SOCK_DGRAM) as name_server,
        socket.create_server(("127.0.0.2", PORT)) as wrong_machine,
    ):
        name_server.bind(("127.0.0.1", 53))
        pause()
        answer_no_such_name(name_server)
        hosts.write_text("127.0.0.2 lead.stepwell.test\n")
        while wrong_machine not in select.select([name_server, wrong_machine], [], [])[0]:
            answer_no_such_name(name_server)
        hosts.write_text("127.0.0.3 lead.stepwell.test\n")


def test_a_name_may_resolve_late_and_then_change_address(cluster, processes, tmp_path):
    hosts, resolver = tmp_path / "hosts", tmp_path / "resolv.conf"
    hosts.write_text("")
    resolver.write_text("nameserver 127.0.0.1\n")
    mounts = [f"mount --bind '{file}' /etc/{file.name}" for file in (hosts, resolver)]
    with namespace.private_machine(*mounts) as machine:
        cluster(listen=f"127.0.0.3:{PORT}", wrapper=namespace.wrapper(machine))
        start = partial(processes.start, namespace.inside, machine)
        mover = start(move_the_name, hosts)
        mover.wait_for_pause()
        mover.proceed()
        trainer = start(train, Recipe(), address=f"lead.stepwell.test:{PORT}")
        mover.result()
        assert_matches(trainer.result(), reference(Recipe()))


def pause_after_the_first_step(_model, _optimizer):
    return lambda step: step == 0 and pause()


def test_shared_memory_needs_no_room_in_dev_shm(cluster, processes):
    eighty_megabytes = partial(tensors, (20_000_000,))
    recipe = Recipe(eighty_megabytes, steps=1, schedule=pause_after_the_first_step)
    with namespace.private_machine("mount -t tmpfs -o size=64m tmpfs /dev/shm") as machine:
        started = cluster(2, wrapper=namespace.wrapper(machine))
        trainer = processes.start(namespace.inside, machine, train, recipe, address=started.address)
        trainer.wait_for_pause()
        (paths,) = started.job()["trainers"][0]["paths"]
        assert paths["path"]["transport"] == "TRANSPORT_SHARED_MEMORY"
        trainer.proceed()
        assert_matches(trainer.result(), reference(Recipe(eighty_megabytes, steps=1)))
