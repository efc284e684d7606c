"""Opens several paths as one catalog, for `join` and for `open` of a list."""

import contextlib
import itertools
import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from .. import formats
from ..catalog import Catalog
from ..core.errors import CheckpointError, MismatchError, suggest
from ..core.toml import read_toml
from ..formats import rank_files
from .joined import JoinedCatalog

Axes: TypeAlias = Mapping[str, int] | str | os.PathLike[str]
_Options: TypeAlias = Mapping[str, Any] | None

_COUNTERS = ("step", "global_step", "global_steps", "iteration", "epoch")
_KEPT_OPEN = 32  # files, as there may be thousands of ranks


def of_list(given: Sequence[str | Catalog], options: _Options) -> Catalog:
    """Each path means what it means alone, so several may lead to one checkpoint."""
    with contextlib.ExitStack() as on_error:
        members = _members(given, options, on_error, are_ranks=False)
        borrowed = [each for each in given if isinstance(each, Catalog)]
        is_alone = len(members) == 1 and not borrowed
        catalog = (
            members[0] if is_alone else JoinedCatalog(_label(members), members, {}, None, borrowed)
        )
        on_error.pop_all()
    return catalog


def of_ranks(given: str | Sequence[str | Catalog], axes: Axes, options: _Options) -> Catalog:
    entries, pattern = _entries(axes), None
    if isinstance(given, str):
        pattern, given = rank_files.matching(given, options)
    with contextlib.ExitStack() as on_error:
        members = _members(given, options, on_error, are_ranks=True)
        if pattern is None and len(members) < len(given):
            raise ValueError("two of the files belong to one checkpoint; give one for each rank")
        borrowed = [each for each in given if isinstance(each, Catalog)]
        paths = [member.path for member in members]
        numbers = None if borrowed else rank_files.check_numbering(paths, pattern)
        _check_one_step(members)
        path = pattern or _label(members)
        names = {name for member in members for name in member.names}
        catalog = JoinedCatalog(path, members, _by_name(entries, names, path), numbers, borrowed)
        on_error.pop_all()
    return catalog


def _check_one_step(members: Sequence[Catalog]) -> None:
    for key in _COUNTERS:
        holders = [member for member in members if key in member.metadata]
        for first, other in itertools.pairwise(holders):
            ours, theirs = first.metadata[key], other.metadata[key]
            if str(ours) != str(theirs):
                cause = f"its {key} is {theirs!r:.40}, and that of {first.path} is {ours!r:.40}"
                raise CheckpointError(f"{cause}; join the files of one save", other.path)


def with_constants(catalog: Catalog) -> Catalog:
    """Add the constants of a SavedModel to its variables."""
    from ..formats.tensorflow.graph import constants_beside

    if catalog.format == "tf-graph":
        return catalog
    constants = constants_beside(catalog)
    if constants is None:
        catalog.close()
        raise MismatchError("it is not a SavedModel, so it has no constants to add", catalog.path)
    return JoinedCatalog(catalog.path, [catalog, constants], {})


def _members(
    given: Sequence[str | Catalog],
    options: _Options,
    on_error: contextlib.ExitStack,
    are_ranks: bool,
) -> list[Catalog]:
    """Open each checkpoint once, however many of its files are given."""
    if not given:
        raise ValueError("the list of files is empty")
    open_one = rank_files.open_rank if are_ranks else formats.open_catalog
    members: list[Catalog] = []
    known: set[str] = set()
    for each in given:
        if isinstance(each, Catalog):
            if each not in members:
                members.append(each)
        elif each not in known:
            member = open_one(each, options)
            if member.path in known:
                member.close()
                continue
            on_error.callback(member.close)
            if len(known) > _KEPT_OPEN:
                member.close()  # its files are then opened for each read
            members.append(member)
            known.update([member.path, *(file.path for file in member.files)])
    return members


def _label(members: Sequence[Catalog]) -> str:
    return members[0].path + (f" and {len(members) - 1} more" if members[1:] else "")


def read_axes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file of lines like `'.*[.]wq[.]weight' = 0`."""
    axes = read_toml(name := os.fsdecode(path), "axes")
    for key, axis in axes.items():
        if type(axis) is not int:
            hint = "; put a pattern with dots in 'single quotes'" if type(axis) is dict else ""
            raise CheckpointError(f"the axis of '{key}' is not an integer{hint}", name)
    return axes


def _entries(axes: Axes) -> list[tuple[re.Pattern[str], int]]:
    if not isinstance(axes, Mapping):
        axes = read_axes(os.fsdecode(axes))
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


def _by_name(
    entries: Sequence[tuple[re.Pattern[str], int]], names: Collection[str], path: str
) -> dict[str, int]:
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
