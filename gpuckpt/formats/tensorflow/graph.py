"""Tensors that are whole TensorProtos: the constants of a frozen GraphDef or of a SavedModel.

    SavedModel{2 meta_graphs{2 GraphDef}}
    GraphDef{1 NodeDef, 2 library{1 function{1 signature{1 name}, 3 NodeDef}}}
    NodeDef{1 name, 2 op, 3 input, 5 attr{1 key, 2 AttrValue{8 tensor: TensorProto}}}

The file is walked in place, so weights are never copied through protobuf. It has no checksums.
"""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ...catalog import Catalog, Extent, Kind, Piece, SlicewiseCatalog, decode_name
from ...core import dtypes
from ...core.errors import CheckpointError
from ...storage.files import Bytes, File, FileView
from ...storage.store import Store
from ..names import Location
from . import slices, wire
from .tensor_proto import locate_values

# One stored value may stand for a tensor of any size, as in an initialiser of zeros.
MAX_FILLED = 1 << 32  # bytes in all, for one file
_MAX_TEXT = 1 << 16  # for a name or a shape
_MAX_FUNCTION_NAME = 1024
_PAGE = 1 << 14
_WEIGHTY = 1024  # stored bytes; smaller constants are mostly shapes, axes and settings

VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
# What TensorFlow adds to a SavedModel in order to save and restore it.
_SAVER_FUNCTION = "__inference__traced_"
_SAVER_INPUT = re.compile(r"(.*/)?(Save|Restore)V2(_[0-9]+)?/(tensor_names|shape_and_slices)")
_INITIAL_VALUE = re.compile(r"/Initializer/|/initial_value$")

_Range: TypeAlias = tuple[int, int]


class _Node(NamedTuple):
    function: str  # "" in the graph itself
    name: str
    op: str
    fields: dict[int, list[_Range]]


class ProtoCatalog(SlicewiseCatalog):
    """The TensorProtos at known ranges of a file."""

    format = "tf-graph"
    has_checksums = False

    def __init__(self, file: File, ranges: Mapping[str, tuple[int, int]]) -> None:
        self.path, self.files = file.path, [file]
        self.names = dict(zip(ranges, itertools.count()))
        self.ranges = ranges
        self._data = FileView(file, 0, file.size)

    def kind_of(self, name: str) -> Kind:
        enum, shape = 0, b""
        for number, kind, start, stop in wire.fields(self._data, *self.ranges[name]):
            if (number, kind) == (1, wire.VARINT):
                enum = wire.read_varint(self._data[start:stop])[0]
            elif (number, kind) == (2, wire.SIZED):
                shape += _text(self._data, start, stop)
            elif number > 2 and enum and shape:
                break  # the values follow, perhaps as millions of fields
        return Kind.whole(slices.parse_shape(shape), dtypes.from_enum(enum))

    def piece(self, row: int, index: int) -> Piece:
        file, kind, (start, stop) = (
            self.files[0],
            self.kind_at(row),
            self.ranges[self.listing[row]],
        )
        if self._filled(row) and self._all_filled > MAX_FILLED:
            raise CheckpointError(
                f"the file expands {self._all_filled:,} bytes from repeated values, and the "
                f"limit is {MAX_FILLED:,}"
            )
        extent, data = Extent(file, start, stop - start), FileView(file, start, stop - start)
        return locate_values(extent, data, 0, len(data), kind.dtype, kind.boxes[0], fills=True)

    def _filled(self, row: int) -> int:
        kind, (start, stop) = self.kind_at(row), self.ranges[self.listing[row]]
        count = math.prod(kind.shape)
        return count * kind.dtype.numpy.itemsize if count > stop - start else 0

    @cached_property
    def _all_filled(self) -> int:
        return sum(
            self._filled(row) for row in self.names.values() if row not in self.tensors.faults
        )


def may_be_graph(file: File) -> bool:
    """Say whether a file starts with a node that has a name, then an op."""
    head = file.read(0, min(file.size, 1024)) if file.size else b""
    try:
        number, kind, used, _ = wire.read_header(head)
        inner, inner_kind, inner_used, size = wire.read_header(head[used:])
    except CheckpointError:
        return False
    named = (number, kind) == (inner, inner_kind) == (1, wire.SIZED)
    return named and head[used + inner_used + size :].startswith(b"\x12")


def open_catalog(store: Store, location: Location) -> Catalog:
    (file,) = store.files([location.path])
    data = FileView(file, 0, file.size, _PAGE)
    _check_length(file, data)
    return _catalog(file, _constants(data, _nodes(data, (0, file.size))))


def constants_beside(catalog: Catalog) -> ProtoCatalog | None:
    """Return the constants of the SavedModel whose variables a catalog has, if there is one."""
    path = saved_model_of(catalog.store, catalog.path) if catalog.format == "tf" else None
    return _SavedModel(catalog.store, path).constants() if path else None


def weights_beside(catalog: Catalog) -> list[str]:
    """Name those of them that are large enough to be weights, and are no variable's first value."""
    constants = constants_beside(catalog)
    if constants is None:
        return []
    constants.close()
    return [
        name
        for name, (start, stop) in constants.ranges.items()
        if stop - start >= _WEIGHTY and not _INITIAL_VALUE.search(name)
    ]


