"""What a format says about one tensor, and about where one of its slices lies."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ..core import geometry
from ..core.dtypes import BY_NAME, DType, HostArray
from ..core.errors import CheckpointError
from ..core.geometry import Box, Shape
from ..core.tiling import Tiling
from .extent import Extent
from .stream import Stream

MAX_RANK = 64  # numpy's limit
MAX_ELEMENTS = 1 << 58  # so that the bytes of the widest type fit an int64
MAX_METADATA = 1 << 30  # bytes; the index of 400,000 tensors takes about 40 MB

# Reads a piece's stored bytes from the stream and yields its elements, in flat batches.
Decoder: TypeAlias = Callable[[Stream, DType, int], Iterator[HostArray]]


@dataclass(frozen=True, eq=False)
class Kind:
    """What many tensors share. The boxes lie within the shape, but may overlap or leave gaps."""

    shape: Shape
    dtype: DType
    boxes: tuple[Box, ...]

    @classmethod
    def whole(cls, shape: Shape, dtype: DType) -> "Kind":
        return cls(shape, dtype, (geometry.whole(shape),))

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self.shape, self.boxes)

    @cached_property
    def slices(self) -> tuple[tuple[slice, ...], ...]:
        return tuple(map(geometry.as_slices, self.boxes))

    @cached_property
    def plain_size(self) -> int:
        """The bytes of a tensor that is one slice of fixed-width items, or else 0."""
        if self.boxes != (geometry.whole(self.shape),) or self.dtype.numpy.hasobject:
            return 0
        return math.prod(self.shape) * self.dtype.numpy.itemsize


FAULTY = Kind((0,), BY_NAME["uint8"], ())  # stands in for a tensor whose metadata is faulty


class Form(NamedTuple):
    """How a piece's bytes hold its elements. By default they are row-major and little-endian."""

    decoder: Decoder | None = None
    fills: bool = False  # whether the decoder may make many values from few bytes
    strides: Shape | None = None  # in bytes and not negative, for raw items in another order


RAW = Form()


class Piece(NamedTuple):
    """One stored slice. `offset` and `size` count bytes within the extent, after inflation.

    Pieces of one extent may overlap or interleave, if their offsets are multiples of their items'
    sizes.
    """

    extent: Extent
    offset: int
    size: int
    form: Form = RAW


class Variable(NamedTuple):
    """What a checkpoint says about the variable behind a tensor."""

    name: str | None = None
    aliases: tuple[str, ...] = ()
    is_slot: bool = False
    node: int | None = None  # its number in the object graph
    of_optimizer: bool = False  # a slot, a counter or a setting


UNDESCRIBED = Variable()


def check_shape(sizes: object) -> Shape:
    """Return a shape from a file, if an array can have it."""
    if not isinstance(sizes, list | tuple):
        raise CheckpointError("a shape is not a list of integers")
    if len(sizes) > MAX_RANK:
        raise CheckpointError(f"its rank is {len(sizes)}, and an array's limit is {MAX_RANK}")
    elements = 1
    for size in sizes:
        if type(size) is not int:
            raise CheckpointError("a size or an offset is not an integer")
        elements *= size or 1  # numpy refuses a huge shape even if it is empty
        if size < 0 or elements > MAX_ELEMENTS:
            raise CheckpointError("a shape or an offset is negative or too large")
    return tuple(sizes)


def decode_name(stored: bytes) -> str:
    return stored.decode("utf-8", "surrogateescape")


def decode_names(stored: Iterable[bytes]) -> Iterator[str]:
    return map(bytes.decode, stored, itertools.repeat("utf-8"), itertools.repeat("surrogateescape"))


def encode_name(name: str) -> bytes:
    return str.encode(name, "utf-8", "surrogateescape")


class StandIn(str):
    """In metadata, the name of the class of a pickled object that is not read."""
