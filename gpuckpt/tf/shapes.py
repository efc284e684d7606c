"""`TensorShapeUtils`. A shape is any sequence of sizes, or a TensorShapeProto."""

import math
import operator
from collections.abc import Iterable
from typing import Any

MAX_RANK = 254
_MAX_ELEMENTS = (1 << 63) - 1


class TensorShape(tuple[int, ...]):
    """A tuple of sizes that prints as TensorFlow's shapes do. An unknown size is -1."""

    def num_elements(self) -> int:
        return -1 if -1 in self else math.prod(self)

    def debug_string(self) -> str:
        return "[" + ",".join("?" if size == -1 else str(size) for size in self) + "]"

    __str__ = debug_string


def as_shape(shape: Any) -> TensorShape:
    sizes = (dim.size for dim in shape.dim) if hasattr(shape, "unknown_rank") else shape
    return TensorShape(-1 if size is None else operator.index(size) for size in sizes)


def _overflows(sizes: Iterable[int]) -> bool:
    product = 1
    return any((product := product * size) > _MAX_ELEMENTS for size in sizes)


class TensorShapeUtils:
    """Predicates on shapes, and checked construction."""

    @staticmethod
    def is_scalar(shape: Any) -> bool:
        return len(as_shape(shape)) == 0

    @staticmethod
    def is_vector(shape: Any) -> bool:
        return len(as_shape(shape)) == 1

    @staticmethod
    def is_vector_or_higher(shape: Any) -> bool:
        return len(as_shape(shape)) >= 1

    @staticmethod
    def is_matrix(shape: Any) -> bool:
        return len(as_shape(shape)) == 2

    @staticmethod
    def is_square_matrix(shape: Any) -> bool:
        sizes = as_shape(shape)
        return len(sizes) == 2 and sizes[0] == sizes[1]

    @staticmethod
    def is_matrix_or_higher(shape: Any) -> bool:
        return len(as_shape(shape)) >= 2

    @staticmethod
    def make_shape(dims: Any, n: int | None = None, *, partial: bool = False) -> TensorShape:
        """Check the first `n` sizes (by default all). A partial shape may have -1 or None."""
        shape = as_shape(dims)
        if n is not None:
            if n < 0:
                raise ValueError(f"Negative number of dimensions {n}")
            if n > len(shape):
                raise ValueError(f"Only {len(shape)} of {n} dimensions are given")
            shape = TensorShape(shape[:n])
        if len(shape) > MAX_RANK:
            raise ValueError("Too many dimensions")
        lowest = -1 if partial else 0
        for size in shape:
            if size < lowest:
                raise ValueError(f"Dimension {size} must be >= {lowest}")
        known = shape[: shape.index(-1)] if -1 in shape else shape
        if _overflows(known) or max(shape, default=0) > _MAX_ELEMENTS:
            raise ValueError(f"Shape {shape} would have more than 2**63 - 1 elements")
        return shape

    @staticmethod
    def num_elements(shape: Any) -> int:
        sizes = as_shape(shape)
        if min(sizes, default=0) < 0 or _overflows(sizes):
            raise ValueError(
                f"Can't compute total size of shape [{','.join(map(str, sizes))}]; "
                "product would overflow int64"
            )
        return math.prod(sizes)

    @staticmethod
    def starts_with(shape: Any, prefix: Any) -> bool:
        wanted = as_shape(prefix)
        return as_shape(shape)[: len(wanted)] == wanted

    @staticmethod
    def ends_with(shape: Any, suffix: Any) -> bool:
        return TensorShapeUtils.starts_with(as_shape(shape)[::-1], as_shape(suffix)[::-1])

    @staticmethod
    def shape_list_string(shapes: Iterable[Any]) -> str:
        return "[" + ", ".join(str(as_shape(shape)) for shape in shapes) + "]"
