"""The job of a LocalSGD: steps on the shards whose gradients are the trainers' weight deltas."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._errors import Rejoined, Unsupported
from stepwell._model import is_awake
from stepwell._optimizer import ShardedOptimizer
from stepwell._state import consolidate

# SGD's options for a step to the mean of the trainers' weights.
AVERAGING: dict[str, Any] = {"lr": 1.0, "momentum": 0.0}
# This momentum is not 0, so SGD keeps a buffer, but it is 0 in float32, so the buffer forgets its
# past. After a step that moves no weight, the buffer is the mean gradient to the bit.
_MEASURING = {"lr": 0.0, "momentum": 1e-300}


class Rounds(ShardedOptimizer):
    """Lets the parameters wander between steps, and keeps the job's weights as their `anchors`."""

    def __init__(
        self, model: torch.nn.Module, outer: torch.optim.Optimizer, warms_up: bool, **keywords: Any
    ) -> None:
        if keywords.get("overlap_forward"):
            raise Unsupported(
                "a LocalSGD needs all of a round's weights before it goes on; leave out "
                "overlap_forward"
            )
        self.anchors: dict[Tensor, Tensor] = {}
        self._follows_backward = warms_up
        super().__init__(model, outer, **keywords)

    @property
    def is_open(self) -> bool:
        return self._trainer.is_open

    def end_warm_up(self) -> None:
        self._stock_clip.release()
        self._follows_backward = False
        self._advance.early.release()

    def anchor(self, parameters: Iterable[Tensor], *, drop_others: bool) -> None:
        """Call before any of `parameters` is first changed. A frozen one needs no anchor."""
        anchors = {} if drop_others else self.anchors
        for parameter in filter(is_awake, parameters):
            kept = self.anchors.get(parameter)
            anchors[parameter] = parameter.detach().clone() if kept is None else kept
        self.anchors = anchors

    @torch.no_grad()
    def step_on_deltas(self) -> None:
        self._step_on({parameter: anchor - parameter for parameter, anchor in self.anchors.items()})
        if self.last_step.applied:
            self._renew_anchors()
        else:
            _assign(self.anchors)

    def measure_gradients(self) -> bool:
        """Make a step that only works out the mean gradient. False if that is not finite."""
        own = _copies(self.anchors)
        # Zeros for a missing one, or the buffer would keep an older mean.
        gradients = {p: torch.zeros_like(p) if p.grad is None else p.grad for p in self.anchors}
        self.param_groups[0].update(_MEASURING)
        try:
            self._step_on(gradients)
        finally:
            self.param_groups[0].update(AVERAGING)
        _assign(own)
        return self.last_step.applied

    @torch.no_grad()
    def fetch_gradients(self) -> None:
        """Put the mean that the job last measured in `.grad`."""
        slots = self._model.slots_of([{"params": list(self.anchors)}])
        with self._rejoining():
            (means,) = consolidate(self._trainer, slots, ["momentum_buffer"], []).moments.values()
        for slot, mean in means.items():
            if slot.tensor.grad is not None:
                slot.tensor.grad.copy_(mean)
            elif mean.any():
                slot.tensor.grad = torch.empty_like(slot.tensor).copy_(mean)

    def follow_others(self) -> None:
        self._forgive_edits()
        self.sit_out()
        self._renew_anchors()

    def push_weights(self) -> None:
        super().push_weights()
        self._renew_anchors()

    def load(self, state_dict: dict[str, Any], weights: Mapping[Tensor, Tensor]) -> bool:
        """Give the job this state and these weights, and keep the model's. False if declined."""
        own = _copies(weights)
        try:
            _assign(weights)
            self.load_state_dict(state_dict)
        except Rejoined:
            raise
        except BaseException:
            _assign(own)
            raise
        self._transfer.forget_load()
        self.anchors = _copies({*self.anchors, *weights})
        if not self._trainer.declined:
            _assign(own)
        return not self._trainer.declined

    def _step_on(self, gradients: Mapping[Tensor, Tensor]) -> None:
        own = {p: p.grad for group in self.param_groups for p in group["params"]}
        try:
            for parameter in own:
                parameter.grad = gradients.get(parameter)
            self._forgive_edits()
            self._step()
        finally:
            for parameter, gradient in own.items():
                parameter.grad = gradient

    def _forgive_edits(self) -> None:
        self._model.follow(self.param_groups)
        self._model.forgive_edits()

    @torch.no_grad()
    def _renew_anchors(self) -> None:
        for parameter, anchor in self.anchors.items():
            anchor.copy_(parameter)

    @contextlib.contextmanager
    def _rejoining(self) -> Iterator[None]:
        try:
            with super()._rejoining():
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
