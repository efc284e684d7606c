"""`save`: arrays as a writer's sources."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .. import devices
from ..catalog.sources import Source
from ..core import dtypes, geometry
from ..core.dtypes import Array, DType, HostArray, NumpyDType
from ..core.geometry import Box
from ..engine import Progress
from ..formats.metadata import checked
from .checkpoint import Path
from .writing import Writer


def save(
    path: Path,
    tensors: Mapping[str, Any],
    format: str | None = None,
    *,
    partitions: Mapping[str, Sequence[int]] | None = None,
    shards: int = 1,
    overwrite: bool = False,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write numpy or CuPy arrays as a checkpoint.

    >>> gpuckpt.save("out/model.ckpt", {"emb": emb}, partitions={"emb": (4, 1)}, shards=2)

    `format` is "tf" (V2), "tf-v1" or "safetensors"; by default it is the last if the path ends in
    `.safetensors`, and else the first. `partitions` gives a tensor's number of parts along each
    axis, and `shards` the number of data files. Only safetensors holds `metadata`.
    """
    writer = Writer(path, format, shards, overwrite)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors maps names to arrays, so it cannot be a {type(tensors).__name__}")
    sources = [source_of(name, value) for name, value in tensors.items()]
    metadata = {} if metadata is None else checked(metadata)
    writer.write(sources, partitions or {}, metadata, progress)


def source_of(name: str, value: Any) -> Source:
    """Wrap an array, or what numpy makes an array of, for a writer."""
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
    is_numpy = type(value) is np.ndarray
    if not is_numpy and isinstance(value, Mapping):
        raise TypeError(f"tensor {name!r} is a mapping; give each array in it a name of its own")
    try:
        array = value if is_numpy else _as_array(value)
        dtype = dtypes.from_numpy(array.dtype)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"tensor {name!r}: {error}") from None
    is_ready = type(array) is np.ndarray and _is_stored_as_held(array.dtype)
    flat = array.ravel() if is_ready and array.flags.c_contiguous else None
    return Source(name, array.shape, dtype, partial(_fetch, name, array, dtype), None, flat)


def _as_array(value: Any) -> Array:
    if devices.is_cupy(value):
        return value
    array = np.asarray(value)
    # numpy's own string types would drop trailing NUL bytes.
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


@cache
def _is_stored_as_held(held: NumpyDType) -> bool:
    stored = dtypes.from_numpy(held)
    return held == stored.numpy and not (stored.bits or held.hasobject)


def _fetch(name: str, array: Array, dtype: DType, box: Box) -> HostArray:
    whole = geometry.shape_of(box) == array.shape
    block = devices.owner(array).fetch(array if whole else array[geometry.as_slices(box)])
    if not dtype.numpy.hasobject:
        return block.astype(dtype.numpy, copy=False)  # little-endian
    items = block.reshape(-1).tolist()
    if not all(isinstance(item, bytes | str) for item in items):
        raise TypeError(f"tensor {name!r}: an object array may hold only bytes and str")
    return np.fromiter((s.encode() if isinstance(s, str) else s for s in items), object, len(items))
