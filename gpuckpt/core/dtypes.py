"""The one table of element types."""

import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .errors import CheckpointError

NumpyDType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = npt.NDArray[Any]
Array: TypeAlias = Any  # a numpy or a CuPy array; CuPy is optional, so it cannot be named here

FLOATS = ("float16", "bfloat16", "float32", "float64")  # by their largest values


@dataclass(frozen=True, eq=False)
class DType:
    """An element type as a checkpoint stores it."""

    name: str
    enum: int  # TensorFlow's number for it, or 0 if it has none
    field: int  # the TensorProto field that holds its values
    held_as: str = ""  # the numpy name, where it differs
    bits: int = 0  # for types under 8 bits, which lie in the low bits of a byte each

    @cached_property
    def numpy(self) -> NumpyDType:
        return numpy_dtype(self.held_as or self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)  # types compare by identity, so a copy must be the same one


TABLE = (
    DType("float32", 1, 5),
    DType("float64", 2, 6),
    DType("int32", 3, 7),
    DType("uint8", 4, 7),
    DType("int16", 5, 7),
    DType("int8", 6, 7),
    DType("string", 7, 8, "object"),
    DType("complex64", 8, 9),
    DType("int64", 9, 10),
    DType("bool", 10, 11),
    DType("qint8", 11, 7, "int8"),
    DType("quint8", 12, 7, "uint8"),
    DType("qint32", 13, 7, "int32"),
    DType("bfloat16", 14, 13),
    DType("qint16", 15, 7, "int16"),
    DType("quint16", 16, 7, "uint16"),
    DType("uint16", 17, 7),
    DType("complex128", 18, 12),
    DType("float16", 19, 13),
    DType("variant", 21, 15, "object"),
    DType("uint32", 22, 16),
    DType("uint64", 23, 17),
    DType("float8_e5m2", 24, 18),
    DType("float8_e4m3fn", 25, 18),
    DType("float8_e4m3fnuz", 26, 18),
    DType("float8_e4m3b11fnuz", 27, 18),
    DType("float8_e5m2fnuz", 28, 18),
    DType("int4", 29, 7, bits=4),
    DType("uint4", 30, 7, bits=4),
    DType("int2", 31, 7, bits=2),
    DType("uint2", 32, 7, bits=2),
    DType("float4_e2m1fn", 33, 18, bits=4),
    DType("float8_e8m0fnu", 0, 0),
)
BY_NAME = {dtype.name: dtype for dtype in TABLE}
_BY_ENUM = {dtype.enum: dtype for dtype in TABLE if dtype.enum}


def _named(name: str) -> DType:
    return BY_NAME[name]


def numpy_dtype(like: npt.DTypeLike) -> NumpyDType:
    """Like `np.dtype`, but it also knows the names that ml_dtypes adds."""
    if isinstance(like, str) and like in BY_NAME and like not in np.sctypeDict:
        # Importing ml_dtypes takes up to half a second, so only its own types pay for it.
        import ml_dtypes  # noqa: F401
    return np.dtype(like)


def from_enum(number: int) -> DType:
    """Return the type that a file calls `number`."""
    if number not in _BY_ENUM:
        raise CheckpointError(f"its dtype number, {number}, is not one that holds values")
    return _BY_ENUM[number]


@cache
def from_numpy(dtype: NumpyDType) -> DType:
    """Return the type under which an array of `dtype` is stored."""
    name = "string" if dtype.kind in "OSUT" else dtype.name
    if name not in BY_NAME:
        raise TypeError(f"a checkpoint cannot hold dtype {dtype}")
    return BY_NAME[name]


@cache
def is_float(dtype: NumpyDType) -> bool:
    """Say whether `dtype` is one of the four types that are cast to one another."""
    return dtype.name in FLOATS and dtype.isnative


def cast_target(like: npt.DTypeLike | None) -> NumpyDType | None:
    """Check a `dtype=` argument."""
    if like is None:
        return None
    dtype = numpy_dtype(like)
    if not is_float(dtype):
        raise ValueError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype}")
    return dtype


@cache
def may_overflow(source: NumpyDType, target: NumpyDType) -> bool:
    """Say whether a cast between two of the four floats can make a finite value infinite."""
    return FLOATS.index(target.name) < FLOATS.index(source.name)


@cache
def byte_values(dtype: NumpyDType) -> HostArray:
    """Return the float32 that each byte stands for, in a type of one byte."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def scalar(value: complex, dtype: NumpyDType) -> HostArray | None:
    """Return `value` as one item of `dtype`, or None if that would do more than round it."""
    if dtype.hasobject:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            item = np.array([value], dtype)
            if "float" in dtype.name or dtype.kind == "c":
                return item if np.isfinite(item[0]) == np.isfinite(value) else None
            return item if item[0] == value else None
    except (TypeError, ValueError, OverflowError):
        return None
