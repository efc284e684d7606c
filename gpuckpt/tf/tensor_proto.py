"""Arrays to and from `TensorProto`, by TensorFlow's rules."""

import math
from typing import Any

import numpy as np

from .. import devices
from ..api.checkpoint import Checkpoint
from ..api.saving import source_of
from ..core import dtypes, geometry
from ..core.dtypes import Array
from ..formats.tensorflow.graph import ProtoCatalog
from ..formats.tensorflow.slices import shape_proto
from ..formats.tensorflow.tensor_proto import typed_field
from ..pb.tensor_pb2 import TensorProto
from ..storage.files import MemoryFile
from .dtypes import stored_type
from .shapes import TensorShapeUtils

# TensorFlow writes these in their typed field even when there are many values.
_ALWAYS_TYPED = {
    "bool",
    "string",
    "complex64",
    "complex128",
    "uint16",
    "int4",
    "uint4",
    "int2",
    "uint2",
}
# The kinds of Python value that convert to each kind of dtype without losing anything.
_ACCEPTS = {"b": "b", "i": "iub", "u": "iub", "f": "iuf", "c": "iufc"}


def make_ndarray(proto: Any, device: str = "cpu") -> Array:
    """Return the values of a TensorProto: ours, TensorFlow's, or either's serialised bytes.

    >>> make_ndarray(make_tensor_proto(1.5, shape=[2]))
    array([1.5, 1.5], dtype=float32)
    """
    data = proto if isinstance(proto, bytes) else proto.SerializeToString()
    catalog = ProtoCatalog(MemoryFile("TensorProto", data), {"value": (0, len(data))})
    return Checkpoint(catalog).read("value", device=device)


def make_tensor_proto(
    values: Any,
    dtype: Any = None,
    shape: Any = None,
    verify_shape: bool = False,
    allow_broadcast: bool = False,
) -> TensorProto:
    """Build a TensorProto from an array or Python values. If `shape` has more, the last repeats."""
    if hasattr(values, "tensor_content"):
        return TensorProto.FromString(values.SerializeToString())
    if verify_shape and allow_broadcast:
        raise ValueError("verify_shape and allow_broadcast exclude each other")
    wanted = None if dtype is None else stored_type(dtype)
    source = source_of("values", _as_array(values, wanted))
    source = source._replace(dtype=wanted or source.dtype)
    if not source.dtype.enum:
        raise TypeError(f"TensorFlow has no {source.dtype.name}")
    dims = source.shape if shape is None else tuple(TensorShapeUtils.make_shape(shape))
    given, count = math.prod(source.shape), math.prod(dims)
    broadcasts = source.shape in ((), (1,)) or given == count
    if (verify_shape and source.shape != dims) or (allow_broadcast and not broadcasts):
        raise TypeError(f"the values have shape {source.shape}, not {dims}")
    if given > count > 0:
        raise ValueError(f"{given} values are too many for shape {dims}")

    proto = TensorProto(dtype=source.dtype.enum, tensor_shape=shape_proto(dims))  # type: ignore[arg-type]
    box = geometry.whole(source.shape)
    if given * source.dtype.numpy.itemsize >= 1 << 31:
        raise ValueError("a TensorProto holds less than 2 GiB")
    if given == count > 1 and source.dtype.name not in _ALWAYS_TYPED:
        proto.tensor_content = b"".join(block.view(np.uint8).data for block in source.blocks(box))
    elif count:
        proto.MergeFromString(b"".join(typed_field(source, box)[1]))
    return proto


def _as_array(values: Any, wanted: dtypes.DType | None) -> Array:
    if values is None or (wanted and wanted.name == "variant"):
        raise ValueError("a TensorProto cannot be made of None or of variants")
    if devices.is_cupy(values):
        values = devices.owner(values).fetch(values)
    array = np.asarray(values)
    python = not hasattr(values, "__array__")
    if array.dtype.kind in "OSUT":
        if wanted and wanted.name != "string":
            raise TypeError(f"expected {wanted.name} values, not text or objects")
        return np.asarray(values, object) if python else array
    if wanted:
        kind = "i" if wanted.bits and "int" in wanted.name else wanted.numpy.kind
        accepted = "" if kind == "O" else _ACCEPTS.get(kind, "iuf")
        if array.size and (python or kind == "O") and array.dtype.kind not in accepted:
            raise TypeError(f"expected {wanted.name} values, not {array.dtype}")
        return np.array(values, wanted.numpy) if python else array.astype(wanted.numpy, copy=False)
    if python and array.dtype == np.float64:
        return array.astype(np.float32)
    if python and array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
        return array.astype(np.int32)
    return array
