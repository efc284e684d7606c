"""A tensor as the writers see it: something that yields its values in bounded blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core import geometry
from ..core.dtypes import DType, HostArray
from ..core.geometry import Box, Shape
from .stream import as_items

BLOCK_BYTES = 8 << 20


class Source(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    fetch: Callable[[Box], HostArray]  # gives a box as a contiguous array of `dtype`
    advance: Callable[[int], None] | None = None  # is told the bytes of each block
    flat: HostArray | None = None  # all the values, if they are at hand as a file holds them

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.numpy.itemsize

    def blocks(self, box: Box, limit: int = BLOCK_BYTES) -> Iterator[HostArray]:
        """Yield the elements of a box in row-major order, as flat arrays."""
        flat = self.flat
        is_whole = box == geometry.whole(self.shape)
        if is_whole and flat is not None and 0 < flat.nbytes <= limit and not self.advance:
            return iter((flat,))  # cutting takes longer than a small tensor takes to write
        return self._cut(box, limit)

    def _cut(self, box: Box, limit: int) -> Iterator[HostArray]:
        for part in geometry.blocks(box, self.dtype.numpy.itemsize, limit):
            block = self.fetch(part).reshape(-1)
            yield as_items(block.view(np.uint8), self.dtype) if self.dtype.bits else block
            if self.advance:
                self.advance(block.nbytes)

    def quietly(self) -> "Source":
        """Return this source for an extra pass, which does not count as progress."""
        return self._replace(advance=None)


def reporting(
    sources: Sequence[Source], progress: Callable[[int, int], object] | None
) -> Sequence[Source]:
    """Return sources that together tell `progress` how many of their bytes they have yielded."""
    if not progress:
        return sources
    total, done = sum(source.nbytes for source in sources), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    return [source._replace(advance=advance) for source in sources]
