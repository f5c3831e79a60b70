"""Lets forward start while a step's weights are still arriving: each module waits for its own."""

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepwell import _torch
from stepwell._model import Model

# They read or move every tensor and have no hook: copying, pickling, and `to` and its like.
_UNHOOKED_READERS = ("__deepcopy__", "__reduce_ex__", _torch.CONVERTING_METHOD)
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


class ForwardGate:
    """Is shut from a step's return until all its weights are in."""

    def __init__(self, module: nn.Module, model: Model, wait_for: Callable[[int], None]) -> None:
        self._module = weakref.ref(module)
        self._model = model
        self._wait_for = wait_for
        self._needs: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._forward_hook: RemovableHandle | None = None
        self._guards: list[RemovableHandle | _Detour] = []
        self._is_in_guard = False
        self._passed = 0

    @property
    def is_shut(self) -> bool:
        return self._forward_hook is not None

    def shut(self) -> None:
        self._passed = 0
        # For every module there is, so that one which wraps the model is seen too.
        self._forward_hook = nn.modules.module.register_module_forward_pre_hook(
            self._before_forward
        )
        if (module := self._module()) is None:
            return
        # Now, because a first call might be torch.func's, which swaps the parameters for others.
        for part in () if self._needs else module.modules():
            self._find_need(part)
        self._guards = self._guards or [
            module.register_state_dict_pre_hook(self._before_state),
            module.register_load_state_dict_pre_hook(self._before_state),
            *(
                _Detour(module, name, self._pass_all)
                for name in _UNHOOKED_READERS
                if hasattr(module, name)
            ),
        ]

    def open(self) -> None:
        hook, self._forward_hook = self._forward_hook, None
        if hook is not None:
            hook.remove()
        # torch is looping over those hooks then, so they stay until the next opening.
        while self._guards and not self._is_in_guard:
            self._guards.pop().remove()

    def _find_need(self, module: nn.Module) -> int:
        if module not in self._needs:
            self._needs[module] = self._model.count_through(_tensors_read_by(module))
        return self._needs[module]

    def _before_forward(self, module: nn.Module, _: object) -> None:
        self._pass(self._find_need(module))

    def _before_state(self, *_: object) -> None:
        self._is_in_guard = True
        try:
            self._pass_all()
        finally:
            self._is_in_guard = False

    def _pass_all(self) -> None:
        self._pass(self._model.tensor_count)
        self.open()

    def _pass(self, tensors: int) -> None:
        if self.is_shut and tensors > self._passed:
            self._wait_for(tensors)
            self._passed = tensors


class _Detour:
    """Stands in for one module's method until `before`, which must remove it, has been called."""

    def __init__(self, module: nn.Module, name: str, before: Callable[[], None]) -> None:
        self._module = weakref.ref(module)
        self._name = name
        self._before = before
        # Such as the detour of another optimizer.
        self._hidden = vars(module).get(name)
        vars(module)[name] = self

    def __call__(self, *arguments: object, **keywords: object) -> object:
        self._before()
        return getattr(self._module(), self._name)(*arguments, **keywords)

    def remove(self) -> None:
        if (module := self._module()) is None:
            return
        upper = vars(module).get(self._name)
        if upper is self and self._hidden is None:
            del vars(module)[self._name]
        elif upper is self:
            vars(module)[self._name] = self._hidden
        while isinstance(upper, _Detour):
            if upper._hidden is self:
                upper._hidden = self._hidden
            upper = upper._hidden


def _tensors_read_by(module: nn.Module) -> Iterator[Tensor]:
    """torch's own modules, such as attention, may read a child's tensors without calling it."""
    whole = not isinstance(module, nn.Sequential) and any(
        kind.__module__.startswith("torch.") and kind not in _CONTAINERS
        for kind in type(module).__mro__
    )
    yield from module.parameters(recurse=whole)
    yield from module.buffers(recurse=whole)
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield from child.parameters()
