"""stepwell.h in ctypes, apart from the Python package, so that it needs no PyTorch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

INVALID, ABORTED, EXHAUSTED = 2, 6, 8
DTYPES = {None: 0, "float32": 1, "bfloat16": 2, "float16": 3, "int64": 5}

_Log = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)


class Error(Exception):
    """Its arguments are a stepwell_code and the message."""


class _Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 1020))


class _Sized(ctypes.Structure):
    _fields_ = (("size", c_size_t),)

    def __init__(self, **fields: object) -> None:
        encoded = {
            key: each.encode() if isinstance(each, str) else each for key, each in fields.items()
        }
        super().__init__(size=ctypes.sizeof(self), **encoded)


class _Options(_Sized):
    _fields_ = (
        *((name, c_char_p) for name in ("rule", "address", "job", "transport")),
        *((name, c_uint32) for name in ("rank", "world_size")),
        *((name, c_int) for name in ("resume", "gradient_dtype", "weight_dtype")),
        ("poll_ms", c_uint32),
        ("timeout_ms", c_uint64),
        ("log", _Log),
        ("log_context", c_void_p),
        ("device", c_char_p),
        ("min_trainers", c_uint32),
    )


class _Tensor(_Sized):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_uint64)),
        ("dimensions", c_size_t),
        ("dtype", c_int),
        ("group", c_int32),
    )


class Arrays(_Sized):
    _fields_ = (
        ("weights", POINTER(c_void_p)),
        ("gradients", POINTER(c_void_p)),
        ("stream", c_void_p),
    )

    def __init__(self, weights: Sequence[int], gradients: Sequence[int | None], stream: int | None):
        pointers = c_void_p * len(weights)
        super().__init__(weights=pointers(*weights), gradients=pointers(*gradients), stream=stream)


class Report(_Sized):
    _fields_ = (
        ("step_count", c_uint64),
        ("norm", c_double),
        ("ranks", POINTER(c_uint32)),
        *((name, c_uint32) for name in ("rank_count", "rank", "world_size")),
        ("applied", c_bool),
    )


class Trainer:
    """A stepwell_trainer."""

    def __init__(self, library: str, log: Callable[[str], None], **options: object) -> None:
        self._library = ctypes.CDLL(library)
        self._log = _Log(lambda _context, _level, line: log(line.decode()))
        self._handle = c_void_p()
        self._call("open", byref(_Options(log=self._log, **options)), byref(self._handle))

    def _call(self, name: str, *arguments: object) -> None:
        status = _Status()
        if getattr(self._library, f"stepwell_{name}")(*arguments, byref(status)):
            raise Error(status.code, status.message.decode())

    def add_tensor(self, name: str, elements: int, dtype: str, group: int) -> None:
        shape = (c_uint64 * 1)(elements)
        tensor = _Tensor(name=name, shape=shape, dimensions=1, dtype=DTYPES[dtype], group=group)
        self._call("add_tensor", self._handle, byref(tensor))

    def set_option(self, name: str, value: float) -> None:
        self._call("set_option", self._handle, 0, name.encode(), c_double(value))

    def join(self, arrays: Arrays) -> None:
        self._call("join", self._handle, byref(arrays))

    def clip(self, arrays: Arrays, max_norm: float) -> None:
        self._call("clip_grad_norm", self._handle, byref(arrays), c_double(max_norm), c_double(2))

    def step(self, arrays: Arrays) -> None:
        self._call("step", self._handle, byref(arrays))

    def report(self) -> Report:
        report = Report()
        self._call("get_report", self._handle, byref(report))
        return report

    def close(self) -> None:
        self._library.stepwell_close(self._handle)
