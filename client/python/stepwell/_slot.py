"""One tensor of the model, as the dense, row-major memory that the library works on."""

import ctypes
import zlib

import torch
from torch import Tensor

from stepwell._errors import Invalid, Unsupported
from stepwell._names import Named

DTYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.float64: 4,
    torch.int64: 5,
    torch.int32: 6,
    torch.int16: 7,
    torch.int8: 8,
    torch.uint8: 9,
    torch.bool: 10,
}
WIRE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHECKSUM_CHUNK_ELEMENTS = 2**20


class Slot:
    """A parameter or a buffer."""

    def __init__(self, index: int, named: Named, device: torch.device, *, is_buffer: bool) -> None:
        self.index = index
        self.name, self.aliases, self.find = named
        self.is_buffer = is_buffer
        tensor = _check_supported(self.name, self.find())
        if tensor.device != device:
            raise Unsupported(
                f"{self.name} is on {tensor.device} but the model's first tensor is on {device}, "
                "and a trainer has one device; move the whole model with model.to(), or give each "
                "device's part an optimizer and a job of its own"
            )
        self.device = device
        self.shape = tensor.shape
        self.elements = tensor.numel()
        self.dtype = tensor.dtype
        self.stored_dtype = tensor.dtype if is_buffer else torch.float32
        self.bind()

    def check(self) -> Tensor:
        """Return the tensor, if it is still of the kind that the job was told of."""
        tensor = _check_supported(self.name, self.find())
        if tensor.device != self.device:
            raise Invalid(
                f"{self.name} was on {self.device} at set-up and is now on {tensor.device}; move "
                "the model before making the optimizer"
            )
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            raise Invalid(
                f"{self.name} was {self.dtype} {list(self.shape)} at set-up and is now "
                f"{tensor.dtype} {list(tensor.shape)}; convert the model before making the "
                "optimizer, and register a buffer that changes shape with persistent=False"
            )
        return tensor

    def bind(self) -> None:
        """Make `dense` hold the tensor's present values: its own memory if possible, or a copy."""
        self.tensor = tensor = self.check()
        self.address = tensor.data_ptr()
        self.staged = not tensor.is_contiguous()
        # An alias keeps the memory alive even if the tensor's `.data` is replaced.
        self.dense = tensor.detach().contiguous()

    def checksum(self) -> int:
        """Return a checksum of `dense`, which takes no second copy of it."""
        checksum = 0
        for chunk in self.dense.view(-1).split(_CHECKSUM_CHUNK_ELEMENTS):
            host = chunk.cpu()
            checksum = zlib.crc32(ctypes.string_at(host.data_ptr(), host.nbytes), checksum)
        return checksum

    def can_move(self) -> bool:
        """Whether the tensor is all of its memory, and no alias would be left behind there."""
        storage = self.tensor.untyped_storage()
        whole = not self.staged and 0 < self.tensor.nbytes == storage.nbytes()
        # The three are the tensor, `dense` and `storage`.
        return (
            whole and not storage.is_shared() and torch._C._storage_Use_Count(storage._cdata) == 3
        )

    def move(self, buffer: object) -> None:
        """Keep the tensor's values in `buffer` from now on. It then needs binding."""
        place = torch.frombuffer(buffer, dtype=self.dtype).view(self.shape)
        self.tensor.data = place.copy_(self.dense)

    def is_bound(self) -> bool:
        """Whether `dense` is still the tensor's own memory."""
        tensor = self.find()
        return tensor is self.tensor and tensor.data_ptr() == self.address and not self.staged

    def unstage(self) -> None:
        """Copy what the library wrote into a tensor that is not row-major."""
        copy_into(self.tensor, self.dense)
        if self.dense.is_cuda:
            # Once freed, `dense` could be reused on the stream that made it before this copy ran.
            self.dense.record_stream(torch.cuda.current_stream(self.device))

    def dense_gradient(self, gradient: Tensor) -> Tensor:
        """Return `gradient` in the form that the library reads.

        On a GPU a copy is made, read and freed on the one current stream, so it needs no fence.
        """
        if gradient.layout is not torch.strided:
            raise Unsupported(
                f"{self.name} has a sparse gradient, and the shards take dense ones; "
                "use sparse=False in its module"
            )
        if gradient.dtype is not self.dtype or gradient.numel() != self.elements:
            raise Unsupported(
                f"{self.name} is {self.dtype} {list(self.shape)} but its gradient is "
                f"{gradient.dtype} {list(gradient.shape)}; give it one of its own type and shape"
            )
        if gradient.device != self.device:
            raise Invalid(
                f"{self.name} is on {self.device} but its gradient is on {gradient.device}; keep "
                "the two together"
            )
        return gradient if gradient.is_contiguous() else gradient.contiguous()


def copy_into(tensor: Tensor, source: Tensor) -> None:
    """Write through `.data`, which leaves the version alone, as the library's own writes do."""
    target = tensor.data
    if not tensor.requires_grad:
        # A constant that was made by `expand` repeats its elements, which copy_ refuses.
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target, source = target[once], source[once]
    target.copy_(source)


def check_dense(name: str, tensor: Tensor | None) -> Tensor:
    """Return the tensor, if its elements exist and are in one array."""
    if tensor is None:
        raise Invalid(f"the buffer {name} is gone; keep it, or register it with persistent=False")
    if torch.nn.parameter.is_lazy(tensor):
        raise Invalid(f"{name} has no shape yet; run the model once before Stepwell sees it")
    if tensor.is_meta:
        raise Unsupported(
            f"{name} is on {tensor.device}, so it has no memory; give it some, as with "
            "model.to_empty(), on the CPU or on a CUDA device"
        )
    # By its attribute, because importing the class is slow and needs torch.distributed.
    if hasattr(tensor, "device_mesh"):
        raise Unsupported(
            f"{name} is a DTensor, and a trainer needs the whole of each tensor; leave out "
            "fully_shard and parallelize_module, as the shards already divide the optimizer's "
            "state, or keep FSDP if the model does not fit on one device"
        )
    if tensor.layout is not torch.strided or has_own_storage_scheme(tensor):
        raise Unsupported(
            f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, whose elements are "
            "not in one array; give every trainer a whole, dense copy of the model"
        )
    return tensor


def _check_supported(name: str, tensor: Tensor | None) -> Tensor:
    tensor = check_dense(name, tensor)
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unsupported(
            f"{name} is on {tensor.device}, which Stepwell cannot reach; move the model to the CPU "
            "or to a CUDA device"
        )
    if tensor.dtype not in DTYPES:
        raise Unsupported(
            f"{name} is {tensor.dtype}, which the shards cannot store; use float32, bfloat16 or "
            "float16 or, for a buffer, register it with persistent=False"
        )
    return tensor


def has_own_storage_scheme(tensor: Tensor) -> bool:
    """True of DTensor and its like, whose data_ptr() does not lead to their elements."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
