"""Moving state takes memory that grows neither with the model nor with the number of saves."""

import hashlib
import mmap
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors

from gpu.reference_state import WEIGHTS, State, Tensor, wide
from harness import CLI, run
from programs.state import PART_ELEMENTS, crash, memory, offline, succeed

# Not `native`: a sanitizer's own memory would swamp these figures.

MIB = 2**20
# The smaller size is enough to fill every buffer and queue.
SIZES = (16 * MIB, 160 * MIB)
# The buffers vary by about this much. A copy of one shard's partition would add 72 MiB.
SLACK = 12 * MIB


def parts(state_client, model, job):
    """Yield a state with no moments, in which each element's bits are its index."""
    yield from state_client.split(State(1, {}, {}), model, job)
    for tensor in model:
        for first in range(0, tensor.elements, PART_ELEMENTS):
            values = np.arange(first, min(first + PART_ELEMENTS, tensor.elements), dtype="uint32")
            elements = {"tensor": tensor.name, "moment": WEIGHTS, "first": first}
            yield state_client.messages.StatePart(elements=elements, payload=values.tobytes())


def peak_of_cli(*arguments):
    """Return the CLI's peak memory. A bare Python starts the CLI, since a child's peak begins at
    its parent's."""
    script = """import os, sys
_, ending, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(ending != 0)"""
    return 1024 * int(succeed(run(sys.executable, "-S", "-c", script, CLI, *arguments)).split()[-1])


def transient_memory(server, work):
    """Return how far the server's peak during `work` is above what it held before."""
    before = memory(server.pid, "VmRSS")
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    work()
    return memory(server.pid) - before


def measure(saving_cluster, client, storage, size):
    shards, job, model = saving_cluster(2), str(size), [Tensor("w", (size // 4,))]
    state_client, lead, partition_bytes = client(shards), shards.processes[0], size // 2
    export = ["export", "--job", job, "--output", str(storage.with_name("model"))]
    figures = {
        "lead, Restore": transient_memory(
            lead, lambda: state_client.restore(parts(state_client, model, job))
        )
    }
    figures["lead, Restore"] -= partition_bytes
    succeed(shards.cli("checkpoint", "save"))
    for name, flags in [("live", []), ("checkpoint", ["--checkpoint", "latest"])]:
        command = [*export, *flags, "--address", shards.address]

        def work(name=name, command=command):
            figures[f"CLI, export of {name}"] = peak_of_cli(*command)

        figures[f"lead, export of {name}"] = transient_memory(lead, work)
    crash(shards)
    figures["CLI, export of storage"] = peak_of_cli(*export, "--checkpoint-storage", storage)

    shards = saving_cluster(2)
    command = ["checkpoint", "restore", "--job", job]
    taken = transient_memory(shards.processes[0], lambda: succeed(shards.cli(*command)))
    figures["lead, restore of checkpoint"] = taken - partition_bytes
    crash(shards)
    return figures


def test_restore_and_export_take_no_more_at_ten_times_the_size(saving_cluster, client, storage):
    small, large = (measure(saving_cluster, client, storage, size) for size in SIZES)
    print({key: (small[key] // MIB, large[key] // MIB) for key in small})
    assert [key for key in small if large[key] > small[key] + SLACK] == []


def test_ten_saves_take_no_more_than_two(saving_cluster, new_trainers, client):
    shard = saving_cluster()
    trainer, state_client, peaks = new_trainers(shard, wide(MIB)), client(shard), []
    for _ in range(10):
        trainer.train(1)
        saving = state_client.start_save()
        trainer.train(1)
        saving.result()
        peaks.append(memory(shard.processes[0].pid))
    # One snapshot, which the first two may not have needed, is 8 MiB.
    assert peaks[-1] < peaks[1] + SLACK


@pytest.mark.long
def test_a_tensor_over_two_gibibytes_keeps_every_bit(saving_cluster, client, storage):
    model = [Tensor("huge", (2**29 + 1027,)), Tensor("after", (5,))]
    first = saving_cluster()
    state_client = client(first)
    state_client.restore(parts(state_client, model, "default"), timeout=600)
    succeed(first.cli("checkpoint", "save"))
    crash(first)
    succeed(offline(storage, "checkpoint", "verify", timeout=600))

    def digest(stream):
        hashed = hashlib.sha1()
        for part in stream:
            hashed.update(part.payload)
        return hashed.hexdigest()

    shards, output = saving_cluster(3), storage.with_name("model")
    succeed(shards.cli("checkpoint", "restore", "--job", "default"))
    assert digest(client(shards).parts()) == digest(parts(state_client, model, "default"))
    succeed(shards.cli("export", "--output", str(output)))
    crash(shards)
    for path in storage.rglob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            assert file.keys()
        path.unlink()
    with safetensors.safe_open(output, "numpy") as file:
        for tensor in model:
            for start in range(0, tensor.elements, 16 * MIB):
                end = min(start + 16 * MIB, tensor.elements)
                values = file.get_slice(tensor.name)[start:end].view("uint32")
                assert np.array_equal(values, np.arange(start, end, dtype="uint32"))
    output.unlink()


def test_steady_steps_over_grpc_fault_no_buffer_in_again(cluster, new_trainers):
    shard = cluster(flags=["--early=none", "--fusion-kib=2048", "--fusion-wait=1"])
    trainer = new_trainers(shard, wide(MIB), transport="grpc")
    pid = shard.processes[0].pid

    def repeated_faults_after_step():
        """The heap may reach a new peak in any step, so the pages that it gains do not count."""
        trainer.train(1)
        faults = int(Path(f"/proc/{pid}/stat").read_text().split()[9])
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        resident_kib = int(re.search(r"^Rss: +(\d+) kB", rollup, re.MULTILINE)[1])
        return faults - resident_kib * 1024 // mmap.PAGESIZE

    counts = np.diff([repeated_faults_after_step() for _ in range(10)])
    assert np.median(counts) < 16
