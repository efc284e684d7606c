"""Where requests end: new arrays, or the caller's own once they are checked."""

import contextlib
import warnings
from collections.abc import Sequence

import numpy as np

from .. import devices
from ..catalog import Entry
from ..core import geometry
from ..core.dtypes import Array, HostArray, NumpyDType, is_float
from ..core.errors import MismatchError
from ..devices.base import Backend, Spec
from ..devices.host import HOST
from .plan import Copy, Plan, Remapped, Request

_FILLED_AT_ONCE = 1 << 30  # bytes; the kernel counts a copy's units in 31 bits


def allocate(backend: Backend, specs: Sequence[Spec]) -> list[Array]:
    """Return new arrays on `backend`, except that strings and variants stay on the host."""
    if backend is HOST:
        return HOST.allocate(specs)
    arrays = iter(backend.allocate([spec for spec in specs if not spec[1].hasobject]))
    return [np.empty(*spec) if spec[1].hasobject else next(arrays) for spec in specs]


def plans(requests: Sequence[Request], verify: bool) -> list[tuple[Backend, Plan]]:
    """Sort requests by the device of their target, and plan each device's share."""
    shares: dict[Backend, list[Request]] = {}
    for request in requests:
        out = request[1].array if isinstance(request[1], Remapped) else request[1]
        shares.setdefault(HOST if out is None else devices.owner(out), []).append(request)
    return [(backend, Plan(share, verify)) for backend, share in shares.items()]


def scalar(value: complex, dtype: NumpyDType) -> HostArray | None:
    """Return `value` as one item of `dtype`, or None if that would do more than round it."""
    with contextlib.suppress(TypeError, ValueError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        item = np.array([value], dtype)
        rounded = "float" in dtype.name or dtype.kind == "c"
        if np.isfinite(item[0]) == np.isfinite(value) if rounded else item[0] == value:
            return None if dtype.hasobject else item
    return None


def fill(out: Array, item: HostArray) -> None:
    """Set every element, as a copy from a source whose strides are 0."""
    still = (0,) * out.ndim
    with devices.owner(out).lanes(1, item.itemsize) as (lane,), lane:
        for box in geometry.blocks(geometry.whole(out.shape), item.itemsize, _FILLED_AT_ONCE):
            lane.put(item, [Copy(out[(*geometry.as_slices(box), ...)], item.dtype, 0, still)])


def check_writable(out: Array, name: str) -> None:
    """Raise unless `out` is an array whose every element is writable memory of its own."""
    if not isinstance(out, np.ndarray) and not devices.is_cupy(out):
        raise TypeError(f"{name!r} must be a numpy or CuPy array, not {type(out).__name__}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{name!r} is read-only")
    if not out.flags.c_contiguous and geometry.self_overlapping(
        out.shape, out.strides, out.itemsize
    ):
        raise ValueError(f"elements of {name!r} share memory, as in a broadcast view")


def check_dtype(entry: Entry, dtype: NumpyDType) -> None:
    stored = entry.dtype.numpy
    if stored != dtype and not (is_float(stored) and is_float(dtype)):
        raise MismatchError(f"{entry.dtype.name} is not cast to the destination's {dtype}")
