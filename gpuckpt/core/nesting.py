"""Nested mappings of arrays, as flat ones."""

from collections.abc import Iterator, Mapping
from typing import Any


def _is_flat(arrays: Mapping[str, Any]) -> bool:
    # Asking the abstract class about each of many values is slow, and there are few types.
    return not any(issubclass(kind, Mapping) for kind in set(map(type, arrays.values())))


def levels(arrays: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a mapping and each one within it."""
    yield arrays
    for value in () if _is_flat(arrays) else arrays.values():
        if isinstance(value, Mapping):
            yield from levels(value)


def flatten(arrays: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """Name each array by its keys, joined with `separator`."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a mapping from names to arrays, not {type(arrays).__name__}")
    if set(map(type, arrays)) <= {str} and _is_flat(arrays):
        return dict(arrays)
    flat: dict[str, Any] = {}
    for name, array in _leaves(arrays, "", separator):
        if flat.setdefault(name, array) is not array:
            raise ValueError(f"two arrays are called {name!r}")
    return flat


def _leaves(arrays: Mapping[str, Any], prefix: str, separator: str) -> Iterator[tuple[str, Any]]:
    for key, value in arrays.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value


def empty_branches(arrays: Mapping[str, Any], separator: str) -> Iterator[str]:
    """Name each empty mapping within a mapping, which `flatten` passes over."""
    for key, value in () if _is_flat(arrays) else arrays.items():
        if isinstance(value, Mapping) and not value:
            yield str(key)
        elif isinstance(value, Mapping):
            yield from (f"{key}{separator}{name}" for name in empty_branches(value, separator))
