"""Where requests end: new arrays, or the caller's own once they are checked."""

from collections.abc import Sequence

import numpy as np

from . import backends
from .backends.base import Backend, Spec
from .backends.host import HOST
from .catalog import Entry
from .dtypes import Array, NumpyDType, is_float
from .errors import MismatchError
from .geometry import Shape
from .plan import Plan, Request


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
        backend = HOST if request[1] is None else backends.owner(request[1])
        shares.setdefault(backend, []).append(request)
    return [(backend, Plan(share, verify)) for backend, share in shares.items()]


def check_writable(out: Array) -> None:
    """Raise unless every element of `out` is memory of its own that can be written."""
    if backends.owner(out) is HOST and not out.flags.writeable:
        raise ValueError("the destination is read-only")
    reach = out.dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape)):
        if size > 1 and stride < reach and out.size:
            raise ValueError("elements of the destination share memory, as in a broadcast view")
        reach += (size - 1) * stride


def check_fits(entry: Entry, shape: Shape, out_shape: Shape, out_dtype: NumpyDType) -> None:
    """Raise unless `shape` elements of a stored tensor can go into such a destination."""
    stored = entry.dtype.numpy
    if out_shape != shape:
        hint = "; it matches if transposed" if out_shape == shape[::-1] else ""
        cause = f"shape {list(shape)} does not fit the destination's {list(out_shape)}{hint}"
        raise MismatchError(cause, tensor=entry.name)
    if stored != out_dtype and not (is_float(stored) and is_float(out_dtype)):
        cause = f"{entry.dtype.name} is not cast to the destination's {out_dtype}"
        raise MismatchError(cause, tensor=entry.name)
