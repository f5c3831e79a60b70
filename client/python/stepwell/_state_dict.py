"""torch.optim's format for an optimizer's state: writing it, and checking and reading it.

What that format has no place for goes under one more top-level key, which torch ignores:

    "stepwell": {"step_count": 12, "masters": {0: tensor, ...}, "cursor": {...}}

Each part is there only if it is needed. Masters are keyed as "state" is.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell._errors import Invalid
from stepwell._groups import Groups
from stepwell._rule import Rule
from stepwell._state import State, empty_state
from stepwell._tensor_binding import TensorBinding, as_stored, has_own_storage_scheme

Entry = dict[str, Any]

OUR_KEY = "stepwell"


def write_state_dict(
    entries: Mapping[Any, Entry | None],
    masters: Mapping[Tensor, Tensor],
    steps: int,
    groups: Groups,
) -> dict[str, Any]:
    """Return a state dict. `entries` and `masters` are keyed by parameter; `steps` is the job's."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    key_of = {id(parameter): key for key, parameter in enumerate(parameters)}
    keys = itertools.count()
    state = {
        key_of[id(owner)] if isinstance(owner, Tensor) else owner: entry
        for owner, entry in entries.items()
        if entry and (id(owner) in key_of or not isinstance(owner, Tensor))
    }
    result: dict[str, Any] = {
        "state": state,
        "param_groups": [
            {**_options(group), "params": [next(keys) for _ in group["params"]]} for group in groups
        ],
    }
    by_key = {key_of[id(p)]: _unstored(master, p) for p, master in masters.items()}
    return with_our_key(result, steps, masters=by_key)


def with_our_key(state_dict: dict[str, Any], steps: int, **parts: object) -> dict[str, Any]:
    """Return `state_dict` with the job's steps and `parts`, as far as those are needed."""
    ours: dict[str, object] = {} if steps == read_step_count(state_dict) else {"step_count": steps}
    ours |= {name: part for name, part in parts.items() if part}
    return {**state_dict, OUR_KEY: ours} if ours else state_dict


def read_step_count(state_dict: Mapping[str, Any]) -> int:
    """Return the job's steps, from a state dict whose groups have been checked."""
    ours = state_dict.get(OUR_KEY, {})
    if "step_count" in ours:
        return _count("step_count", ours["step_count"])
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    entries = (state_dict["state"].get(key) for key in keys)
    counts = (_as_count(each.get("step")) for each in entries if isinstance(each, Mapping))
    return max((count for count in counts if count is not None), default=0)


