"""LocalSGD: each trainer steps by itself, and the shards combine their weights now and then.

One such exchange is a *round*, which is one step of the job. A trainer's place in the schedule
follows from the job's count of rounds alone, so a trainer that joins, resumes or is rolled back
knows what the others will do next. Each step of the warm-up reduces the gradients, and then makes a
round that brings the job's weights up to date.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, SupportsIndex, TypeVar, overload

import torch
from torch import Tensor

from stepwell import _torch
from stepwell._device import uncompiled
from stepwell._errors import Invalid, Rejoined, Unsupported
from stepwell._groups import Groups, is_unfrozen
from stepwell._library import whole_number
from stepwell._names import TensorNames
from stepwell._optimizer import ShardedOptimizer
from stepwell._options import check_each_step, read_limit
from stepwell._outer_optimizer import AVERAGING, OuterOptimizer
from stepwell._progress import Progress
from stepwell._refusals import refuse_unsupported_embeddings
from stepwell._scaling import Scaling, read_scaling, unscale
from stepwell._step_guard import StepGuard
from stepwell._trainer import LastStep

Loss = TypeVar("Loss")

_OUR_KEY = "local_sgd"


class _Schedule(NamedTuple):
    """When the rounds fall: after each step of the warm-up, `first_period` later, then `every`."""

    warmup_steps: int
    first_period: int
    every: int

    def steps_after(self, rounds: int) -> int:
        """Return the number of local steps that have been made when so many rounds are over."""
        later = rounds - self.warmup_steps
        if later <= 0:
            return rounds
        return self.warmup_steps + self.first_period + (later - 1) * self.every

    def recount(self, rounds: int) -> int:
        """Convert the count of rounds in a state that Stepwell 0.1 saved in or after a warm-up.

        That release made two rounds for each step of the warm-up, and the first left a momentum in
        the job. Averaging leaves no momentum, so a momentum marks such a state.
        """
        return max(rounds // 2, rounds - self.warmup_steps)


class LocalSGD(_torch.AlwaysStepped):
    """Steps with `optimizer` on this trainer's own gradient, and now and then joins the others.

    Each round is a step of an ordinary job, whose gradient is how far a trainer's weights have
    moved since the last. It leaves every trainer with the same weights.

    Args:
        model: As for ShardedOptimizer.
        optimizer: Any torch optimizer. The two share `param_groups` and `state`.
        every: The steps from one round to the next.
        warmup_steps: For this many steps `optimizer` gets the mean of all trainers' gradients.
        outer: What the shards do with the mean delta, such as SGD with Nesterov's momentum, for
            DiLoCo. Default: they average the weights, for the first time one step after the
            warm-up, as torch's PostLocalSGDOptimizer does.
        **keywords: ShardedOptimizer's, but for `overlap_forward`. `timeout` must cover `every`
            steps of the slowest trainer.

    Raises:
        stepwell.Error: From here and from every method, with the cause and the remedy.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        every: int,
        warmup_steps: int = 0,
        outer: torch.optim.Optimizer | None = None,
        **keywords: Any,
    ) -> None:
        every = whole_number("every", every)
        warmup_steps = whole_number("warmup_steps", warmup_steps)
        _check_arguments(optimizer, every, warmup_steps, outer)
        self._inner = optimizer
        # This makes the tables of hooks, without the groups and the state that __init__ would add.
        super().__setstate__({})
        self._averages = outer is None
        self._schedule = _Schedule(warmup_steps, 1 if outer is None else every, every)
        self._steps_since_round = 0
        self._has_clipped_mean = False
        self._checked_epoch: int | None = None
        if warmup_steps:
            refuse_unsupported_embeddings(
                TensorNames(model), filter(is_unfrozen, self._parameters())
            )
        if outer is None:
            outer = torch.optim.SGD(self._parameters(), **AVERAGING)
        else:
            _check_covers(outer, self._parameters())
        self._outer = OuterOptimizer(model, outer, **keywords)
        self._guard = StepGuard(optimizer)
        weakref.finalize(self, self._guard.release)
        self._follow_groups()
        with contextlib.suppress(Rejoined):
            self._follow_job()

    # These are properties because loading a state dict replaces the inner optimizer's attributes.
    @property
    def param_groups(self) -> Groups:  # type: ignore[override]
        """The inner optimizer's parameter groups."""
        return self._inner.param_groups

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        """The inner optimizer's state."""
        return self._inner.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The inner optimizer's default options."""
        return self._inner.defaults

    @property
    def rank(self) -> int:
        """This trainer's number, as for ShardedOptimizer."""
        return self._outer.rank

    @property
    def world_size(self) -> int:
        """The number of trainers, as for ShardedOptimizer."""
        return self._outer.world_size

    @property
    def step_count(self) -> int:
        """The trainers' steps up to the job's last round, and this trainer's since."""
        self._outer.member.position.note_read()
        return self._count_steps()

    @property
    def last_step(self) -> LastStep:
        """Whether the last round was `applied`, and the `ranks` whose deltas went into it."""
        return self._outer.last_step

    @property
    def progress(self) -> Progress | None:
        """The job's progress, as for ShardedOptimizer. Its `step_count` counts rounds."""
        return self._outer.progress

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(
        self, closure: Callable[[], Loss] | None = None, *, weight: None = None
    ) -> Loss | None:
        """Make one step of the inner optimizer, and then a round if one is due.

        Args:
            closure: Computes the gradients. What it returns is returned.
            weight: Refused here and in the other methods, since rounds take the plain mean.
        """
        _refuse_weight(weight)
        loss: Loss | None = None
        with read_scaling(self) as scaling, self._rejoining(), self._guard.allowing():
            self._prepare()
            if self._is_warming_up():
                with torch.enable_grad():
                    loss = closure() if closure else None
                if self._take_mean(scaling):
                    self._inner.step()
            elif self._undo_scaling(scaling):
                step: Callable[..., Any] = self._inner.step
                loss = step(closure) if closure else step()
            self._end_step()
        return loss

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, weight: None = None
    ) -> Tensor:
        """Clip the gradient that the step will use, in place, and return its norm.

        In the warm-up that is the mean, so every rank must call it. Later it is this trainer's own.
        """
        _refuse_weight(weight)
        max_norm, norm_type = read_limit(max_norm, norm_type)
        with self._rejoining():
            self._prepare()
            if self._is_warming_up():
                self._take_mean(None)
                self._has_clipped_mean = True
        return torch.nn.utils.clip_grad_norm_(self._parameters(), max_norm, norm_type)

    def reduce_gradients(self, *, weight: None = None) -> None:
        """In the warm-up, put the mean gradient in `.grad`. Every rank must call it.

        Later it does nothing, since each trainer then steps on its own gradient.
        """
        _refuse_weight(weight)
        with self._rejoining():
            self._prepare()
            if self._is_warming_up():
                self._outer.reduce_gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._has_clipped_mean = False
        self._outer.member.on_zero_grad(set_to_none)
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        if self._averages:
            self._follow_groups()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Mark backward passes whose gradients are meant to be this rank's own."""
        return self._outer.no_sync()

    def synchronize(self) -> None:
        """Make the next round now, if there have been steps since the last. Every rank calls it.

        `step_count` moves on to where that round was due.
        """
        if self._steps_since_round:
            self._make_round()

    def sit_out(self, each_step: Callable[[], object] | None = None) -> None:
        """Synchronize, then follow the others' rounds until every trainer has called this.

        Args:
            each_step: Called at the end, once for each step that `step_count` has gained.
        """
        check_each_step(each_step)
        before = self._count_steps()
        with contextlib.suppress(Rejoined):
            self.synchronize()
        self._outer.follow_others()
        self._follow_job()
        _torch.note_stepped(self, self._inner)
        if each_step is not None:
            for _ in range(before, self._count_steps()):
                each_step()

    def push_weights(self) -> None:
        """Make the lowest rank's weights the job's and every rank's. Every rank must call it.

        Without it an edit is part of this trainer's next delta.
        """
        with self._rejoining():
            self._outer.push_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's own state, with the job's under one more key. No other rank waits."""
        for before in _torch.optimizer_hooks(self, "state_dict", "pre"):
            before(self)
        anchors = [self._outer.anchors.get(parameter) for parameter in self._parameters()]
        state_dict = self._inner.state_dict()
        state_dict[_OUR_KEY] = {
            "schedule": list(self._schedule),
            "steps_since_round": self._steps_since_round,
            "outer": self._outer.state_dict(),
            "weights": [None if each is None else each.to("cpu", copy=True) for each in anchors],
        }
        for after in _torch.optimizer_hooks(self, "state_dict", "post"):
            state_dict = after(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's own state, and give the job the lowest rank's. Every rank calls it.

        In a trainer that has just joined others that are stepping, the job stays as it is.
        """
        for before in _torch.optimizer_hooks(self, "load_state_dict", "pre"):
            state_dict = before(self, dict(state_dict)) or state_dict
        ours = _check_saved(state_dict, self._schedule, self._parameters())
        pairs = zip(self._parameters(), ours["weights"], strict=True)
        outer = ours["outer"]
        if self._schedule.warmup_steps and outer["state"]:
            counts = outer.get("stepwell", {})
            rounds = self._schedule.recount(counts.get("step_count", 0))
            outer = {**outer, "state": {}, "stepwell": {**counts, "step_count": rounds}}
        self._follow_groups()
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != _OUR_KEY})
        with self._rejoining():
            loaded = self._outer.load(outer, {p: w for p, w in pairs if w is not None})
            self._follow_job()
        self._steps_since_round = ours["steps_since_round"] if loaded else 0
        for after in _torch.optimizer_hooks(self, "load_state_dict", "post"):
            after(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle and copy as the inner optimizer, with no connection."""
        return object.__new__, (type(self._inner),), self._inner.__getstate__()

    def set_progress(self, **progress: Any) -> None:
        """As for ShardedOptimizer. `batches` defaults to the steps up to the last round."""
        steps = self._schedule.steps_after(self._outer.rounds)
        self._outer.set_progress(**{"batches": steps, **progress})

    def save_checkpoint(self, **progress: Any) -> int:
        """Have the shards save the last round, which has no trainer's inner state."""
        last = self._outer.member.trainer.progress
        if progress or last is None or last.step_count != self._outer.rounds:
            self.set_progress(**progress)
        return self._outer.save_checkpoint()

    def close(self) -> None:
        """Leave the job, which does not get the steps since the last round: see `synchronize`."""
        self._guard.release()
        self._outer.close()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _count_steps(self) -> int:
        return self._schedule.steps_after(self._outer.rounds) + self._steps_since_round

    def _is_warming_up(self) -> bool:
        return self._outer.rounds < self._schedule.warmup_steps

    @uncompiled
    def _prepare(self) -> None:
        if not self._outer.is_open:
            raise Invalid("this optimizer is closed; make a new one, with resume=True to go on")
        self._follow_groups()

    def _follow_job(self) -> None:
        """Take in a new count of rounds, which decides whether gradients are still averaged."""
        outer = self._outer
        if self._schedule.warmup_steps and self._checked_epoch != outer.member.trainer.epoch:
            self._checked_epoch = outer.member.trainer.epoch
            if outer.state:
                outer.recount(self._schedule.recount(outer.rounds))
        outer.member.set_averaged(self._is_warming_up())

    def _follow_groups(self) -> None:
        """Make the outer optimizer cover the inner one's parameters, and anchor the new ones."""
        parameters = self._parameters()
        if self._averages:
            self._outer.param_groups[0]["params"] = parameters
        else:
            _check_covers(self._outer, [p for p in parameters if p not in self._outer.anchors])
        self._outer.anchor(parameters, drop_others=self._steps_since_round == 0)

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters() if p.grad is not None and p.numel()]

    def _undo_scaling(self, scaling: Scaling | None) -> bool:
        """Unscale this trainer's gradient, and return False if a scaler has found an overflow."""
        if scaling is not None and scaling.scale is not None:
            unscale(self._gradients(), scaling.scale)
        return scaling is None or not scaling.found_inf

    @uncompiled
    def _take_mean(self, scaling: Scaling | None) -> bool:
        """Put the mean gradient in `.grad` if it is not there, and return whether it is finite."""
        if scaling is None:
            return self._outer.take_mean()
        if scaling.scale is not None and self._has_clipped_mean:
            raise Invalid(
                "the gradients were clipped while still scaled; call zero_grad(), and from now on "
                "scaler.unscale_(optimizer) before clip_grad_norm_"
            )
        is_finite = self._outer.take_mean(scaling.scale, overflowed=bool(scaling.found_inf))
        self._outer.member.share_overflow(not is_finite)
        return is_finite

    @uncompiled
    def _end_step(self) -> None:
        _torch.note_stepped(self._inner)
        self._has_clipped_mean = False
        self._steps_since_round += 1
        if self._count_steps() >= self._schedule.steps_after(self._outer.rounds + 1):
            self._make_round()

    def _make_round(self) -> None:
        with self._rejoining():
            warmup_steps, _, every = self._schedule
            self._outer.check_schedule(f"{every=} and {warmup_steps=}")
            self._outer.step_on_deltas()
            self._steps_since_round = 0
            self._follow_job()

    @contextlib.contextmanager
    def _rejoining(self) -> Iterator[None]:
        """If the body raises Rejoined, go to the job's place in the schedule first."""
        try:
            yield
        except Rejoined:
            self._has_clipped_mean = False
            self._steps_since_round = 0
            self._follow_job()
            raise


