"""`AttrSlice`, and the text that TensorFlow prints for attribute values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format

from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..pb.graph_pb2 import AttrValue, NodeDef
from .dtypes import enum_name, stored_type
from .shapes import as_shape
from .tensor_proto import make_ndarray

_SHOWN_VALUES = 3
_LARGEST_SHOWN = 32 << 20
_CPP_NAMES = {"float32": "float", "float64": "double", "float16": "half"}


class AttrSlice(Mapping[str, AttrValue]):
    """A read-only view of the attributes of a NodeDef, or of a map of them.

    The messages may be ours or TensorFlow's.
    """

    def __init__(self, source: NodeDef | Mapping[str, AttrValue] | None = None) -> None:
        self._node: NodeDef | None = None
        self._attrs: Mapping[str, AttrValue] = {}
        if isinstance(source, Mapping):
            self._attrs = source
        elif source is not None:
            self._node, self._attrs = source, source.attr

    def __reduce__(self) -> tuple[Any, ...]:
        # protobuf can pickle and copy a message, but not a map.
        return type(self), (dict(self._attrs) if self._node is None else self._node,)

    def size(self) -> int:
        return len(self._attrs)

    __len__ = size

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._attrs))

    def find(self, name: str) -> AttrValue | None:
        # Indexing a protobuf map would create the entry.
        return self._attrs[name] if name in self._attrs else None  # noqa: SIM401

    def __getitem__(self, name: str) -> AttrValue:
        if (value := self.find(name)) is not None:
            return value
        named = self._node is not None and not name.startswith("_")
        where = f"\n\t [[{{{{node {self._node.name}}}}}]]" if self._node and named else ""
        raise KeyError(f"No attr named '{name}' in NodeDef:{where}")

    def equal_attrs(self, other: "AttrSlice") -> bool:
        """Compare names and serialised values, so that NaN equals NaN and 0.0 is not -0.0."""
        return list(self) == list(other) and all(
            self[name].SerializeToString(deterministic=True)
            == other[name].SerializeToString(deterministic=True)
            for name in self
        )

    def debug_string(self) -> str:
        return ", ".join(f"{name}={summarize(self[name])}" for name in self)

    def summarize_node(self) -> str:
        node = self._node
        if node is None:
            return f"[{self.debug_string()}]"
        parts = [self.debug_string(), f'_device="{node.device}"' if node.device else ""]
        attrs = ", ".join(filter(None, parts))
        return f"{{{{node {node.name}}}}} = {node.op}[{attrs}]({', '.join(node.input)})"


def summarize(value: AttrValue) -> str:
    kind = value.WhichOneof("value")
    if kind is None:
        return "<Unknown AttrValue type>"
    if kind != "list":
        return _summarize_item(kind, getattr(value, kind))
    field, items = next(((f.name, items) for f, items in value.list.ListFields()), ("", []))
    texts = [_summarize_item(field, item) for item in items]
    return "[" + ", ".join(texts if len(texts) < 30 else [*texts[:5], "...", *texts[-5:]]) + "]"


def _summarize_item(kind: str, item: Any) -> str:
    match kind:
        case "s":
            text = text_encoding.CEscape(item, as_utf8=False)
            return f'"{text}"' if len(text) < 80 else f'"{text[:10]}...{text[-10:]}"'
        case "b":
            return "true" if item else "false"
        case "f":
            return _float_text(np.float32(item))
        case "type":
            return enum_name(item)
        case "shape":
            return "<unknown>" if item.unknown_rank else str(as_shape(item))
        case "tensor":
            return _tensor_text(item)
        case "func":
            return f"{item.name}[{AttrSlice(item.attr).debug_string()}]"
        case "placeholder":
            return f"${item}"
    return str(item)


def _float_text(value: Any) -> str:
    short, exact = (15, 17) if value.dtype == np.float64 else (6, 9)
    text = f"{float(value):.{short}g}"
    with np.errstate(over="ignore"):
        return text if value.dtype.type(text) == value else f"{float(value):.{exact}g}"


def _tensor_text(proto: Any) -> str:
    try:
        dtype = stored_type(proto.dtype)
        if math.prod(as_shape(proto.tensor_shape)) * dtype.numpy.itemsize <= _LARGEST_SHOWN:
            array = make_ndarray(proto)
            name, shape = _CPP_NAMES.get(dtype.name, dtype.name), as_shape(array.shape)
            return f"Tensor<type: {name} shape: {shape} values: {_values_text(array)}>"
    except (CheckpointError, TypeError):
        pass
    return f"<TensorProto: {text_format.MessageToString(proto, as_one_line=True)[:200]}>"


def _values_text(array: HostArray) -> str:
    shown = [_value_text(value) for value in array.reshape(-1)[:_SHOWN_VALUES]]
    more = "..." if array.size > len(shown) else ""
    return _nested(shown, array.shape if array.ndim > 1 else ()) + more


def _nested(shown: list[str], shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return " ".join(shown) + ("..." if shape and len(shown) < shape[0] else "")
    row = math.prod(shape[1:]) or 1
    starts = range(0, len(shown), row)
    return "".join(f"[{_nested(shown[start : start + row], shape[1:])}]" for start in starts)


def _value_text(value: Any) -> str:
    if isinstance(value, bytes):
        return text_encoding.CEscape(value, as_utf8=False)
    if value.dtype.kind == "c":
        return "?"
    if "float" in value.dtype.name:
        return _float_text(value if value.dtype == np.float64 else np.float32(value))
    return str(int(value))
