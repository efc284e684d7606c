"""Maps the rows of an old vocabulary to those of a new one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .catalog import decode_name, encode_name
from .dtypes import HostArray
from .errors import CheckpointError, suggest

_KEYS = ("old", "new", "axis", "old_size", "new_size", "oov_buckets")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Two lists of tokens, or files with one on each line, and how they index a tensor."""

    old: str | os.PathLike[str] | Sequence[str]
    new: str | os.PathLike[str] | Sequence[str]
    axis: int = 0
    old_size: int | None = None  # use only this many tokens
    new_size: int | None = None
    oov_buckets: int = 0  # rows of the target that follow the new tokens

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
            kinds = (str, os.PathLike, Sequence) if key in ("old", "new") else (int, type(None))
            if not isinstance(item, kinds) or (
                key != "axis" and isinstance(item, int) and item < 0
            ):
                raise TypeError(f"vocab's {key} cannot be {item!r}")
        if not {"old", "new"} <= value.keys():
            raise ValueError("vocab needs both old and new")
        return cls(**value)

    @cached_property
    def rows(self) -> tuple[HostArray, int]:
        """The new row of each old token (-1 if it is gone), and the count of new rows."""
        old, new = _tokens(self.old, self.old_size), _tokens(self.new, self.new_size)
        rows = np.fromiter((new.get(token, -1) for token in old), np.int64, len(old))
        if isinstance(self.old, str | os.PathLike) or isinstance(self.new, str | os.PathLike):
            _check_spacing(old.keys() - new.keys(), new.keys() - old.keys())
        if not (rows >= 0).any():
            raise CheckpointError("the old and the new vocabulary share no token")
        return rows, len(new) + self.oov_buckets


def _check_spacing(gone: set[bytes], added: set[bytes]) -> None:
    """Refuse a token that an editor may have padded, as it would silently lose its row."""
    stems = {token.rstrip(b" \t"): token for token in gone}
    for token in added:
        if (stem := token.rstrip(b" \t")) and stem in stems:
            raise CheckpointError(
                f"the old token '{decode_name(stems[stem])}' and the new '{decode_name(token)}' "
                "differ only in trailing spaces; remove those, or give both vocabularies as lists"
            )


def _tokens(source: str | os.PathLike[str] | Sequence[str], size: int | None) -> dict[bytes, int]:
    path = None
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                text = file.read().replace("\r\n", "\n")
        except OSError as error:
            raise CheckpointError(f"cannot read the vocabulary: {error.strerror}", path) from None
        if text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
            raise CheckpointError("the vocabulary is UTF-16; save it as UTF-8", path)
        # Only one character ends a line: tokens may be any other control character.
        end = "\n" if "\n" in text else "\r"
        source = text.rstrip(end).split(end)
    if size is not None and size > len(source):
        raise CheckpointError(f"the vocabulary has {len(source):,} tokens, not {size:,}", path)
    rows: dict[bytes, int] = {}
    for row, token in enumerate(source[:size]):
        first = rows.setdefault(token if isinstance(token, bytes) else encode_name(str(token)), row)
        if first != row:
            raise CheckpointError(
                f"the token '{token}' is on lines {first + 1} and {row + 1}", path
            )
    return rows