def _check_arguments(inner: object, every: int, warmup_steps: int, outer: object) -> None:
    if isinstance(inner, list | tuple) or isinstance(outer, list | tuple):
        raise Unsupported(
            "a LocalSGD takes one inner and one outer optimizer, and no list; make a LocalSGD "
            "with its own job for each, or use a ShardedOptimizer"
        )
    if not isinstance(inner, torch.optim.Optimizer) or isinstance(
        inner, ShardedOptimizer | LocalSGD
    ):
        raise Invalid(
            f"the optimizer is a {type(inner).__name__}; pass one that steps by itself, such as "
            "torch.optim.AdamW(model.parameters(), lr=1e-3)"
        )
    if every == 0:
        raise Invalid("every is 0; give the number of steps from one round to the next")
    if outer is not None and (outer is inner or not isinstance(outer, torch.optim.Optimizer)):
        raise Invalid(
            "outer must be an optimizer of its own, such as torch.optim.SGD(model.parameters(), "
            "lr=0.7, momentum=0.9, nesterov=True)"
        )
    if warmup_steps and outer is not None:
        raise Unsupported(
            "warmup_steps goes only with plain averaging; to warm up before an outer optimizer, "
            "train with a ShardedOptimizer under another job name, and close it first"
        )
    if warmup_steps and isinstance(inner, torch.optim.LBFGS):
        raise Unsupported(
            "LBFGS needs several gradients in a step, and the warm-up averages one; use "
            "warmup_steps=0"
        )


