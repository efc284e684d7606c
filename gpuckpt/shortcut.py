"""Reads small, plainly stored tensors on the host without a plan.

Planning takes several times as long as reading a tensor of a few kilobytes, and some checkpoints
have tens of thousands of them. The shortcut reports nothing itself: whatever looks wrong is left
to the planner and the executor, which name the cause.
"""

import math
from collections.abc import Sequence

import numpy as np

from .backends.host import HOST
from .catalog import Catalog, Plain
from .crc import crc32c
from .dtypes import HostArray, NumpyDType, after_cast
from .errors import CheckpointError
from .files import File

_SMALL = 1 << 16
_MOST = 256  # tensors for one read
_RUN = 1 << 18  # bytes for one read, so that they are still in the cache when they are hashed


def find(catalog: Catalog, name: str, cast: NumpyDType | None) -> Plain | None:
    """Return a tensor's place if it can take the shortcut."""
    if plain := catalog.plain(name):
        shape, dtype, file, offset, size, _ = plain
        if (
            not file.remote
            and 0 < size == math.prod(shape) * dtype.itemsize <= _SMALL
            and 0 <= offset <= file.size - size
            and (cast is None or after_cast(dtype, cast) == dtype)
        ):
            return plain
    return None


def read(plain: Plain, verify: bool) -> HostArray | None:
    """Return one tensor, or None if anything is wrong."""
    shape, dtype, file, offset, size, checksum = plain
    array = np.empty(shape, dtype)
    return array if _fill(file, offset, offset + size, [array], [checksum], verify) else None


def read_many(plains: dict[str, Plain], verify: bool) -> dict[str, HostArray]:
    """Return all of the tensors, or none if anything is wrong."""
    names = sorted(plains, key=lambda name: plains[name][3])
    names.sort(key=lambda name: plains[name][2].path)
    ordered = [plains[name] for name in names]
    arrays = HOST.allocate([plain[:2] for plain in ordered])
    checksums = [plain[5] for plain in ordered]
    first = 0
    while first < len(ordered):
        file, start = ordered[first][2:4]
        stop, end = first, start
        for _, _, other, offset, size, _ in ordered[first : first + _MOST]:
            if offset != end or other is not file or end - start > _RUN:
                break
            stop, end = stop + 1, end + size
        if not _fill(file, start, end, arrays[first:stop], checksums[first:stop], verify):
            return {}
        first = stop
    return dict(zip(names, arrays))


def _fill(
    file: File,
    start: int,
    end: int,
    arrays: Sequence[HostArray],
    checksums: Sequence[int | None],
    verify: bool,
) -> bool:
    try:
        file.read_into(start, arrays, end - start)
        file.check_unchanged()
    except CheckpointError:
        return False
    if verify:
        for array, checksum in zip(arrays, checksums):
            if checksum is not None and crc32c(array, 0) != checksum:
                return False
    return True
