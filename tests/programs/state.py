"""What the tests of state share: a stock gRPC client, and checks of files and processes."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import grpc
import numpy as np
import pytest
import safetensors.numpy

from gpu import c_api
from gpu.reference_state import MODEL, WEIGHTS, State, Tensor, assert_same_arrays, weights_at
from gpu.work import BUFFER
from harness import CLI, DEADLINE_SECONDS, Cluster, run

PART_ELEMENTS = 100_000


class StateClient:
    """A stock client of the State service, at gRPC's default limits unless `options` are given."""

    def __init__(self, stubs, address: str, options: Sequence[tuple[str, int]] = ()) -> None:
        self.messages = stubs.state_pb2
        self._channel = grpc.insecure_channel(address, options)
        self.stub = stubs.state_pb2_grpc.StateStub(self._channel)

    def __enter__(self) -> StateClient:
        return self

    def __exit__(self, *_) -> None:
        self._channel.close()

    def parts(self, **fields):
        request = self.messages.ConsolidateRequest(**fields)
        return self.stub.Consolidate(request, timeout=DEADLINE_SECONDS)

    def consolidate(self, **fields) -> State:
        return assemble(self.parts(**fields))

    def restore(self, parts: Iterable, timeout: float = DEADLINE_SECONDS):
        return self.stub.Restore(iter(parts), timeout=timeout)

    def start_save(self, **fields):
        request = self.messages.SaveCheckpointRequest(**fields)
        return self.stub.SaveCheckpoint.future(request, timeout=DEADLINE_SECONDS)

    def split(self, state: State, model: Sequence[Tensor] = MODEL, job="default") -> Iterator:
        """Yield an SGD job's state as StateParts. This is written from state.proto alone."""
        part = self.messages.StatePart
        yield part(header={"job": job, "rule": "sgd", "step": state.step, "tensors": len(model)})
        moments = defaultdict(list)
        for name, moment in state.arrays:
            moments[name] += [moment] if moment else []
        yield part(tensors={"tensors": [_entry(state, each, moments[each.name]) for each in model]})
        for (name, moment), array in state.arrays.items():
            for first in range(0, len(array), PART_ELEMENTS):
                elements = {"tensor": name, "moment": moment, "first": first}
                yield part(elements=elements, payload=array[first:][:PART_ELEMENTS].tobytes())


def _entry(state: State, tensor: Tensor, moments: list[str]) -> dict:
    described = {"name": tensor.name, "shape": tensor.shape, "aliases": tensor.aliases}
    described |= {"dtype": f"DTYPE_{tensor.dtype.upper()}", "buffer": tensor.group == BUFFER}
    return {"tensor": described, "steps": state.steps.get(tensor.name, 0), "moments": moments}


def assemble(parts: Iterable) -> State:
    state, dtypes, buffers = None, {}, {}
    for part in parts:
        if part.HasField("header"):
            state = State(part.header.step, {}, {})
        for entry in part.tensors.tensors:
            own = entry.tensor.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number
            name = own[entry.tensor.dtype].name.removeprefix("DTYPE_").lower()
            dtypes[entry.tensor.name] = np.dtype(name if entry.tensor.buffer else "float32")
            if entry.tensor.elements:
                state.steps[entry.tensor.name] = entry.steps
        if part.HasField("elements"):
            received = buffers.setdefault((part.elements.tensor, part.elements.moment), bytearray())
            assert len(received) == part.elements.first * dtypes[part.elements.tensor].itemsize
            received += part.payload
    state.arrays = {key: np.frombuffer(data, dtypes[key[0]]) for key, data in buffers.items()}
    return state


def weights_of(state: State) -> State:
    arrays = {key: array for key, array in state.arrays.items() if key[1] == WEIGHTS}
    return State(state.step, state.steps, arrays)


def succeed(result) -> str:
    assert result.returncode == 0, result.stderr
    return result.stdout


def offline(storage: Path | str, *arguments: str | Path, **keywords):
    """Run `stepwell ARGUMENTS` on a storage, with no cluster."""
    return run(CLI, *arguments, "--checkpoint-storage", storage, **keywords)


def checkpoints(source: Cluster | Path) -> list[dict]:
    command = ("checkpoint", "list", "--json")
    result = source.cli(*command) if isinstance(source, Cluster) else offline(source, *command)
    return json.loads(succeed(result))


def keep_all(storage: Path) -> list[str]:
    """A shard's flags for the folder, with a retention that removes nothing."""
    file = storage.with_name("storage.yaml")
    storage.mkdir()
    file.write_text(f"type: shared_fs\nhost_path: '{storage}'\nsave_trial_latest: 1000\n")
    return ["--checkpoint-storage", str(file)]


def rejoin(trainers) -> None:
    """Assert that the trainers' next step reports that the job has been loaded again."""
    with pytest.raises(c_api.Error) as caught:
        trainers.train(1)
    assert caught.value.args[0] == c_api.REJOINED, caught.value


def crash(cluster: Cluster) -> None:
    """Kill every shard. The lead dies first, so that it cannot tidy up after the others."""
    for server in cluster.processes:
        server.kill()


def assert_exported(path: Path, model: Sequence[Tensor] = MODEL) -> int:
    """Assert that the file has the trainers' weights of one step, under all their names. Return
    that step."""
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "pt"
        step = int(file.metadata()["step"])
    weights = weights_at(step, model)
    expected = {
        name: weights[tensor.name].reshape(tensor.shape)
        for tensor in model
        for name in (tensor.name, *tensor.aliases)
    }
    assert_same_arrays(safetensors.numpy.load_file(path), expected)
    return step


def read_arrays(folder: Path):
    """Return a checkpoint's arrays, and each file's count of entries, as the format says."""
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [safetensors.numpy.load_file(folder / shard["file"]) for shard in manifest["shards"]]
    arrays, entries = {}, [len(file) for file in files]
    for tensor in map(json.loads, (folder / "tensors.jsonl").read_bytes().splitlines()):
        for described in tensor["arrays"]:
            array, spans, first = described["name"], [], 0
            for part in described.get("runs", tensor["runs"]):
                for start in range(first, first + part["elements"], 262144):
                    spans.append(files[part["shard"]].pop(f"{array}/{tensor['name']}/{start}"))
                first += part["elements"]
            arrays[tensor["name"], array] = np.concatenate(spans)
    assert not any(files)
    return arrays, entries


def memory(pid: int, field: str = "VmHWM") -> int:
    """Return a process's resident bytes: by default, at their peak."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
