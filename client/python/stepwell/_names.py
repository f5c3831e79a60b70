"""Lists the tensors of a module, each once, under the names that the job knows them by."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from stepwell import _torch
from stepwell._errors import Invalid


class NamedTensor(NamedTuple):
    """One tensor's names, and a way to look it up."""

    name: str
    aliases: list[str]
    """The tensor's other names, if it is tied."""
    find: Callable[[], Tensor | None]
    """Looks the tensor up again, since a module may replace it."""


class TensorNames:
    """A module's tensors, less those that `ignore` names or that the module tells DDP to ignore."""

    def __init__(self, model: nn.Module, ignore: str | Iterable[str] | None = None) -> None:
        self.modules = list(_prefixed_modules(model))
        self._ignored_by_ddp = {
            prefix + name
            for prefix, module in self.modules
            for name in _torch.ignored_by_ddp(module)
        }
        parameters = _merge_tied(self._find(_torch.parameter_table))
        buffers = _merge_tied(self._find(_torch.buffer_table))
        names = [name for named in parameters + buffers for name in (named.name, *named.aliases)]
        # A list may name each of a thousand tensors, so exact names are looked up and not matched.
        patterns = read_patterns(ignore)
        self._exact = set(patterns).intersection(names)
        self._patterns = [pattern for pattern in patterns if pattern not in self._exact]
        self._check_patterns(names)
        self._ignores = self.make_filter()
        self.ignored = [named for named in parameters + buffers if self._is_ignored(named)]
        self.parameters = [named for named in parameters if not self._is_ignored(named)]
        self.all_buffers = [named for named in buffers if not self._is_ignored(named)]
        persistent = _merge_tied(self._find(_torch.buffer_table, _torch.is_persistent))
        self.buffers = [named for named in persistent if not self._is_ignored(named)]
        """Only the persistent buffers, which a `state_dict` has."""

    def make_filter(self) -> Callable[[str], bool]:
        """Return a function that says whether a name is ignored, and that holds no module."""
        exact, patterns = self._ignored_by_ddp | self._exact, self._patterns
        return lambda name: name in exact or any(_matches(name, each) for each in patterns)

    def _is_ignored(self, named: NamedTensor) -> bool:
        return any(map(self._ignores, (named.name, *named.aliases)))

    def _find(
        self,
        table_of: Callable[[nn.Module], Mapping[str, Tensor | None]],
        is_wanted: Callable[[nn.Module, str], bool] = lambda _module, _key: True,
    ) -> Iterator[tuple[str, Callable[[], Tensor | None]]]:
        for prefix, module in self.modules:
            table = table_of(module)
            for key, tensor in table.items():
                if tensor is not None and is_wanted(module, key):
                    yield prefix + key, functools.partial(table.get, key)

    def _check_patterns(self, names: list[str]) -> None:
        for pattern in self._patterns:
            if not any(_matches(name, pattern) for name in names):
                raise Invalid(
                    f"ignore has {pattern!r}, which matches no tensor of the model; give a name "
                    f"such as {names[0] if names else 'weight'!r}, a module's, or a pattern with *"
                )


def _prefixed_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with the prefix of its tensors' names.

    A wrapper such as DDP adds nothing to the prefix, so wrapped and bare models can share a job.
    """
    found: dict[str, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = ""
        if path:
            parent_path, _, key = path.rpartition(".")
            prefix, parent = found[parent_path]
            if key != _torch.wrapped_child(parent):
                prefix += f"{key}."
        found[path] = prefix, module
        yield prefix, module


def read_patterns(ignore: str | Iterable[str] | None) -> list[str]:
    """Return the `ignore` keyword as a list of strings."""
    if ignore is None:
        return []
    is_list = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns = list(ignore or ()) if is_list else [ignore]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise Invalid(
                f"ignore has a {type(pattern).__name__}; give names or patterns, as in "
                "ignore=['teacher', '*.cache']"
            )
    return patterns  # type: ignore[return-value]


def _matches(name: str, pattern: str) -> bool:
    """Whether `pattern` matches the tensor's name, or that of a module which holds the tensor."""
    if name == pattern or name.startswith(f"{pattern}."):
        return True
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _merge_tied(found: Iterable[tuple[str, Callable[[], Tensor | None]]]) -> list[NamedTensor]:
    merged: dict[int, NamedTensor] = {}
    for name, find in found:
        named = merged.setdefault(id(find()), NamedTensor(name, [], find))
        if name != named.name and name not in named.aliases:
            named.aliases.append(name)
    return list(merged.values())
