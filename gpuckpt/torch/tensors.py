"""Torch tensors as the engine's arrays, and back."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from .. import devices
from ..core import aliasing, dtypes, geometry
from ..core.dtypes import Array, HostArray, NumpyDType
from ..core.errors import DeviceError
from ..devices.host import HOST

Device = str | torch.device

# torch has names for the types under 8 bits, but no layout for them that matches.
TORCH_TYPES: dict[str, torch.dtype] = {
    dtype.name: getattr(torch, dtype.name)
    for dtype in dtypes.TABLE
    if not dtype.bits and not dtype.held_as and hasattr(torch, dtype.name)
}
NAMES = {torch_type: name for name, torch_type in TORCH_TYPES.items()}


def choose_device(device: Device) -> torch.device:
    name = devices.forced() if device == "auto" else str(device)
    if name == "auto":
        usable = torch.cuda.is_available() and devices.choose(name).name != "cpu"
        name = "cuda" if usable else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} has no usable CUDA device")
    name = f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name
    return torch.device(devices.choose(name).name)


def memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def identity(tensor: torch.Tensor) -> Hashable:
    """Return what is equal for tied tensors, also for meta and empty ones."""
    return memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def numpy_type(tensor: Any, name: str) -> NumpyDType:
    """Return a tensor's dtype, or raise if its memory is not simply its elements."""
    kind = type(tensor)
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"{name!r} must be an initialised tensor, not {kind.__name__}")
    if (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.dtype not in NAMES
        or tensor.device.type not in ("cpu", "cuda", "meta")
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        details = f"{kind.__name__}, {tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise TypeError(f"{name!r} is not a plain, dense CPU or CUDA tensor ({details})")
    return dtypes.BY_NAME[NAMES[tensor.dtype]].numpy


def view(tensor: torch.Tensor) -> Array:
    """Return a numpy or CuPy array over a tensor's memory."""
    dtype = dtypes.BY_NAME[NAMES[tensor.dtype]].numpy
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    span = geometry.span(tuple(tensor.shape), strides, dtype.itemsize) if tensor.numel() else 0
    if span and tensor.storage_offset() * dtype.itemsize + span > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's storage has been freed or shrunk")
    if not tensor.is_cuda:
        if not span:
            return np.empty(tuple(tensor.shape), dtype)
        # `Tensor.numpy` would fix the storage's size for good, and FSDP resizes it.
        layout = tuple(tensor.shape), strides, dtype.itemsize
        return aliasing.over(tensor.data_ptr(), *layout, tensor).view(dtype)
    devices.choose(str(tensor.device))  # says why, if CuPy cannot use it
    from ..devices.cuda import borrow

    return borrow(
        tensor, tensor.device.index, tensor.data_ptr(), tuple(tensor.shape), dtype, strides
    )


def from_host(array: HostArray) -> Any:
    torch_type = TORCH_TYPES.get(dtypes.from_numpy(array.dtype).name)
    if torch_type is None:
        return array
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    # numpy and torch do not exchange bfloat16 or float8, so those cross as integers.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_type)


def empty(shape: geometry.Shape, dtype: NumpyDType, device: torch.device) -> Any:
    if device.type == "cpu":  # on huge pages, which torch's allocator does not ask for
        return from_host(*HOST.allocate([(shape, dtype)]))
    return torch.empty(shape, dtype=TORCH_TYPES[dtypes.from_numpy(dtype).name], device=device)
