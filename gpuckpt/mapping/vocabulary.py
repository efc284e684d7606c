"""Maps the rows of an old vocabulary to those of a new one."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import HostArray
from ..core.errors import CheckpointError, MismatchError, suggest
from . import tokens

_SIDES, _SIZES = ("old", "new"), ("old_size", "new_size")
_EXTRA_ROWS = (
    "{0} counts the rows before the tokens, such as Keras's [UNK], and {1} those after them, "
    "such as TensorFlow's hash buckets"
)


@dataclass(frozen=True)
class Stored:
    """Tokens that the checkpoint holds."""

    tensor: str
    ids: str | None = None  # a tensor with each token's row, if they are not in that order

    @property
    def names(self) -> list[str]:
        return [self.tensor] if self.ids is None else [self.tensor, self.ids]


class Matches(NamedTuple):
    """What the two vocabularies have in common."""

    places: HostArray  # of each old token among the new ones, or -1 if it is gone
    old_listed: int  # tokens, with any that `old_size` leaves out
    new_used: int
    matched: int


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Two lists of tokens, and how they index a tensor."""

    old: Any  # a sequence, an array, a file's path, or what is Stored
    new: Any
    axis: int = 0
    old_size: int | None = None  # use only this many tokens
    new_size: int | None = None
    oov_buckets: int = 0  # rows of the target that follow the new tokens
    old_oov_buckets: int = 0
    old_offset: int = 0  # rows of the source that come before the old tokens
    new_offset: int = 0
    ignore: Sequence[Any] = ()  # tokens that mark rows without one

    @classmethod
    def of(cls, value: Any) -> "Vocabulary":
        """Check a rule's `vocab`: (old, new), or a mapping with the fields of this class."""
        if isinstance(value, cls):
            return value
        if isinstance(value, tuple | list) and len(value) == 2:
            value = dict(zip(_SIDES, value))
        if not isinstance(value, Mapping):
            raise TypeError("vocab is (old, new), or a table with the keys old and new")
        keys = [field.name for field in dataclasses.fields(cls)]
        for key in value:
            if key not in keys:
                raise ValueError(f"vocab has no key '{key}'{suggest(key, keys)}")
        checked = {key: _checked(key, item) for key, item in value.items()}
        if not {"old", "new"} <= value.keys():
            raise ValueError("vocab needs both old and new")
        return cls(**checked)

    @property
    def is_stored(self) -> bool:
        """Whether some tokens have yet to be read from the checkpoint."""
        return isinstance(self.old, Stored) or isinstance(self.new, Stored)

    @cached_property
    def matches(self) -> Matches:
        old, new = (
            each._replace(ignored=[*each.ignored, *self.ignore])
            for each in map(tokens.from_caller, (self.old, self.new))
        )
        used = new.first(self.new_size)
        places = tokens.places_of(old.first(self.old_size), used)
        matched = int(np.count_nonzero(places >= 0))
        if not matched:
            cause = "the old and the new vocabulary share no token"
            raise CheckpointError(cause, old.path or new.path)
        return Matches(places, len(old.items), len(used.items), matched)

    @property
    def new_rows(self) -> int:
        return self.new_offset + self.matches.new_used + self.oov_buckets

    def rows(self, old_rows: int, new_rows: int) -> HostArray:
        """Return the new row of each old one up to the last token, or -1 if it is gone."""
        self._check(old_rows, new_rows)
        places = self.matches.places
        if not self.old_offset and not self.new_offset:
            return places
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


def _checked(key: str, item: Any) -> Any:
    if key in _SIDES and isinstance(item, Mapping):
        names = item.values()
        if item.keys() - {"ids"} != {"tensor"} or not all(isinstance(n, str) for n in names):
            raise ValueError(f"as a table, vocab's {key} names a tensor, and perhaps its ids")
        return Stored(**item)
    if key in _SIDES and hasattr(item, "__array__"):
        return tokens.as_vector(np.asarray(item))
    kinds: Any = int | None if key in _SIZES else int
    if key in _SIDES:
        kinds = str | os.PathLike | Sequence
    elif key == "ignore":
        kinds = list | tuple
    if not isinstance(item, kinds) or (key != "axis" and isinstance(item, int) and item < 0):
        raise TypeError(f"vocab's {key} cannot be {item!r}")
    return item
