"""Lets forward start while a step's weights are still arriving: each module waits for its own."""

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepwell import _torch
from stepwell._model import Model

# These methods read or move every tensor of a module, and have no hook: copying, pickling, and the
# one behind `to`, `half` and their like.
_UNHOOKED_READERS = ("__deepcopy__", "__reduce_ex__", _torch.CONVERTING_METHOD)
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


class ForwardBarrier:
    """Makes whatever reads the model wait for the weights that it needs.

    The barrier is armed from a step's return until all of that step's weights have arrived. The
    library waits for the job's first so many tensors, so a module's need is a count of tensors.
    """

    def __init__(self, module: nn.Module, model: Model, wait_for: Callable[[int], None]) -> None:
        self._module = weakref.ref(module)
        self._model = model
        self._wait_for = wait_for
        self._needs: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._forward_hook: RemovableHandle | None = None
        self._reader_hooks: list[RemovableHandle | _MethodPatch] = []
        self._is_in_reader_hook = False
        self._arrived = 0

    @property
    def is_armed(self) -> bool:
        return self._forward_hook is not None

    def arm(self) -> None:
        self._arrived = 0
        # This hook is for every module in the process, so that it also sees a module which wraps
        # the model.
        self._forward_hook = nn.modules.module.register_module_forward_pre_hook(
            self._before_forward
        )
        if (module := self._module()) is None:
            return
        # The needs are found now, because a module's first call might come from torch.func, which
        # swaps the parameters for other tensors.
        if not self._needs:
            for part in module.modules():
                self._find_need(part)
        self._reader_hooks = self._reader_hooks or [
            module.register_state_dict_pre_hook(self._before_state),
            module.register_load_state_dict_pre_hook(self._before_state),
            *(
                _MethodPatch(module, name, self._wait_for_all)
                for name in _UNHOOKED_READERS
                if hasattr(module, name)
            ),
        ]

    def disarm(self) -> None:
        hook, self._forward_hook = self._forward_hook, None
        if hook is not None:
            hook.remove()
        # Within a state dict's hook, torch is looping over those hooks, so they stay until the
        # barrier is next disarmed.
        while self._reader_hooks and not self._is_in_reader_hook:
            self._reader_hooks.pop().remove()

    def _find_need(self, module: nn.Module) -> int:
        """Return how many of the job's tensors must have arrived before `module` may run."""
        if module not in self._needs:
            self._needs[module] = self._model.count_through(_tensors_read_by(module))
        return self._needs[module]

    def _before_forward(self, module: nn.Module, _: object) -> None:
        self._wait_for_first(self._find_need(module))

    def _before_state(self, *_: object) -> None:
        self._is_in_reader_hook = True
        try:
            self._wait_for_all()
        finally:
            self._is_in_reader_hook = False

    def _wait_for_all(self) -> None:
        self._wait_for_first(self._model.tensor_count)
        self.disarm()

    def _wait_for_first(self, tensors: int) -> None:
        if self.is_armed and tensors > self._arrived:
            self._wait_for(tensors)
            self._arrived = tensors


class _MethodPatch:
    """Replaces one method of one module, to call `before` first. `before` must remove the patch."""

    def __init__(self, module: nn.Module, name: str, before: Callable[[], None]) -> None:
        self._module = weakref.ref(module)
        self._name = name
        self._before = before
        # The module may have a patch already, such as another optimizer's.
        self._previous = vars(module).get(name)
        vars(module)[name] = self

    def __call__(self, *arguments: object, **keywords: object) -> object:
        self._before()
        return getattr(self._module(), self._name)(*arguments, **keywords)

    def remove(self) -> None:
        """Remove this patch, wherever it is in the module's chain of patches for the method."""
        if (module := self._module()) is None:
            return
        patch = vars(module).get(self._name)
        if patch is self and self._previous is None:
            del vars(module)[self._name]
        elif patch is self:
            vars(module)[self._name] = self._previous
        while isinstance(patch, _MethodPatch):
            if patch._previous is self:
                patch._previous = self._previous
            patch = patch._previous


def _tensors_read_by(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors that a module's own forward may read.

    torch's own modules, such as attention, may read a child's tensors without calling the child.
    """
    whole = not isinstance(module, nn.Sequential) and any(
        kind.__module__.startswith("torch.") and kind not in _CONTAINERS
        for kind in type(module).__mro__
    )
    yield from module.parameters(recurse=whole)
    yield from module.buffers(recurse=whole)
    for child in module.children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield from child.parameters()
