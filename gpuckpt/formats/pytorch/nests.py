"""Names the tensors and the plain values of a pickled object, by their keys joined with dots."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...catalog import StandIn
from ...core.errors import CheckpointError
from .inert_pickle import Made, Name
from .plain_values import entries, fields, is_mapping, is_scalar, simplified
from .torch_views import is_tensor

# A pickle can refer to one container, or one long text, many times in two bytes each. So each
# visit is charged its characters and `_VISIT`, out of a budget that grows with the pickle.
_RATIO, _ALLOWANCE, _VISIT = 32, 32 << 20, 64
_MAX_DEPTH = 1000  # Python's pickler stops well before
_LIST_DEPTH = 8  # of lists that are kept as one value
_NAMESPACES = {Name("argparse", "Namespace"), Name("types", "SimpleNamespace")}

_Children = Iterable[tuple[Any, Any]]


class _Level(NamedTuple):
    prefix: str
    children: Iterator[tuple[Any, Any]]
    identity: int
    is_opaque: bool  # it is within an object, where only tensors count


class Contents:
    """`tensors` has the call that rebuilds each, or None if two have the name."""

    def __init__(self, root: Any, pickle_size: int) -> None:
        self.tensors: dict[str, Made | None] = {}
        self.values: dict[str, Any] = {}
        self._left = self._limit = _ALLOWANCE + _RATIO * pickle_size
        self._levels: list[_Level] = []
        self._open: set[int] = set()
        self._searched: set[int] = set()
        self._keys: dict[int, int] = {}  # a number for each key that has no spelling
        if is_tensor(root):
            self.tensors["tensor"] = root
        else:
            self._visit("value", "", root, False)
        while self._levels:
            self._advance(self._levels[-1])

    def _advance(self, level: _Level) -> None:
        """Visit a container's children, until one of them is a container too."""
        prefix, tensors = level.prefix, self.tensors
        for key, value in level.children:
            name = prefix + (key if type(key) is str else self._spelled(key))
            self._spend(_VISIT + len(name))
            if is_tensor(value):
                if tensors.setdefault(name, value) is not value:
                    tensors[name] = None
            else:
                self._visit(name, name + ".", value, level.is_opaque)
                if self._levels[-1] is not level:
                    return
        self._open.remove(self._levels.pop().identity)

    def _visit(self, name: str, prefix: str, value: Any, is_opaque: bool) -> None:
        identity = id(value)
        # Objects refer to one another in every direction, so each is searched only once.
        if identity in self._open or (is_opaque and identity in self._searched):
            return
        data = simplified(value)
        if self._is_data(data):
            if not is_opaque:
                self.values[name] = data
            return
        children = self._as_container(data)
        if children is None:
            if not is_opaque:
                self.values[name] = _described(data)
            children, is_opaque = self._within(data), True
        if len(self._levels) == _MAX_DEPTH:
            raise CheckpointError(f"it is nested more than {_MAX_DEPTH:,} levels deep")
        if is_opaque:
            self._searched.add(identity)
        self._open.add(identity)
        self._levels.append(_Level(prefix, iter(children), identity, is_opaque))

    def _is_data(self, value: Any, depth: int = 0) -> bool:
        """Say whether a value is a scalar, or lists of only those."""
        kind = type(value)
        self._spend(1 + len(value) if kind in (str, bytes) else 8)
        if kind in (list, tuple):
            return depth < _LIST_DEPTH and all(self._is_data(each, depth + 1) for each in value)
        return is_scalar(value)

    def _spelled(self, key: Any) -> str:
        data = simplified(key)
        if type(data) is Made and type(data.arguments) is tuple and data.arguments:
            data = data.arguments[-1]  # a member of an Enum, or a subclass of str or int
        if self._is_data(data):
            return str(data)
        # An optimizer's state has parameters as its keys.
        return f"<key {self._keys.setdefault(id(key), len(self._keys))}>"

    def _as_container(self, value: Any) -> _Children | None:
        if type(value) in (list, tuple):
            is_storage = len(value) > 4 and value[0] == "storage" and type(value[1]) is Name
            return None if is_storage else enumerate(value)
        if type(value) is not Made:
            return None
        if value.is_keyed or is_mapping(value):
            return itertools.chain(self._entries(value), self._attached(value))
        if value.items:
            return itertools.chain(enumerate(value.items), self._attached(value))
        attributes = self._attributes(value)
        if type(value.maker) is Name and value.maker in _NAMESPACES:
            return attributes.items()
        if {"_parameters", "_buffers", "_modules"} <= attributes.keys():
            return self._state_dict(attributes)
        return None

    def _attached(self, container: Made) -> _Children:
        """Return the tensors that are attributes of a subclass of dict or list."""
        return [item for item in self._attributes(container).items() if is_tensor(item[1])]

    def _state_dict(self, module: dict[str, Any]) -> _Children:
        unsaved = module.get("_non_persistent_buffers_set")
        names = []
        if type(unsaved) is Made:  # before protocol 4, a set is made from a list
            names = unsaved.items or _first(unsaved.arguments)
        self._spend(len(names))
        skipped = {name for name in names if type(name) is str}
        for part in ("_parameters", "_buffers", "_modules"):
            for name, value in self._fields(module[part]).items():
                if value is not None and not (part == "_buffers" and name in skipped):
                    yield name, value

    def _within(self, value: Any) -> _Children:
        """Return the parts of an unknown object: its arguments by number, and its attributes."""
        if type(value) is not Made:
            return
        if type(value.arguments) is tuple:
            yield from enumerate(value.arguments)
        if attributes := self._attributes(value):
            yield from attributes.items()
        elif value.state is not None:
            yield "state", value.state

    def _attributes(self, value: Made) -> dict[str, Any]:
        parts = value.state if type(value.state) is tuple else (value.state,)
        if len(parts) > 2 or not all(part is None or is_mapping(part) for part in parts):
            return {}
        found = {name: each for part in parts for name, each in self._fields(part).items()}
        # A state of its own making may repeat a name, or have keys that are not text.
        count = sum(1 for part in parts if part is not None for _ in entries(part))
        return found if len(found) == count else {}

    def _fields(self, value: Any) -> dict[str, Any]:
        if type(value) is Made:
            self._entries(value)
        return fields(value)

    def _entries(self, value: Made) -> _Children:
        self._spend(len(value.items) + len(_first(value.arguments)))
        return entries(value)

    def _spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            limit = f"their limit of {self._limit >> 20:,} MiB"
            raise CheckpointError(f"its names and values would take more than {limit}")


def _first(arguments: Any) -> list[Any]:
    """Return the items of the container that is a call's first argument."""
    first = arguments[0] if type(arguments) is tuple and arguments else None
    return first if type(first) is list else first.items if type(first) is Made else []


def _described(value: Any) -> StandIn:
    """Return the text that stands for what is not data."""
    name = value.maker if type(value) is Made else value
    if type(name) is not Name:
        return StandIn("<object>")
    spelled = f"{name.module[:100]}.{name.name[:100]}"
    if name.name == "_reconstruct" and name.module.startswith("numpy"):
        spelled = "numpy.ndarray"
    return StandIn(f"<{spelled}>")
