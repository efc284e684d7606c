"""Packed 4-bit values: two share a byte, the first in its low bits."""

from collections.abc import Iterator

import numpy as np

from ..catalog import STEP, Form, Stream
from ..core.dtypes import DType, HostArray


def _unpack(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    while stream.left:
        packed = np.frombuffer(stream.take(min(stream.left, STEP)), np.uint8)
        yield np.stack([packed & 15, packed >> 4], axis=1).reshape(-1).view(dtype.numpy)


NIBBLES = Form(_unpack, fills=True)  # a format that uses it checks the size of its pieces
