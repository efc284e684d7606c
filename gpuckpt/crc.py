"""CRC32C, TensorFlow's masking of it, and the joining of checksums computed in parallel."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from fastcrc import crc32

# crc32c(data, checksum of the bytes before it). It takes any contiguous buffer.
crc32c: Callable[[Any, int], int] = crc32.iscsi

_MASK_DELTA = 0xA282EAD8
_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31  # polynomials are reflected: the top bit is the constant term


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated << 15 | rotated >> 17) & 0xFFFFFFFF


def combine(first: int, second: int, second_size: int) -> int:
    """Return the checksum of two runs of bytes in a row, from the checksum of each."""
    return _multiply(first, _shift(second_size)) ^ second


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """Return x**(8 * size), which moves a checksum past `size` bytes."""
    if size < 2:
        return _ONE >> 8 * size
    lowest = size & -size
    part = size // 2 if lowest == size else lowest  # powers of two are shared by all sizes
    return _multiply(_shift(part), _shift(size - part))
