"""Maps the rows of an old vocabulary to those of a new one."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..catalog import decode_name, encode_name
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError, MismatchError, suggest

_Tokens: TypeAlias = str | os.PathLike[str] | Sequence[str]

_SIZES = ("old_size", "new_size")
_KEYS = (
    "old",
    "new",
    "axis",
    *_SIZES,
    "old_offset",
    "new_offset",
    "old_oov_buckets",
    "oov_buckets",
)
_COUNTED = re.compile(rb"(.+)[\t ]-?[0-9][0-9.e+-]*", re.DOTALL)
_EXTRA_ROWS = (
    "{0} counts the rows before the tokens, such as Keras's [UNK], and {1} those after them, "
    "such as TensorFlow's hash buckets"
)


class Matches(NamedTuple):
    """What the two vocabularies have in common."""

    places: HostArray  # of each old token among the new ones, or -1 if it is gone
    old_listed: int  # tokens, with any that `old_size` leaves out
    new_used: int
    matched: int


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Two lists of tokens, or files with one on each line, and how they index a tensor."""

    old: _Tokens
    new: _Tokens
    axis: int = 0
    old_size: int | None = None  # use only this many tokens
    new_size: int | None = None
    oov_buckets: int = 0  # rows of the target that follow the new tokens
    old_oov_buckets: int = 0
    old_offset: int = 0  # rows of the source that come before the old tokens
    new_offset: int = 0

    @classmethod
    def of(cls, value: Any) -> "Vocabulary":
        """Check a rule's `vocab`: (old, new), or a mapping with the fields of this class."""
        if isinstance(value, cls):
            return value
        if isinstance(value, tuple | list) and len(value) == 2:
            value = dict(zip(_KEYS, value))
        if not isinstance(value, Mapping):
            raise TypeError("vocab is (old, new), or a table with the keys old and new")
        for key, item in value.items():
            if key not in _KEYS:
                raise ValueError(f"vocab has no key '{key}'{suggest(key, _KEYS)}")
            kinds: Any = int | None if key in _SIZES else int
            if key in ("old", "new"):
                kinds = str | os.PathLike | Sequence
            if not isinstance(item, kinds) or (
                key != "axis" and isinstance(item, int) and item < 0
            ):
                raise TypeError(f"vocab's {key} cannot be {item!r}")
        if not {"old", "new"} <= value.keys():
            raise ValueError("vocab needs both old and new")
        return cls(**value)

    @cached_property
    def matches(self) -> Matches:
        old_lines = _lines(self.old)
        old = _rows(old_lines, self.old_size, _path(self.old))
        new = _rows(_lines(self.new), self.new_size, _path(self.new))
        if path := _path(self.old) or _path(self.new):
            _check_near_misses(old, new, path)
        places = np.fromiter((new.get(token, -1) for token in old), np.int64, len(old))
        matched = int((places >= 0).sum())
        if not matched:
            raise CheckpointError("the old and the new vocabulary share no token", path)
        return Matches(places, len(old_lines), len(new), matched)

    @property
    def new_rows(self) -> int:
        return self.new_offset + self.matches.new_used + self.oov_buckets

    def rows(self, old_rows: int, new_rows: int) -> HostArray:
        """Return the new row of each old one up to the last token, or -1 if it is gone."""
        self._check(old_rows, new_rows)
        places = self.matches.places
        # Leading rows have no tokens, so only their number can show that they correspond.
        alike = self.old_offset == self.new_offset
        leading = np.arange(self.old_offset) if alike else np.full(self.old_offset, -1)
        return np.concatenate([leading, np.where(places < 0, -1, places + self.new_offset)])

    def _check(self, old_rows: int, new_rows: int) -> None:
        """Raise unless every row is accounted for: an unknown one may shift all the tokens."""
        others, used = self.old_offset + self.old_oov_buckets, len(self.matches.places)
        # `old_size` either says where the table ends, or leaves the table's last tokens behind.
        if old_rows - others not in (used, self.matches.old_listed):
            raise MismatchError(
                f"the old vocabulary has {used:,} tokens for {old_rows - others:,} rows; "
                + _EXTRA_ROWS.format("old_offset", "old_oov_buckets")
            )
        if self.new_rows != new_rows:
            raise MismatchError(
                f"the new vocabulary makes {self.new_rows:,} rows, and the destination has "
                f"{new_rows:,}; " + _EXTRA_ROWS.format("new_offset", "oov_buckets")
            )


def _check_near_misses(old: Mapping[bytes, int], new: Mapping[bytes, int], path: str) -> None:
    """Refuse a token that would lose its row only for what else is on its line."""
    gone = {stem: line for line, stem in _stems(old).items() if line not in new}
    for line, stem in _stems(new).items():
        if stem and stem in gone and line not in old:
            padded = gone[stem].rstrip(b" \t") == line.rstrip(b" \t")
            raise CheckpointError(
                f"the old token '{decode_name(gone[stem])}' and the new '{decode_name(line)}' "
                f"differ only in {'trailing spaces' if padded else 'a count'}; put only the token "
                "on each line, or give both vocabularies as lists",
                path,
            )


def _stems(lines: Collection[bytes]) -> dict[bytes, bytes]:
    """Strip each line of trailing spaces, and of a count if every line ends in one."""
    stems = {line: line.rstrip(b" \t") for line in lines}
    if all(map(_COUNTED.fullmatch, stems.values())):
        return {line: _COUNTED.sub(rb"\1", stem) for line, stem in stems.items()}
    return stems


def _path(source: _Tokens) -> str | None:
    return os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None


def _lines(source: _Tokens) -> Sequence[str]:
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(source)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read().replace("\r\n", "\n")
    except OSError as error:
        raise CheckpointError(f"cannot read the vocabulary: {error.strerror}", path) from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"a vocabulary must be saved as UTF-8: {error}", path) from None
    # Only one character ends a line: tokens may be any other control character.
    end = "\n" if "\n" in text else "\r"
    return text.rstrip(end).split(end)


def _rows(tokens: Sequence[str], size: int | None, path: str | None) -> dict[bytes, int]:
    if size is not None and size > len(tokens):
        raise CheckpointError(f"the vocabulary has {len(tokens):,} tokens, not {size:,}", path)
    rows: dict[bytes, int] = {}
    for row, token in enumerate(tokens[:size]):
        first = rows.setdefault(token if isinstance(token, bytes) else encode_name(str(token)), row)
        if first != row:
            raise CheckpointError(
                f"the token '{token}' is on lines {first + 1} and {row + 1}", path
            )
    return rows
