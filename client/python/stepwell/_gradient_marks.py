"""Tells whether the script has made a gradient since some moment, by backward or by hand."""

import weakref

from torch import Tensor

from stepwell import _torch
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


def _gradients(model: Model) -> list[Tensor]:
    return [gradient for each in model.trained if (gradient := each.tensor.grad) is not None]
