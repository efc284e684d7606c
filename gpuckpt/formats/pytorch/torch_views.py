"""Reads the calls with which a pickle rebuilds a tensor.

    _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks[, flags])
    _rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype[, flags])
    storage is ("storage", type, key, device, count), and in old files also (key, offset, count)

Parameters and subclasses wrap one of these in another call.
"""

from typing import Any, NamedTuple

from ...catalog import check_shape
from ...core import dtypes, geometry
from ...core.dtypes import DType
from ...core.errors import UnsupportedError
from ...core.geometry import Shape
from .inert_pickle import Made, Name
from .plain_values import simplified

FLOAT4 = dtypes.BY_NAME["float4_e2m1fn"]

_STORAGES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_STORAGES |= {"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_STORAGES |= {"QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32"}
_STORAGES |= dict.fromkeys(["Untyped", "_Untyped", "QUInt4x2", "QUInt2x4"], "uint8")

_DENSE = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_OLD_CLASSES = ("Parameter", "Variable")
_AROUND = ("_rebuild_parameter", "_rebuild_parameter_with_state", *_OLD_CLASSES)
_FROM_DEVICE = "_rebuild_device_tensor_from_cpu_tensor"
_WITH_TYPE = ("_rebuild_from_type", "_rebuild_from_type_v2")
_UNREAD = {
    "_rebuild_sparse_tensor": "it is sparse, which is not supported; save its to_dense()",
    "_rebuild_qtensor": "it is of a torch.quantization type, which is not supported",
    "_rebuild_nested_tensor": "it is a nested tensor, which is not supported",
    "_rebuild_meta_tensor_no_storage": "it was saved from the meta device, and has no values",
}
_MOST_WRAPPERS = 8
_MOST_PARTS = 1000  # of an attribute that is only a setting


class View(NamedTuple):
    """A tensor within a storage. The offset and the strides count elements, as torch has them.

    So for float4, all three count bytes, which hold two values each.
    """

    dtype: DType
    key: str
    offset: int
    shape: Shape
    strides: Shape


def in_bytes(shape: Shape, steps: Shape, itemsize: int) -> tuple[int, Shape | None]:
    """Return the bytes that a view spans, and its strides in bytes unless it is row-major."""
    if 0 in shape:
        return 0, None
    usual = geometry.row_major(shape, itemsize)
    # The stride of an axis with one index can be anything.
    strides = tuple(n * itemsize if size > 1 else u for n, size, u in zip(steps, shape, usual))
    return geometry.span(shape, strides, itemsize), None if strides == usual else strides


def torch_type(name: Name) -> DType:
    if name.name == "float4_e2m1fn_x2":
        return FLOAT4
    dtype = dtypes.BY_NAME.get(name.name)
    if not dtype or dtype.bits or dtype.held_as:
        raise UnsupportedError(f"its dtype, torch.{name.name[:40]}, is not supported")
    return dtype


def storage_type(name: Name) -> DType:
    return dtypes.BY_NAME[_STORAGES[name.name.removesuffix("Storage")]]


def is_tensor(value: Any) -> bool:
    if type(value) is not Made or type(maker := value.maker) is not Name:
        return False
    is_rebuilt = maker.name.startswith("_rebuild_") or maker.name in _OLD_CLASSES
    return is_rebuilt and (maker.module == "torch" or maker.module.startswith("torch."))


def view_of(call: Made) -> View:
    """Raises what Python does, such as a TypeError, if the call is malformed."""
    call = dense_call(call)
    storage, offset, shape, strides, *rest = call.arguments
    _, kind, key, _, _, *window = storage
    flags = rest[2:]
    has_dtype = call.maker.name == "_rebuild_tensor_v3"
    dtype = torch_type(flags.pop(0)) if has_dtype else storage_type(kind)
    if flags and flags[0] is not None and any(flag is True for flag in flags[0].items[:8]):
        raise UnsupportedError("it was saved as a lazily conjugated or negated view")
    (offset,), shape = check_shape([offset]), check_shape(simplified(shape))
    if window and window[0] is not None:
        offset += check_shape([window[0][1]])[0]
    if len(strides) != len(shape):
        raise ValueError("its shape and its strides differ in length")
    steps = tuple(check_shape([stride])[0] for stride in strides)
    return View(dtype, str.__str__(key), offset, shape, steps)


def dense_call(call: Made, depth: int = 0) -> Made:
    """Return the call for the plain tensor within a parameter or a subclass."""
    name = call.maker.name
    if name in _DENSE:
        return call
    if depth == _MOST_WRAPPERS:
        raise ValueError("it is wrapped too many times")
    if name in _AROUND or name == _FROM_DEVICE:
        return dense_call((call.arguments or call.state)[0], depth + 1)
    if name not in _WITH_TYPE:
        raise UnsupportedError(_UNREAD.get(name, "it is not a plain, dense tensor"))
    maker, subclass, arguments, state = call.arguments
    if maker.name != "_rebuild_wrapper_subclass":
        return dense_call(Made(maker, arguments), depth + 1)
    holder = Made()
    holder.state = state
    return _wrapped(subclass, arguments, holder.attributes(), depth + 1)


def _may_be_a_factor(attribute: Any) -> bool:
    """Say whether it is a number, or has a tensor or a float anywhere within it."""
    parts = [attribute]
    for part in parts:
        if is_tensor(part) or type(simplified(part)) is float or len(parts) > _MOST_PARTS:
            return True
        if type(part) is Made:
            parts += part.arguments, part.items, part.state
        elif type(part) in (list, tuple):
            parts += part[:_MOST_PARTS]
    return type(attribute) is int


def _wrapped(subclass: Name, arguments: Any, attributes: dict[str, Any], depth: int) -> Made:
    """Return the tensor that has a subclass's values, if nothing else goes into them."""
    inner = [value for value in attributes.values() if _may_be_a_factor(value)]
    # Besides the weight, these only cache the scales with which it would be cast.
    if subclass.module.startswith("torchao.") and subclass.name.endswith("Float8CastTensor"):
        inner = [attributes["_tensor"]]
    # Even with the full shape, a DTensor may hold one rank's term of a sum.
    if len(inner) == 1 and is_tensor(inner[0]) and subclass.name != "DTensor":
        call = dense_call(inner[0], depth)
        view, (_, dtype, shape, *_) = view_of(call), arguments
        if (view.dtype.name, view.shape) == (dtype.name, check_shape(simplified(shape))):
            return call
    remedy = "full_tensor()" if subclass.name == "DTensor" else "values as a plain tensor"
    raise UnsupportedError(
        f"it is a {subclass.name[:80]}, whose values are not those of one plain tensor within it; "
        f"save its {remedy}"
    )
