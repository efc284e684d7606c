"""Tables of int64 columns, and the few operations on them that planning needs.

A checkpoint has up to hundreds of thousands of tensors, and only dozens of kinds of them. So work
is done once for each `distinct` kind, and its results are `spread` back over the rows.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

Column: TypeAlias = npt.NDArray[Any]
_H = TypeVar("_H", bound=Hashable)


@dataclasses.dataclass(eq=False, repr=False)
class Table:
    """A dataclass whose fields are all columns of one length. It compares and prints as a value."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Self:
        width = len(cls.__dataclass_fields__)
        cells = np.fromiter(itertools.chain.from_iterable(rows), np.int64, len(rows) * width)
        return cls(*cells.reshape(-1, width).T)

    def take(self, rows: Column | slice) -> Self:
        return type(self)(*[column[rows] for column in vars(self).values()])

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}={column}" for name, column in vars(self).items())
        return f"{type(self).__name__}({columns})"


def column(values: Iterable[int]) -> Column:
    return np.fromiter(values, np.int64)


def filled(count: int, value: int = 0) -> Column:
    """Like `np.full`, whose own fixed cost shows in a small read."""
    values = np.empty(count, np.int64)
    values.fill(value)
    return values


def numbered(items: Iterable[_H]) -> tuple[list[_H], Column]:
    """Return the distinct items in the order of their first use, and each item's number."""
    numbers: dict[_H, int] = collections.defaultdict(itertools.count().__next__)
    each = column(map(numbers.__getitem__, items))
    return list(numbers), each


def distinct(*columns: Column) -> tuple[list[tuple[int, ...]], Column]:
    """Return the distinct rows of some columns, and each row's number among them."""
    if len(columns[0]) < 200:  # numpy's fixed costs would exceed the work
        return numbered(zip(*[each.tolist() for each in columns]))
    firsts, numbers = ranked(*columns)
    return list(zip(*[each[firsts].tolist() for each in columns])), numbers


def ranked(*columns: Column) -> tuple[Column, Column]:
    """Sort the distinct rows. Returns where each first occurs, and each row's rank among them."""
    count = len(columns[0])
    if count < 2:
        return np.zeros(count, np.int64), np.zeros(count, np.int64)
    varying = [each for each in columns if (each != each[0]).any()] or columns[:1]
    if (varying[0][1:] > varying[0][:-1]).all():
        return np.arange(count), np.arange(count)
    # numpy sorts 16-bit keys in linear time, and the numbers of kinds are that small.
    keys = [
        each.astype(np.uint16) if 0 <= each.min() <= each.max() < 1 << 16 else each
        for each in varying
    ]
    order = np.lexsort(keys[::-1])
    is_new = changes(*[each[order] for each in varying])
    ranks = np.empty(count, np.int64)
    ranks[order] = is_new.cumsum() - 1
    return order[is_new], ranks


def changes(*columns: Column) -> Column:
    """Say of each row whether it is the first, or differs from the one before."""
    is_new = np.zeros(len(columns[0]), bool)
    is_new[:1] = True
    for each in columns:
        is_new[1:] |= each[1:] != each[:-1]
    return is_new


def counting(counts: Column) -> tuple[Column, Column]:
    """Repeat each row `counts` times. Returns each new row's old row, and its turn from 0."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def spread(groups: Column, sizes: Sequence[int]) -> tuple[Column, Column]:
    """Pair each row with every result of its group, where the groups' results lie in one list.

    Returns the row and the result of each pair.
    """
    if sizes.count(1) == len(sizes):
        return np.arange(len(groups)), groups
    counts = column(sizes)
    rows, turns = counting(counts[groups])
    return rows, (counts.cumsum() - counts)[groups][rows] + turns
