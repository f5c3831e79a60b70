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

from stepwell import _means, _torch
from stepwell._device import uncompiled
from stepwell._groups import is_unfrozen
from stepwell._member import Member, averaging_members
from stepwell._step_guard import refuse_unscaling
from stepwell._tensor_binding import TensorBinding, is_one_array

Tensors = Tensor | Iterable[Tensor]

# The original bodies of torch's functions, by their public names.
_originals: dict[str, Callable[..., Any]] = {}

_SAME_LIMIT = (
    "give every rank the same, or call optimizer.reduce_gradients() first if the limit is worked "
    "out from .grad"
)


class _Probe(list[Tensor]):
    """An empty list of tensors. A clip that is given one only records that it was intercepted."""

    is_reached = False


def install() -> None:
    """Intercept torch's functions, and refuse a torch whose clips cannot be reached.

    Call it before a job averages any gradient.
    """
    clips: dict[str, Callable[..., Any]] = {
        "clip_grad_norm_": _clip_grad_norm,
        "clip_grad_value_": _clip_grad_value,
        "get_total_norm": _get_total_norm,
        "clip_grads_with_norm_": _clip_grads_with_norm,
    }
    for name, clip in clips.items():
        if name not in _originals:
            _originals[name] = _torch.intercept_clip(name, _make_dispatcher(name, clip))
        probe = _Probe()
        # A function that has replaced torch's need not accept an empty list.
        with contextlib.suppress(Exception):
            total_norm = [torch.ones(())] if name == "clip_grads_with_norm_" else []
            getattr(torch.nn.utils, name)(probe, 1.0, *total_norm)
        if not probe.is_reached:
            raise _torch.unreachable_clip(name)
    _install_step_hook()


@functools.cache
def install_unscaling() -> None:
    """Intercept GradScaler's unscaling, which even a lone trainer must see."""
    _torch.intercept_unscaling(_unscale)


@functools.cache
def _install_step_hook() -> None:
    register_optimizer_step_post_hook(_after_any_step)


