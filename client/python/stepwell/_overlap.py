"""Lets forward start while a step's weights are still arriving: each module waits for its own."""

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepwell._model import Model


class ForwardGate:
    """Is shut from a step's return until all its weights are in."""

    def __init__(self, module: nn.Module, model: Model, wait_for: Callable[[int], None]) -> None:
        self._module = weakref.ref(module)
        self._model = model
        # Weak, or the hooks would keep the optimizer open.
        self._wait_for = weakref.WeakMethod(wait_for)
        self._needs: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._hooks: list[RemovableHandle] = []
        self._passed = 0

    @property
    def is_shut(self) -> bool:
        return bool(self._hooks)

    def shut(self) -> None:
        self._passed = 0
        # For every module there is, so that one which wraps the model is seen too.
        self._hooks = [nn.modules.module.register_module_forward_pre_hook(self._before_forward)]
        if (module := self._module()) is not None:
            self._hooks += [
                module.register_state_dict_pre_hook(self._before_access),
                module.register_load_state_dict_pre_hook(self._before_access),
            ]

    def open(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_forward(self, module: nn.Module, _: object) -> None:
        if module not in self._needs:
            self._needs[module] = self._model.count_through(_tensors_read_by(module))
        self._pass(self._needs[module])

    def _before_access(self, *_: object) -> None:
        self._pass(self._model.tensor_count)

    def _pass(self, tensors: int) -> None:
        if tensors > self._passed and (wait_for := self._wait_for()) is not None:
            self._passed = tensors
            wait_for(tensors)


def _tensors_read_by(module: nn.Module) -> Iterator[Tensor]:
    """torch's own modules, such as attention, may read a child's tensors without calling it."""
    whole = type(module).__module__.startswith("torch.") and not isinstance(module, nn.Sequential)
    yield from module.parameters(recurse=whole)
    yield from module.buffers(recurse=whole)
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield from child.parameters()
