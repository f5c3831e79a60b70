"""Makes torch's own functions work on the mean gradient, as they do under DDP.

It covers the clips of torch.nn.utils, GradScaler's unscaling, and the steps of other optimizers.
For tensors that no open job averages with other ranks, each runs exactly as it did.
"""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwell import _torch
from stepwell._device import uncompiled
from stepwell._member import Member, averaging, clip_factor
from stepwell._model import is_awake
from stepwell._slot import Slot, is_one_array

Tensors = Tensor | Iterable[Tensor]

# What torch's functions ran before, by their public names.
_stock: dict[str, Callable[..., Any]] = {}

_SAME_LIMIT = (
    "give every rank the same, or call optimizer.reduce_gradients() first if the limit is worked "
    "out from .grad"
)


class _Probe(list[Tensor]):
    """An empty list of tensors, with which a clip only shows that it has been intercepted."""

    is_reached = False


def install() -> None:
    """Call before a job averages any gradient. It refuses a torch whose clips it cannot reach."""
    clips: dict[str, Callable[..., Any]] = {
        "clip_grad_norm_": _clip_grad_norm,
        "clip_grad_value_": _clip_grad_value,
        "get_total_norm": _get_total_norm,
        "clip_grads_with_norm_": _clip_grads_with_norm,
    }
    for name, clip in clips.items():
        if name not in _stock:
            _stock[name] = _torch.intercept_clip(name, _choosing(name, clip))
        probe = _Probe()
        # A function that has replaced torch's need not accept an empty list.
        with contextlib.suppress(Exception):
            getattr(torch.nn.utils, name)(probe, 1.0, *[torch.ones(())] * ("with_norm" in name))
        if not probe.is_reached:
            raise _torch.unreachable_clip(name)
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    _torch.intercept_unscaling(_unscale)
    register_optimizer_step_post_hook(_after_any_step)


