"""Checkpoints as another program sees them: with json, safetensors and the format's page alone."""

import numpy as np
import pytest

from gpu.reference_state import WEIGHTS, State, Tensor
from gpu.work import BUFFER
from programs.state import crash, read_arrays

TYPES = ("bool", "float64", "int8", "int64", "uint8", "int32", "float16", "int16")


@pytest.mark.parametrize("elements", [1, 900_000])
def test_safetensors_opens_every_file_whatever_the_names_and_types(
    saving_cluster, client, storage, elements
):
    model = [Tensor(f'"{dtype}"\n/é/0', (3,), dtype, BUFFER) for dtype in TYPES]
    model += [Tensor("__metadata__", (elements,)), Tensor("x" * 1023, (1024,))]
    random = np.random.default_rng(0)
    arrays = {
        (tensor.name, WEIGHTS): random.integers(100, size=tensor.shape).astype(tensor.dtype)
        for tensor in model
    }
    shards = saving_cluster(3)
    state = client(shards)
    state.restore(state.split(State(1, {}, arrays), model))
    state.start_save().result()
    crash(shards)

    found, entries = read_arrays(next(storage.glob("default/00000001-*")))
    assert (0 in entries) == (elements == 1)
    assert {key: (array.dtype, array.tobytes()) for key, array in found.items()} == {
        (name, "weights"): (array.dtype, array.tobytes()) for (name, _), array in arrays.items()
    }
