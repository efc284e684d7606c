"""JAX's devices and allocator in the engine's terms, and results as JAX arrays.

On a GPU, results are JAX's own buffers, filled before anything else can see them. Foreign memory
would lie outside JAX's reserve, and XLA lets go of it without waiting for the work that reads it.
"""

import warnings
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from .. import devices
from ..core.columns import Column, column
from ..core.dtypes import HostArray, NumpyDType
from ..core.errors import DeviceError, MismatchError
from ..core.geometry import Shape
from ..devices import HOST
from ..devices.base import Allocator, Spec


def choose_device(device: Any) -> Any:
    if not isinstance(device, str):
        return device
    name = devices.forced() if device == "auto" else device
    if name == "auto":
        chosen = jax.default_device.value
        if chosen is None or isinstance(chosen, str):
            return jax.local_devices(backend=chosen)[0]
        return chosen
    if name == "cpu":
        return jax.local_devices(backend="cpu")[0]
    index = int(devices.choose(name).name.partition(":")[2])
    for candidate in jax.local_devices():
        if candidate.platform == "gpu" and candidate.local_hardware_id == index:
            return candidate
    raise DeviceError(f"JAX does not use cuda:{index}; it has {jax.local_devices()}")


def engine_device(place: Any) -> devices.Device:
    if place.platform != "gpu":
        return HOST
    try:
        return devices.choose(f"cuda:{place.local_hardware_id}")
    except DeviceError as error:
        warnings.warn(f"gpuckpt is loading through host memory: {error}", stacklevel=1)
        return HOST


def device_for(device: devices.Device, dtype: NumpyDType) -> devices.Device:
    """Return where to fill an array that is meant for `device`."""
    if dtype.hasobject or narrowed(dtype) != dtype:
        return HOST
    # XLA packs the types under 8 bits, and its GPU compiler knows only some of the float8 types.
    is_plain = dtype.isbuiltin == 1 or dtype.name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
    return device if is_plain else HOST


def narrowed(dtype: NumpyDType) -> NumpyDType:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@lru_cache(maxsize=1024)
def _maker(shape: Shape, dtype: NumpyDType, place: Any) -> Any:
    """The program only allocates, so XLA has no kernel to build for it."""
    empty = partial(jax.lax.empty, shape, dtype)
    return jax.jit(empty, out_shardings=make_single_device_sharding(place))


class JaxAllocator(Allocator):
    def __init__(self, place: Any) -> None:
        self._place = place

    def empty(self, specs: Sequence[Spec]) -> tuple[list[Any], Column]:
        with jax.set_mesh(None), jax.disable_jit(False):  # the caller's settings are for its model
            made = [_maker(shape, dtype, self._place)() for shape, dtype in specs]
        return made, addresses_of(made)


def addresses_of(arrays: Sequence[Any]) -> Column:
    """Wait for new arrays, since work that was queued earlier may still use their memory."""
    return column(array.block_until_ready().unsafe_buffer_pointer() for array in arrays)


def allocators(places: Iterable[tuple[Any, devices.Device]]) -> dict[devices.Device, Allocator]:
    """The host keeps its own allocator, whose huge pages JAX then adopts."""
    return {device: JaxAllocator(place) for place, device in places if device is not HOST}


def copy_of(values: Any, place: Any) -> Any:
    """Return a new, row-major array in a device's own memory."""
    home = make_single_device_sharding(place)
    with jax.set_mesh(None):
        return jax.jit(jax.numpy.copy, out_shardings=home)(jax.device_put(values, home))


def handed_over(results: Sequence[Any], places: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """Return the engine's results as JAX arrays. Strings stay numpy arrays."""
    home_of = cache(make_single_device_sharding)
    return [
        _adopted(_without_loss(array, name), home_of(place))
        if isinstance(array, np.ndarray) and not array.dtype.hasobject
        else array
        for array, place, name in zip(results, places, names)
    ]


def _adopted(array: HostArray, home: Any) -> Any:
    # `device_put` takes twice as long for each array. Neither copies on the CPU.
    return jax.make_array_from_callback(array.shape, home, lambda _: array)


def _without_loss(array: HostArray, name: str) -> HostArray:
    dtype = narrowed(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
        if np.array_equal(narrow, array, equal_nan=True):
            return narrow
    ask = ", or ask for float32" if array.dtype == np.float64 else ""
    raise MismatchError(
        f"JAX would narrow its {array.dtype} values to {dtype} and lose some; turn on "
        f"jax_enable_x64{ask}",
        tensor=name,
    )
