"""Offers gradients to the library as backward finishes them, for as long as it has use for them.

The library checks every offer at the step, so a wrong one here costs time and nothing else.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell._model import Model
from stepwell._slot import Slot, is_plain
from stepwell._trainer import Trainer


class EarlyPush:
    """Learns from each step how often a gradient is added to, and offers it at that last time."""

    def __init__(
        self, model: Model, trainer: Trainer, before_offers: Callable[[], Mapping[Slot, Tensor]]
    ) -> None:
        """`before_offers` returns the buffers that go with the gradients."""
        self._model = model
        self._trainer = trainer
        self._before_offers = before_offers
        self._hooks: list[RemovableHandle] = []
        self._hooked: object = None
        self._expected: Counter[Slot] = Counter()
        self._counted: Counter[Slot] = Counter()
        self._counted_before: Counter[Slot] = Counter()
        self.is_accumulating = False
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
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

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
                functools.partial(_call_if_alive, hear, slot)
            )
            for slot in self._model.trained
            if slot.tensor.requires_grad
        ]

    def _hear(self, slot: Slot, parameter: Tensor) -> None:
        if self.is_accumulating:
            return
        self._counted[slot] += 1
        gradient = parameter.grad
        if self._counted[slot] != self._expected[slot] or gradient is None:
            return
        if not self.has_offered:
            self.has_offered = True
            for buffer, values in self._before_offers().items():
                self._offer(buffer, values)
        fits = gradient.layout is torch.strided and gradient.is_cpu and gradient.dtype is slot.dtype
        if fits and gradient.numel() == slot.elements and is_plain(gradient):
            self._offer(slot, gradient.detach())

    def _offer(self, slot: Slot, tensor: Tensor) -> None:
        if slot.elements:
            self._trainer.push_early(slot.index, tensor)


def _call_if_alive(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    if (alive := method()) is not None:
        alive(*arguments)
