"""Offers gradients to the library as backward finishes them, for as long as it has use for them.

The library checks every offer at the step, so a wrong one here costs time and nothing else.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell._model import Model
from stepwell._trainer import Trainer


class EarlyPush:
    """Learns from each step how often a gradient is added to, and offers it at that last time."""

    def __init__(self, model: Model, trainer: Trainer, before_offers: Callable[[], None]) -> None:
        self._model = model
        self._trainer = trainer
        self._before_offers = weakref.WeakMethod(before_offers)
        self._hooks: list[RemovableHandle] = []
        self._hooked: list[Tensor] | None = None
        self._expected: Counter[int] = Counter()
        self._counted: Counter[int] = Counter()
        self._counted_before: Counter[int] = Counter()
        self._is_accumulating = False
        self.has_offered = False

    def end_step(self) -> None:
        if not (self._hooks or self._trainer.wants_early):
            return
        # The most of two steps: an epoch's last may be short, and an offer too soon is costly.
        self._expected = self._counted | self._counted_before
        self._counted_before, self._counted = self._counted, Counter()
        if not self._trainer.wants_early:
            self.release()
        elif self._hooked is not self._model.trained:
            self._hook()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def release(self) -> None:
        self._hooked = None
        while self._hooks:
            self._hooks.pop().remove()

    def _hook(self) -> None:
        self.release()
        self._hooked = self._model.trained
        # Weak, or the model would keep its optimizer's trainer open.
        hear = weakref.WeakMethod(self._hear)
        self._hooks = [
            slot.tensor.register_post_accumulate_grad_hook(
                functools.partial(_call_if_alive, hear, slot.index)
            )
            for slot in self._model.trained_slots()
            if slot.tensor.requires_grad
        ]

    def _hear(self, index: int, parameter: Tensor) -> None:
        if self._is_accumulating:
            return
        self._counted[index] += 1
        if self._counted[index] != self._expected[index] or parameter.grad is None:
            return
        if not self.has_offered:
            self.has_offered = True
            _call_if_alive(self._before_offers)
            for slot in self._model.buffers:
                self._offer(slot.index, slot.find())
        self._offer(index, parameter.grad)

    def _offer(self, index: int, tensor: Tensor | None) -> None:
        if tensor is not None and (dense := self._model.view_densely(index, tensor)) is not None:
            self._trainer.push_early(index, dense)


def _call_if_alive(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    if (alive := method()) is not None:
        alive(*arguments)
