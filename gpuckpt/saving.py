"""`save`: checks the arguments, shares the tensors out over files, and calls a format's writer."""

import heapq
import math
import operator
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import backends, dtypes, geometry
from .catalog import encode_name
from .checkpoint import Path
from .dtypes import Array, DType, HostArray
from .errors import suggest
from .execute import Progress
from .files import File
from .formats import v1, v2
from .formats.names import DATA, MAX_SHARDS, SHARD, data_paths, shard_paths
from .formats.table import is_table
from .geometry import Box, Shape
from .output import Output
from .sources import Source


def save(
    path: Path,
    tensors: Mapping[str, Any],
    format: str | None = None,
    *,
    partitions: Mapping[str, Sequence[int]] | None = None,
    shards: int = 1,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write numpy or CuPy arrays as a checkpoint that TensorFlow can read.

    >>> gpuckpt.save("out/model.ckpt", {"emb": emb}, partitions={"emb": (4, 1)}, shards=2)

    `format` is "tf" (V2, the default) or "tf-v1". `partitions` gives a tensor's number of parts
    along each axis, and `shards` the number of data files.
    """
    sources = [source_of(name, value) for name, value in tensors.items()]
    write(
        os.path.expanduser(os.fsdecode(path)),
        sources,
        format,
        partitions,
        shards,
        overwrite,
        progress,
    )


def write(
    path: str,
    sources: Sequence[Source],
    format: str | None,
    partitions: Mapping[str, Sequence[int]] | None,
    shards: int,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    format = "tf" if format is None else format
    if format not in ("tf", "tf-v1"):
        raise ValueError(f"format must be 'tf' or 'tf-v1', not {format!r}")
    if not 1 <= operator.index(shards) <= MAX_SHARDS:
        raise ValueError(f"shards must be from 1 to {MAX_SHARDS}, not {shards}")
    if not os.path.basename(path) or os.path.isdir(path):
        raise ValueError(
            f"{path!r} is a folder; add a prefix, as in {os.path.join(path, 'model')!r}"
        )
    if path.endswith(".index") or DATA.fullmatch(path) or SHARD.fullmatch(path):
        raise ValueError(f"{path!r} is named like one file of a checkpoint; give the prefix alone")
    for source in sources:
        if format == "tf-v1" and source.dtype.name not in v1.WRITABLE:
            raise ValueError(f"tensor {source.name!r}: V1 has no {source.dtype.name}; use 'tf'")
    if progress:
        sources = _counting(sources, progress)
    shares = _share_out(sources, partitions or {}, shards)
    single_v1 = format == "tf-v1" and shards == 1
    with Output(path, partial(_existing, path, single_v1), overwrite) as output:
        if format == "tf-v1":
            for file, share in zip([path] if single_v1 else shard_paths(path, shards), shares):
                with output.create(file) as out:
                    v1.write_shard(out, share)
            return
        placed = []
        for shard, (file, share) in enumerate(zip(data_paths(path, shards), shares)):
            with output.create(file) as out:
                placed += v2.write_data(out, shard, share)
        with output.create(path + ".index") as out:
            v2.write_index(out, shards, placed)


def source_of(name: str, value: Any) -> Source:
    """Wrap an array, or what numpy makes an array of, for a writer."""
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
    if not name or encode_name(name)[0] == 0:
        raise ValueError(f"{name!r} cannot be a name: such keys hold a checkpoint's own records")
    if not backends.is_cupy(value):
        # numpy's own string types would drop trailing NUL bytes.
        value = np.asarray(value, object if isinstance(value, bytes | str) else None)
    try:
        dtype = dtypes.from_numpy(value.dtype)
    except TypeError as error:
        raise TypeError(f"tensor {name!r}: {error}") from None
    return Source(name, value.shape, dtype, partial(_fetch, name, value, dtype))


def _fetch(name: str, array: Array, dtype: DType, box: Box) -> HostArray:
    block = backends.owner(array).fetch(array[geometry.as_slices(box)] if box else array)
    if not dtype.numpy.hasobject:
        return block.astype(dtype.numpy, copy=False)  # little-endian
    items = block.reshape(-1).tolist()
    if not all(isinstance(item, bytes | str) for item in items):
        raise TypeError(f"tensor {name!r}: an object array may hold only bytes and str")
    return np.fromiter((s.encode() if isinstance(s, str) else s for s in items), object, len(items))


def _counting(sources: Sequence[Source], progress: Progress) -> list[Source]:
    total = sum(math.prod(source.shape) * source.dtype.numpy.itemsize for source in sources)
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    return [source._replace(advance=advance) for source in sources]


def _share_out(
    sources: Sequence[Source], partitions: Mapping[str, Sequence[int]], shards: int
) -> list[list[tuple[Source, Box]]]:
    """Cut the tensors, and give each part to the shard that has the fewest bytes so far."""
    names = {source.name for source in sources}
    for name in partitions:
        if name not in names:
            raise ValueError(f"partitions names {name!r}, which is not saved{suggest(name, names)}")
    shares: list[list[tuple[Source, Box]]] = [[] for _ in range(shards)]
    loads = [(0, shard) for shard in range(shards)]
    for source in sources:
        boxes = [geometry.whole(source.shape)]
        if source.name in partitions:
            boxes = list(geometry.grid(source.shape, _parts(source, partitions[source.name])))
        for box in boxes:
            load, shard = loads[0]
            shares[shard].append((source, box))
            size = geometry.volume(box) * source.dtype.numpy.itemsize
            heapq.heapreplace(loads, (load + size, shard))
    return shares


def _parts(source: Source, counts: Sequence[int]) -> Shape:
    parts = tuple(map(operator.index, counts))
    if len(parts) != len(source.shape) or not all(
        1 <= count <= max(size, 1) for count, size in zip(parts, source.shape)
    ):
        shape = list(source.shape)
        raise ValueError(f"tensor {source.name!r}: shape {shape} cannot be cut into {parts} parts")
    return parts


def _existing(prefix: str, single_v1: bool) -> list[str]:
    """List the files of any checkpoint at `prefix`, since one left over could hide the new one."""
    folder, name = os.path.split(prefix)
    found = [prefix + ".index"] if os.path.lexists(prefix + ".index") else []
    if os.path.lexists(prefix) and (single_v1 or is_table(File(prefix))):
        found.insert(0, prefix)  # before the index, or it would show again when that goes
    for other in sorted(os.listdir(folder or ".")):
        if (match := DATA.fullmatch(other) or SHARD.fullmatch(other)) and match[1] == name:
            found.append(os.path.join(folder, other))
    return found
