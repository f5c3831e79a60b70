"""Turns nested Python values into JSON and named tensors, and back again exactly, with no pickle.

None, booleans, integers, strings, lists and finite floats are JSON's own. Any other value is an
object whose first key gives its kind, as in {"tuple": [1, 2]}. A tensor is a view of a named
storage, so its strides come back, and so does any memory that it shares with other tensors. A
parameter, its `id` and its address are written as the parameter's name.
"""

import math
import random
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _torch
from stepwell._tensor_binding import DTYPES, is_one_array

Json = Any

_SEQUENCES: dict[str, Callable[[Iterable[Any]], Any]] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)
}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_NUMBERS_OF_PARAMETERS: dict[str, Callable[[Tensor], int]] = {"id": id, "data_ptr": Tensor.data_ptr}
_NAME_CHARACTERS = 200


class NotPlain(Exception):
    """A value is neither a tensor nor a plain value. The message says where and what it is."""

    def __init__(self, message: str, value: object = None) -> None:
        super().__init__(message)
        self.value = value


class Encoder:
    """Encodes any number of values, whose tensors it collects."""

    def __init__(self, parameters: Mapping[str, Tensor], weights: Iterable[str]) -> None:
        """`parameters` are tensors that the decoder has too, so only their names are needed.

        `weights` names those whose values it has as well, so a view of one needs no storage.
        """
        self._parameters = parameters
        self._names = {id(tensor): name for name, tensor in parameters.items()}
        # A class may key its state by these numbers, which are others in the next process.
        self._numbers = {
            number: (kind, name)
            for name, tensor in parameters.items()
            for kind, find in _NUMBERS_OF_PARAMETERS.items()
            if is_one_array(tensor) and (number := find(tensor))
        }
        self._owners = {_storage_key(parameters[name]): name for name in weights}
        self._storages: dict[object, str] = {}
        self.tensors: dict[str, Tensor] = {}
        """Each storage, as a dense tensor of a type that the shards know. It is not a copy."""
        self._new_names: list[str] = []

    def encode(self, value: object, path: str) -> Json:
        """Return `value` as JSON. `path` says where it is, for tensors' names and for errors."""
        try:
            return self._encode(value, path)
        except RecursionError:
            raise NotPlain(f"{path} contains itself") from None

    def encode_key(self, key: object, path: str) -> Json:
        # A tensor is hashed by its identity, so a copy of one would be another key.
        if isinstance(key, Tensor) and id(key) not in self._names:
            raise NotPlain(f"{path} is keyed by a tensor that is no parameter")
        return self._encode(key, path)

    def take_new_names(self) -> list[str]:
        """Return the names that `tensors` has gained since the last call."""
        names, self._new_names = self._new_names, []
        return names

    def name_key(self, key: object) -> str:
        """Return the part of a path that stands for a key."""
        if isinstance(key, Tensor):
            return self._names.get(id(key), "tensor")
        if isinstance(key, tuple):
            return "/".join(map(self.name_key, key))
        if type(key) is int and key in self._numbers:
            return ".".join(self._numbers[key])
        return str(key) if isinstance(key, str | int) else type(key).__name__

    def _encode(self, value: Any, path: str) -> Json:
        kind = type(value)
        if kind is int and value in self._numbers:
            return dict([self._numbers[value]])
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor):
            return self._encode_tensor(value, path)
        if kind is list:
            return self._encode_all(value, path)
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._encode_all(value, path)}
        if kind is deque:
            return {"deque": self._encode_all(value, path), "maxlen": value.maxlen}
        if kind in _MAPPINGS.values():
            return self._encode_mapping(value, path)
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is complex:
            return {"complex": self._encode_all((value.real, value.imag), path)}
        if kind is torch.dtype:
            return {"dtype": _dtype_name(value)}
        if kind is torch.device:
            return {"device": value.type}
        if kind is random.Random:
            return {"Random": self._encode(value.getstate(), path)}
        if kind is torch.Generator:
            return {"Generator": bytes(value.get_state().tolist()).hex(), "on": value.device.type}
        if _is_numpy_number(value):
            return {"numpy": value.tobytes().hex(), "dtype": value.dtype.str}
        raise NotPlain(f"{path} is a {kind.__name__}", value)

    def _encode_all(self, values: Iterable[object], path: str) -> list[Json]:
        return [self._encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _encode_mapping(self, mapping: Mapping[Any, Any], path: str) -> Json:
        pairs = []
        for key, value in mapping.items():
            inner = f"{path}/{self.name_key(key)}"
            pairs.append([self.encode_key(key, inner), self._encode(value, inner)])
        encoded: dict[str, Json] = {type(mapping).__name__: pairs}
        if (factory := getattr(mapping, "default_factory", None)) is not None:
            if factory not in _FACTORIES.values():
                raise NotPlain(f"{path} is a defaultdict of {factory!r}")
            encoded["factory"] = factory.__name__
        return encoded

    def _encode_tensor(self, tensor: Tensor, path: str) -> Json:
        if id(tensor) in self._names:
            return {"parameter": self._names[id(tensor)]}
        if not is_one_array(tensor) or not (tensor.is_cpu or tensor.is_cuda):
            raise NotPlain(
                f"{path} is a {type(tensor).__name__} with layout {tensor.layout} on "
                f"{tensor.device}, whose values are not in one array"
            )
        learns = _is_learning_leaf(tensor)
        tensor = tensor.detach().resolve_conj().resolve_neg()
        key, offset = _storage_key(tensor), tensor.storage_offset() * tensor.itemsize
        if key in self._owners:
            owner = self._parameters[self._owners[key]]
            encoded: dict[str, Json] = {"view": self._owners[key]}
            offset -= owner.storage_offset() * owner.itemsize
        else:
            if key not in self._storages:
                self._storages[key] = self._add_storage(tensor, path)
            encoded = {"tensor": self._storages[key], "on": tensor.device.type}
        encoded |= {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        encoded |= {"strides": list(tensor.stride()), "offset": offset}
        return encoded | {"requires_grad": True} if learns else encoded

    def _add_storage(self, tensor: Tensor, path: str) -> str:
        """Collect the tensor's whole storage, under a new name that it returns."""
        name = re.sub(r"[^!-~]", "_", path)[:_NAME_CHARACTERS]
        while name in self.tensors:
            name = f"{name[:_NAME_CHARACTERS]}#{len(self.tensors)}"
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        if not (is_whole and tensor.dtype in DTYPES):
            tensor = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        self.tensors[name] = tensor
        self._new_names.append(name)
        return name


class Decoder:
    """Undoes an Encoder. The values that it makes share no memory with its `tensors`."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        device: torch.device,
        former_device: str,
        reusable: Mapping[str, Tensor],
    ) -> None:
        """`device` is the model's, and `former_device` is the type that it had for the encoder.

        A storage goes into the `reusable` tensor of its name, if that fits. This saves memory, and
        any other view of that tensor gets the values too.
        """
        self._tensors = tensors
        self._reusable = reusable
        self._parameters = parameters
        self._device = device
        self._has_moved_to_gpu = former_device == "cpu" and device.type != "cpu"
        self._storages: dict[str, Tensor] = {}

    def decode(self, value: Json) -> Any:
        if isinstance(value, list):
            return [self.decode(each) for each in value]
        if not isinstance(value, dict):
            return value
        kind, content = next(iter(value.items()))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(content))
        if kind in _NUMBERS_OF_PARAMETERS:
            return _NUMBERS_OF_PARAMETERS[kind](self._parameters[content])
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]()
            mapping.update(self.decode(content))
            if "factory" in value:
                mapping.default_factory = _FACTORIES[value["factory"]]
            return mapping
        match kind:
            case "tensor" | "view":
                return self._decode_tensor(value)
            case "parameter":
                return self._parameters[content]
            case "float":
                return float(content)
            case "deque":
                return deque(self.decode(content), value["maxlen"])
            case "bytes":
                return bytes.fromhex(content)
            case "complex":
                return complex(*self.decode(content))
            case "dtype":
                return _find_dtype(content)
            case "device":
                return self._find_device(content)
            case "Random":
                source = random.Random()
                source.setstate(self.decode(content))
                return source
            case "Generator":
                state = torch.frombuffer(bytearray.fromhex(content), dtype=torch.uint8)
                device = self._device if value["on"] == "cuda" else "cpu"
                return torch.Generator(device).set_state(state)
            case "numpy":
                import numpy

                return numpy.frombuffer(bytes.fromhex(content), value["dtype"])[0]
        raise ValueError(f"there is no kind of value named {kind!r}")

    def _find_device(self, kind: str) -> torch.device:
        """Return where a value goes that was on this type of device. Ranks' GPUs differ."""
        return torch.device("cpu") if kind == "cpu" and not self._has_moved_to_gpu else self._device

    def _decode_tensor(self, value: Mapping[str, Any]) -> Tensor:
        if "view" in value:
            base = self._parameters[value["view"]]
        elif (name := value["tensor"]) in self._storages:
            base = self._storages[name]
        else:
            # Optimizers keep their counts on the host, wherever the model is.
            is_count = value["on"] == "cpu" and not value["shape"]
            device = torch.device("cpu") if is_count else self._find_device(value["on"])
            base = self._storages[name] = self._copy(name, device)
        dtype, storage = _find_dtype(value["dtype"]), base.untyped_storage()
        offset = (base.storage_offset() * base.itemsize + value["offset"]) // dtype.itemsize
        shape, strides = value["shape"], value["strides"]
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if math.prod(shape) and (last + 1) * dtype.itemsize > storage.nbytes():
            raise ValueError("a tensor is larger than its storage")
        tensor = torch.empty(0, dtype=dtype, device=base.device)
        return tensor.set_(storage, offset, shape, strides).requires_grad_("requires_grad" in value)

    def _copy(self, name: str, device: torch.device) -> Tensor:
        source, target = self._tensors[name], self._reusable.get(name)
        wanted = source.shape, source.dtype, device
        if target is None or (target.shape, target.dtype, target.device) != wanted:
            return source.to(device, copy=True)
        return target.copy_(source)


def _is_learning_leaf(tensor: Tensor) -> bool:
    # `is_leaf` raises for a view that was made under no_grad of a tensor that has changed since.
    base = _torch.base_of(tensor)
    return tensor.requires_grad and not (base is not None and base.requires_grad) and tensor.is_leaf


def _storage_key(tensor: Tensor) -> object:
    """Return a key that is equal for two tensors over one storage, unless that is empty."""
    return (
        (tensor.device, address) if (address := tensor.untyped_storage().data_ptr()) else object()
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _find_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch has no type named {name!r}")
    return dtype


def _is_numpy_number(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.number | numpy.bool_)
