"""A stand-in for `tf.DType`."""

from functools import cache
from typing import Any

from ..core import dtypes
from ..core.errors import CheckpointError
from ..pb.tensor_pb2 import DataType

_SYNONYMS = {"float": "float32", "double": "float64", "half": "float16"}
_REFERENCE = 100


class DType:
    """An element type. It equals its name, its numpy type and TensorFlow's own dtype."""

    def __init__(self, stored: dtypes.DType) -> None:
        self._stored = stored
        self.name = name = stored.name
        self.as_datatype_enum = stored.enum
        self.is_bool = name == "bool"
        self.is_complex = name.startswith("complex")
        self.is_floating = "float" in name
        self.is_integer = name.startswith(("int", "uint"))
        self.is_quantized = name.startswith("q")
        self.is_unsigned = name.startswith("uint")

    @property
    def as_numpy_dtype(self) -> type[Any]:
        return self._stored.numpy.type

    @property
    def base_dtype(self) -> "DType":
        return self

    @property
    def size(self) -> int:
        return 0 if self._stored.numpy.hasobject else self._stored.numpy.itemsize

    def __eq__(self, other: object) -> bool:
        try:
            return other is not None and stored_type(other) is self._stored
        except TypeError:
            return False

    def __hash__(self) -> int:
        return self.as_datatype_enum

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"

    def __repr__(self) -> str:
        return f"tf.{self.name}"


@cache
def public_type(stored: dtypes.DType) -> DType:
    return DType(stored)


def stored_type(like: Any) -> dtypes.DType:
    """Return the type that a name, an enum number, a numpy type or a `tf.DType` stands for."""
    like = getattr(like, "as_datatype_enum", like)
    if isinstance(like, int):
        try:
            return dtypes.from_enum(like)
        except CheckpointError:
            raise TypeError(f"{like} is not the number of a dtype that holds values") from None
    if isinstance(like, str) and (found := dtypes.BY_NAME.get(_SYNONYMS.get(like, like))):
        return found
    return dtypes.from_numpy(dtypes.numpy_dtype(like))


def enum_name(number: int) -> str:
    """Return a dtype number's name in the schema, such as DT_FLOAT or DT_FLOAT_REF."""
    base, suffix = (number - _REFERENCE, "_REF") if number > _REFERENCE else (number, "")
    known = DataType.DESCRIPTOR.values_by_number.get(base)
    return known.name + suffix if known else ""
