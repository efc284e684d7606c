"""Finds the files of a job's ranks, puts them in order, and sees whether one is missing."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..catalog import Catalog
from ..core.errors import CheckpointError, NotFoundError, listed
from ..storage.connect import store_of
from . import open_location
from .names import RANKED, SAFETENSORS, Location, usual_names
from .paths import resolve

Numbers = tuple[int, ...]

_NUMBER = re.compile(r"([0-9]+)")
_COUNTS_FROM_ZERO = re.compile(r"(rank|consolidated)[-_.]?$")
_OF = re.compile(r"[-_]of[-_]")


def matching(pattern: str, options: Mapping[str, Any] | None) -> tuple[str, list[str]]:
    """Return a pattern without its secrets, and what opens its matches, in numeric order."""
    store, pattern = store_of(pattern, options, usual_names())
    if not store.can_list:
        raise NotFoundError("the server cannot list files; give a list of their URLs", pattern)
    matches = [pattern] if store.kind(pattern) else store.glob(os.path.expanduser(pattern))
    if not matches:
        raise NotFoundError("no file matches this pattern", pattern)
    matches.sort(key=lambda path: (_words(path), _numbers(path)))
    return pattern, list(map(store.spelled, matches))


def open_rank(path: str, options: Mapping[str, Any] | None) -> Catalog:
    """Open what one rank saved. A safetensors file stands alone, whatever set its name suggests."""
    store, path = store_of(path, options, usual_names())
    if path.endswith(SAFETENSORS) and not RANKED.fullmatch(os.path.basename(path)):
        file = os.path.expanduser(path)
        if store.kind(file) == "file":
            return open_location(store, Location("safetensors", file, (file,)))
    return open_location(store, resolve(path, store))


def check_numbering(paths: Sequence[str], pattern: str | None) -> list[Numbers] | None:
    """Raise if numbers show a missing file. Returns them, if the paths differ in nothing else.

    A pattern's numbers count from 0. A list may begin anywhere, unless they are called ranks.
    """
    words = _words(paths[0])
    if any(_words(path) != words for path in paths):
        if pattern is None:
            return None
        cause = f"it matches {listed(paths)}, which differ in more than numbers"
        raise NotFoundError(f"{cause}; narrow it, or give the files as a list", pattern)
    numbers = list(map(_numbers, paths))
    digits = _NUMBER.findall(paths[0])
    columns = list(zip(*numbers))
    # A number may be repeated, as in rank3/model_3.pt, so equal columns count once.
    expected: dict[Numbers, range] = {}
    for field, column in enumerate(columns):
        first, last = min(column), max(column)
        is_rank = _COUNTS_FROM_ZERO.search(words[field])
        # A number that is the same everywhere is a choice, unless a wildcard found it.
        is_wild = pattern is not None and words[field][-4:] + digits[field] not in pattern
        has_count = field + 1 < len(columns) and _OF.fullmatch(words[field + 1])
        if has_count and (first < last or is_wild):
            first = min(first, 1)
            last = max(last, first + numbers[0][field + 1] - 1)
        elif (is_rank and is_wild) or (first < last and (is_rank or pattern)):
            first = 0
        # More numbers than there are files are not needed to find a gap.
        span = range(first, min(last, first + len(paths)) + 1)
        if len(span) > 1:
            expected[column] = max(span, expected.get(column, span), key=len)
    present = set(zip(*expected)) or {()}
    absent = (each for each in itertools.product(*expected.values()) if each not in present)
    if lost := next(absent, None):
        chosen = dict(zip(expected, lost))
        lost = tuple(chosen.get(column, column[0]) for column in columns)
        raise CheckpointError(
            "the file is missing, which leaves a gap in the numbering; copy every rank's file, or, "
            "if none was saved under this name, join a list of open checkpoints",
            _renumbered(paths[0], lost),
        )
    for field, column in enumerate(columns):
        if _COUNTS_FROM_ZERO.search(words[field]) and (len(paths) == 1 or len(set(column)) > 1):
            _check_no_more(paths, field)
            _check_order(paths, numbers)
    return numbers


def _check_no_more(paths: Sequence[str], field: int) -> None:
    """Raise if the file of a rank that is not given lies beside those that are."""
    numbers = _numbers(paths[0])
    ranks = [_numbers(path)[field] for path in paths]
    for rank in {0, max(ranks) + 1}.difference(ranks):
        other = _renumbered(paths[0], (*numbers[:field], rank, *numbers[field + 1 :]))
        if os.path.exists(other):
            raise CheckpointError(
                "this rank's file is left out; give a pattern that matches every rank's, or, to "
                "join only some, a list of open checkpoints",
                other,
            )


def _check_order(paths: Sequence[str], numbers: list[Numbers]) -> None:
    """A list has its own order, but `sorted` and `glob` give one that nobody means."""
    if numbers == sorted(numbers):
        return
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
    entries = list(dict.fromkeys(path[len(folder) :].lstrip("/").split("/")[0] for path in paths))
    # One of the two orders of two files is always their folder's, so there it is no sign.
    is_local = len(entries) > 2 and os.path.isdir(folder or ".")
    on_disk = [name for name in os.listdir(folder or ".") if name in entries] if is_local else []
    if list(paths) == sorted(paths) or entries == on_disk:
        raise CheckpointError(
            "the list is in the order of its text or its folder, which is not that of the ranks; "
            "give a pattern, or, to keep this order, a list of open checkpoints",
            paths[0],
        )


def _renumbered(path: str, numbers: Numbers) -> str:
    digits = _NUMBER.findall(path)
    spelled = (f"{n:0{len(old) if old[0] == '0' else 1}}" for n, old in zip(numbers, digits))
    return "".join(word + number for word, number in zip(_words(path), [*spelled, ""]))


def _words(path: str) -> list[str]:
    return _NUMBER.split(path)[::2]


def _numbers(path: str) -> Numbers:
    return tuple(map(int, _NUMBER.findall(path)))
