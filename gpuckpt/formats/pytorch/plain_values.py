"""Turns what an inert pickle holds into ordinary Python values, where it is only data."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from .inert_pickle import Made, Name
from .malformed import MALFORMED

_MOST_ITEMS = 100_000  # a pickle can refer to one list many times, in two bytes each
_MAX_DEPTH = 32
_MOST_BYTES = 1024  # of a value that each reference to it would make anew
_LONGEST_INTEGER = 4096  # in bits; Python refuses to print much longer ones
_SCALARS = (type(None), bool, int, float, str, bytes)
_MAPPINGS = {Name("collections", name) for name in ("OrderedDict", "defaultdict", "Counter")}
_BYTES, _SIZE = Name("_codecs", "encode"), Name("torch", "Size")
_NUMBERS = {Name(f"numpy.{core}.multiarray", "scalar") for core in ("core", "_core")}


class NotPlainError(ValueError):
    """A value holds an object, or is too large or too deep to be a setting."""


def plain(value: Any) -> Any:
    """Return scalars, and lists, tuples and dicts of them."""
    budget = _MOST_ITEMS

    def convert(item: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > _MAX_DEPTH:
            raise NotPlainError
        item = simplified(item)
        if is_scalar(item):
            return item
        if type(item) in (list, tuple):
            return type(item)(convert(each, depth + 1) for each in item)
        if is_mapping(item) and all(is_scalar(key) for key, _ in entries(item)):
            return {key: convert(each, depth + 1) for key, each in entries(item)}
        raise NotPlainError

    return convert(value, 0)


def simplified(value: Any) -> Any:
    """Return the data that is pickled as a call: bytes, a torch.Size or a numpy number."""
    if type(value) is not Made or type(maker := value.maker) is not Name:
        return value
    with contextlib.suppress(*MALFORMED):
        if maker == _SIZE and type(value.arguments[0]) in (list, tuple):
            return value.arguments[0]
        if maker == _BYTES and len(value.arguments[0]) <= _MOST_BYTES:
            return str.encode(value.arguments[0], "latin-1")
        if maker in _NUMBERS:
            dtype, stored = value.arguments
            code = dtype.state[1][:2] + dtype.arguments[0][:3]
            stored = stored.arguments[0][:9].encode("latin-1") if type(stored) is Made else stored
            if re.fullmatch(r"[<>|](b1|[iu][1248]|f[248])", code):
                return np.frombuffer(stored, code).item()
    return value


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS and (kind is not int or value.bit_length() <= _LONGEST_INTEGER)


def is_mapping(value: Any) -> bool:
    if type(value) is not Made:
        return False
    return value.maker is None or (type(value.maker) is Name and value.maker in _MAPPINGS)


def entries(mapping: Made) -> Iterable[tuple[Any, Any]]:
    """Return a mapping's keys and values. A Counter and Python 2 give them as an argument."""
    if not mapping.items and type(mapping.arguments) is tuple and mapping.arguments:
        given = mapping.arguments[0]
        if type(given) is Made:
            return given.pairs()
        if type(given) is list:
            return (tuple(pair) for pair in given if type(pair) in (list, tuple) and len(pair) == 2)
    return mapping.pairs()


def fields(value: Any) -> dict[str, Any]:
    """Return what a mapping, of any class, has under keys that are text. Others have nothing."""
    if type(value) is not Made or not (value.is_keyed or is_mapping(value)):
        return {}
    return {key: each for key, each in entries(value) if type(key) is str}
