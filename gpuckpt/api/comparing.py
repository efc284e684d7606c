"""Compares the values of two tensors of one shape, a block at a time."""

import math
from dataclasses import dataclass

import numpy as np

from ..catalog.sources import Source
from ..core import geometry
from ..core.dtypes import HostArray

_BLOCK = 1 << 16  # elements; their float64 temporaries then stay in the cache


@dataclass
class Difference:
    count: int = 0  # of the elements that differ by more than the tolerances
    nans: int = 0  # of those, the ones that are NaN on one side only
    largest: float = 0.0
    largest_relative: float = 0.0  # as a share of the second tensor's value


def compare(a: Source, b: Source, atol: float, rtol: float) -> Difference:
    """Elements match if |a - b| <= atol + rtol * |b|, if they are equal, or if both are NaN."""
    found = Difference()
    whole = geometry.whole(a.shape)
    blocks = [side.blocks(whole, side.dtype.numpy.itemsize * 16 * _BLOCK) for side in (a, b)]
    for left, right in zip(*blocks):
        if left.dtype.hasobject or right.dtype.hasobject:
            found.count += sum(x != y for x, y in zip(left.tolist(), right.tolist()))
        elif left.dtype != right.dtype or not same_bits(left, right):
            for start in range(0, len(left), _BLOCK):
                part = slice(start, start + _BLOCK)
                _add(found, left[part], right[part], atol, rtol)
    return found


def same_bits(a: HostArray, b: HostArray) -> bool:
    """Compare flat, contiguous arrays of one dtype and length."""
    if a.dtype.hasobject:
        return bool(a.tolist() == b.tolist())
    if a.nbytes <= _BLOCK:
        return a.tobytes() == b.tobytes()
    word = f"u{math.gcd(a.nbytes, 8)}"
    return np.array_equal(a.view(word), b.view(word))


def widened(values: HostArray) -> HostArray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _unrounded(values: HostArray, wide: HostArray) -> HostArray:
    """Return `wide`, unless it has rounded some integers. Linux's long double holds them all."""
    if values.dtype.kind in "iu" and values.itemsize == 8 and np.abs(wide).max() >= 2**53:
        return values.astype(np.longdouble)
    return wide


@np.errstate(all="ignore")
def _add(found: Difference, a: HostArray, b: HostArray, atol: float, rtol: float) -> None:
    x, y = widened(a), widened(b)
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 would round away small differences
        gap = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}").astype(np.float64)
    else:
        gap = np.abs(_unrounded(a, x) - _unrounded(b, y))
    scale = np.abs(y)
    if not np.isfinite(gap.max()):
        lone_nan = np.isnan(x) != np.isnan(y)
        found.nans += int(lone_nan.sum())
        found.count += int(lone_nan.sum())
        gap[(np.isinf(x) & (x == y)) | np.isnan(x) | np.isnan(y)] = 0
        gap[np.isnan(gap)] = np.inf
        scale[~np.isfinite(scale)] = 0
    found.count += int(np.count_nonzero(gap > (atol + rtol * scale if rtol else atol)))
    found.largest = max(found.largest, float(gap.max()))
    found.largest_relative = float(np.fmax.reduce(gap / scale, initial=found.largest_relative))
