"""The torch optimizers that a ShardedOptimizer wraps as one job, and the rule of each."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell._errors import Invalid, Unsupported
from stepwell._groups import Groups, is_unfrozen
from stepwell._joined import JoinedGroups
from stepwell._optimizer_values import OptimizerValues, find_parts
from stepwell._rule import Rule, find_rule

# The library's rule for a group whose new weights come from the trainers.
_TRAINER_RULE = "trainer"


class Wrapped:
    """One optimizer of a job.

    It refers to the optimizer weakly, since a hook of that may refer to the ShardedOptimizer, which
    could then never be collected.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        found = find_rule(optimizer)
        self.rule = found if isinstance(found, Rule) else None
        """What the shards run in place of the optimizer's `step`, if they have such a rule."""
        self.why_no_rule = "" if isinstance(found, Rule) else found
        self.rule_name = self.rule.name if self.rule else _TRAINER_RULE
        self.class_name = type(optimizer).__name__
        self.groups: Groups = optimizer.param_groups
        # A wrapper that is no torch.optim.Optimizer may leave these to the optimizer inside it.
        holders = (part for part in find_parts(optimizer) if hasattr(part, "defaults"))
        self.defaults: dict[str, Any] = next((part.defaults for part in holders), {})
        self.find = weakref.ref(optimizer)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, which lives at least as long as its ShardedOptimizer."""
        optimizer = self.find()
        assert optimizer is not None
        return optimizer

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]


class WrappedOptimizers:
    """A job's optimizers, in the order in which the script gave them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        if not optimizers:
            raise Invalid("the list of optimizers is empty; give at least one")
        self._all = [Wrapped(optimizer) for optimizer in optimizers]
        if len(set(map(id, optimizers))) < len(optimizers):
            raise Invalid("an optimizer is in the list twice; list it once")
        self.on_shards = {wrapped: wrapped.rule for wrapped in self._all if wrapped.rule}
        """The optimizers that the shards run, each with its rule."""
        self.in_trainers = {each: OptimizerValues(each.optimizer) for each in self if not each.rule}
        """The optimizers that run in the trainers, each with its state."""
        self.lone = self._all[0] if len(self._all) == 1 else None
        """The optimizer, if there is only one."""
        self.shares_hooks = self.lone in self.on_shards
        """Whether the ShardedOptimizer and the optimizer have the very same tables of hooks."""
        self.rule_name = self._all[0].rule_name
        """The rule of the job as a whole."""
        self._joined = JoinedGroups()

    def __iter__(self) -> Iterator[Wrapped]:
        return iter(self._all)

    @property
    def groups(self) -> Groups:
        """Every optimizer's groups, as the job numbers them. It is always the same list."""
        if self.lone:
            return self.lone.groups
        self._joined.refill(group for wrapped in self._all for group in wrapped.groups)
        return self._joined

    def find_defaults(self) -> dict[str, Any]:
        """Return the options that every optimizer has, with the first one's values.

        A scheduler looks here for what it may change in every group, such as `betas`.
        """
        first, *others = (wrapped.defaults for wrapped in self._all)
        if not others:
            return first
        shared = {key: first[key] for key in first if all(key in other for other in others)}
        # A scheduler would cycle `momentum` in an optimizer for which it should cycle `betas`.
        if "betas" not in shared and any("betas" in each for each in (first, *others)):
            shared.pop("momentum", None)
        return shared

    def owner_of(self, parameter: Tensor) -> Wrapped | None:
        """Return the optimizer that lists the parameter. A lone one answers for any parameter."""
        if self.lone:
            return self.lone
        owners = (each for each in self._all if id(parameter) in map(id, each.parameters()))
        return next(owners, None)

    def check_parameters(self, name_of: Callable[[Tensor], str]) -> None:
        """Refuse a parameter that is in two optimizers, or whose type its optimizer cannot step."""
        owners: dict[int, Wrapped] = {}
        for wrapped in self._all:
            takes_complex = wrapped.rule is None or wrapped.rule.takes_complex
            for parameter in wrapped.parameters():
                owner = owners.setdefault(id(parameter), wrapped)
                if owner is not wrapped:
                    raise Invalid(
                        f"{name_of(parameter)} is in two optimizers, {owner.class_name} and "
                        f"{wrapped.class_name}, and a job steps it once; leave it out of one"
                    )
                if not takes_complex and parameter.is_complex() and is_unfrozen(parameter):
                    raise Unsupported(
                        f"{name_of(parameter)} is complex, which {wrapped.class_name} cannot step; "
                        "give it to another optimizer, such as AdamW, and wrap the two as a list"
                    )
