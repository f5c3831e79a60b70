"""Tells whether the script has made a gradient since some moment, by backward or by hand."""

import functools
import weakref

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell import _torch
from stepwell._device import uncompiled
from stepwell._model import Model


class GradientMark:
    """The identity and the version of each trained parameter's `.grad` at one moment."""

    def __init__(self, model: Model) -> None:
        self._model = model
        with _torch.ignoring_subclasses():
            self._seen = {
                id(gradient): (weakref.ref(gradient), _torch.version(gradient))
                for gradient in _gradients(model)
            }

    def has_new_gradient(self) -> bool:
        """Whether any `.grad` has changed since that moment, other than by being cleared."""
        with _torch.ignoring_subclasses():
            return any(self._is_new(each) and each.any() for each in _gradients(self._model))

    def _is_new(self, gradient: Tensor) -> bool:
        if id(gradient) not in self._seen:
            return True
        find, version = self._seen[id(gradient)]
        return find() is not gradient or _torch.version(gradient) != version


class BackwardCounter:
    """Counts the backward passes that add to `.grad`.

    Unlike a GradientMark, this sees a gradient of zeros, and does not take a clip for a gradient.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._hooks: list[RemovableHandle] = []
        # The model's dict of trained parameters when they were hooked. New groups replace it.
        self._hooked: object = None
        self._latest = -1
        self.count = 0

    def hook(self) -> None:
        """Hook the parameters that are now trained, unless they are hooked already."""
        if self._hooked is self._model.trained:
            return
        self.unhook()
        self._hooked = self._model.trained
        # The hooks refer to this object weakly, or the model would keep it alive.
        hook = functools.partial(_on_gradient, weakref.ref(self))
        self._hooks = [
            each.tensor.register_post_accumulate_grad_hook(hook)
            for each in self._model.trained
            if each.tensor.requires_grad
        ]

    def unhook(self) -> None:
        self._hooked = None
        while self._hooks:
            self._hooks.pop().remove()

    def on_gradient(self) -> None:
        if self._latest != (backward := _torch.current_backward()):
            self._latest = backward
            self.count += 1


@uncompiled
def _on_gradient(find_counter: "weakref.ref[BackwardCounter]", _: Tensor) -> None:
    if (counter := find_counter()) is not None:
        counter.on_gradient()


def _gradients(model: Model) -> list[Tensor]:
    return [gradient for each in model.trained if (gradient := each.tensor.grad) is not None]