def saved_model_of(store: Store, index: str) -> str | None:
    """Return the `saved_model.pb` that an index belongs to. The index need not exist."""
    folder, name = os.path.split(index)
    if name != "variables.index":
        return None
    is_here = os.path.basename(folder) in ("", ".")
    above = os.path.join(folder, "..") if is_here else os.path.dirname(folder)
    path = os.path.join(above, "saved_model.pb")
    return path if store.kind(path) == "file" else None


def open_without_variables(store: Store, path: str) -> Catalog | None:
    """Return a SavedModel's constants, unless its graph has state that a checkpoint must hold."""
    model = _SavedModel(store, path)
    ops = {node.op for nodes in model.graphs for node in nodes}
    has_state = any(op in VARIABLE_OPS or op.startswith("Mutable") for op in ops)
    return None if has_state or not ops else model.constants()


class _SavedModel:
    def __init__(self, store: Store, path: str) -> None:
        (self._file,) = store.files([path])
        self._data = data = FileView(self._file, 0, self._file.size, _PAGE)
        try:
            _check_length(self._file, data)
            self.graphs = [
                list(_nodes(data, wire.submessage(data, *meta_graph, 2)))
                for meta_graph in _fields(data, (0, len(data))).get(2, ())
            ]
        except CheckpointError as error:
            raise error.at(path) from None

    def constants(self) -> ProtoCatalog:
        """There is a graph for each set of tags. Names in the later ones begin "1:", "2:"..."""
        found = (
            (f"{number}:{name}" if number else name, where)
            for number, nodes in enumerate(self.graphs)
            for name, where in _constants(self._data, self._without_saver(nodes))
        )
        try:
            return _catalog(self._file, found)
        except CheckpointError as error:
            raise error.at(self._file.path) from None

    def _without_saver(self, nodes: list[_Node]) -> Iterator[_Node]:
        data, mark = self._data, _SAVER_FUNCTION.encode()
        arguments = {
            decode_name(_text(data, *each))
            for node in nodes
            if node.op == "StatefulPartitionedCall" and not node.function
            if mark in _text(data, *_attribute(data, node, b"f"))
            for each in node.fields.get(3, ())
        }
        for node in nodes:
            is_argument = not node.function and node.name in arguments
            is_inside = node.function.startswith(_SAVER_FUNCTION)
            if not (is_argument or is_inside or _SAVER_INPUT.fullmatch(node.name)):
                yield node


def _catalog(file: File, constants: Iterable[tuple[str, _Range]]) -> ProtoCatalog:
    ranges = {}
    for name, where in constants:
        if name in ranges:
            raise CheckpointError("two nodes have this name", tensor=name)
        ranges[name] = where
    return ProtoCatalog(file, dict(sorted(ranges.items())))


def _text(data: Bytes, start: int, stop: int) -> bytes:
    if stop - start > _MAX_TEXT:
        raise CheckpointError(f"a name or shape exceeds the limit of {_MAX_TEXT:,} bytes")
    return data[start:stop]


def _check_length(file: File, data: Bytes) -> None:
    if file.fault:
        raise file.error(file.fault)
    position = 0
    while position < file.size:
        _, _, used, size = wire.read_header(data[position : position + 20])
        position += used + size
    if position > file.size:
        raise file.too_short(position)


def _fields(data: Bytes, message: _Range) -> dict[int, list[_Range]]:
    found: dict[int, list[_Range]] = {}
    for number, kind, start, stop in wire.fields(data, *message):
        if kind == wire.SIZED:
            found.setdefault(number, []).append((start, stop))
    return found


def _nodes(data: Bytes, graph: _Range) -> Iterator[_Node]:
    """Yield the nodes of a graph and of its functions."""

    def node(function: str, message: _Range) -> _Node:
        own = _fields(data, message)
        name, op = (decode_name(_text(data, *own.get(n, [(0, 0)])[-1])) for n in (1, 2))
        return _Node(function, name, op, own)

    for number, kind, start, stop in wire.fields(data, *graph):
        if (number, kind) == (1, wire.SIZED):
            yield node("", (start, stop))
        elif (number, kind) == (2, wire.SIZED):
            for function in _fields(data, (start, stop)).get(1, ()):
                signature = wire.submessage(data, *function, 1)
                name = decode_name(_text(data, *wire.submessage(data, *signature, 1)))
                # Each of its constants repeats the name.
                if len(name) > _MAX_FUNCTION_NAME:
                    raise CheckpointError(f"a function's name exceeds {_MAX_FUNCTION_NAME:,} bytes")
                yield from (node(name, each) for each in _fields(data, function).get(3, ()))


def _attribute(data: Bytes, node: _Node, key: bytes) -> _Range:
    """Return an AttrValue. It is empty if the node lacks it."""
    value = (0, 0)
    for attr in node.fields.get(5, ()):
        if _text(data, *wire.submessage(data, *attr, 1)) == key:
            value = wire.submessage(data, *attr, 2)
    return value


def _constants(data: Bytes, nodes: Iterable[_Node]) -> Iterator[tuple[str, _Range]]:
    for node in nodes:
        if node.op == "Const":
            # If the attribute is absent, the tensor fails for having no dtype.
            value = wire.submessage(data, *_attribute(data, node, b"value"), 8)
            yield f"{node.function}/{node.name}" if node.function else node.name, value