def reduce_mapping(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Copy and pickle as an OrderedDict, since torch.load refuses to call `dict` itself."""
    return OrderedDict, (), None, None, iter(dict(mapping).items())


def _unstored(values: Tensor, parameter: Tensor) -> Tensor:
    return torch.view_as_complex(values) if parameter.is_complex() else values


def write_entry(state: State, rule: Rule, binding: TensorBinding) -> Entry:
    """Return what torch keeps in `optimizer.state` for one parameter."""
    stored = {
        name: state.moments[name][binding]
        for name in rule.moments
        if binding in state.moments[name]
    }
    stored = stored or {
        name: torch.full(binding.dense.shape, value, dtype=torch.float32, device="cpu")
        for name, value in rule.initial.items()
    }
    entry = {name: _unstored(values, binding.tensor) for name, values in stored.items()}
    numbers: dict[str, float] = {}
    if entry and rule.counts_steps:
        numbers["step"] = state.steps[binding]
    if entry:
        numbers |= {name: state.scalars[name][binding] for name in rule.scalars}
    return {
        name: torch.tensor(number, dtype=torch.float32, device="cpu")
        for name, number in numbers.items()
    } | entry


def read_state_dict(
    saved: Mapping[str, Any], rule: Rule, groups: Groups, bindings: Sequence[TensorBinding | None]
) -> tuple[State, Groups]:
    """Return the state, which borrows the tensors of `saved`, and each group's options."""
    saved_groups = check_groups(saved, groups)
    keyed = [(key, group) for group in saved_groups for key in group["params"]]
    binding_of = {key: binding for (key, _), binding in zip(keyed, bindings, strict=True)}
    # A script may keep values of its own in an optimizer's state, under any string.
    keyed_entries = check_mapping("'state'", saved["state"]).items()
    by_key = {k: entry for k, entry in keyed_entries if k in binding_of or not isinstance(k, str)}
    entries = _by_binding("state", by_key, binding_of)
    state = empty_state()
    for (_, group), binding in zip(keyed, bindings, strict=True):
        if binding is not None and binding.can_train:
            entry = check_mapping(f"the state of {binding.name}", entries.get(binding, {}))
            _read_entry(state, rule, binding, entry, group)

    ours = check_mapping(repr(OUR_KEY), saved.get(OUR_KEY, {}))
    for binding, master in _by_binding("masters", ours.get("masters", {}), binding_of).items():
        state.weights[binding] = _check_tensor("master", binding, binding.shape, master)
    largest = max(state.steps.values(), default=0) if rule.counts_steps else 0
    step_count = _count("step_count", ours.get("step_count", largest))
    return state._replace(step_count=step_count), copy.deepcopy(list(map(_options, saved_groups)))


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def check_groups(saved: Mapping[str, Any], groups: Groups) -> Groups:
    for key in ("state", "param_groups"):
        if key not in saved:
            raise Invalid(f"the dict has no {key!r}; pass what an optimizer's state_dict() gave")
    saved_groups = saved["param_groups"]
    try:
        sizes = [len(group["params"]) for group in saved_groups]
    except (KeyError, TypeError):
        raise Invalid(
            "'param_groups' is not a list of dicts with 'params'; pass what an optimizer's "
            "state_dict() gave"
        ) from None
    remedy = "make the optimizer with the groups that it was saved with"
    if len(sizes) != len(groups):
        raise Invalid(
            f"the dict has {len(sizes)} parameter groups and the optimizer {len(groups)}; {remedy}"
        )
    for index, (size, group) in enumerate(zip(sizes, groups, strict=True)):
        if size != len(group["params"]):
            raise Invalid(
                f"group {index} has {size} parameters in the dict and {len(group['params'])} in "
                f"the optimizer; {remedy}"
            )
    return list(saved_groups)


def check_mapping(what: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise Invalid(
            f"{what} is a {type(value).__name__}, not a dict; pass what an optimizer's "
            "state_dict() gave"
        )
    return value


def _by_binding(
    what: str, values: object, binding_of: Mapping[Any, TensorBinding | None]
) -> dict[TensorBinding, Any]:
    keyed = check_mapping(repr(what), values)
    check_keys_are_listed(what, keyed, binding_of)
    return {binding: value for key, value in keyed.items() if (binding := binding_of[key])}


def check_keys_are_listed(what: str, keys: Iterable[object], listed: Container[object]) -> None:
    for key in keys:
        if key not in listed:
            raise Invalid(
                f"{what!r} has the key {key!r}, which no group lists in its 'params'; pass what "
                "an optimizer's state_dict() gave"
            )


def _read_entry(
    state: State,
    rule: Rule,
    binding: TensorBinding,
    entry: Mapping[str, Any],
    group: Mapping[str, Any],
) -> None:
    """Check one parameter's entry, and add it to `state`."""
    # Older releases of torch's SGD save a momentum_buffer of None.
    entry = {name: value for name, value in entry.items() if value is not None}
    entry = {name: value for name, value in entry.items() if name in rule.reserved_keys}
    if not entry:
        return
    _check_keys(rule, binding, entry, group)
    steps = _count(f"the step of {binding.name}", entry.get("step", 1))
    moments = {
        name: _check_tensor(name, binding, shape, entry[name])
        for name, shape in rule.moment_shapes(binding.shape, binding.dtype).items()
        if name in entry
    }
    if steps == 0 and _is_initial(rule, moments):
        return
    state.steps[binding] = steps
    state.rules[binding] = rule.name
    for name in rule.scalars:
        state.scalars.setdefault(name, {})[binding] = _check_scalar(name, binding, entry[name])
    for name, tensor in moments.items():
        state.moments.setdefault(name, {})[binding] = tensor


def _check_keys(
    rule: Rule, binding: TensorBinding, entry: Mapping[str, Any], group: Mapping[str, Any]
) -> None:
    numbers = ("step", *rule.scalars) if rule.counts_steps else rule.scalars
    moments = {
        name: rule.moments[name] for name in rule.moment_shapes(binding.shape, binding.dtype)
    }
    known = dict.fromkeys(numbers) | moments
    remedy = f"load the state of an optimizer of the same kind, {rule.name}"
    for name in entry:
        if name not in known:
            raise Invalid(f"the state of {binding.name} has the unknown key {name!r}; {remedy}")
    for name, option in known.items():
        if name not in entry and (option is None or group.get(option)):
            raise Invalid(f"the state of {binding.name} has no {name!r}; {remedy}")


def _is_initial(rule: Rule, moments: Mapping[str, Tensor]) -> bool:
    """Whether the moments are still as torch made them before any step.

    The shards need no memory for such moments until the parameter is stepped, if it ever is.
    """
    return moments.keys() == rule.initial.keys() and all(
        bool((as_stored(tensor.to_dense()) == rule.initial[name]).all())
        for name, tensor in moments.items()
    )


def _check_scalar(name: str, binding: TensorBinding, value: Any) -> float:
    # ASGD's eta is a learning rate. The other scalars are fractions.
    largest = torch.finfo(torch.float32).max if name == "eta" else 1
    try:
        if 0 <= float(value) <= largest:
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise Invalid(
        f"the {name} of {binding.name} is {value!r}; it must be a number from 0 to {largest:.2g}"
    )


def _count(what: str, value: Any) -> int:
    if (count := _as_count(value)) is None:
        raise Invalid(f"{what} is {value!r}; it must be a whole number that is not negative")
    return count


def _as_count(value: Any) -> int | None:
    try:
        return int(value) if int(value) == value and 0 <= int(value) < 2**63 else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _check_tensor(what: str, binding: TensorBinding, shape: torch.Size, value: object) -> Tensor:
    if not isinstance(value, Tensor) or has_own_storage_scheme(value):
        raise Invalid(
            f"the {what} of {binding.name} is a {type(value).__name__}; give a whole, plain tensor"
        )
    is_complex = binding.dtype.is_complex
    if value.is_meta or not (value.is_complex() if is_complex else value.is_floating_point()):
        raise Invalid(
            f"the {what} of {binding.name} is {value.dtype} on {value.device}; give one that holds "
            f"{'complex' if is_complex else 'floating-point'} values"
        )
    if value.shape != shape:
        raise Invalid(
            f"the {what} of {binding.name} has shape {list(value.shape)} but the parameter needs "
            f"{list(shape)}; load the state of this model, with its parameters in the "
            "order in which they were saved"
        )
    return value
