"""The `axes` of a join: along which axis the ranks cut the tensors that each pattern names."""

import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from ..core.errors import CheckpointError, MismatchError, suggest
from ..core.toml import read_toml

Axes: TypeAlias = Mapping[str, int] | str | os.PathLike[str]
_Entry: TypeAlias = tuple[re.Pattern[str], int]


def read_axes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file of lines like `'.*[.]wq[.]weight' = 0`."""
    axes = read_toml(name := os.fsdecode(path), "axes")
    for key, axis in axes.items():
        if type(axis) is not int:
            hint = "; put a pattern with dots in 'single quotes'" if type(axis) is dict else ""
            raise CheckpointError(f"the axis of '{key}' is not an integer{hint}", name)
    return axes


def checked_axes(axes: Axes) -> list[_Entry]:
    if not isinstance(axes, Mapping):
        axes = read_axes(axes)
    entries = []
    for pattern, axis in axes.items():
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise ValueError(f"the axis of '{pattern}' is {axis!r}, not an integer")
        try:
            entries.append((re.compile(pattern), operator.index(axis)))
        except re.error as error:
            raise ValueError(
                f"the axes' entry '{pattern}' is no regular expression: {error}"
            ) from None
    return entries


def axes_by_name(entries: Sequence[_Entry], names: Collection[str], path: str) -> dict[str, int]:
    """Give each tensor the axis of the first entry that matches its whole name."""
    axes: dict[str, int] = {}
    for pattern, axis in reversed(entries):
        matched = dict.fromkeys(filter(pattern.fullmatch, names), axis)
        # Parts can be equal, as zeros are, so a misspelt entry would not always show later.
        if not matched:
            hint = suggest(pattern.pattern, names)
            raise MismatchError(
                f"the axes' entry '{pattern.pattern}' matches no tensor{hint}", path
            )
        axes |= matched
    return axes
