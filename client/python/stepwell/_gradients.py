"""Follows each `.grad` from backward to the step, at no cost unless the script touches it.

A gradient is *watched* by giving it a subclass of Tensor, which hears of the first operation on it,
`.data` included, and then turns back into a plain tensor. That has three uses.

- A clip is applied on the shards, to gradients that have gone there already. `.grad` is multiplied
  only if the script looks at it, or adds to it. If the script changes it, the clip is withdrawn
  from the shards, and the step pushes `.grad` as it then is.
- A gradient is copied before the script's first edit, so that the ranks can compare their edits.
- If the script looks at the gradients, the ranks compare what it does next: which gradients it
  drops, and on which weights it makes another pass.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell import _torch
from stepwell._comparison import Ranks, Topic
from stepwell._device import uncompiled
from stepwell._dropped_gradients import Drops
from stepwell._errors import Invalid
from stepwell._gradient_edits import BeforeAndAfter, GradientEdits
from stepwell._model import Model
from stepwell._perturbations import Perturbations
from stepwell._slot import Slot, as_stored, from_stored

# These read no element, and give no way to write one.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_sparse", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous),
}
# These read the elements, as logging does, and return nothing that could become a gradient.
_REDUCTIONS = {
    *(getattr(owner, name) for owner in (Tensor, torch) for name in ("norm", "isfinite", "isnan")),
    *(torch.linalg.vector_norm, torch.linalg.norm, _torch.foreach_norm),
}
_WATCHERS = "stepwell_watchers"


class WatchedGradient(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _run_watched(func, args, kwargs or {})


@uncompiled
def _run_watched(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.ignoring_subclasses():
        if func not in _METADATA:
            for tensor in _find_watched([*args, *kwargs.values()]):
                for slot, find_owner in vars(tensor)[_WATCHERS].items():
                    if (owner := find_owner()) is None:
                        _stop_watching(tensor)
                    else:
                        owner.hear_operation(slot, tensor, only_reads=func in _REDUCTIONS)
        return func(*args, **kwargs)


def _find_watched(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if type(value) is WatchedGradient:
            yield value
        elif isinstance(value, list | tuple):
            yield from _find_watched(value)


def _stop_watching(gradient: Tensor | None) -> None:
    if gradient is not None and type(gradient) is WatchedGradient:
        gradient.__class__ = Tensor  # type: ignore[assignment]
        del vars(gradient)[_WATCHERS]


class _Copy(NamedTuple):
    """A gradient as it was at the script's first operation on it."""

    values: Tensor
    factors: list[float]
    """By which a clip or a GradScaler has multiplied the gradient since."""

    def unedited(self) -> Tensor:
        return functools.reduce(torch.mul, self.factors, self.values)


