"""Reads small, plainly stored tensors without a plan.

Planning takes several times as long as reading a tensor of a few kilobytes, and some checkpoints
have tens of thousands of them. They are read into slabs here, and a slab is cast or sent to a
device as one array. The shortcut reports nothing itself: whatever looks wrong is left to the
planner and the executor, which name the cause.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..catalog import FILE, KIND, OFFSET, SIZE, Catalog
from ..core.crc import crc32c, mask
from ..core.dtypes import Array, HostArray, NumpyDType, after_cast
from ..core.errors import CheckpointError
from ..core.geometry import Shape
from ..devices.base import SLAB, Backend, Spec, nbytes
from ..devices.host import HOST
from .plan import SEGMENT_ALIGNMENT, Copy

_SMALL = 1 << 16
_MOST = 256  # tensors for one read
_RUN = 1 << 18  # bytes for one read, so that they are still in the cache when they are hashed


def read(catalog: Catalog, name: str, verify: bool) -> HostArray | None:
    """Return one tensor on the host, or None if it cannot take the shortcut."""
    rows, kinds, table = catalog.plains
    if (row := rows.get(name)) is None:
        return None
    kind, number, offset, size, checksum = table[row].tolist()
    if not 0 < size <= _SMALL or (file := catalog.files[number]).remote:
        return None
    shape, dtype = kinds[kind]
    array = np.empty(shape, dtype.numpy)
    try:
        file.read_into(offset, [array], size)
        if verify and checksum >= 0:
            return array if mask(crc32c(array, 0)) == checksum else None
        file.check_unchanged()
    except CheckpointError:
        return None
    return array


class Slab(NamedTuple):
    """Tensors of one dtype, in file order, and their places in a flat array."""

    names: list[str]
    shapes: list[Shape]
    table: HostArray  # their rows of `Plains.table`
    starts: HostArray  # in elements
    stored: Spec  # of the flat array
    result: Spec  # and after any cast

    @property
    def size(self) -> int:
        """The bytes to read."""
        return int(self.table[:, SIZE].sum())


def lay_out(
    catalog: Catalog, names: Collection[str], alignment: int, cast: NumpyDType | None
) -> tuple[list[Slab], list[str]]:
    """Return slabs for the tensors that can take the shortcut, and the names of the others."""
    if not catalog.files or catalog.files[0].remote or not catalog.plains.rows:
        return [], list(names)
    known, kinds, table = catalog.plains
    asked = np.fromiter(names, object, len(names))
    rows = np.fromiter(map(known.get, names, itertools.repeat(-1)), np.intp, len(names))
    small = (rows >= 0) & (table[rows, SIZE] > 0) & (table[rows, SIZE] <= _SMALL)
    if not small.any():
        return [], list(names)
    shapes = np.fromiter((shape for shape, _ in kinds), object, len(kinds))
    dtypes = np.array([id(dtype) for _, dtype in kinds])
    table = table[rows[small]]
    order = np.lexsort((table[:, OFFSET], table[:, FILE], dtypes[table[:, KIND]]))
    table, chosen = table[order], asked[small][order]
    slabs = []
    for run in _runs(dtypes[table[:, KIND]], np.cumsum(table[:, SIZE] + alignment) // SLAB):
        own = table[run]
        stored = kinds[own[0, KIND]][1].numpy
        result, counts = after_cast(stored, cast), own[:, SIZE] // stored.itemsize
        padded = counts + -counts % (alignment // result.itemsize)
        ends = np.cumsum(padded)
        specs = [((int(ends[-1]),), dtype) for dtype in (stored, result)]
        slabs.append(
            Slab(chosen[run].tolist(), shapes[own[:, KIND]].tolist(), own, ends - padded, *specs)
        )
    return slabs, asked[~small].tolist()


def load(
    catalog: Catalog,
    slabs: Sequence[Slab],
    flats: Sequence[Array],
    backend: Backend,
    verify: bool,
    tensors: dict[str, Array],
) -> list[str]:
    """Fill the flat arrays, and put views of them in `tensors`. Returns the names that failed."""
    failed: list[str] = []
    if not slabs:
        return failed
    sizes = [nbytes(slab.stored) + SEGMENT_ALIGNMENT for slab in slabs]
    with backend.lanes(1, max(*sizes, min(sum(sizes), backend.chunk_bytes))) as (lane,), lane:
        for slab, flat in zip(slabs, flats):
            direct = backend is HOST and slab.stored == slab.result
            (staged,) = [flat] if direct else HOST.allocate([slab.stored])
            failed += () if _fill(catalog, slab, staged, verify) else slab.names
            if not direct:
                lane.put(staged, [Copy(flat, staged.dtype, 0, None)])
            tensors.update(zip(slab.names, backend.views(flat, slab.shapes, slab.starts)))
    return failed


def unverified(catalog: Catalog) -> tuple[list[str], int]:
    """Verify what can take the shortcut. Returns the names that are left, and the bytes done."""
    slabs, names = lay_out(catalog, catalog.names, SEGMENT_ALIGNMENT, None)
    done = 0
    for slab in slabs:
        if _fill(catalog, slab, HOST.allocate([slab.stored])[0], verify=True):
            done += slab.size
        else:
            names += slab.names
    return names, done


def _fill(catalog: Catalog, slab: Slab, flat: HostArray, verify: bool) -> bool:
    _, numbers, offsets, sizes, checksums = slab.table.T
    starts, before = slab.starts * flat.itemsize, np.cumsum(sizes) - sizes
    parts = map(slice, starts.tolist(), (starts + sizes).tolist())
    buffers = list(map(flat.view(np.uint8).data.__getitem__, parts))
    verify = verify and checksums.max() >= 0
    found: list[int] = []
    try:
        for run in _runs(numbers, offsets - before, before // _RUN, np.arange(len(sizes)) // _MOST):
            first, last = run.start, run.stop - 1
            size = int(offsets[last] + sizes[last] - offsets[first])
            catalog.files[numbers[first]].read_into(int(offsets[first]), buffers[run], size)
            found += map(crc32c, buffers[run], itertools.repeat(0)) if verify else ()
        for number in set(numbers.tolist()):
            catalog.files[number].check_unchanged()
    except CheckpointError:
        return False
    return not verify or np.array_equal(mask(np.array(found, np.int64)), checksums)


def _runs(*keys: HostArray) -> Iterator[slice]:
    """Cut a sequence wherever one of the keys changes."""
    columns = np.array(keys)
    changes = np.flatnonzero((columns[:, 1:] != columns[:, :-1]).any(axis=0)) + 1
    return itertools.starmap(slice, itertools.pairwise([0, *changes.tolist(), columns.shape[1]]))
