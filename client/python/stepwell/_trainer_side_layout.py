"""Checks that a stored state is of the optimizers that are to take it.

A class may keep values by the position of a group or a parameter, in ways that only it knows. So a
state is refused, and not rearranged, if a parameter has moved in a way that could matter.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from stepwell._errors import Invalid

Layout = list[list[list[str]]]
"""The names of the parameters, by optimizer and by group."""

ANOTHER_JOB = "start another job, whose model can take this one's weights with pull_weights"

_LEVELS = ("trainer-side optimizer", "group", "position")


class ClassName(NamedTuple):
    """What identifies a class from one run to the next, even if it moves within its package."""

    name: str
    package: str
    is_installed: bool

    @classmethod
    def of(cls, kind: type) -> "ClassName":
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
        package = kind.__module__.partition(".")[0]
        return cls(kind.__name__, package, is_installed and package != "__main__")

    def matches(self, other: "ClassName") -> bool:
        """The user's own files may be renamed, so only an installed package's name counts."""
        are_users = not (self.is_installed or other.is_installed)
        return self.name == other.name and (are_users or self.package == other.package)

    def __str__(self) -> str:
        return f"{self.name} (from {self.package})"


def check_classes(stored: Sequence[Any], ours: Sequence[Sequence[ClassName]]) -> None:
    """Refuse the state of other classes. Each optimizer has a class for each of its parts."""
    theirs = [[ClassName(*part) for part in parts] for parts in stored]
    if list(map(len, theirs)) == list(map(len, ours)) and all(
        all(map(ClassName.matches, *pair)) for pair in zip(theirs, ours, strict=True)
    ):
        return
    raise Invalid(
        f"the job has the state of {_describe(theirs)}, and this trainer runs {_describe(ours)}; "
        f"use the same optimizers in the same order, or {ANOTHER_JOB}"
    )


def _describe(classes: Sequence[Sequence[ClassName]]) -> str:
    return ", ".join(" over ".join(map(str, parts)) for parts in classes)


def count_levels(index: Mapping[str, Any]) -> list[int]:
    """Return, for each optimizer in a stored index, how many of `_LEVELS` its state depends on."""
    stored: list[list[tuple[str, Any, Any]]] = [[] for _ in index["layout"]]
    for optimizer, _, kind, _, key, value in index["values"]:
        stored[optimizer].append((kind, key, value))
    return list(map(_count_levels, stored))


def _count_levels(values: Sequence[tuple[str, Any, Any]]) -> int:
    others = [(kind, value) for kind, key, value in values if not _is_entry(kind, key)]
    # A lone entry may cover all the parameters in order, as that of LBFGS does.
    has_one_entry = len(values) - len(others) == 1
    if has_one_entry or any(isinstance(value, list | dict) for _, value in others):
        return 3
    return 2 if any(kind in ("group", "helper", "state") for kind, _ in others) else 1


def _is_entry(kind: str, key: Any) -> bool:
    """Whether a value is in `state` under a parameter, which it follows wherever that moves."""
    return kind == "state" and isinstance(key, dict) and "parameter" in key


def check_layout(theirs: Layout, ours: Layout, levels: Sequence[int]) -> None:
    """Refuse a parameter that has moved at one of the `levels` that its state depends on."""
    stored = _locate(theirs)
    for name, here in _locate(ours).items():
        there = stored.get(name, here)
        depth = levels[there[0]]
        if here[:depth] != there[:depth]:
            raise Invalid(
                f"the job's optimizer state has {name} at {_spell(there[:depth])}, and this "
                f"trainer has it at {_spell(here[:depth])}; list the optimizers, groups and "
                f"parameters in their former order, with any new ones last, or {ANOTHER_JOB}"
            )


def _locate(layout: Layout) -> dict[str, tuple[int, ...]]:
    return {
        name: (optimizer, group, position)
        for optimizer, groups in enumerate(layout)
        for group, names in enumerate(groups)
        for position, name in enumerate(names)
    }


def _spell(location: Sequence[int]) -> str:
    return ", ".join(f"{level} {number}" for level, number in zip(_LEVELS, location, strict=False))
