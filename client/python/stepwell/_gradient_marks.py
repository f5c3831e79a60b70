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
    On request, it also notices if the script clears `.grad` between two of those passes.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._hooks: list[RemovableHandle] = []
        # The model's dict of trained parameters when they were hooked. New groups replace it.
        self._hooked: object = None
        self._latest = -1
        self.count = 0
        # The parameter that last got a gradient, and that gradient's identity and version then.
        self._last_added: tuple[Tensor, tuple[int, int] | None] | None = None
        self.expects_accumulation = False
        """Whether each backward pass is to add to what the earlier ones have left."""
        self.was_cleared = False
        """Whether such a pass has found that the script had cleared the gradients."""

    def hook(self) -> None:
        """Hook the parameters that are now trained, unless they are hooked already."""
        if self._hooked is self._model.trained:
            return
        self.unhook()
        self._hooked = self._model.trained
        # The hooks refer to this object weakly, or the model would keep it alive.
        before = functools.partial(_before_gradient, weakref.ref(self))
        after = functools.partial(_on_gradient, weakref.ref(self))
        for each in self._model.trained:
            if each.tensor.requires_grad:
                self._hooks.append(each.tensor.register_hook(before))
                self._hooks.append(each.tensor.register_post_accumulate_grad_hook(after))

    def unhook(self) -> None:
        self._hooked = None
        while self._hooks:
            self._hooks.pop().remove()

    def before_gradient(self) -> None:
        last_added, self._last_added = self._last_added, None
        if last_added is None or not self.expects_accumulation:
            return
        # Reading the elements waits for a GPU, so it is done only if the script has changed one.
        parameter, identity = last_added
        if identify_gradient(parameter.grad) != identity:
            with _torch.ignoring_subclasses():
                self.was_cleared |= not any(each.any() for each in _gradients(self._model))

    def on_gradient(self, parameter: Tensor) -> None:
        self._last_added = parameter, identify_gradient(parameter.grad)
        if self._latest != (backward := _torch.current_backward()):
            self._latest = backward
            self.count += 1


@uncompiled
def _before_gradient(find_counter: "weakref.ref[BackwardCounter]", _: Tensor) -> None:
    if (counter := find_counter()) is not None:
        counter.before_gradient()


@uncompiled
def _on_gradient(find_counter: "weakref.ref[BackwardCounter]", parameter: Tensor) -> None:
    if (counter := find_counter()) is not None:
        counter.on_gradient(parameter)


def identify_gradient(gradient: Tensor | None) -> tuple[int, int] | None:
    """Return a value that changes when the gradient is changed or replaced."""
    with _torch.ignoring_subclasses():
        return None if gradient is None else (id(gradient), _torch.version(gradient))


def _gradients(model: Model) -> list[Tensor]:
    return [gradient for each in model.trained if (gradient := each.tensor.grad) is not None]
