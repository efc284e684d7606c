"""Turns what an inert pickle holds into ordinary Python values, where it is only data."""

from typing import Any

from .inert_pickle import Made, Name

_MOST_ITEMS = 100_000  # a pickle can refer to one list many times, in two bytes each
_MAX_DEPTH = 32
_SCALARS = (type(None), bool, int, float, str, bytes)
_MAPPINGS = {Name("collections", name) for name in ("OrderedDict", "defaultdict", "Counter")}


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
        if type(item) in _SCALARS:
            return item
        if type(item) in (list, tuple):
            return type(item)(convert(each, depth + 1) for each in item)
        if is_mapping(item) and all(type(key) in _SCALARS for key, _ in item.pairs()):
            return {key: convert(each, depth + 1) for key, each in item.pairs()}
        raise NotPlainError

    return convert(value, 0)


def is_mapping(value: Any) -> bool:
    if type(value) is not Made:
        return False
    return value.maker is None or (type(value.maker) is Name and value.maker in _MAPPINGS)
