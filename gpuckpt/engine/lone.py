"""A plan of one row, without its columns: one whole tensor that is stored as it is wanted.

Loops of single reads are common, and numpy's fixed costs in planning exceed many of those reads.
Whatever is unusual is left to the planner, which also names the faults.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..catalog import RAW, UNCHECKED, Catalog, Extent
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..devices import HOST
from .checksums import Hashed, joined
from .crew import Crew


def read_alone(catalog: Catalog, row: int, verify: bool) -> HostArray | None:
    """Return a tensor on the host, or None if it takes a plan."""
    kind = catalog.kind_at(row)
    if not (size := kind.plain_size):
        return None
    try:
        extent, offset, stored, form = catalog.piece(row, 0)
        file, limits = extent.file, HOST.limits
        if form is not RAW or stored != size or extent.codec.inflate or file.request_bytes:
            return None
        if not 0 <= extent.offset <= file.size - extent.size or extent.size - size > limits.chunk:
            return None
        checked, spec = verify and extent.checksum != UNCHECKED, (kind.shape, kind.dtype.numpy)
        if extent.size == size < limits.alone:
            array: HostArray = np.empty(*spec)
            file.read_into(extent.offset, [array], size)
            if checked:
                extent.judge(extent.codec.crc.update(array, 0))
        else:
            (array,), _ = HOST.empty([spec])
            _read_in_parts(extent, offset, array.reshape(-1).view(np.uint8), checked)
        if not checked:
            file.check_unchanged()
    except CheckpointError as error:
        raise error.at(catalog.path, catalog.listing[row]) from None
    return array


def _read_in_parts(extent: Extent, offset: int, data: HostArray, checked: bool) -> None:
    limits = HOST.limits
    lanes = limits.lanes_for(data.size)
    step = limits.chunk // 2 if data.size < lanes * limits.chunk else limits.chunk
    parts = [(offset + at, data[at : at + step]) for at in range(0, data.size, step)]
    if checked:
        around = [(0, offset), (offset + data.size, extent.size - offset - data.size)]
        parts += [(start, np.empty(size, np.uint8)) for start, size in around if size]
    found: list[Hashed] = []
    with Crew() as crew:
        work = partial(_work, crew, extent, iter(parts), found if checked else None)
        crew.start(work, lanes - 1)
        work(lanes)
    if checked:
        extent.judge(joined(extent, found).crc)


def _work(
    crew: Crew,
    extent: Extent,
    parts: Iterator[tuple[int, HostArray]],
    found: list[Hashed] | None,
    number: int,
) -> None:
    for start, buffer in parts:
        if crew.error:
            return
        extent.file.read_into(extent.offset + start, [buffer], buffer.size)
        if found is not None:
            found.append(Hashed(start, buffer.size, extent.codec.crc.update(buffer, 0)))
