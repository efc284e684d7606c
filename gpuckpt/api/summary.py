"""Statistics of a tensor of any size."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..catalog.sources import Source
from ..core import geometry
from ..core.dtypes import HostArray
from .comparing import widened

_BINS = 10


@dataclass
class Summary:
    """All but the two counts describe the finite values; for complex numbers, their magnitudes."""

    nans: int = 0
    infinities: int = 0
    finite: int = 0
    least: float = np.inf
    greatest: float = -np.inf
    mean: float = 0.0
    histogram: list[tuple[float, float, int]] = field(default_factory=list)  # low, high, count


def _blocks(source: Source) -> Iterator[HostArray]:
    for block in source.blocks(geometry.whole(source.shape), source.dtype.numpy.itemsize << 17):
        if block.dtype.kind in "iu" or block.dtype == np.float32:
            yield block
        else:
            yield np.abs(widened(block)) if block.dtype.kind == "c" else widened(block)


def _finite(block: HostArray) -> HostArray:
    return block if np.isfinite([block.min(), block.max()]).all() else block[np.isfinite(block)]


@np.errstate(all="ignore")
def summarize(source: Source) -> Summary:
    found = Summary()
    for block in _blocks(source):
        finite = _finite(block)
        nans = int(np.isnan(block).sum()) if len(finite) < len(block) else 0
        found.nans += nans
        found.infinities += len(block) - len(finite) - nans
        if len(finite):
            found.finite += len(finite)
            found.least = min(found.least, finite.min().item())
            found.greatest = max(found.greatest, finite.max().item())
            share = len(finite) / found.finite
            found.mean += (float(finite.mean(dtype=np.float64)) - found.mean) * share
    # Halves keep the width finite, even for the whole range of float64.
    low, width = found.least / 2, found.greatest / 2 - found.least / 2
    if width > 0:
        counts = np.zeros(_BINS, np.int64)
        for block in map(_finite, _blocks(source.quietly())):
            bins = ((block * np.float64(0.5) - low) / width * _BINS).astype(np.intp)
            counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
        edges = [2 * (low + width * (i / _BINS)) for i in range(_BINS + 1)]
        found.histogram = list(zip(edges, edges[1:], counts.tolist()))
    return found
