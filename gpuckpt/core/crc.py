"""The two checksums, TensorFlow's masking, and the joining of checksums computed in parallel."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from fastcrc import crc32

_MASK_DELTA = 0xA282EAD8
_ONE = 1 << 31  # polynomials are reflected: the top bit is the constant term


class Crc(NamedTuple):
    update: Callable[[Any, int], int]  # (any contiguous buffer, checksum of the bytes before it)
    polynomial: int

    def combine(self, first: int, second: int, second_size: int) -> int:
        """Return the checksum of two runs of bytes in a row, from the checksum of each."""
        return _multiply(first, _shift(second_size, self.polynomial), self.polynomial) ^ second


CRC32C = Crc(crc32.iscsi, 0x82F63B78)  # TensorFlow's
CRC32 = Crc(crc32.iso_hdlc, 0xEDB88320)  # zip's
crc32c = CRC32C.update


def mask(crc: Any) -> Any:
    """Mask an int, or an array of int64."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(stored: Any) -> Any:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated << 15 | rotated >> 17) & 0xFFFFFFFF


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(size: int, polynomial: int) -> int:
    """Return x**(8 * size), which moves a checksum past `size` bytes."""
    if size < 2:
        return _ONE >> 8 * size
    lowest = size & -size
    part = size // 2 if lowest == size else lowest  # powers of two are shared by all sizes
    return _multiply(_shift(part, polynomial), _shift(size - part, polynomial), polynomial)
