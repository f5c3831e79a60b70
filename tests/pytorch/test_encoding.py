"""An optimizer's values come back from JSON and named tensors exactly as they were."""

import json
import math
import random
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy
import pytest
import torch

from stepwell._encoding import Decoder, Encoder, NotPlain

PARAMETER = torch.nn.Parameter(torch.randn(3, 4))
CPU = torch.device("cpu")


def round_trip(value):
    encoder = Encoder({"weight": PARAMETER}, ["weight"])
    text = json.dumps(encoder.encode(value, "state"), allow_nan=False)
    assert all(tensor.is_contiguous() for tensor in encoder.tensors.values())
    return Decoder(encoder.tensors, {"weight": PARAMETER}, CPU, "cpu", {}).decode(json.loads(text))


def test_plain_values_keep_their_types_and_their_order():
    values = [None, True, 1, 2**80, 1.0, -0.0, 0.1, 5e-324, math.inf, -math.inf, math.nan, 1 + 2j]
    values += ["", "\udc80é", b"\0\xff", (), (1, [2.0, (None,)]), {1}, frozenset({"a"})]
    values += [{2: 0, "2": 1, (1, 2): 2, None: 3, "tuple": [1]}, OrderedDict(b=1, a=2)]
    values += [defaultdict(list, a=[1]), deque([1], maxlen=2), torch.Size([2, 3])]
    values += [torch.bfloat16, CPU, numpy.float64(0.1), numpy.float32(0.1), numpy.int64(3)]
    assert repr(round_trip(values)) == repr(values)


def test_random_sources_go_on_where_they_were():
    sources = random.Random(1), torch.Generator().manual_seed(1)
    sources[0].gauss()
    torch.randn(3, generator=sources[1])
    draws = [
        (python.gauss(), torch.randn(3, generator=generator).tolist())
        for python, generator in (round_trip(sources), sources)
    ]
    assert draws[0] == draws[1]


def test_tensors_keep_their_types_shapes_strides_and_bits():
    kinds = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool)
    tensors = [torch.randn(2, 3).to(dtype) for dtype in (*kinds, torch.int64, torch.uint16)]
    tensors += [torch.tensor(math.nan), torch.empty(0, 3), torch.ones(1).expand(4)]
    tensors += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    tensors += [torch.randn(5, 5)[1:, 2], torch.ones(2, requires_grad=True)]
    for actual, expected in zip(round_trip(tensors), tensors, strict=True):
        for name in ("dtype", "shape", "requires_grad"):
            assert getattr(actual, name) == getattr(expected, name)
        assert actual.stride() == expected.stride()
        assert list(actual.untyped_storage()) == list(expected.untyped_storage())
        assert actual.storage_offset() == expected.storage_offset()
        assert actual.data_ptr() != expected.data_ptr() or not actual.numel()


def test_tensors_that_shared_memory_still_do():
    flat = torch.zeros(6)
    whole, tail, keyed = round_trip([flat, flat[4:], {PARAMETER: PARAMETER.data[1]}])
    tail += 1
    assert (whole.tolist(), flat.sum()) == ([0, 0, 0, 0, 1, 1], 0)
    assert keyed[PARAMETER].data_ptr() == PARAMETER[1].data_ptr()


def test_a_view_from_no_grad_mode_may_outlast_a_change_of_its_base():
    with torch.no_grad():
        view = PARAMETER.view(-1)
        PARAMETER.add_(1)
    assert round_trip(view).data_ptr() == PARAMETER.data_ptr()


def contains_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({PARAMETER: {"history": [0, object()]}}, "state/weight/history/1 is a object"),
        (namedtuple("Pair", "a b")(1, 2), "is a Pair"),
        (torch.eye(2).to_sparse(), "not in one array"),
        ({torch.ones(1): 1}, "no parameter"),
        (defaultdict(lambda: 1), "a defaultdict of"),
        (contains_itself(), "contains itself"),
    ],
)
def test_anything_else_is_refused_by_its_path(value, message):
    with pytest.raises(NotPlain, match=message):
        round_trip(value)
