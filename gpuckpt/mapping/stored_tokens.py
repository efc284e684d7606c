"""Takes a vocabulary's tokens from tensors of the checkpoint.

TensorFlow saves a hash table as NAME-keys and NAME-values, row for row, in no useful order. A
DenseHashTable saves all its buckets, with keys of shape [buckets, 1], and does not say which two
keys mark the empty and the deleted ones.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import engine
from ..catalog import Catalog
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError, MismatchError
from .tokens import Tokens, as_vector, is_ignored
from .vocabulary import Stored, Vocabulary

_KEYS, _VALUES = "-keys", "-values"
_MARKERS = 2


def rows_of(catalog: Catalog, *sides: object) -> set[int]:
    """Return the catalog's rows that the sides of a vocabulary name."""
    return {catalog.row(name) for side in sides if isinstance(side, Stored) for name in side.names}


def read(catalog: Catalog, vocab: Vocabulary, tables: Sequence[str]) -> Vocabulary:
    """Return the vocabulary with tokens in place of names. It is to move the rows of `tables`."""
    old, new = vocab.old, vocab.new
    if isinstance(old, Stored):
        _check_order(catalog, old, tables)
        old = _tokens(catalog, old, vocab.ignore, vocab.old_offset)
    if isinstance(new, Stored):
        new = _tokens(catalog, new, vocab.ignore, vocab.new_offset)
    return dataclasses.replace(vocab, old=old, new=new)


def _check_order(catalog: Catalog, stored: Stored, tables: Sequence[str]) -> None:
    values = stored.tensor.removesuffix(_KEYS) + _VALUES
    if stored.ids or not stored.tensor.endswith(_KEYS) or values not in catalog.names:
        return
    for name in tables:
        if name != values:
            cause = (
                f"its rows are not in the order of '{stored.tensor}', which are a hash table's; "
                f"if that table gives each key's row, add ids = '{values}' beside tensor"
            )
            raise MismatchError(cause, catalog.path, name)


def _tokens(catalog: Catalog, stored: Stored, ignore: Sequence[Any], offset: int) -> Tokens:
    keys, *ids = arrays = engine.read_whole(catalog, catalog.rows(stored.names), True)
    vectors = []
    for name, array in zip(stored.names, arrays):
        try:
            vectors.append(as_vector(array))
        except ValueError as error:
            raise CheckpointError(str(error), catalog.path, name) from None
    has_buckets = stored.tensor.endswith(_KEYS) and keys.ndim == 2
    markers = _markers(vectors[0]) if has_buckets else []
    tokens = Tokens(vectors[0], [*ignore, *markers], catalog.path, stored.tensor)
    return _by_id(tokens, vectors[1], offset, stored) if ids else tokens


def _markers(keys: HostArray) -> list[Any]:
    """A table holds a key once, so one that it repeats is the empty or the deleted key."""
    if keys.dtype.hasobject:
        repeated = [key for key, count in collections.Counter(keys.tolist()).items() if count > 1]
    else:
        ordered = np.sort(keys)
        is_repeat = ordered[1:] == ordered[:-1]
        is_repeat[1:] &= ~is_repeat[:-1]
        repeated = ordered[1:][is_repeat].tolist()
    return repeated if len(repeated) <= _MARKERS else []


def _by_id(tokens: Tokens, ids: HostArray, offset: int, stored: Stored) -> Tokens:
    if len(ids) != len(tokens.items) or ids.dtype.kind not in "iu":
        raise tokens.error(f"'{stored.ids}' does not have an integer for each of these keys")
    is_live = ~is_ignored(tokens)
    ids = ids[is_live]
    order = ids.argsort()
    if not np.array_equal(ids[order], np.arange(offset, offset + len(ids))):
        raise tokens.error(
            f"its {len(ids):,} keys have ids from {ids.min()} to {ids.max()} in '{stored.ids}', "
            f"which must count up from the vocabulary's offset, {offset}; list any key that marks "
            "a deleted one in vocab's ignore"
        )
    return tokens._replace(items=np.asarray(tokens.items)[is_live][order])