class Gradients:
    _latest_backward = -1
    """The last backward pass that any job of this process has heard of."""

    def __init__(
        self,
        model: Model,
        ranks: Ranks,
        discard: Callable[[], None],
        is_in_no_sync: Callable[[], bool],
    ) -> None:
        """`discard` takes back from the shards whatever has gone ahead of the step."""
        self._model = model
        self._ranks = ranks
        self._discard = discard
        self._is_in_no_sync = is_in_no_sync
        self._find_self = weakref.ref(self)
        self.is_averaged = False
        """Whether the gradients of backward passes are to be averaged with other ranks'."""
        self._is_unscaling = False
        self._hooks: list[RemovableHandle] = []
        self._hooked: object = None
        self._backward = -1
        # Whether `.grad` holds what backward made on this rank, so that edits must be compared.
        self._is_from_backward = False
        self._copies: dict[Slot, _Copy] = {}
        # The first edits between two backward passes of this step. Only those are compared, since
        # that takes two more copies of the gradients.
        self._earlier_edits: GradientEdits | None = None
        self.drops = Drops(model, ranks)
        self._perturbations = Perturbations(model, ranks)
        # The latest backward pass at the time of the last step, if that step used its gradients.
        self._backward_at_step: int | None = None
        # The tensors that gradients are views of, by their ids.
        self._watched_bases: dict[int, Tensor] = {}
        # From a step's first clip on: each gradient that the shards have, with its version.
        self._sent: dict[Slot, tuple[Tensor | None, int]] | None = None
        # The factors of torch's clips that `.grad` has yet to be multiplied by.
        self._owed: dict[Slot, tuple[weakref.ref[Tensor], float]] = {}
        # The factor of the optimizer's own clips, which leave `.grad` as it is.
        self.hidden_factor = 1.0
        self._means: dict[Slot, weakref.ref[Tensor] | None] = {}
        self.means_are_finite = True
        """Whether every rank's gradient was, in the reduces since the last backward pass."""

    @property
    def are_sent(self) -> bool:
        return self._sent is not None

    @property
    def are_used(self) -> bool:
        """Whether `.grad` still holds the gradients of the last step."""
        gradients = (slot.tensor.grad for slot in self._model.trained)
        is_latest = self._backward_at_step == Gradients._latest_backward
        return is_latest and any(gradient is not None for gradient in gradients)

    # ---- Backward passes

    def hook(self) -> None:
        """See that backward passes are heard of, if that matters. Call after a change of groups."""
        if self._hooked is self._model.trained or not (self.is_averaged or self.are_sent):
            return
        self.unhook()
        self._hooked = self._model.trained
        # Weak, or the model would keep all of this alive.
        self._hooks = [
            slot.tensor.register_hook(
                functools.partial(_hear_backward, self._find_self, slot.index)
            )
            for slot in self._model.trained
            if slot.tensor.requires_grad
        ]

    def unhook(self) -> None:
        self._hooked = None
        while self._hooks:
            self._hooks.pop().remove()

    def hear_backward(self, index: int) -> None:
        """Called before backward adds to the gradient of the parameter with this index."""
        if self._backward == (backward := _torch.current_backward()):
            return
        self._backward = Gradients._latest_backward = backward
        if self.drops.made and self._copies:
            self._perturbations.hear_pass(self._copies)
            if not self.drops.were_zeroed:
                self._keep_edits()
        self.drops.count(before_step=False)
        self.drops.begin_pass([])
        follows_a_pass, self._is_from_backward = self._is_from_backward, False
        self.withdraw()
        self._copies.clear()
        self._means.clear()
        if self.is_averaged:
            parameter = self._model.parameters[index].tensor
            before = _identify(parameter.grad)
            _torch.call_after_backward(
                # torch.autograd.grad runs the hooks too, but leaves `.grad` alone.
                lambda: self._end_backward(follows_a_pass or _identify(parameter.grad) != before)
            )

    def _end_backward(self, has_made_gradients: bool) -> None:
        if not has_made_gradients:
            return
        self._is_from_backward = True
        made = [slot for slot in self._model.trained if slot.tensor.grad is not None]
        self.drops.begin_pass([] if self._is_in_no_sync() else made)
        self._watch(made)
        learning = (slot for slot in self._model.untrained if slot.tensor.grad is not None)
        self._model.trained_elsewhere.update(learning)

    # ---- The script's operations

    def _watch(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            gradient = slot.tensor.grad
            if type(gradient) is not Tensor:
                continue
            # A script may keep all its gradients in one flat tensor, and work on that.
            base = _torch.base_of(gradient)
            if base is not None and type(base) in (Tensor, WatchedGradient):
                vars(base).setdefault(_WATCHERS, {})[slot] = self._find_self
                base.__class__ = WatchedGradient
                self._watched_bases[id(base)] = base
            vars(gradient)[_WATCHERS] = {slot: self._find_self}
            gradient.__class__ = WatchedGradient

    def hear_operation(self, slot: Slot, tensor: Tensor, *, only_reads: bool = False) -> None:
        """`tensor` is a gradient of the parameter, or the tensor that its gradient is a view of."""
        if self._is_unscaling:
            return
        gradient = slot.tensor.grad
        if gradient is None or _torch.base_of(gradient) is not tensor:
            gradient = tensor
        self.drops.hear_read(slot, gradient)
        if only_reads and slot not in self._owed:
            return
        _stop_watching(tensor)
        _stop_watching(gradient)
        self._copy(slot, gradient)
        self._pay(slot)

    def _copy(self, slot: Slot, gradient: Tensor) -> None:
        is_kept = gradient is slot.tensor.grad and (self._is_from_backward or self.are_sent)
        if is_kept and slot not in self._copies and gradient.layout is torch.strided:
            self._copies[slot] = _Copy(gradient.detach().clone(), [])

    def _pay(self, slot: Slot) -> None:
        find_gradient, factor = self._owed.pop(slot, (None, 1.0))
        if find_gradient is not None and (gradient := find_gradient()) is not None:
            self._multiply(slot, gradient, factor)

    def _multiply(self, slot: Slot, gradient: Tensor, factor: float) -> None:
        with _torch.ignoring_subclasses(), torch.no_grad():
            gradient.mul_(factor)
        if slot in self._copies:
            self._copies[slot].factors.append(factor)

    @contextlib.contextmanager
    def unscaling(self, slots: Iterable[Slot], factor: Tensor) -> Iterator[None]:
        """Around a GradScaler's work. With a factor of 1 it only looks for an overflow."""
        if not self.are_sent or float(factor) != 1:
            self.withdraw()
        self._is_unscaling = True
        try:
            yield
        finally:
            self._is_unscaling = False
        for slot in self._copies.keys() & slots:
            self._copies[slot].factors.append(float(factor))

    def hear_zero_grad(self, set_to_none: bool) -> None:
        self._sent, self.hidden_factor, self._backward_at_step = None, 1.0, None
        self._earlier_edits = None
        self._owed.clear()
        self._means.clear()
        # The script may yet put back what it has made of the gradients, which is then an edit.
        if not self.drops.made:
            self._copies.clear()
        if not set_to_none:
            self.drops.were_zeroed = True
            self._stop_watching_all()

    # ---- Comparing the ranks

    def _before_and_after(self, slot: Slot) -> BeforeAndAfter | None:
        if (gradient := slot.tensor.grad) is None:
            return None
        with _torch.ignoring_subclasses():
            after = as_stored(slot.dense_gradient(gradient).detach()).view(-1)
        if slot in self._copies:
            return as_stored(self._copies[slot].unedited()).view(-1), after
        if slot in self._owed:
            after = after * self._owed[slot][1]
        return after, after

    def _find_edits(self) -> GradientEdits:
        return GradientEdits(self._copies, self._before_and_after)

    def _keep_edits(self) -> None:
        """Keep the edits for the step to compare, so that backward never waits for a rank."""
        if self._earlier_edits is None and (edits := self._find_edits()).changes:
            edits.keep(self._copies)
            self._earlier_edits = edits

    def check_edits(self) -> None:
        """Before the gradients leave: compare any edits, and withdraw the clips before them."""
        earlier, self._earlier_edits = self._earlier_edits, None
        self._perturbations.check()
        self.drops.check()
        if earlier is not None:
            earlier.compare(self._ranks, Topic.EARLIER_GRADIENTS, self._model.parameters)
        is_edited = False
        if self._copies and self._is_from_backward:
            edits = self._find_edits()
            is_edited = edits.compare(self._ranks, Topic.GRADIENTS, self._model.parameters)
        elif self._copies and self.are_sent:
            is_edited = bool(self._find_edits().changes)
        if not self.are_sent or is_edited or self._were_replaced():
            self.withdraw()

    def _were_replaced(self) -> bool:
        """Whether any has changed by a way that was not heard of."""
        assert self._sent is not None
        if self._sent.keys() != self._model.trained.keys():
            return True
        with _torch.ignoring_subclasses():
            for slot, (gradient, version) in self._sent.items():
                if slot.tensor.grad is not gradient:
                    return True
                if gradient is None or slot in self._copies:
                    continue
                if _torch.version(gradient) != version:
                    return True
        return False

    # ---- What the shards have

    def dense(self, slots: Iterable[Slot]) -> dict[Slot, Tensor]:
        """Return the gradients for the library: as they were sent, if they have been."""
        kept = self._copies if self.are_sent else {}
        with _torch.ignoring_subclasses():
            return {
                slot: slot.dense_gradient(kept[slot].values if slot in kept else gradient)
                for slot in slots
                if (gradient := slot.tensor.grad) is not None
            }

    def note_clip(self, slots: Collection[Slot] | None, factor: float) -> None:
        """Note that the shards will apply a factor. With no `slots`, it is the optimizer's own."""
        if self._sent is None:
            self._copies.clear()
            gradients = ((slot, slot.tensor.grad) for slot in self._model.trained)
            with _torch.ignoring_subclasses():
                self._sent = {s: (g, 0 if g is None else _torch.version(g)) for s, g in gradients}
            self._watch(self._model.trained)
            self.hook()
        if slots is None:
            self.hidden_factor *= factor
        elif factor != 1:
            for slot in slots:
                self._owe(slot, factor)

    def _owe(self, slot: Slot, factor: float) -> None:
        if (gradient := slot.tensor.grad) is None:
            return
        self._owed[slot] = weakref.ref(gradient), self._owed.get(slot, (None, 1.0))[1] * factor
        with _torch.ignoring_subclasses():
            # An operation on another view of the same tensor would not be heard.
            if type(gradient) is not WatchedGradient or _torch.base_of(gradient) is not None:
                _stop_watching(gradient)
                self._copy(slot, gradient)
                self._pay(slot)

    def withdraw(self) -> None:
        """Take any clips back from the shards, and apply them to `.grad`."""
        sent, self._sent = self._sent, None
        hidden_factor, self.hidden_factor = self.hidden_factor, 1.0
        if sent is not None:
            self._discard()
        for slot in list(self._owed):
            self._pay(slot)
        if sent is None or hidden_factor == 1:
            return
        if any(probe.after for probes in self._find_edits().changes.values() for probe in probes):
            self._copies.clear()
            raise Invalid(
                "the gradients were edited after the optimizer's clip_grad_norm_, which leaves "
                ".grad as it is, so that clip has been taken back; clip after the last edit, or "
                "use torch.nn.utils.clip_grad_norm_"
            )
        for slot, (gradient, _) in sent.items():
            if gradient is not None:
                self._multiply(slot, gradient, hidden_factor)

    def end_step(self) -> None:
        were_from_backward = self._is_from_backward and not self._means
        self.forget()
        self._backward_at_step = Gradients._latest_backward if were_from_backward else None

    def forget(self) -> None:
        """For when the shards have used the gradients, or dropped them."""
        self._sent, self.hidden_factor, self._is_from_backward = None, 1.0, False
        self._copies.clear()
        self._means.clear()
        self.forget_history()
        self._stop_watching_all()

    def forget_history(self) -> None:
        """For when what this rank has done since the last step is not to be compared."""
        self._earlier_edits = self._backward_at_step = None
        self.drops.forget()
        self._perturbations.forget()

    def forget_clips(self) -> None:
        """For gradients that are about to be replaced."""
        self._owed.clear()
        self.forget()

    def _stop_watching_all(self) -> None:
        if self._hooks:
            for slot in self._model.trained.keys() - self._owed.keys():
                _stop_watching(slot.tensor.grad)
        while self._watched_bases:
            _stop_watching(self._watched_bases.popitem()[1])

    # ---- Means

    def accept_means(
        self, asked: Iterable[Slot], means: Mapping[Slot, Tensor], *, is_finite: bool
    ) -> None:
        self.means_are_finite = is_finite and (self.means_are_finite or not self._means)
        self._earlier_edits = None
        for slot, mean in means.items():
            self._copies.pop(slot, None)
            parameter, values = slot.tensor, from_stored(mean, slot.dtype)
            _stop_watching(parameter.grad)
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.detach().copy_(values)
        for slot in (*asked, *means):
            gradient = slot.tensor.grad
            self._means[slot] = None if gradient is None else weakref.ref(gradient)

    def is_mean(self, slot: Slot) -> bool:
        """Whether `.grad` is what a reduce left there, and so the same on every rank."""
        if slot not in self._means:
            return False
        find_mean = self._means[slot]
        return slot.tensor.grad is (None if find_mean is None else find_mean())


def _identify(gradient: Tensor | None) -> tuple[int, int] | None:
    """Return a value that changes when backward adds to the gradient or replaces it."""
    with _torch.ignoring_subclasses():
        return None if gradient is None else (id(gradient), _torch.version(gradient))


def _hear_backward(find_gradients: "weakref.ref[Gradients]", index: int, _: Tensor) -> None:
    if (gradients := find_gradients()) is not None:
        gradients.hear_backward(index)
