"""Serves a loop that reads small tensors one by one, in name order, from loads of many."""

import contextlib
import itertools
import math

from ..api.checkpoint import Checkpoint, catalog_of
from ..catalog import Catalog, Kind
from ..core.columns import column, numbered
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError

_PERIOD = 32  # single reads, between two looks at how far the caller has moved
_NEAR = 4 * _PERIOD  # rows; a converter skips some, such as an optimizer's slots
_SMALL = 256 << 10
_MOST_BYTES = 8 << 20
_MOST_ROWS = 4096


class ReadAhead:
    """Threads that share one can cost each other a batch, but never get the same array."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._ready: dict[str, HostArray] = {}
        self._reads = self._row = 0

    def read(self, name: str) -> HostArray:
        catalog = catalog_of(self._checkpoint)
        if (array := self._ready.pop(name, None)) is not None:
            return array
        single: HostArray = self._checkpoint.read(name, device="cpu")
        self._reads += 1
        if self._reads % _PERIOD == 0:
            # Damage is reported only to a caller that asks for the damaged tensor.
            with contextlib.suppress(CheckpointError):
                self._follow(catalog, catalog.row(name))
        return single

    def _follow(self, catalog: Catalog, row: int) -> None:
        moved, self._row = row - self._row, row
        if 0 < moved <= _NEAR and len(names := _small_after(catalog, row)) >= _PERIOD:
            self._row = catalog.row(names[-1])
            self._ready = self._checkpoint.load(names, "cpu")


def _small_after(catalog: Catalog, row: int) -> list[str]:
    tensors, rows = catalog.tensors, slice(row + 1, row + 1 + _MOST_ROWS)
    kinds, kind = numbered(tensors.kind[rows].tolist())
    sizes = column(_size(tensors.kinds[number]) for number in kinds)[kind]
    is_small = (sizes > 0) & (sizes <= _SMALL)
    is_chosen = is_small & ((sizes * is_small).cumsum() <= _MOST_BYTES)
    return list(itertools.compress(catalog.listing[rows], is_chosen.tolist()))


def _size(kind: Kind) -> int:
    """Return a tensor's bytes, or 0 if it is faulty or its size is unknown, as that of strings."""
    dtype = kind.dtype.numpy
    return 0 if dtype.hasobject else math.prod(kind.shape) * dtype.itemsize
