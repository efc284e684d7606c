"""`TensorSlice`, over the engine's own slices and boxes."""

import operator
from collections.abc import Iterable
from typing import Any, Self

from ..core import geometry
from ..core.geometry import Box
from ..core.regions import parse_extents
from ..formats.tensorflow import slices
from ..formats.tensorflow.slices import FULL
from ..pb.tensor_pb2 import TensorSliceProto
from .shapes import TensorShape, as_shape

_UNBOUNDED = 1 << 65  # where a full extent ends, with no shape to say
_MAX_END = (1 << 63) - 1


class TensorSlice:
    """A (start, length) for each dimension, where (0, -1) is the full extent.

    >>> TensorSlice.parse("0,10:-").intersect(TensorSlice([(5, 20), (2, 3)]))
    TensorSlice('5,5:2,3')

    The constructor takes a rank (for a full slice), pairs, text, a TensorSliceProto or a slice.
    """

    FULL_EXTENT = -1

    def __init__(self, value: Any = 0) -> None:
        self._extents: list[tuple[int, int]]
        if isinstance(value, TensorSlice):
            self._extents = list(value._extents)
        elif isinstance(value, str):
            self._extents = list(parse_extents(value))
        elif isinstance(value, Iterable):
            self._extents = [(operator.index(a), operator.index(n)) for a, n in value]
        elif hasattr(value, "extent"):
            self._extents = list(slices.parse_slice(value))
        else:
            self.set_full_slice(value)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(parse_extents(text))

    parse_or_die = parse

    @classmethod
    def from_proto(cls, proto: Any) -> Self:
        """Like the constructor, but refuses extents that no tensor can have."""
        result = cls(proto)
        for start, length in result._extents:
            if (start, length) != FULL and not 0 <= start < start + length <= _MAX_END:
                raise ValueError(f"Invalid extent: start = {start}, length = {length}")
        return result

    @staticmethod
    def has_extent_length(extent: Any) -> bool:
        return bool(extent.HasField("length"))

    @staticmethod
    def get_extent_length(extent: Any) -> int:
        return int(extent.length) if extent.HasField("length") else -1

    def dims(self) -> int:
        return len(self._extents)

    def start(self, dim: int) -> int:
        return self._extents[dim][0]

    def length(self, dim: int) -> int:
        return self._extents[dim][1]

    def end(self, dim: int) -> int:
        return sum(self._extents[dim])

    def is_full_at(self, dim: int) -> bool:
        return self._extents[dim] == FULL

    def is_full(self) -> bool:
        return all(extent == FULL for extent in self._extents)

    def set_start(self, dim: int, start: int) -> None:
        self._extents[dim] = operator.index(start), self.length(dim)

    def set_length(self, dim: int, length: int) -> None:
        self._extents[dim] = self.start(dim), operator.index(length)

    def clear(self) -> None:
        self._extents = []

    def set_full_slice(self, dims: int) -> None:
        if dims < 0:
            raise ValueError(f"Negative number of dimensions {dims}")
        self._extents = [FULL] * dims

    def extend(self, dims: int) -> None:
        """Add full extents up to rank `dims`."""
        if dims < self.dims():
            raise ValueError(f"Cannot extend a slice of rank {self.dims()} to rank {dims}")
        self._extents += [FULL] * (dims - self.dims())

    def as_proto(self) -> TensorSliceProto:
        return slices.slice_proto(tuple(self._extents))

    def debug_string(self) -> str:
        return slices.slice_text(tuple(self._extents))

    def intersect(self, other: "TensorSlice") -> "TensorSlice | None":
        """Return the shared slice, or None if it is empty or the ranks differ."""
        if self.dims() != other.dims():
            return None
        shared = geometry.intersect(self._box(), other._box())
        return None if shared is None else TensorSlice(_extents_of(shared))

    def overlaps(self, other: "TensorSlice") -> bool:
        return self.intersect(other) is not None

    def compute_relative(self, sub: "TensorSlice") -> "TensorSlice":
        """Return `sub` as seen from this slice's first corner."""
        self._check_rank(sub)
        return TensorSlice((a - base, n) for (a, n), (base, _) in zip(sub._extents, self._extents))

    def update_to_cover(self, other: "TensorSlice") -> None:
        """Grow to the bounding box of this slice and `other`."""
        self._check_rank(other)
        self._extents = _extents_of(geometry.bounding([self._box(), other._box()]))

    def slice_tensor_shape(self, shape: Any) -> TensorShape:
        """Return the shape of this slice of a tensor of `shape`."""
        shape = as_shape(shape)
        if len(shape) != self.dims():
            raise ValueError(f"Mismatching ranks: shape = {shape}, slice = {self}")
        for dim, ((start, length), size) in enumerate(zip(self._extents, shape)):
            if not self.is_full_at(dim) and not 0 <= start <= start + length <= size:
                raise ValueError(
                    f"Extent in dimension {dim} out of bounds: shape = {shape}, slice = {self}"
                )
        return TensorShape(size if e == FULL else e[1] for e, size in zip(self._extents, shape))

    def __copy__(self) -> Self:
        return type(self)(self)  # the setters must not reach the original

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSlice) and self._extents == other._extents

    def __str__(self) -> str:
        return self.debug_string()

    def __repr__(self) -> str:
        return f"TensorSlice('{self}')"

    def _box(self) -> Box:
        return tuple((0, _UNBOUNDED) if e == FULL else (e[0], sum(e)) for e in self._extents)

    def _check_rank(self, other: "TensorSlice") -> None:
        if self.dims() != other.dims():
            raise ValueError(f"Mismatching ranks: slices {self} and {other}")


def _extents_of(box: Box) -> list[tuple[int, int]]:
    return list(slices.slice_of(box, (_UNBOUNDED,) * len(box)))
