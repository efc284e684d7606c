"""Torch's devices, dtypes and allocator, in the engine's terms."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from .. import devices
from ..api.loading import Home
from ..core import dtypes
from ..core.columns import Column, column
from ..core.dtypes import HostArray, NumpyDType
from ..core.errors import DeviceError, MismatchError
from ..devices import HOST
from ..devices.base import Allocator, Spec
from . import float4

Device = str | int | torch.device

# Of the types under 8 bits, torch has a layout only for float4, which crosses through `float4`.
TORCH_TYPES: dict[str, torch.dtype] = {
    dtype.name: getattr(torch, dtype.name)
    for dtype in dtypes.TABLE
    if not dtype.bits and not dtype.held_as and hasattr(torch, dtype.name)
}
NAMES = {torch_type: name for name, torch_type in TORCH_TYPES.items()}
FLOATS = {TORCH_TYPES[name] for name in dtypes.FLOATS}
FLOAT4 = dtypes.BY_NAME["float4_e2m1fn"]


def choose_device(device: Device) -> torch.device:
    if type(device) is int:  # as everywhere in torch, a number means a GPU
        device = f"cuda:{device}"
    name = devices.forced() if device == "auto" else str(device)
    if name == "auto":
        usable = torch.cuda.is_available() and devices.choose(name) is not HOST
        name = "cuda" if usable else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} has no usable CUDA device")
    name = f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name
    return torch.device(devices.choose(name).name)


def engine_device(place: torch.device) -> devices.Device:
    return devices.choose(str(place) if place.type == "cuda" else "cpu")


class TorchAllocator(Allocator):
    """Takes results and staging from torch's cache, which may hold all of a GPU's free memory."""

    def __init__(self, place: torch.device) -> None:
        self._place = place

    def empty(self, specs: Sequence[Spec]) -> tuple[list[Any], Column]:
        place = self._place
        made = [torch.empty(shape, dtype=torch_type(dtype), device=place) for shape, dtype in specs]
        return made, column(tensor.data_ptr() for tensor in made)

    def stream(self) -> tuple[int, object]:
        stream = torch.cuda.current_stream(self._place)
        return stream.cuda_stream, stream


def allocators(places: Sequence[torch.device]) -> dict[devices.Device, Allocator]:
    """The host keeps its own allocator, since torch's does not ask for huge pages."""
    chosen = {engine_device(place): place for place in places}
    return {device: TorchAllocator(place) for device, place in chosen.items() if device is not HOST}


def home_of(device: Device) -> Home:
    """Say where results go. What torch has no dtype for stays on the host."""
    place = choose_device(device)
    chosen = engine_device(place)
    return Home(lambda dtype: chosen if torch_type(dtype) else HOST, allocators([place]))


def cast_of(dtype: torch.dtype | str | None) -> NumpyDType | None:
    return dtypes.cast_target(
        NAMES.get(dtype, str(dtype)) if isinstance(dtype, torch.dtype) else dtype
    )


def check_cast(stored: torch.Tensor, result: torch.Tensor, path: str, name: str) -> None:
    """Raise if torch's cast of a stored float has made a finite value infinite."""
    dtype = result.dtype
    narrows = dtype in FLOATS and torch.finfo(dtype).max < torch.finfo(stored.dtype).max
    if narrows and not result.is_meta and result.isinf().sum().item() > stored.isinf().sum().item():
        cause = f"a finite value is too large for {dtype}; allow_overflow=True makes it infinite"
        raise MismatchError(cause, path, name)


@cache
def torch_type(dtype: NumpyDType) -> torch.dtype | None:
    """Return the dtype in which torch allocates the engine's results."""
    stored = dtypes.from_numpy(dtype)
    return float4.UNPACKED if stored is FLOAT4 else TORCH_TYPES.get(stored.name)


def wrapped(result: Any) -> Any:
    """Return one of the engine's results as a tensor, if torch has a dtype for it."""
    if isinstance(result, torch.Tensor):
        return _packed(result.view(torch.uint8)) if result.dtype is float4.UNPACKED else result
    if (native := torch_type(result.dtype)) is None:
        return result
    array: HostArray = result
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    if native is float4.UNPACKED:
        return _packed(torch.from_numpy(array.view("u1")))
    # numpy and torch do not exchange bfloat16 or float8, so those cross as integers.
    return torch.from_numpy(array.view("i2" if array.itemsize == 2 else "i1")).view(native)


def _packed(values: torch.Tensor) -> Any:
    """float4 with an odd last axis has no form in torch, so it stays a numpy array."""
    if float4.can_pack(tuple(values.shape)):
        return float4.pack(values)
    return values.cpu().numpy().view(FLOAT4.numpy)


def unpacked(tensor: torch.Tensor) -> HostArray:
    """Return a `float4_e2m1fn_x2` tensor of any device as an array, its last axis doubled."""
    on_host = tensor.detach().view(torch.uint8).cpu()
    array: HostArray = float4.unpack(on_host).numpy().view(FLOAT4.numpy)
    return array
