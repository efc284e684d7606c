"""`target[...] = source` for host arrays, made fast in the cases where numpy is slow."""

import numpy as np

from ..core import geometry
from ..core.dtypes import HostArray, from_numpy

_BLOCK = 1 << 18  # bytes that are worked on at a time, so that temporaries stay in the cache
_BAND = 128  # source rows to transpose at a time
_CACHE_LINE = 64


def assign(target: HostArray, source: HostArray) -> None:
    """Copy, with a cast if the dtypes differ."""
    if source.nbytes < _BLOCK // 8 or source.dtype.hasobject:
        _convert(target, source)
        return
    target, source = target.squeeze(), source.squeeze()
    order = np.argsort(source.strides)[::-1]
    target, source = target.transpose(order), source.transpose(order)
    transposed = abs(target.strides[-1]) > min(map(abs, target.strides))
    if not transposed and source.dtype == target.dtype:
        target[...] = source
        return
    limit = max(_BLOCK, _BAND * source.shape[-1] * source.itemsize if transposed else 0)
    for box in geometry.blocks(geometry.whole(source.shape), source.itemsize, limit):
        index = geometry.as_slices(box)
        (_transpose if transposed else _convert)(target[index], source[index])


def _transpose(target: HostArray, source: HostArray) -> None:
    # A transposing copy walks down the source's columns. With rows of a round length, a column
    # falls into one set of the cache, which is ten times slower than with rows of an odd length.
    *outer, length = source.shape
    lines = -(-length * target.itemsize // _CACHE_LINE) | 1
    if lines > 3:
        padded = np.empty((*outer, lines * _CACHE_LINE // target.itemsize), target.dtype)
    else:
        padded = np.empty(source.shape, target.dtype)
    _convert(padded[..., :length], source)
    bits = f"V{target.itemsize}"
    target.view(bits)[...] = padded[..., :length].view(bits)


def _convert(target: HostArray, source: HostArray) -> None:
    if source.dtype == target.dtype:
        target[...] = source
        return
    with np.errstate(all="ignore"):  # overflow to infinity is the defined result
        kinds = from_numpy(source.dtype).name, from_numpy(target.dtype).name
        if kinds != ("float32", "bfloat16") or source.size < 4096 or np.isnan(source.max()):
            np.copyto(target, source, "unsafe")
            return
    # The commonest cast, by vectorised integer operations, at twice the speed of ml_dtypes.
    bits = source.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    np.copyto(target.view(np.uint16), rounded, "unsafe")
