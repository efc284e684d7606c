"""`target[...] = source` for host arrays, made fast in the cases where numpy is slow."""

from functools import cache
from typing import Any

import numpy as np

from ..core import geometry
from ..core.dtypes import HostArray, NumpyDType, byte_values, from_numpy, may_overflow

_BLOCK = 1 << 18  # bytes that are worked on at a time, so that temporaries stay in the cache
_BAND = 128  # source rows to transpose at a time
_CACHE_LINE = 64
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN = 0x8000


def assign(target: HostArray, source: HostArray, checked: bool) -> None:
    """Copy, with a cast if the dtypes differ. The source's axes run from its outermost.

    If `checked`, a finite value that becomes infinite raises FloatingPointError.
    """
    if source.nbytes < _BLOCK // 8 or source.dtype.hasobject:
        _convert(target, source, checked)
        return
    transposed = abs(target.strides[-1]) > min(map(abs, target.strides))
    if not transposed and source.dtype == target.dtype:
        target[...] = source
        return
    limit = max(_BLOCK, _BAND * source.shape[-1] * source.itemsize if transposed else 0)
    for box in geometry.blocks(geometry.whole(source.shape), source.itemsize, limit):
        index = geometry.as_slices(box)
        (_transpose if transposed else _convert)(target[index], source[index], checked)


def dequantise(target: HostArray, source: HostArray, scales: HostArray, checked: bool) -> None:
    """Multiply one-byte values by scales of the same shape, in float32, and round once."""
    for box in geometry.blocks(geometry.whole(source.shape), 4, _BLOCK):
        index: Any = (*geometry.as_slices(box), ...)
        stored = source[index]
        if stored.ndim and stored.shape[-1] % 2 == 0 and stored.strides[-1] == 1:
            values = _pair_values(stored.dtype).take(stored.view(np.uint16), mode="clip").view("f4")
        else:
            values = np.asarray(byte_values(stored.dtype).take(stored.view(np.uint8), mode="clip"))
        with np.errstate(all="ignore", over="raise" if checked else "ignore"):
            values *= scales[index]
        assign(target[index], values, checked)


@cache
def _pair_values(dtype: NumpyDType) -> HostArray:
    """Looking up two values at a time is twice as fast, and far faster than ml_dtypes' cast."""
    return byte_values(dtype)[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].view(np.uint64)


def _transpose(target: HostArray, source: HostArray, checked: bool) -> None:
    # A transposing copy walks down the source's columns. With rows of a round length, a column
    # falls into one set of the cache, which is ten times slower than with rows of an odd length.
    *outer, length = source.shape
    lines = -(-length * target.itemsize // _CACHE_LINE) | 1
    if lines > 3:
        padded = np.empty((*outer, lines * _CACHE_LINE // target.itemsize), target.dtype)
    else:
        padded = np.empty(source.shape, target.dtype)
    _convert(padded[..., :length], source, checked)
    bits = f"V{target.itemsize}"
    target.view(bits)[...] = padded[..., :length].view(bits)


def _convert(target: HostArray, source: HostArray, checked: bool) -> None:
    if source.dtype == target.dtype:
        target[...] = source
        return
    kinds = from_numpy(source.dtype).name, from_numpy(target.dtype).name
    checked = checked and may_overflow(source.dtype, target.dtype)
    if "bfloat16" not in kinds:  # numpy's own casts notice an overflow at no cost
        with np.errstate(all="ignore", over="raise" if checked else "ignore"):
            np.copyto(target, source, "unsafe")
        return
    with np.errstate(all="ignore"):
        # The largest value also shows a NaN, which integer rounding would turn into a number.
        is_usual = kinds == ("float32", "bfloat16") and source.size >= 4096 and source.max() < 1e38
        if is_usual:
            _round_to_bfloat16(target, source)
        else:
            np.copyto(target, source, "unsafe")
        if not checked:
            return
        bits, infinity = target.view(np.uint16), _INFINITY[kinds[1]]
        suspect = bits.max() >= _SIGN | infinity or (
            not is_usual and bits.view(np.int16).max() >= infinity
        )
        if suspect and (np.isinf(target) & np.isfinite(source)).any():
            raise FloatingPointError


def _round_to_bfloat16(target: HostArray, source: HostArray) -> None:
    """The commonest cast, by vectorised integer operations, at twice the speed of ml_dtypes."""
    bits = source.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    np.copyto(target.view(np.uint16), rounded, "unsafe")
