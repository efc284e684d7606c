"""Reads lists of tokens, and finds each token of one list in another."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..catalog import decode_name, encode_name
from ..core.columns import column
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError

_COUNTED = re.compile(rb"(.+)[\t ]-?[0-9][0-9.e+-]*", re.DOTALL)
_BLOCK = 1 << 19  # keys that are looked up at a time


class Tokens(NamedTuple):
    """A token for each row of a table."""

    items: Sequence[Any] | HostArray
    ignored: Sequence[Any] = ()  # these mark the rows that have no token
    path: str | None = None
    tensor: str | None = None
    has_lines: bool = False

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.path, self.tensor)

    def first(self, count: int | None) -> "Tokens":
        if count is not None and count > len(self.items):
            raise self.error(f"the vocabulary has {len(self.items):,} tokens, not {count:,}")
        return self if count is None else self._replace(items=self.items[:count])

    def repeated(self, token: object, first: int, second: int) -> CheckpointError:
        if self.has_lines:
            return self.error(f"the token '{token}' is on lines {first + 1} and {second + 1}")
        return self.error(
            f"the token '{token}' is in rows {first} and {second}; if it only marks rows without "
            "a token, list it in vocab's ignore"
        )


def as_vector(array: HostArray) -> HostArray:
    """Check that an array can list tokens, or raise ValueError."""
    if array.shape[1:] not in ((), (1,)) or not array.ndim or array.dtype.kind not in "iuSUTO":
        found = f"{array.dtype} {list(array.shape)}"
        raise ValueError(f"a vocabulary has one integer or string in each row, and is not {found}")
    return array.reshape(-1)


def from_file(path: str) -> Tokens:
    try:
        if path.endswith(".npy"):
            with open(path, "rb") as binary:
                return Tokens(as_vector(np.lib.format.read_array(binary)), path=path)
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read().replace("\r\n", "\n")
    except OSError as error:
        raise CheckpointError(f"cannot read the vocabulary: {error.strerror}", path) from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"a vocabulary must be saved as UTF-8: {error}", path) from None
    except ValueError as error:
        raise CheckpointError(f"cannot read the vocabulary: {error}", path) from None
    # Only one character ends a line: tokens may be any other control character.
    end = b"\n" if "\n" in text else b"\r"
    return Tokens(text.encode().rstrip(end).split(end), path=path, has_lines=True)


def from_caller(source: Any) -> Tokens:
    if isinstance(source, str | os.PathLike):
        return from_file(os.path.expanduser(source))
    return source if isinstance(source, Tokens) else Tokens(source)


def places_of(old: Tokens, new: Tokens) -> HostArray:
    """Return the row of each old token among the new ones, or -1. A number equals its digits."""
    if (keys := _integers(old.items, new.items)) is not None:
        return _places_of_keys(old._replace(items=keys[0]), new._replace(items=keys[1]))
    ours, theirs = _rows(old), _rows(new)
    if old.has_lines or new.has_lines:
        _check_near_misses(ours, theirs, old if old.has_lines else new)
    places = np.full(len(old.items), -1)
    places[column(ours.values())] = column(map(theirs.get, ours, itertools.repeat(-1)))
    return places


def is_ignored(tokens: Tokens) -> HostArray:
    """Say of each row whether it has no token."""
    ignored = set(map(_spelling, tokens.ignored))
    if isinstance(tokens.items, np.ndarray) and tokens.items.dtype.kind in "iu":
        mask = np.zeros(len(tokens.items), bool)
        for text in ignored:
            if re.fullmatch(rb"-?[0-9]{1,20}", text):
                mask |= tokens.items == int(text)
        return mask
    return np.array([_spelling(token) in ignored for token in tokens.items], bool)


def _integers(*lists: Sequence[Any] | HostArray) -> list[HostArray] | None:
    """Return the lists as arrays of one integer type, if one holds them all."""
    arrays = []
    for items in lists:
        if not isinstance(items, np.ndarray) and not all(type(item) is int for item in items):
            return None
        arrays.append(np.asarray(items))
    if not all(array.size and array.dtype.kind in "iu" for array in arrays):
        return None
    dtype = np.result_type(*arrays)
    if dtype.kind == "f":  # which is numpy's answer to int64 with uint64
        if all(array.max() < 1 << 63 for array in arrays):
            dtype = np.dtype(np.int64)
        elif all(array.min() >= 0 for array in arrays):
            dtype = np.dtype(np.uint64)
        else:
            return None
    return [array.astype(dtype, copy=False) for array in arrays]


def _places_of_keys(old: Tokens, new: Tokens) -> HostArray:
    keys, new_keys = np.asarray(old.items), np.asarray(new.items)
    _sorted_once_each(old)
    rows = new_keys.argsort().astype(np.min_scalar_type(-len(new_keys)))
    ordered = _sorted_once_each(new)
    places = np.empty(len(keys), np.int64)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        # Searches for rising keys follow one another through the cache, which repays the sorting.
        order = block.argsort()
        block = block[order]
        found = ordered[:-1].searchsorted(block)
        is_new = ordered[found] == block
        is_new &= ~is_ignored(Tokens(block, [*old.ignored, *new.ignored]))
        places[start : start + _BLOCK][order] = np.where(is_new, rows[found], -1)
    return places


def _sorted_once_each(tokens: Tokens) -> HostArray:
    """Sort integer keys, and raise if one is repeated that is not ignored."""
    ordered: HostArray = np.sort(tokens.items)
    is_repeat = (ordered[1:] == ordered[:-1]) & ~is_ignored(tokens._replace(items=ordered[1:]))
    if is_repeat.any():
        key = ordered[is_repeat.argmax()]
        first, second = np.flatnonzero(tokens.items == key)[:2].tolist()
        raise tokens.repeated(key, first, second)
    return ordered


def _spelling(token: object) -> bytes:
    return token if isinstance(token, bytes) else encode_name(str(token))


def _rows(tokens: Tokens) -> dict[bytes, int]:
    items = tokens.items.tolist() if isinstance(tokens.items, np.ndarray) else tokens.items
    if set(map(type, items)) != {bytes}:
        items = list(map(_spelling, items))
    rows, ignored = dict(zip(items, itertools.count())), set(map(_spelling, tokens.ignored))
    for token in ignored:
        rows.pop(token, None)
    if len(rows) + sum(map(items.count, ignored)) < len(items):
        first = next(row for row, token in enumerate(items) if rows.get(token, row) != row)
        raise tokens.repeated(
            decode_name(items[first]), first, items.index(items[first], first + 1)
        )
    return rows


def _check_near_misses(old: Mapping[bytes, int], new: Mapping[bytes, int], file: Tokens) -> None:
    """Refuse a token that would lose its row only for what else is on its line."""
    gone = {stem: line for line, stem in _stems(old, new).items()}
    for line, stem in _stems(new, old).items() if gone else ():
        if stem and stem in gone:
            padded = gone[stem].rstrip(b" \t") == line.rstrip(b" \t")
            raise file.error(
                f"the old token '{decode_name(gone[stem])}' and the new '{decode_name(line)}' "
                f"differ only in {'trailing spaces' if padded else 'a count'}; put only the token "
                "on each line, or give both vocabularies as lists"
            )


def _stems(lines: Collection[bytes], others: Collection[bytes]) -> dict[bytes, bytes]:
    """Strip the lines that `others` lacks of trailing spaces, and of a count if all have one."""
    own = itertools.filterfalse(others.__contains__, lines)
    stems = {line: line.rstrip(b" \t") for line in own}
    if stems and all(_COUNTED.fullmatch(line.rstrip(b" \t")) for line in lines):
        return {line: _COUNTED.sub(rb"\1", stem) for line, stem in stems.items()}
    return stems
