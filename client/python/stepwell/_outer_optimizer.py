"""A LocalSGD's outer optimizer, whose gradients are how far the trainers' weights have moved."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _means
from stepwell._errors import Rejoined, Unsupported
from stepwell._groups import is_unfrozen
from stepwell._optimizer import ShardedOptimizer
from stepwell._state import empty_state
from stepwell._step_weight import Weight

# With these options, a step of SGD on the deltas gives the mean of the trainers' weights.
AVERAGING: dict[str, Any] = {"lr": 1.0, "momentum": 0.0}


class OuterOptimizer(ShardedOptimizer):
    """A ShardedOptimizer whose parameters the inner optimizer changes between its steps.

    For each parameter it keeps an *anchor*: a copy of the job's weights as of the last round. The
    gradient of a round is the anchor less the parameter.
    """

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

    @property
    def rounds(self) -> int:
        """The job's step count. Reading it does not count as the script's asking for it."""
        return self._trainer.step_count

    def anchor(self, parameters: Iterable[Tensor], *, drop_others: bool) -> None:
        """Anchor each unfrozen parameter that has no anchor. Call before it is first changed."""
        anchors = {} if drop_others else self.anchors
        for parameter in filter(is_unfrozen, parameters):
            kept = self.anchors.get(parameter)
            anchors[parameter] = parameter.detach().clone() if kept is None else kept
        self.anchors = anchors

    def check_schedule(self, schedule: str) -> None:
        """Refuse to make a round of ranks that count their steps differently."""
        if self.world_size == 1:
            return
        with self._anchoring_on_rejoin(), self.member.calling():
            self.member.ranks.check_settings(
                schedule, "make every rank's LocalSGD alike", of_newcomers=True
            )

    @torch.no_grad()
    def step_on_deltas(self) -> None:
        """Make one round. If the job skips it, the parameters go back to their anchors."""
        deltas = {parameter: anchor - parameter for parameter, anchor in self.anchors.items()}
        try:
            # The new weights may come as differences from the job's, so the model must hold those.
            _set_weights(self.anchors)
            self._step_on(deltas)
        except Rejoined:
            raise
        except BaseException:
            # This gives the trainer's own weights back to within rounding, and needs no third copy.
            for parameter, anchor in self.anchors.items():
                torch.sub(anchor, deltas[parameter], out=parameter)
            raise
        self._renew_anchors()

    def take_mean(self, scale: Tensor | None = None, *, overflowed: bool = False) -> bool:
        """Put the unscaled mean gradient in `.grad`, and return whether it is finite."""
        member = self.member
        with self._anchoring_on_rejoin():
            with member.calling():
                member.gradients.check_edits()
                if scale is not None:
                    member.unscale(scale)
            if not all(map(member.gradients.is_mean, member.model.trained)):
                _means.reduce(
                    member, member.model.trained, checks_edits=False, overflowed=overflowed
                )
        return member.gradients.means_are_finite and not overflowed

    def reduce_gradients(self, *, weight: Weight | None = None) -> None:
        with self._anchoring_on_rejoin():
            super().reduce_gradients(weight=weight)

    def follow_others(self) -> None:
        """Sit out the other trainers' rounds until every trainer is sitting out."""
        self.sit_out()
        self._renew_anchors()

    def push_weights(self) -> None:
        with self._anchoring_on_rejoin():
            super().push_weights()
        self._renew_anchors()

    def recount(self, rounds: int) -> None:
        """Set the job's count of rounds and clear its moments. The model must have its weights."""
        progress = self._trainer.progress
        with self._anchoring_on_rejoin(), self.member.calling():
            self.member.sync.load(empty_state(rounds))
        if progress is not None:
            self.set_progress(**{k: v for k, v in progress._asdict().items() if k != "step_count"})

    def load(self, state_dict: dict[str, Any], weights: Mapping[Tensor, Tensor]) -> bool:
        """Give the job this state and these weights, while the model keeps its own weights.

        Returns False if the job declines them. The model then has the job's weights.
        """
        own = _copies(weights)
        try:
            _set_weights(weights)
            with self._anchoring_on_rejoin():
                self.load_state_dict(state_dict)
        except Rejoined:
            raise
        except BaseException:
            _set_weights(own)
            raise
        self.member.transfer.forget_load()
        self.anchors = _copies({*self.anchors, *weights})
        if not self._trainer.declined:
            _set_weights(own)
        return not self._trainer.declined

    def _step_on(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Make the job's step on `gradients`, and leave each `.grad` as it was."""
        self.member.discard_gradients()
        own = {p: p.grad for group in self.param_groups for p in group["params"]}
        try:
            for parameter in own:
                parameter.grad = gradients.get(parameter)
            with self._anchoring_on_rejoin():
                self._step()
        finally:
            for parameter, gradient in own.items():
                parameter.grad = gradient

    @torch.no_grad()
    def _renew_anchors(self) -> None:
        for parameter, anchor in self.anchors.items():
            anchor.copy_(parameter)

    @contextlib.contextmanager
    def _anchoring_on_rejoin(self) -> Iterator[None]:
        """If the body raises Rejoined, anchor at the job's weights, which the model then has."""
        try:
            yield
        except Rejoined:
            self._renew_anchors()
            raise


def _copies(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {parameter: parameter.detach().clone() for parameter in parameters}


@torch.no_grad()
def _set_weights(weights: Mapping[Tensor, Tensor]) -> None:
    for parameter, values in weights.items():
        parameter.copy_(values)