def _refuse_weight(weight: object) -> None:
    if weight is not None:
        raise Unsupported(
            "a LocalSGD takes no weight, since each trainer steps on its own gradient and a round "
            "takes their plain mean; leave it out, or use a ShardedOptimizer"
        )


def _check_covers(outer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Refuse an outer optimizer that lacks any of the unfrozen `parameters`."""
    unfrozen = list(filter(is_unfrozen, parameters))
    covered = {id(p) for group in outer.param_groups for p in group["params"]} if unfrozen else ()
    for parameter in unfrozen:
        if id(parameter) not in covered:
            raise Invalid(
                f"a parameter of shape {list(parameter.shape)} is trained but is not in outer, so "
                "the trainers' copies would drift apart; give outer every trained parameter"
            )


def _check_saved(saved: object, schedule: _Schedule, parameters: list[Tensor]) -> Mapping[str, Any]:
    """Return LocalSGD's own part of a state dict, after checking that it fits this optimizer."""
    if not (isinstance(saved, Mapping) and isinstance(saved.get(_OUR_KEY), Mapping)):
        raise Invalid(
            "this is not the state_dict() of a LocalSGD; load a plain optimizer's into the inner "
            "optimizer"
        )
    ours: Mapping[str, Any] = saved[_OUR_KEY]
    if (theirs := _Schedule(*ours["schedule"])) != schedule:
        raise Invalid(
            f"the state was saved with every={theirs.every} and warmup_steps="
            f"{theirs.warmup_steps}, or with another choice of outer; make the LocalSGD as it was"
        )
    if len(ours["weights"]) != len(parameters) or any(
        weights is not None and weights.shape != parameter.shape
        for weights, parameter in zip(ours["weights"], parameters, strict=True)
    ):
        raise Invalid(
            "the state is of parameters with other shapes, or of more or fewer; make the "
            "optimizer with the groups that it was saved with"
        )
    return ours
