"""The job of a LocalSGD: steps on the shards whose gradients are the trainers' weight deltas."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._errors import Rejoined, Unsupported
from stepwell._model import is_awake
from stepwell._optimizer import ShardedOptimizer
from stepwell._state import State

# SGD's options for a step to the mean of the trainers' weights.
AVERAGING: dict[str, Any] = {"lr": 1.0, "momentum": 0.0}


class Rounds(ShardedOptimizer):
    """Lets the parameters wander between steps, and keeps the job's weights as their `anchors`."""

    _owns_weights = False
    _watches_forward = False

    def __init__(
        self, model: torch.nn.Module, outer: torch.optim.Optimizer, **keywords: Any
    ) -> None:
        if keywords.get("overlap_forward"):
            raise Unsupported(
                "a LocalSGD needs all of a round's weights before it goes on; leave out "
                "overlap_forward"
            )
        self.anchors: dict[Tensor, Tensor] = {}
        super().__init__(model, outer, **keywords)
        self.member = self._member

    @property
    def is_open(self) -> bool:
        return self._trainer.is_open

    def anchor(self, parameters: Iterable[Tensor], *, drop_others: bool) -> None:
        """Call before any of `parameters` is first changed. A frozen one needs no anchor."""
        anchors = {} if drop_others else self.anchors
        for parameter in filter(is_awake, parameters):
            kept = self.anchors.get(parameter)
            anchors[parameter] = parameter.detach().clone() if kept is None else kept
        self.anchors = anchors

    def check_schedule(self, schedule: str) -> None:
        """Refuse to make a round of ranks that count their steps differently."""
        if self.world_size == 1:
            return
        with self._keeping_anchors(), self.member.calling():
            self.member.ranks.check_settings(
                schedule, "make every rank's LocalSGD alike", of_newcomers=True
            )

    @torch.no_grad()
    def step_on_deltas(self) -> None:
        self._step_on({parameter: anchor - parameter for parameter, anchor in self.anchors.items()})
        if self.last_step.applied:
            self._renew_anchors()
        else:
            _assign(self.anchors)

    def take_mean(self, scale: Tensor | None = None, *, overflowed: bool = False) -> bool:
        """See that `.grad` holds the mean gradient, unscaled, and return whether that is finite."""
        member = self.member
        with self._keeping_anchors():
            with member.calling():
                member.gradients.check_edits()
                if scale is not None:
                    member.unscale(scale)
            if not all(map(member.gradients.is_mean, member.model.trained)):
                member.reduce(member.model.trained, checks_edits=False, overflowed=overflowed)
        return member.gradients.means_are_finite and not overflowed

    def reduce_gradients(self) -> None:
        with self._keeping_anchors():
            super().reduce_gradients()

    def follow_others(self) -> None:
        self.sit_out()
        self._renew_anchors()

    def push_weights(self) -> None:
        with self._keeping_anchors():
            super().push_weights()
        self._renew_anchors()

    def recount(self, rounds: int) -> None:
        """Give the job another count of rounds, and no moments. The model has the job's weights."""
        progress = self.progress
        with self._keeping_anchors():
            self.member.load(State(rounds, {}, {}, {}, {}))
        if progress is not None:
            self.set_progress(**{k: v for k, v in progress._asdict().items() if k != "step_count"})

    def load(self, state_dict: dict[str, Any], weights: Mapping[Tensor, Tensor]) -> bool:
        """Give the job this state and these weights, and keep the model's. False if declined."""
        own = _copies(weights)
        try:
            _assign(weights)
            with self._keeping_anchors():
                self.load_state_dict(state_dict)
        except Rejoined:
            raise
        except BaseException:
            _assign(own)
            raise
        self.member.transfer.forget_load()
        self.anchors = _copies({*self.anchors, *weights})
        if not self._trainer.declined:
            _assign(own)
        return not self._trainer.declined

    def _step_on(self, gradients: Mapping[Tensor, Tensor]) -> None:
        self.member.discard_gradients()
        own = {p: p.grad for group in self.param_groups for p in group["params"]}
        try:
            for parameter in own:
                parameter.grad = gradients.get(parameter)
            with self._keeping_anchors():
                self._step()
        finally:
            for parameter, gradient in own.items():
                parameter.grad = gradient

    @torch.no_grad()
    def _renew_anchors(self) -> None:
        for parameter, anchor in self.anchors.items():
            anchor.copy_(parameter)

    @contextlib.contextmanager
    def _keeping_anchors(self) -> Iterator[None]:
        """After Rejoined the model has the job's weights."""
        try:
            yield
        except Rejoined:
            self._renew_anchors()
            raise


def _copies(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {parameter: parameter.detach().clone() for parameter in parameters}


@torch.no_grad()
def _assign(weights: Mapping[Tensor, Tensor]) -> None:
    for parameter, values in weights.items():
        parameter.copy_(values)