def _make_dispatcher(name: str, clip: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `clip` while any job averages, and otherwise the original.

    torch.compile can trace the result for as long as no job averages.
    """
    clip = uncompiled(clip)

    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if arguments and isinstance(arguments[0], _Probe):
            arguments[0].is_reached = True
            return None
        if averaging_members:
            return clip(*arguments, **keywords)
        return _originals[name](*arguments, **keywords)

    return dispatch


# ---- Finding the job of each parameter


class _Split(NamedTuple):
    """The parameters of a clip, divided by where their gradients' norm is taken."""

    on_shards: dict[Member, list[TensorBinding]]
    """Parameters whose gradients are each rank's own, and which a job's shards will step."""
    local: list[Tensor]
    """The other parameters, which torch's own code may handle."""


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _find_bindings(parameters: list[Tensor]) -> dict[Member, list[TensorBinding]]:
    """Return each job's `parameters` whose gradients are not yet the mean.

    The result is empty if no job trains any of them. A parameter that several jobs hold goes to a
    job that trains it.
    """
    members = sorted(averaging_members, key=lambda member: member.serial)
    for member in members:
        member.follow_groups()
    found: dict[Member, list[TensorBinding]] = {member: [] for member in members}
    is_any_trained = False
    for parameter in parameters:
        holders = [(m, binding) for m in members if (binding := m.model.binding_of(parameter))]
        trainers = [
            (member, binding) for member, binding in holders if binding in member.model.trained
        ]
        is_any_trained |= bool(trainers)
        if not holders or any(_holds_mean(*holder) for holder in holders):
            continue
        member, binding = (trainers or holders)[0]
        if trainers or (binding.can_train and is_unfrozen(parameter)):
            found[member].append(binding)
    return {member: bindings for member, bindings in found.items() if bindings and is_any_trained}


def _holds_mean(member: Member, binding: TensorBinding) -> bool:
    return member.gradients.is_mean(binding) or member.gradients.is_used_mean(binding)


def can_measure(member: Member, bindings: Iterable[TensorBinding], norm_type: float) -> bool:
    """Whether the shards are to take this norm. They see a complex number as two."""
    if member.trainer_side:
        return False  # The step needs the mean in the trainers anyway.
    if norm_type == 2:
        return True
    return norm_type in (1, math.inf) and not any(binding.dtype.is_complex for binding in bindings)


def _reduce(member: Member, bindings: set[TensorBinding], limit: str | None) -> list[Tensor]:
    """Put the mean in `.grad`, so that each rank can clip it by itself.

    All ranks must have the same `limit`, which describes the clip. Returns the parameters that only
    other ranks listed, because they had no gradient on this one.
    """
    with member.deferring_rejoined():
        if limit is not None:
            with member.calling():
                member.ranks.check_settings(limit, _SAME_LIMIT, of_newcomers=False)
        reduced = _means.reduce(member, bindings, checks_edits=True)
        return [binding.tensor for binding in reduced if binding not in bindings]
    return []


def _is_trained_only_by(member: Member, binding: TensorBinding) -> bool:
    """Whether no other job trains the parameter, as one job's clip would not reach the other's."""
    others = (each.model for each in averaging_members if each is not member)
    is_shared = any(model.binding_of(binding.tensor) in model.trained for model in others)
    return binding in member.model.trained and not is_shared


def _split(parameters: list[Tensor], norm_type: float = 2.0, limit: str | None = None) -> _Split:
    """Reduce the gradients whose norm no shard can measure, and divide up the parameters."""
    on_shards, unlisted = {}, []
    for member, bindings in _find_bindings(parameters).items():
        trained = [binding for binding in bindings if _is_trained_only_by(member, binding)]
        # torch counts and scales a parameter twice if it is listed twice.
        is_each_once = len(set(trained)) == len(trained)
        kept = trained if is_each_once and can_measure(member, trained, norm_type) else []
        if len(kept) < len(bindings):
            unlisted += _reduce(member, set(bindings) - set(kept), limit)
        if kept:
            on_shards[member] = kept
    left = {id(binding.tensor) for bindings in on_shards.values() for binding in bindings}
    return _Split(on_shards, [each for each in parameters + unlisted if id(each) not in left])


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


# ---- The clips


def _norm_on_shards(
    member: Member, bindings: list[TensorBinding], max_norm: float, norm_type: float
) -> Tensor:
    """Clip on the shards, and return the norm in the type that torch's function would give."""
    norm = 0.0
    with member.deferring_rejoined():
        norm = _means.clip(member, bindings, max_norm, norm_type)
    dtype = functools.reduce(torch.promote_types, {binding.dense.dtype for binding in bindings})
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
        return _originals["clip_grad_norm_"](parameters, max_norm)  # for its warning
    max_norm, norm_type = float(max_norm), float(norm_type)
    on_shards, local = _split(listed, norm_type, f"a clip with {max_norm=}")
    if not on_shards:
        total = _originals["get_total_norm"](
            _gradients(local), norm_type, error_if_nonfinite, foreach
        )
        _originals["clip_grads_with_norm_"](local, max_norm, total, foreach)
        return total
    # If one job has all the gradients, the library makes the whole clip, and makes it again if the
    # job's members change. Otherwise the parts' norms are combined here.
    is_one_part = len(on_shards) == 1 and not _gradients(local)
    limit = max_norm if is_one_part else math.inf
    norms = [_norm_on_shards(*part, limit, norm_type) for part in on_shards.items()]
    total = _originals["get_total_norm"](norms + _gradients(local), norm_type, error_if_nonfinite)
    if not is_one_part:
        _scale(_Split(on_shards, local), max_norm, total, foreach)
    return total


def _get_total_norm(tensors: Tensors, norm_type: float = 2.0, *rest: Any, **more: Any) -> Any:
    """Replace torch's get_total_norm, which takes gradients: their memory finds the parameters."""
    listed = _listed(tensors)
    with _torch.ignoring_subclasses():
        owners = {
            _memory_key(gradient): binding.tensor
            for member in averaging_members
            for binding in member.model.parameters
            if (gradient := binding.tensor.grad) is not None
        }
        pairs = [(tensor, owners.get(_memory_key(tensor))) for tensor in listed]
    parameters = [owner for _, owner in pairs if owner is not None]
    if not _find_bindings(parameters):
        return _originals["get_total_norm"](listed, norm_type, *rest, **more)
    on_shards, local = _split(parameters, float(norm_type))
    norms = [_norm_on_shards(*part, math.inf, float(norm_type)) for part in on_shards.items()]
    others = _gradients(local) + [tensor for tensor, owner in pairs if owner is None]
    return _originals["get_total_norm"](norms + others, norm_type, *rest, **more)


def _memory_key(tensor: Tensor) -> object:
    """Return a key that is equal for two tensors over the same elements."""
    if not is_one_array(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.numel(), tensor.dtype


def _clip_grads_with_norm(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    _scale(_split(_listed(parameters)), float(max_norm), total_norm, foreach)


def _scale(split: _Split, max_norm: float, total_norm: Tensor, foreach: bool | None) -> None:
    for member, bindings in split.on_shards.items():
        with member.deferring_rejoined():
            _means.scale(member, bindings, _means.clip_factor(max_norm, float(total_norm)))
    _originals["clip_grads_with_norm_"](split.local, max_norm, total_norm, foreach)


def _clip_grad_value(parameters: Tensors, clip_value: float, *rest: Any, **more: Any) -> None:
    listed = _listed(parameters)
    for member, bindings in _find_bindings(listed).items():
        listed += _reduce(member, set(bindings), f"a clip with clip_value={float(clip_value)}")
    _originals["clip_grad_value_"](listed, clip_value, *rest, **more)


# ---- GradScaler, and other optimizers


def _find_in_jobs(optimizer: Optimizer) -> dict[Member, list[TensorBinding]]:
    """Return the optimizer's parameters that each job's model holds."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found = {
        member: [binding for binding in map(member.model.binding_of, parameters) if binding]
        for member in sorted(averaging_members, key=lambda member: member.serial)
    }
    return {member: bindings for member, bindings in found.items() if bindings}


def _unscale(
    work: _torch.Unscale, optimizer: Optimizer, factor: Tensor
) -> Mapping[torch.device, Tensor]:
    """Run a GradScaler's unscaling without counting it as an edit, as ranks' scales may differ."""
    refuse_unscaling(optimizer)
    if not averaging_members:
        return work()
    trained = {
        member: bindings
        for member, bindings in _find_in_jobs(optimizer).items()
        if not member.model.trained.keys().isdisjoint(bindings)
    }
    with contextlib.ExitStack() as stack:
        for member, bindings in trained.items():
            stack.enter_context(member.gradients.unscaling(bindings, factor))
        flags = work()
    for member in trained:
        member.overflow_flags = list(flags.values())
    return flags


def _after_any_step(optimizer: Optimizer, *_: object) -> None:
    """Check for drift after a step of an unwrapped optimizer, which used this rank's gradient."""
    if torch.compiler.is_compiling() or not averaging_members:
        return
    # A wrapper of a job's optimizer, such as Lookahead, has the very same groups.
    groups = {id(group) for member in averaging_members for group in member.wrapped.groups}
    if isinstance(optimizer, _torch.AlwaysStepped) or groups & set(map(id, optimizer.param_groups)):
        return
    states = (state for member in averaging_members for state in member.trainer_side.states)
    if any(optimizer is part for state in states for part in state.parts):
        return
    for member, bindings in _find_in_jobs(optimizer).items():
        member.check_drift(bindings)