def _choosing(name: str, clip: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that torch.compile can trace for as long as no job averages."""
    clip = uncompiled(clip)

    def choose(*arguments: Any, **keywords: Any) -> Any:
        if arguments and isinstance(arguments[0], _Probe):
            arguments[0].is_reached = True
        elif averaging:
            return clip(*arguments, **keywords)
        else:
            return _stock[name](*arguments, **keywords)
        return None

    return choose


# ---- Whose the parameters are


class _Split(NamedTuple):
    on_shards: dict[Member, list[Slot]]
    """Parameters whose gradients are each rank's own, and which a job's shards will step."""
    local: list[Tensor]
    """The rest, which torch's own code may handle."""


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _find_slots(parameters: list[Tensor]) -> dict[Member, list[Slot]]:
    """Return each job's parameters whose gradients are not yet the mean, if any job trains one.

    A parameter that several jobs hold goes to one that trains it.
    """
    members = sorted(averaging, key=lambda member: member.serial)
    for member in members:
        member.follow_groups()
    found: dict[Member, list[Slot]] = {member: [] for member in members}
    is_any_trained = False
    for parameter in parameters:
        holders = [(m, slot) for m in members if (slot := m.model.slot_of(parameter))]
        trainers = [(member, slot) for member, slot in holders if slot in member.model.trained]
        is_any_trained |= bool(trainers)
        if not holders or any(member.gradients.is_mean(slot) for member, slot in holders):
            continue
        member, slot = (trainers or holders)[0]
        if trainers or (slot.can_train and is_awake(parameter)):
            found[member].append(slot)
    return {member: slots for member, slots in found.items() if slots and is_any_trained}


def can_measure(slots: Iterable[Slot], norm_type: float) -> bool:
    """Whether the shards have a kernel for this norm. They see a complex number as two."""
    if norm_type == 2:
        return True
    return norm_type in (1, math.inf) and not any(slot.dtype.is_complex for slot in slots)


def _reduce(member: Member, slots: set[Slot], limit: str | None) -> list[Tensor]:
    """Return the parameters that only other ranks listed, as they have no gradient on this one.

    Each rank then clips the mean by itself, so all must have the same `limit`.
    """
    with member.deferring():
        if limit is not None:
            with member.calling():
                member.ranks.check_settings(limit, _SAME_LIMIT, of_newcomers=False)
        reduced = member.reduce(slots, checks_edits=True)
        return [slot.tensor for slot in reduced if slot not in slots]
    return []


def _is_trained_only_by(member: Member, slot: Slot) -> bool:
    """One job's shards cannot clip a gradient that another job may step on."""
    others = (each.model for each in averaging if each is not member)
    is_shared = any(model.slot_of(slot.tensor) in model.trained for model in others)
    return slot in member.model.trained and not is_shared


def _split(parameters: list[Tensor], norm_type: float = 2.0, limit: str | None = None) -> _Split:
    """Reduce the gradients whose norm no shard can measure, and say which are left."""
    on_shards, unlisted = {}, []
    for member, slots in _find_slots(parameters).items():
        trained = [slot for slot in slots if _is_trained_only_by(member, slot)]
        # torch counts and scales a parameter twice if it is listed twice.
        is_each_once = len(set(trained)) == len(trained)
        kept = trained if is_each_once and can_measure(trained, norm_type) else []
        if len(kept) < len(slots):
            unlisted += _reduce(member, set(slots) - set(kept), limit)
        if kept:
            on_shards[member] = kept
    left = {id(slot.tensor) for slots in on_shards.values() for slot in slots}
    return _Split(on_shards, [each for each in parameters + unlisted if id(each) not in left])


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


# ---- The clips


def _norm_on_shards(member: Member, slots: list[Slot], max_norm: float, norm_type: float) -> Tensor:
    """Return it in the type that torch's would have."""
    norm = 0.0
    with member.deferring():
        norm = member.clip(slots, max_norm, norm_type)
    dtype = functools.reduce(torch.promote_types, {slot.dense.dtype for slot in slots})
    return torch.tensor(norm, dtype=dtype, device="cpu").to(member.model.device, non_blocking=True)


def _clip_grad_norm(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    listed = _listed(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        return _stock["clip_grad_norm_"](parameters, max_norm)  # for its warning
    max_norm, norm_type = float(max_norm), float(norm_type)
    on_shards, local = _split(listed, norm_type, f"a clip with {max_norm=}")
    if not on_shards:
        total = _stock["get_total_norm"](_gradients(local), norm_type, error_if_nonfinite, foreach)
        _stock["clip_grads_with_norm_"](local, max_norm, total, foreach)
        return total
    # One job's clip is made by the library, which makes it again if the job's members change.
    is_one_part = len(on_shards) == 1 and not _gradients(local)
    limit = max_norm if is_one_part else math.inf
    norms = [_norm_on_shards(*part, limit, norm_type) for part in on_shards.items()]
    total = _stock["get_total_norm"](norms + _gradients(local), norm_type, error_if_nonfinite)
    if not is_one_part:
        _scale(_Split(on_shards, local), max_norm, total, foreach)
    return total


def _get_total_norm(tensors: Tensors, norm_type: float = 2.0, *rest: Any, **more: Any) -> Any:
    """Its arguments are the gradients, so their parameters are found by the memory."""
    listed = _listed(tensors)
    with _torch.ignoring_subclasses():
        owners = {
            _place(gradient): slot.tensor
            for member in averaging
            for slot in member.model.parameters
            if (gradient := slot.tensor.grad) is not None
        }
        pairs = [(tensor, owners.get(_place(tensor))) for tensor in listed]
    parameters = [owner for _, owner in pairs if owner is not None]
    if not _find_slots(parameters):
        return _stock["get_total_norm"](listed, norm_type, *rest, **more)
    on_shards, local = _split(parameters, float(norm_type))
    norms = [_norm_on_shards(*part, math.inf, float(norm_type)) for part in on_shards.items()]
    others = _gradients(local) + [tensor for tensor, owner in pairs if owner is None]
    return _stock["get_total_norm"](norms + others, norm_type, *rest, **more)


def _place(tensor: Tensor) -> object:
    if not is_one_array(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.numel(), tensor.dtype


def _clip_grads_with_norm(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    _scale(_split(_listed(parameters)), float(max_norm), total_norm, foreach)


def _scale(split: _Split, max_norm: float, total_norm: Tensor, foreach: bool | None) -> None:
    for member, slots in split.on_shards.items():
        with member.deferring():
            member.scale(slots, clip_factor(max_norm, float(total_norm)))
    _stock["clip_grads_with_norm_"](split.local, max_norm, total_norm, foreach)


def _clip_grad_value(parameters: Tensors, clip_value: float, *rest: Any, **more: Any) -> None:
    listed = _listed(parameters)
    for member, slots in _find_slots(listed).items():
        listed += _reduce(member, set(slots), f"a clip with clip_value={float(clip_value)}")
    _stock["clip_grad_value_"](listed, clip_value, *rest, **more)


# ---- GradScaler, and other optimizers


def _find_held(optimizer: Optimizer) -> dict[Member, list[Slot]]:
    """Return the optimizer's parameters that each job's model holds."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found = {
        member: [slot for slot in map(member.model.slot_of, parameters) if slot]
        for member in sorted(averaging, key=lambda member: member.serial)
    }
    return {member: slots for member, slots in found.items() if slots}


def _unscale(
    work: _torch.Unscale, optimizer: Optimizer, factor: Tensor
) -> Mapping[torch.device, Tensor]:
    """Unscaling is no edit to compare, since the ranks' scales may differ."""
    held = {
        member: slots
        for member, slots in (_find_held(optimizer) if averaging else {}).items()
        if not member.model.trained.keys().isdisjoint(slots)
    }
    with contextlib.ExitStack() as stack:
        for member, slots in held.items():
            stack.enter_context(member.gradients.unscaling(slots, factor))
        flags = work()
    for member in held:
        member.overflow_flags = list(flags.values())
    return flags


def _after_any_step(optimizer: Optimizer, *_: object) -> None:
    """An optimizer that is not wrapped steps on each rank's own gradient, so ranks may drift."""
    if torch.compiler.is_compiling() or not averaging:
        return
    # A wrapper of a job's optimizer, such as Lookahead, has the very same groups.
    groups = {id(group) for member in averaging for group in member.groups}
    if isinstance(optimizer, _torch.AlwaysStepped) or groups & set(map(id, optimizer.param_groups)):
        return
    for member, slots in _find_held(optimizer).items():
        member.check_drift(slots)
